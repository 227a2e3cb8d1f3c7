"""The front end for the IR that the `kfp` SDK compiles (Kubeflow Pipelines v2)."""
