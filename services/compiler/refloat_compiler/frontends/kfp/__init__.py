"""The front end for Kubeflow Pipelines v2.

It reads the IR, which is the YAML or JSON that the `kfp` SDK compiles. In the IR a *task* calls a
*component*, which is either a DAG of further tasks or an *executor*: a container or an importer.
Read `pipeline.py` first, then `graph.py` and `container.py`.

`scope.py` resolves a task's inputs, and `placeholders.py` the `{{$…}}` in its container. `pod.py`
reads the kfp-kubernetes settings, with `placement.py`, `volumes.py` and `pod_values.py`.
"""
