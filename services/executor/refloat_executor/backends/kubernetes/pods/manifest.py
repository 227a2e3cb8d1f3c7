"""Builds the manifest of a task's pod. It does no I/O.

The user's command is never rewritten, and the image needs no shell. Files pass through emptyDir
volumes that the container `main` shares with up to two helpers. The fill helper is an init
container, which keeps `main` from starting until the executor has put the inputs in place. The
drain helper runs beside `main`, and keeps the pod alive until the executor has read the outputs. A
pod gets only the helpers that it needs. `admission` completes the manifest before it is sent.
"""

import copy
from typing import Final

from refloat.common.model import Json
from refloat.config.settings import Settings
from refloat.plan.manifests import as_pod, containers_of, merge
from refloat.plan.model import Task
from refloat.plan.terms import evaluate
from refloat.protocol.attempt_names import attempt_names
from refloat.protocol.internal import AttemptRequest
from refloat_executor.backends.kubernetes.pods.defaults import DO_NOT_DISRUPT, apply_pod_defaults
from refloat_executor.backends.kubernetes.pods.placement import choose_hosts, resize
from refloat_executor.metrics.meter import METRICS_FOLDER, mount_point
from refloat_executor.render import Launch, expand

ROOT: Final = "/refloat"
"""Where the shared volumes are mounted, in `main` and in the helpers."""
MAIN: Final = "main"
FILL: Final = "refloat-fill"
DRAIN: Final = "refloat-drain"
SHARE: Final = "refloat-share"
"""A helper in the task's own image, for when no other helper can run as the task's user."""
HELPERS: Final = (FILL, DRAIN, SHARE)
SHARE_FILES: Final = (
    f"cd {ROOT}; chmod -R a+rX outputs checkpoint; "
    "find outputs checkpoint ! -type l -exec chmod a+rX {} +; true"
)
"""Shell commands with which that helper lets the drain helper read the task's files.

Some images lack `find`, and busybox's `chmod -R` does not enter a folder of another user.
"""
_GATE: Final = f"{ROOT}/inputs/.gate"
OPEN_GATE: Final = f"mkfifo {_GATE} 2>/dev/null || true; exec 3>{_GATE}; rm {_GATE}"
"""Shell commands that let the fill helper exit, so that `main` can start.

The helper reads a named pipe until it is closed. The pipe is closed only when the shell that ran
these commands has exited, so the helper's exit cannot cut off that `exec`.
"""
DRAINED: Final = f"{ROOT}/scratch/drained"
"""The file that the executor creates to let the drain helper exit."""
_SCRIPT: Final = "refloat/script"
_FILL_SCRIPT: Final = f"trap 'exit 143' TERM; mkfifo {_GATE} 2>/dev/null; cat {_GATE} & wait $!"
_DRAIN_SCRIPT: Final = (
    f"trap 'until [ -e {DRAINED} ]; do sleep 0.1; done; exit 0' TERM; sleep 2147483647 & wait"
)
"""On SIGTERM the helper waits for `DRAINED`, so that an evicted task's files can be saved."""
RELEASED_DRAIN: Final = (
    "sh",
    "-c",
    f"trap 'exit 0' TERM; until [ -e {DRAINED} ]; do sleep 0.2; done",
)
"""The drain helper of a resource's pod, which must end for its operator to see the pod end."""
DEFAULT_CONTAINER: Final = "kubectl.kubernetes.io/default-container"
FAILURE_FILE: Final = "/dev/termination-log"
"""The kubelet copies this file into the pod's status, where the executor reads it."""
WORKER_FOLDERS: Final = ("inputs", "work", "script", "checkpoint", "outputs", "at")
HOME_VOLUME: Final = "refloat-home"
_HOME_FOLDERS: Final = (".local", ".cache", ".config")


