"""A Flyte workflow whose Ray workers ask for the memory `4GB`, which Kubernetes does not know.

`refloat run examples/flyte_ray.py` refuses it before anything runs. With `4Gi` it runs.
It needs `pip install flytekitplugins-ray`.
"""

import ray
from flytekit import Resources, task, workflow
from flytekitplugins.ray import RayJobConfig, WorkerNodeConfig

workers = WorkerNodeConfig(group_name="workers", replicas=2, requests=Resources(mem="4GB"))


@ray.remote
def square(number):
    return number * number


@task(task_config=RayJobConfig(worker_node_config=[workers]))
def squares(count: int) -> list[int]:
    return ray.get([square.remote(number) for number in range(count)])


@workflow
def train(count: int = 4) -> list[int]:
    return squares(count=count)
