"""Splits a task's pod into a worker, which attempts can share, and what is one attempt's own.

It does no I/O.
"""

import copy
import json
from dataclasses import dataclass
from typing import Final

from refloat.common.model import Json
from refloat.config.settings import Settings
from refloat.plan.manifests import at, containers_of
from refloat.plan.model import Task
from refloat.protocol.internal import AttemptRequest
from refloat.steps.workers.programs import OF_ONE_ATTEMPT
from refloat_executor.backends.kubernetes.pods.manifest import (
    DRAIN,
    DRAINED,
    HELPERS,
    MAIN,
    ROOT,
    WORKER_FOLDERS,
    escape,
    pod_manifest,
)
from refloat_executor.metrics.meter import mount_point
from refloat_executor.render import STEP_PROGRAM, Launch

LIBRARY: Final = f"{ROOT}/scratch/library"
_WAIT_FOR_LIBRARY: Final = f"""
import os, runpy, signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
for _ in range(60000):
    if os.path.exists("{LIBRARY}/whole"):
        os.execv(sys.executable, [sys.executable, "{LIBRARY}/refloat/steps/start.py"] +
        sys.argv[1:])
    time.sleep(0.01)
open("{DRAINED}", "w")
"""
"""The agent is sent once the pod runs. An init container for that would cost a second."""
_DRAIN_SCRIPT: Final = f"trap : TERM; until [ -e {DRAINED} ]; do sleep 0.5; done"
_LEEWAY: Final = 30
"""Seconds by which the agent outlasts `idle`, so that it ends only if its executor has gone."""


@dataclass
class Split:
    worker: Json
    """The worker's manifest, without a name."""
    request: dict[str, Json]
    """The fields of the agent's `run` frame."""

    @property
    def shared(self) -> list[Json]:
        """What attempts need in common to share a worker. Any variable may steer an install."""
        env = [each for each in self.request["env"] if not OF_ONE_ATTEMPT.fullmatch(each[0])]
        return [self.worker, self.request["setup"], self.request["setup"] and env]


class CannotShare(Exception):
    """The task needs a pod of its own. The message says what it has that makes it so."""


def split(request: AttemptRequest, launch: Launch, settings: Settings, spot: Json) -> Split:
    task = request.body
    assert isinstance(task, Task) and request.reuse
    pod = pod_manifest(request, launch, settings, spot, is_worker=True)
    spec, main = pod["spec"], pod["spec"]["containers"][0]
    _check(task, request, launch, spec)
    words = [*main.pop("command"), *main.pop("args", ())]
    wrapper = [*map(escape, task.setup.wrapper)] if task.setup else []
    setup = [*wrapper, "true"] if wrapper and words[: len(wrapper)] == wrapper else []
    if task.step and task.step.packages:
        packages = escape(json.dumps(task.step.packages))
        setup = ["python3", f"{ROOT}/{STEP_PROGRAM}", "install", packages]
    own = [
        e for e in main["env"] if "value" in e and (e["name"] in launch.env or "$(" in e["value"])
    ]
    main["env"] = [each for each in main["env"] if each not in own]
    links = {f"{ROOT}/work/library": LIBRARY} if task.step else {}
    if launch.outputs != "outputs":
        links[f"{ROOT}/{launch.outputs}"] = f"{ROOT}/outputs"
    fields = {
        "argv": words[len(wrapper) :] if setup and wrapper else words,
        "setup": setup,
        "env": [[each["name"], each["value"]] for each in own],
        # The container runtime makes a folder of the user's own if the image lacks it.
        "cwd": main.pop("workingDir") if main.get("workingDir") == f"{ROOT}/work" else None,
        "links": links,
        "has_outputs": bool(task.outputs),
    }
    agent: Json = {"root": ROOT, "folders": WORKER_FOLDERS, "drained": DRAINED}
    agent |= {"own": _private_mounts(spec), "idle": request.reuse.idle + _LEEWAY}
    main["command"] = ["python3", "-c", _WAIT_FOR_LIBRARY, "agent", escape(json.dumps(agent))]
    drain = next(each for each in spec["containers"] if each["name"] == DRAIN)
    drain["command"] = ["sh", "-c", _DRAIN_SCRIPT]
    del pod["metadata"]["name"]
    return Split(copy.deepcopy(pod), fields)


def _check(task: Task, request: AttemptRequest, launch: Launch, spec: Json) -> None:
    others = [each for _, each in containers_of(spec) if each["name"] not in (MAIN, *HELPERS)]
    main = spec["containers"][0]
    mounts = (
        each["mountPath"]
        for each in main["volumeMounts"]
        if not each["name"].startswith("refloat-")
    )
    obstacles = {
        "only its image's command": task.entrypoints or "command" not in main,
        "other containers": others,
        "files at fixed paths": launch.mounts or task.own_paths or mount_point(request.collector),
        f"a volume below {ROOT}": [path for path in mounts if path.startswith(f"{ROOT}/")],
        "a deadline for its pod": spec.get("activeDeadlineSeconds"),
        "probes or hooks": [key for key in main if key.endswith(("Probe", "lifecycle"))],
        "the processes of others in view": spec.get("hostPID") or spec.get("shareProcessNamespace"),
        "an ephemeral volume": [each for each in spec["volumes"] if "ephemeral" in each],
    }
    for what in (what for what, found in obstacles.items() if found):
        raise CannotShare(f"a task that has {what}")


def _private_mounts(spec: Json) -> list[str]:
    """Those that go with the pod, and so must be clean for each attempt."""
    names = {each["name"] for each in spec["volumes"] if "emptyDir" in each}
    mounts = {each["mountPath"]: each["name"] for each in spec["containers"][0]["volumeMounts"]}
    own = [path.rstrip("/") for path, name in mounts.items() if name in names]
    has_own_memory = "/dev/shm" not in mounts and not at(spec, "hostIPC")
    return [each for each in own if not each.startswith(f"{ROOT}/")] + ["/dev/shm"] * has_own_memory