def is_direct(task: Task, launch: Launch, settings: Settings) -> bool:
    """Whether the helpers talk to the store's bucket themselves, instead of through the executor.

    That is worth doing only for artifacts and checkpoints, and not for small values.
    """
    in_bucket = "://" in (settings.store or "") and not (settings.store or "").startswith("file:")
    paths = task.step or any(output.type == "path" for output in task.outputs.values())
    return bool(
        in_bucket and settings.direct_image and (launch.inputs or paths or task.checkpoint_every)
    )


def pod_manifest(
    request: AttemptRequest,
    launch: Launch,
    settings: Settings,
    spot: Json = None,
    *,
    is_worker: bool = False,
) -> Json:
    """Return the pod for an attempt, with the task's `pod` patch merged in.

    `spot` is the operator's patch for tasks that may run on spot hosts. A worker has every folder
    that any attempt may need, and its drain helper also fills them.
    """
    task = request.body
    assert isinstance(task, Task)
    has_metrics_file = bool(request.collector and request.collector.path)
    needs_fill = bool(task.has_files or launch.inputs) and not is_worker
    needs_drain = bool(task.outputs or task.checkpoint_every or has_metrics_file or is_worker)
    is_needed = {
        "inputs": needs_fill,
        "work": task.has_files,
        "checkpoint": task.checkpoint_every,
        "outputs": True,
    }
    folders = [name for name, needed in is_needed.items() if needed]
    helper_folders = [*folders, *(["scratch"] if needs_drain else [])]
    if is_worker:
        folders = helper_folders = [*WORKER_FOLDERS, "scratch"]
    volumes: list[Json] = [{"name": f"refloat-{name}", "emptyDir": {}} for name in helper_folders]
    annotations = {DEFAULT_CONTAINER: MAIN}
    if task.script is not None and not (task.files or is_worker):
        # The downward API turns an annotation into a file, so a script needs no helper.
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
            "containers": [_main_container(task, launch, settings, folders)],
            "volumes": volumes,
        },
    }
    pod = _with_settings(pod, request)
    spec: Json = pod["spec"]
    mounts = spec["containers"][0]["volumeMounts"]
    mounts += (
        {"name": "refloat-inputs", "mountPath": path, "subPath": inner.removeprefix("inputs/")}
        for path, inner in launch.mounts.items()
    )
    mounts += _metrics_mount(request)
    if task.checkpoint_path:
        mounts.append({"name": "refloat-checkpoint", "mountPath": task.checkpoint_path})
    if task.setup:
        add_home_folders(spec, spec["containers"][0])
    for _, container in containers_of(spec):
        resize(container, request.placement.sizes.get(container.get("name", "")))
    choose_hosts(spec, request.placement, spot)
    helper = _helper_container(helper_folders, settings, is_direct(task, launch, settings))
    # The helper comes first, so that the user's own init containers find the files too.
    if needs_fill:
        fill = helper | {"name": FILL, "command": ["sh", "-c", _FILL_SCRIPT]}
        spec["initContainers"] = [fill, *spec.get("initContainers", ())]
    if needs_drain:
        spec["containers"].append(helper | {"name": DRAIN, "command": ["sh", "-c", _DRAIN_SCRIPT]})
    return pod


def _with_settings(pod: Json, request: AttemptRequest) -> Json:
    """Add the task's `pod`, beneath it the operator's defaults, and beneath those Refloat's."""
    task = request.body
    assert isinstance(task, Task)
    patch = as_pod(evaluate(task.pod.term, {"inputs": request.inputs}) if task.pod else {})
    pod = merge(pod, copy.deepcopy(patch))
    apply_pod_defaults(pod, task.pod_defaults)
    annotations = {} if request.placement.spot else DO_NOT_DISRUPT
    usual = {"metadata": {"annotations": annotations}, "spec": {"enableServiceLinks": False}}
    # The patch is merged once more, so that a null in it removes a default.
    return merge(merge(usual, pod), copy.deepcopy(patch))


