"""The Kubeflow Pipelines API, under /apis/v2beta1, as kfp.Client uses it.

Read `runs.py` first. An uploaded pipeline is a stored pipeline (`uploaded.py`), and a recurring run
is one with a trigger (`recurring.py`). What KFP knows and Refloat does not, such as experiments and
ids, is kept by `metadata.py`. `routes.py` gathers all the routes.
"""
