"""Stand-ins for KubeRay and for the training operator, which the lab cannot run.

They make real pods from a resource's templates, as those operators' source does, and write as much
of its status as Refloat reads. They restart nothing. The recordings cover what the real ones do
when pods fail.
"""

import asyncio
import contextlib
import copy
import json
import shlex

import yaml

from tests.support import crds
from tests.support.kubernetes import owned_by
from tests.support.waiting import eventually

ASK_RAY = """
import urllib.request as r
headers = {"Authorization": "Bearer made-by-the-operator"}
print(r.urlopen(r.Request("http://127.0.0.1:8265/api/jobs/job", None, headers)).read().decode())
"""


@contextlib.asynccontextmanager
async def operating(cluster, kind):
    """Gives the list of the resources that it has seen."""
    await crds.install(cluster, kind)
    seen, operate = {}, {"RayJob": _ray_job, "PyTorchJob": _pytorch_job}[kind]

    async def watch():
        async with asyncio.TaskGroup() as group:
            while True:
                for each in await asyncio.to_thread(cluster.get, f"{kind.lower()}s"):
                    if (name := each["metadata"]["name"]) not in seen:
                        seen[name] = each
                        group.create_task(_until_deleted(operate(_Job(cluster, each))))
                await asyncio.sleep(1)

    watching = asyncio.create_task(watch())
    try:
        yield seen
    finally:
        watching.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await watching


async def _until_deleted(operation):
    try:
        await operation
    except AssertionError as error:
        if "NotFound" not in str(error):
            raise


class _Job:
    def __init__(self, cluster, resource):
        self.cluster, self.resource = cluster, resource
        self.name, self.spec = resource["metadata"]["name"], resource["spec"]

    async def start(self, suffix, template, labels, command=None, env=None):
        pod = {"apiVersion": "v1", "kind": "Pod", **copy.deepcopy(template)}
        metadata = pod.setdefault("metadata", {})
        metadata |= {"name": f"{self.name}-{suffix}", "labels": metadata.get("labels", {}) | labels}
        pod["spec"]["restartPolicy"] = "Never"
        main = pod["spec"]["containers"][0]
        main["env"] += [{"name": key, "value": str(value)} for key, value in (env or {}).items()]
        if command:
            assert "command" not in main, "KubeRay would run that before it starts Ray"
            main["command"] = ["bash", "-c", command]
        await self.cluster.apply(owned_by(self.resource, pod))

    async def status_of(self, suffix):
        return (await self.cluster.pod(f"{self.name}-{suffix}"))["status"]

    async def address_of(self, suffix):
        async def address():
            return (await self.status_of(suffix)).get("podIP")

        return await eventually(address)

    async def report(self, **status):
        await self.cluster.set_status(self.resource["kind"].lower(), self.name, status)


def _ray_start(group, *first):
    params = (f"--{key}={value}" for key, value in group["rayStartParams"].items())
    return " ".join(("exec ray start --block", *first, *params)).replace("stats=true", "stats")


async def _ray_job(job):
    await job.report(jobDeploymentStatus="Initializing", rayClusterName=job.name)
    cluster, labels = job.spec["rayClusterSpec"], {"ray.io/cluster": job.name}
    head, auth = cluster["headGroupSpec"], {}
    if mode := cluster.get("authOptions", {}).get("mode"):
        auth = {"RAY_AUTH_MODE": mode, "RAY_AUTH_TOKEN": "made-by-the-operator"}
    roles = {"ray.io/node-type": "head", "ray.io/group": "headgroup"}
    command, env = _ray_start(head, "--head"), auth | {"RAY_ADDRESS": "127.0.0.1:6379"}
    await job.start("head", head["template"], labels | roles, command, env)
    address = await job.address_of("head")
    wait = f"until (: </dev/tcp/{address}/8265) 2>/dev/null; do sleep 1; done; "
    for group in cluster["workerGroupSpecs"]:
        roles = {"ray.io/node-type": "worker", "ray.io/group": group["groupName"]}
        command = wait + _ray_start(group, f"--address={address}:6379")
        for number in range(group["replicas"]):
            suffix = f"{group['groupName']}-{number}"
            await job.start(suffix, group["template"], labels | roles, command, auth)
    environment = shlex.quote(json.dumps(yaml.safe_load(job.spec["runtimeEnvYAML"]) or {}))
    to = f"--address http://{address}:8265"
    submit = f"ray job submit {to} --no-wait --submission-id job --runtime-env-json {environment}"
    command = f"{wait}until {submit} -- {job.spec['entrypoint']}; do sleep 1; done; "
    labels = {"batch.kubernetes.io/job-name": job.name}
    command += f"ray job logs {to} --follow job"
    await job.start("submitter", job.spec["submitterPodTemplate"], labels, command, auth)
    await job.report(jobDeploymentStatus="Running", jobStatus="RUNNING")
    while (await job.status_of("submitter"))["phase"] not in ("Succeeded", "Failed"):
        await asyncio.sleep(1)
    told = json.loads(
        await job.cluster.do("exec", f"{job.name}-head", "--", "python", "-c", ASK_RAY)
    )
    ended = "Complete" if told["status"] == "SUCCEEDED" else "Failed"
    await job.report(jobDeploymentStatus=ended, jobStatus=told["status"], message=told["message"])


async def _pytorch_job(job):
    groups, elastic = job.spec["pytorchReplicaSpecs"], "elasticPolicy" in job.spec
    members = [(role, n) for role in sorted(groups) for n in range(groups[role]["replicas"])]
    names, address = [f"{role.lower()}-{n}" for role, n in members], "127.0.0.1"
    for rank, (role, _) in enumerate(members):
        labels = {"job-name": job.name, "replica-type": role.lower()}
        labels |= {} if rank else {"job-role": "master"}
        labels = {f"training.kubeflow.org/{key}": value for key, value in labels.items()}
        env = {"MASTER_ADDR": address, "MASTER_PORT": 23456, "RANK": rank, "WORLD_SIZE": len(names)}
        env |= (
            {"PET_NNODES": len(names), "PET_RDZV_ENDPOINT": f"{address}:23456"} if elastic else {}
        )
        template = groups[role]["template"]
        if rank:  # The operator makes a Service for each pod, and the lab has no DNS.
            template["spec"]["hostAliases"] = [
                {"ip": address, "hostnames": [f"{job.name}-{names[0]}"]}
            ]
        await job.start(names[rank], template, labels, env=env)
        address = await job.address_of(names[0])
    phases = []
    while "Failed" not in phases and "Succeeded" not in (phases if elastic else phases[:1]):
        await asyncio.sleep(1)
        phases = [(await job.status_of(name))["phase"] for name in names]
    ended = "Failed" if "Failed" in phases else "Succeeded"
    await job.report(conditions=[{"type": ended, "status": "True"}], replicaStatuses={})