def add_home_folders(spec: Json, container: Json) -> None:
    """Give a container the folders that pip and other programs expect in the user's home.

    The home of a user whom the image does not know is `/`, where only root can write.
    """
    mounts = [
        {"name": HOME_VOLUME, "mountPath": f"/{name}", "subPath": name} for name in _HOME_FOLDERS
    ]
    own = container.get("volumeMounts") or []
    taken = [mount.get("mountPath") for mount in own]
    container["volumeMounts"] = own + [each for each in mounts if each["mountPath"] not in taken]
    volume = {"name": HOME_VOLUME, "emptyDir": {}}
    spec["volumes"] = merge(spec.get("volumes") or [], [volume], "volumes")


def add_metrics_helper(
    spec: Json, container: Json, request: AttemptRequest, settings: Settings
) -> None:
    """Add a drain helper to a resource's pod, to read the metrics file that `container` writes."""
    folders = ["outputs", "scratch"]
    container["volumeMounts"] = [*(container.get("volumeMounts") or ()), *_metrics_mount(request)]
    spec["volumes"] = [
        *(spec.get("volumes") or ()),
        *({"name": f"refloat-{n}", "emptyDir": {}} for n in folders),
    ]
    helper = _helper_container(folders, settings, direct=False)
    spec["containers"].append(helper | {"name": DRAIN, "command": list(RELEASED_DRAIN)})


def _metrics_mount(request: AttemptRequest) -> list[Json]:
    """The mount that lets the helper read a metrics file whose path is absolute."""
    mount = mount_point(request.collector)
    return (
        [{"name": "refloat-outputs", "mountPath": mount, "subPath": METRICS_FOLDER}]
        if mount
        else []
    )


def _main_container(task: Task, launch: Launch, settings: Settings, folders: list[str]) -> Json:
    env: list[Json] = []
    for name, secret in launch.secrets.items():
        source = {
            "name": secret,
            "key": task.secrets[name].key,
            "optional": task.secrets[name].optional,
        }
        env.append({"name": name, "valueFrom": {"secretKeyRef": source}})
    variables = launch.env | {"REFLOAT_FAILURE": FAILURE_FILE}
    env += ({"name": name, "value": escape(value)} for name, value in variables.items())
    needs = launch.requirements
    main = {
        "name": MAIN,
        "image": needs.image,
        "imagePullPolicy": settings.image_pull_policy,
        "command": [*map(escape, (task.setup.wrapper if task.setup else []) + launch.command)],
        "args": [*map(escape, launch.args)],
        "env": env,
        "workingDir": f"{ROOT}/work" if task.has_files else None,
        "resources": {"requests": needs.requests, "limits": needs.limits},
        "volumeMounts": _mounts(folders),
    }
    # The task sees its outputs at a path of this attempt's own. In a worker, that is a link.
    if launch.outputs != "outputs" and "at" not in folders:
        main["volumeMounts"] = [
            *_mounts(folders),
            {"name": "refloat-outputs", "mountPath": f"{ROOT}/{launch.outputs}"},
        ]
    return {key: value for key, value in main.items() if value}


def _helper_container(folders: list[str], settings: Settings, direct: bool) -> Json:
    """The fields that the helpers share. `helpers` adjusts their sizes, and gives them a user."""
    limits = {"cpu": "1", "memory": "512Mi" if direct else "128Mi"}
    secrets = [settings.direct_secret] if direct and settings.direct_secret else []
    return {
        "image": settings.direct_image if direct else settings.helper_image,
        "imagePullPolicy": "IfNotPresent",
        "envFrom": [{"secretRef": {"name": name}} for name in secrets],
        "resources": {"requests": {"cpu": "10m", "memory": "16Mi"}, "limits": limits},
        "volumeMounts": _mounts(folders),
    }


def _mounts(folders: list[str]) -> list[Json]:
    return [{"name": f"refloat-{name}", "mountPath": f"{ROOT}/{name}"} for name in folders]


def escape(text: str) -> str:
    """Escape text for a container's command or environment, and insert references to variables.

    Kubernetes reads `$(NAME)` as a variable and `$$` as `$`.
    """
    return expand(text.replace("$", "$$"), lambda name: f"$({name})")
