"""The front end for Argo Workflows.

Read `pipeline.py` first, then `workflow.py` and `graph.py`. `embedding.py` is the entry point for a
Workflow inside a native pipeline or a Katib trial.

This folder uses Argo's words for Argo's things. A *template* is like a function, and a *step* is a
call of one, in `steps` or in a `dag`. A *leaf* template is one that runs something: a container, a
script, a set of containers, a resource or a request, or one that only waits.
"""
