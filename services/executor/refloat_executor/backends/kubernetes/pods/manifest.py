"""The pod of an attempt.

The user's command is never rewritten, and the image needs no shell. Files pass through emptyDirs:
the `fill` helper holds back `main` until the executor has streamed the inputs in, and the `drain`
helper keeps the pod up until it has streamed the outputs out.
"""

import copy
from typing import Final

from refloat.common.model import Json
from refloat.config.settings import Settings
from refloat.plan.manifests import as_pod, containers_of, merge
from refloat.plan.model import Task
from refloat.plan.terms import evaluate
from refloat.protocol.attempt_names import attempt_names
from refloat.protocol.internal import AttemptRequest, Placement
from refloat_executor.metrics.meter import MOUNTED, mount_point
from refloat_executor.render import Launch, expand

ROOT: Final = "/refloat"
MAIN: Final = "main"
FILL: Final = "refloat-fill"
DRAIN: Final = "refloat-drain"
HELPERS: Final = (FILL, DRAIN)
_GATE: Final = f"{ROOT}/inputs/.gate"
# The fill helper reads a pipe, and so ends only when the shell that opened it has exited.
OPEN_GATE: Final = f"mkfifo {_GATE} 2>/dev/null || true; exec 3>{_GATE}; rm {_GATE}"
DRAINED: Final = f"{ROOT}/scratch/drained"
_SCRIPT: Final = "refloat/script"
_FILL_SCRIPT: Final = f"trap 'exit 143' TERM; mkfifo {_GATE} 2>/dev/null; cat {_GATE} & wait $!"
# When the pod is evicted it holds out, so that a result or a checkpoint can still be saved.
_DRAIN_SCRIPT: Final = (
    f"trap 'until [ -e {DRAINED} ]; do sleep 0.1; done; exit 0' TERM; sleep 2147483647 & wait"
)
_NOBODY: Final = 65534


def is_direct(task: Task, launch: Launch, settings: Settings) -> bool:
    """Whether the helpers talk to the store themselves. Values alone are not worth that."""
    in_bucket = "://" in (settings.store or "") and not (settings.store or "").startswith("file:")
    paths = any(output.type == "path" for output in task.outputs.values())
    return bool(
        in_bucket and settings.direct_image and (launch.inputs or paths or task.checkpoint_every)
    )


def pod_manifest(
    request: AttemptRequest, launch: Launch, settings: Settings, spot: Json = None
) -> Json:
    task = request.body
    assert isinstance(task, Task)
    own = [*(["work"] if task.files else []), *(["checkpoint"] if task.checkpoint_every else [])]
    needs_fill, needs_drain = (
        bool(task.files or launch.inputs),
        bool(
            task.outputs or task.checkpoint_every or (request.collector and request.collector.path)
        ),
    )
    folders = [*(["inputs"] if needs_fill else []), *own, "outputs"]
    helper_folders = [*folders, *(["scratch"] if needs_drain else [])]
    volumes: list[Json] = [{"name": f"refloat-{name}", "emptyDir": {}} for name in helper_folders]
    annotations = {"kubectl.kubernetes.io/default-container": MAIN}
    if task.script is not None and not task.files:
        # The downward API makes a file of an annotation, so a script needs no helper.
        annotations[_SCRIPT] = launch.script_text
        item = {"path": "run", "fieldRef": {"fieldPath": f"metadata.annotations['{_SCRIPT}']"}}
        volumes.append(
            {"name": "refloat-script", "downwardAPI": {"items": [item], "defaultMode": 0o755}}
        )
        folders.append("script")
    pod = {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "name": attempt_names(request).label,
            "labels": {"app.kubernetes.io/managed-by": "refloat"},
            "annotations": annotations,
        },
        "spec": {
            "restartPolicy": "Never",
            "enableServiceLinks": False,
            "containers": [_main_container(task, launch, settings, folders)],
            "volumes": volumes,
        },
    }
    if task.pod:
        pod = merge(pod, as_pod(copy.deepcopy(evaluate(task.pod.term, {"inputs": request.inputs}))))
    spec: Json = pod["spec"]
    mounts = spec["containers"][0]["volumeMounts"]
    mounts += (
        {"name": "refloat-inputs", "mountPath": path, "subPath": inner.removeprefix("inputs/")}
        for path, inner in launch.mounts.items()
    )
    mounts += _metrics_mount(request)
    apply_placement(spec, request.placement, spot)
    helper = _helper_container(spec, helper_folders, settings, is_direct(task, launch, settings))
    if needs_fill:  # First, so that the user's own init containers find the files too.
        fill = helper | {"name": FILL, "command": ["sh", "-c", _FILL_SCRIPT]}
        spec["initContainers"] = [fill, *spec.get("initContainers", ())]
    if needs_drain:
        spec["containers"].append(helper | {"name": DRAIN, "command": ["sh", "-c", _DRAIN_SCRIPT]})
    return pod


