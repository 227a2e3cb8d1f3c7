"""The part of the Kubeflow Pipelines API, under /apis/v2beta1, that kfp.Client needs for runs.

Read `runs.py` first. What KFP knows and Refloat does not, such as experiments, is kept by
`metadata.py`.
"""
