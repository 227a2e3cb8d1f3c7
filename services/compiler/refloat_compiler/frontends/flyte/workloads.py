"""Turns the configuration of a Ray or a PyTorch task into the resource that runs it.

The fields are those that Flyte's own plug-ins write. Each pod template here is only a patch on the
task's pod (see `Task.workload`). Protobuf's JSON leaves out a field that is zero.
"""

import re
from collections.abc import Callable
from typing import Final

from refloat.common.model import Json
from refloat.plan.manifests import at, merge
from refloat_compiler.frontends.flyte.source import FlyteTask

_RAY_PORTS: Final = {"redis": 6379, "head": 10001, "dashboard": 8265}
_START_PARAMS: Final = {"node-ip-address": "$MY_POD_IP", "disable-usage-stats": "true"}
_HEAD_PARAMS: Final = {"include-dashboard": "true", "dashboard-host": "0.0.0.0"}
_FIRST_RAY_WITH_TOKENS: Final = (2, 52)
_TIME_TO_READ_OUTPUTS: Final = 3600
"""Seconds for which KubeRay keeps a finished job's head. Refloat deletes it sooner."""
_RESTART_POLICIES: Final = {"ON_FAILURE": "OnFailure", "ALWAYS": "Always"}


class Workloads:
    def __init__(self, task: FlyteTask, note: Callable[[str], None]) -> None:
        self._task, self._config, self._note = task, task.plugin_config, note

    def manifest(self) -> Json:
        """None if Refloat has no resource for this type of task."""
        build = {"ray": self._ray_job, "pytorch": self._pytorch_job}.get(self._task.plugin)
        return build() if build else None

    def _ray_job(self) -> Json:
        cluster = self._config.get("rayCluster", {})
        head = cluster.get("headGroupSpec", {})
        if self._config.get("ttlSecondsAfterFinished"):
            self._note("`ttl_seconds_after_finished` has no effect: a RayJob ends with its attempt")
        spec: Json = {
            "headGroupSpec": {
                "rayStartParams": _HEAD_PARAMS | _START_PARAMS | head.get("rayStartParams", {}),
                "template": self._ray_template("ray-head", head),
            },
            "workerGroupSpecs": [*map(self._ray_workers, cluster.get("workerGroupSpec", ()))],
            "enableInTreeAutoscaling": cluster.get("enableAutoscaling", False),
        }
        # A recent Ray does not start without a token, which KubeRay makes only when it is asked.
        version = self._config.get("rayVersion", "")
        has_tokens = tuple(map(int, re.findall(r"\d+", version)[:2])) >= _FIRST_RAY_WITH_TOKENS
        if has_tokens and "RAY_AUTH_MODE" not in self._task.env:
            spec |= {"rayVersion": version, "authOptions": {"mode": "token"}}
        if "autoscalerOptions" in cluster:
            spec["autoscalerOptions"] = _autoscaler(cluster["autoscalerOptions"])
        submitter: Json = {"containers": [{"name": "ray-job-submitter"}]}
        if labels := at(self._task.placement, "spec.nodeSelector"):  # It asks for no accelerator.
            submitter["nodeSelector"] = dict.fromkeys(labels)
        job = {
            "rayClusterSpec": spec,
            "runtimeEnvYAML": self._config.get("runtimeEnvYaml", ""),
            "shutdownAfterJobFinishes": True,
            "ttlSecondsAfterFinished": _TIME_TO_READ_OUTPUTS,
            "submitterPodTemplate": {"spec": submitter},
        }
        return {"apiVersion": "ray.io/v1", "kind": "RayJob", "spec": job}

    def _ray_workers(self, group: Json) -> Json:
        replicas = group.get("replicas", 0)
        return {
            "groupName": group.get("groupName", ""),
            "replicas": replicas,
            "minReplicas": min(group.get("minReplicas", 0), replicas),
            "maxReplicas": max(group.get("maxReplicas", 0), replicas),
            "rayStartParams": _START_PARAMS | group.get("rayStartParams", {}),
            "template": self._ray_template("ray-worker", group),
        }

    def _ray_template(self, name: str, group: Json) -> Json:
        spec = _with_integers(at(group, "k8sPod.podSpec") or {})
        own = merge(self._task.pod, self._task.placement).get("spec", {})
        for key in ("containers", "initContainers"):
            known = {name, *(each["name"] for each in own.get(key, ()) if each["name"] != "main")}
            for other in sorted({each["name"] for each in spec.get(key, ())} - known):
                self._note(
                    f"As in Flyte, Ray's pods leave out the container {other}. Name it {name}"
                )
            spec[key] = [each for each in spec.get(key, ()) if each["name"] in known]
        main: Json = next((each for each in spec["containers"] if each["name"] == name), {})
        others = [each for each in spec["containers"] if each is not main]
        address = {"name": "MY_POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}
        main = main | {"name": name, "env": [address, *main.get("env", ())]}
        if name == "ray-head":
            ports = [{"name": key, "containerPort": port} for key, port in _RAY_PORTS.items()]
            main["ports"] = [*ports, *main.get("ports", ())]
        else:
            main.setdefault("lifecycle", {"preStop": {"exec": {"command": ["ray", "stop"]}}})
        spec["containers"] = [main, *others]
        spec["tolerations"] = [*own.get("tolerations", ()), *spec.get("tolerations", ())]
        return {
            "metadata": at(group, "k8sPod.metadata") or {},
            "spec": {key: value for key, value in spec.items() if value != []},
        }

    def _pytorch_job(self) -> Json:
        config, elastic = self._config, self._config.get("elasticConfig")
        replicas = {} if elastic else {"Master": self._replica(config.get("masterReplicas", {}), 1)}
        if count := at(config, "workerReplicas.replicas"):
            replicas["Worker"] = self._replica(config["workerReplicas"], count)
        policy = dict(config.get("runPolicy", {}))
        if cleaning := policy.get("cleanPodPolicy"):
            policy["cleanPodPolicy"] = cleaning.removeprefix("CLEANPOD_POLICY_").title()
        spec = {"pytorchReplicaSpecs": replicas, "runPolicy": policy}
        if elastic:
            spec["elasticPolicy"] = {"maxRestarts": 0} | {
                key.replace("nproc", "nProc"): value for key, value in elastic.items()
            }
        return {"apiVersion": "kubeflow.org/v1", "kind": "PyTorchJob", "spec": spec}

    def _replica(self, config: Json, count: int) -> Json:
        container: Json = {"name": "pytorch"} | (
            {"image": config["image"]} if "image" in config else {}
        )
        if sizes := config.get("resources"):
            # They replace the task's own sizes, and as there, a request is also the limit.
            limits = sizes.get("requests", {}) | sizes.get("limits", {})
            sides = {"requests": limits | sizes.get("requests", {}), "limits": limits}
            own = {
                "requests": self._task.requests,
                "limits": self._task.requests | self._task.limits,
            }
            container["resources"] = {key: dict.fromkeys(own[key]) | sides[key] for key in sides}
        policy = config.get("restartPolicy", "").removeprefix("RESTART_POLICY_")
        if policy == "ON_FAILURE" and not at(self._config, "runPolicy.backoffLimit"):
            self._note(
                "RestartPolicy.FAILURE restarts a pod only up to RunPolicy's `backoff_limit`"
            )
        return {
            "replicas": count,
            "restartPolicy": _RESTART_POLICIES.get(policy, "Never"),
            "template": {"spec": {"containers": [container]}},
        }


def _autoscaler(options: Json) -> Json:
    changed = {
        "env": [{"name": e["key"], "value": e.get("value", "")} for e in options.get("env", ())]
    }
    if mode := options.get("upscalingMode"):
        changed["upscalingMode"] = mode.removeprefix("UPSCALING_MODE_").title()
    return {key: value for key, value in (options | changed).items() if value}


def _with_integers(value: Json) -> Json:
    """Protobuf has made each number in a pod a float, which Kubernetes would refuse."""
    if isinstance(value, dict):
        return {key: _with_integers(each) for key, each in value.items()}
    if isinstance(value, list):
        return [*map(_with_integers, value)]
    return int(value) if isinstance(value, float) and value.is_integer() else value