def add_metrics_helper(
    spec: Json, container: Json, request: AttemptRequest, settings: Settings
) -> None:
    """To a resource's pod, whose `container` writes its metrics to a file."""
    folders = ["outputs", "scratch"]
    container["volumeMounts"] = [*(container.get("volumeMounts") or ()), *_metrics_mount(request)]
    spec["volumes"] = [
        *(spec.get("volumes") or ()),
        *({"name": f"refloat-{n}", "emptyDir": {}} for n in folders),
    ]
    script = f"trap 'exit 0' TERM; until [ -e {DRAINED} ]; do sleep 0.2; done"
    helper = _helper_container(spec | {"containers": [container]}, folders, settings, direct=False)
    spec["containers"].append(helper | {"name": DRAIN, "command": ["sh", "-c", script]})


def _metrics_mount(request: AttemptRequest) -> list[Json]:
    mount = mount_point(request.collector)
    return [{"name": "refloat-outputs", "mountPath": mount, "subPath": MOUNTED}] if mount else []


def _main_container(task: Task, launch: Launch, settings: Settings, folders: list[str]) -> Json:
    env: list[Json] = []
    for name, secret in launch.secrets.items():
        source = {
            "name": secret,
            "key": task.secrets[name].key,
            "optional": task.secrets[name].optional,
        }
        env.append({"name": name, "valueFrom": {"secretKeyRef": source}})
    variables = launch.env | {"REFLOAT_FAILURE": "/dev/termination-log"}
    env += ({"name": name, "value": _escape(value)} for name, value in variables.items())
    needs = launch.requirements
    main = {
        "name": MAIN,
        "image": needs.image,
        "imagePullPolicy": settings.image_pull_policy,
        "command": [*map(_escape, (task.setup.wrapper if task.setup else []) + launch.command)],
        "args": [*map(_escape, launch.args)],
        "env": env,
        "workingDir": f"{ROOT}/work" if task.files else None,
        "resources": {"requests": needs.requests, "limits": needs.limits},
        "volumeMounts": _mounts(folders),
    }
    if launch.outputs != "outputs":
        main["volumeMounts"] = [
            *_mounts(folders),
            {"name": "refloat-outputs", "mountPath": f"{ROOT}/{launch.outputs}"},
        ]
    return {key: value for key, value in main.items() if value}


def _helper_container(spec: Json, folders: list[str], settings: Settings, direct: bool) -> Json:
    main = spec["containers"][0]
    # It states what `main` states and no more: enough for a quota that demands it, and no burden
    # on one that does not.
    resources = main.get("resources") or {}
    limits = resources.get("limits") or {}
    stated = {"requests": (resources.get("requests") or {}) | limits, "limits": limits}
    memory = "512Mi" if direct else "128Mi"
    needs = {"requests": {"cpu": "10m", "memory": "16Mi"}, "limits": {"cpu": "1", "memory": memory}}
    # As `main`, so that it can read what `main` writes and meets the same PodSecurity level.
    security = {k: v for k, v in (main.get("securityContext") or {}).items() if k != "privileged"}
    effective = (spec.get("securityContext") or {}) | security
    if "runAsUser" not in effective and effective.get("runAsNonRoot"):
        security["runAsUser"] = _NOBODY
    elif "runAsUser" not in effective:  # Refloat's own image is not root, and `main` may be.
        security["runAsUser"] = 0
    secrets = [settings.direct_secret] if direct and settings.direct_secret else []
    return {
        "image": settings.direct_image if direct else settings.helper_image,
        "imagePullPolicy": "IfNotPresent",
        "envFrom": [{"secretRef": {"name": name}} for name in secrets],
        "resources": {
            side: {name: amount for name, amount in own.items() if name in stated[side]}
            for side, own in needs.items()
        },
        "securityContext": security,
        "volumeMounts": _mounts(folders),
    }


def _mounts(folders: list[str]) -> list[Json]:
    return [{"name": f"refloat-{name}", "mountPath": f"{ROOT}/{name}"} for name in folders]


def _escape(text: str) -> str:
    """Kubernetes reads `$(NAME)` as a variable and `$$` as `$`."""
    return expand(text.replace("$", "$$"), lambda name: f"$({name})")


def apply_placement(spec: Json, placement: Placement, spot: Json) -> None:
    for _, container in containers_of(spec):
        if size := placement.sizes.get(container.get("name", "")):
            container["resources"] = merge(container.get("resources"), size.model_dump())
    if placement.spot and spot:
        tolerations = [*(spec.get("tolerations") or ()), *spot.get("tolerations", ())]
        spec.update(merge(spec, spot | {"tolerations": tolerations}))
    if placement.avoid_hosts:
        # Preferred and never required: the same node is better than none.
        others = [
            {"key": "metadata.name", "operator": "NotIn", "values": [host]}
            for host in placement.avoid_hosts
        ]
        field = "preferredDuringSchedulingIgnoredDuringExecution"
        own = ((spec.get("affinity") or {}).get("nodeAffinity") or {}).get(field) or []
        terms = [*own, {"weight": 100, "preference": {"matchFields": others}}]
        spec["affinity"] = merge(spec.get("affinity"), {"nodeAffinity": {field: terms}})
