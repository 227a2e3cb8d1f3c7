"""The pod of an attempt.

The user's command is never rewritten, and the image needs no shell. Files pass through emptyDirs:
the `fill` helper holds back `main` until the executor has streamed the inputs in, and the `drain`
helper keeps the pod up until it has streamed the outputs out.
"""

from typing import Final

from refloat.messages import AttemptRequest
from refloat.model import Json
from refloat.names import attempt_names
from refloat.requirements import Requirements
from refloat.settings import Settings
from refloat_executor.render import Launch

ROOT: Final = "/refloat"
MAIN: Final = "main"
FILL: Final = "refloat-fill"
DRAIN: Final = "refloat-drain"
FILLED: Final = f"{ROOT}/inputs/.filled"
SELECTOR: Final = "app.kubernetes.io/managed-by=refloat"
_SCRIPT: Final = "refloat/script"
_HELPER_RESOURCES: Final = {
    "requests": {"cpu": "10m", "memory": "16Mi"},
    "limits": {"cpu": "1", "memory": "128Mi"},
}


def pod_manifest(request: AttemptRequest, launch: Launch, settings: Settings) -> Json:
    task, needs = request.task, launch.requirements
    filled = ["inputs", *(["work"] if task.files else [])] if task.files or launch.inputs else []
    drained = ["outputs"] if task.outputs else []
    folders = [*filled, "outputs"]
    volumes: list[Json] = [{"name": f"refloat-{name}", "emptyDir": {}} for name in folders]
    annotations = {
        "refloat/run-id": request.run_id,
        "refloat/node-id": request.node_id,
        "kubectl.kubernetes.io/default-container": MAIN,
    }
    if task.script is not None and not task.files:
        # The downward API makes a file of an annotation, so a script needs no helper.
        annotations[_SCRIPT] = task.script
        item = {"path": "run", "fieldRef": {"fieldPath": f"metadata.annotations['{_SCRIPT}']"}}
        volumes.append({"name": "refloat-script", "downwardAPI": {"items": [item]}})
        folders.append("script")

    env: list[Json] = [{"name": n, "value": _literal(value)} for n, value in launch.env.items()]
    env += (
        {"name": name, "valueFrom": {"secretKeyRef": {"name": secret.name, "key": secret.key}}}
        for name, secret in task.secrets.items()
    )
    main = {
        "name": MAIN,
        "image": needs.image,
        "imagePullPolicy": settings.image_pull_policy,
        "command": [*map(_literal, (task.setup.wrapper if task.setup else []) + launch.command)],
        "args": [*map(_literal, launch.args)],
        "env": env,
        "workingDir": f"{ROOT}/work" if task.files else None,
        "resources": {"requests": needs.requests, "limits": needs.limits},
        "volumeMounts": _mounts(folders),
    }
    fill = _helper(FILL, f"until [ -e {FILLED} ]; do sleep 0.05; done", filled, needs, settings)
    drain = _helper(DRAIN, "sleep 2147483647 & wait", drained, needs, settings)
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "name": attempt_names(request).label,
            "labels": {
                "app.kubernetes.io/managed-by": "refloat",
                "refloat/run-uid": request.run_uid,
            },
            "annotations": annotations,
        },
        "spec": {
            "restartPolicy": "Never",
            "enableServiceLinks": False,
            "initContainers": [fill] if filled else [],
            "containers": [{k: v for k, v in main.items() if v}, *([drain] if drained else [])],
            "volumes": volumes,
        },
    }


def _helper(
    name: str, script: str, folders: list[str], needs: Requirements, settings: Settings
) -> Json:
    # It states what `main` states and no more: enough for a quota that demands it, and no burden
    # on one that does not.
    stated = {"requests": needs.requests | needs.limits, "limits": needs.limits}
    return {
        "name": name,
        "image": settings.helper_image,
        "imagePullPolicy": "IfNotPresent",
        "command": ["sh", "-c", f"trap 'exit 143' TERM; {script}"],
        "resources": {
            side: {resource: amount for resource, amount in own.items() if resource in stated[side]}
            for side, own in _HELPER_RESOURCES.items()
        },
        "volumeMounts": _mounts(folders),
    }


def _mounts(folders: list[str]) -> list[Json]:
    return [{"name": f"refloat-{name}", "mountPath": f"{ROOT}/{name}"} for name in folders]


def _literal(text: str) -> str:
    """Kubernetes reads `$(NAME)` as a variable and `$$` as `$`."""
    return text.replace("$", "$$")
