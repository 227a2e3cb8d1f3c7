"""Pods and replies in the shape that Kubernetes gives them, reduced to the fields that matter."""

from refloat_executor.backends.kubernetes.pods.status import read_pod
from refloat_executor.failures import facts

BEGAN, ENDED = "2030-01-01T00:00:00Z", "2030-01-01T00:01:00Z"


def pod(main=None, phase="Pending", init=None, conditions=(), deleted=False, **status):
    """Returns a pod. `main` is the state of its container, and `init` that of each init container."""
    limits = {"memory": "1Gi", "ephemeral-storage": "1Gi"}
    spec = {
        "restartPolicy": "Never",
        "nodeName": "host-1",
        "containers": [{"name": "main", "resources": {"limits": limits}}],
    }
    status |= {"phase": phase, "conditions": list(conditions)}
    if main:
        status["containerStatuses"] = [{"name": "main", "state": main}]
    if init:
        spec["initContainers"] = [
            {"name": name, "resources": {"limits": {"memory": "64Mi"}}} for name in init
        ]
        status["initContainerStatuses"] = [
            {"name": name, "state": state} for name, state in init.items()
        ]
    metadata = {"uid": "u"} | (
        {"deletionTimestamp": ENDED, "deletionGracePeriodSeconds": 0} if deleted else {}
    )
    return {"metadata": metadata, "spec": spec, "status": status}


def waiting(reason, message=""):
    return {"waiting": {"reason": reason, "message": message}}


def exited(code, reason="Error", message=""):
    began = "1970-01-01T00:00:00Z" if reason == "StartError" else BEGAN
    return {
        "terminated": {
            "exitCode": code,
            "reason": reason,
            "message": message,
            "startedAt": began,
            "finishedAt": ENDED,
        }
    }


def condition(kind, status, reason="", message=""):
    return {
        "type": kind,
        "status": status,
        "reason": reason,
        "message": message,
        "lastTransitionTime": ENDED,
    }


def disruption(reason):
    return [condition("DisruptionTarget", "True", reason)]


def event(reason, message, kind="Pod"):
    return {
        "involvedObject": {"kind": kind, "uid": "u" if kind == "Pod" else "c"},
        "reason": reason,
        "message": message,
    }


def pod_facts(*args, events=(), **options):
    """Returns the facts that the executor would report of such a pod, or None."""
    view = read_pod(pod(*args, **options), events=events)
    return view.failure or view.trouble or (view.disruption if view.may_be_cut_short else None)


def failed(*args, **options):
    """Returns the facts that the executor would report of such a pod in the phase Failed."""
    return pod_facts(*args, phase="Failed", **options)


def reply(status, message, reason=""):
    """Returns the facts of the API server's refusal to create an object."""
    return facts("create", reason, message, http_status=status)
