"""The front ends: one folder for each format, which turns its documents into graphs of the plan.

Start with `native`, and with `common/context.py` for what a front end is given. File names mean the
same in each folder that has them:

- `pipeline.py` is the entry point: it recognises a file and reads its top level.
- `graph.py` turns tasks into nodes, and `container.py` a container into a `Task`.
- `scope.py` knows what a task can refer to, and turns references into terms.
- `pod.py`, `resource.py`, `retry.py` and `study.py` read those parts of a task.

A front end does not stop at a mistake. It records a problem at the `Place` (a value in a document,
with its path and line), goes on with a harmless substitute such as an empty string, and so finds
the other mistakes too. A plan with problems is never returned.

A value is *static* if it is known at submission: it depends only on constants and on parameters
that already have their values.
"""
