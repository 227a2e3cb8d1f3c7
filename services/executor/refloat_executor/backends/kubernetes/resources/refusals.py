"""Recognises an operator's report that the API server has refused what it tried to create.

No two operators report that alike, but all of them quote the server. The quotation becomes the
facts of a refused create, so that the rules judge it as they would for a task's own pod.
"""

import re
from datetime import datetime, timedelta
from typing import Final

from refloat.common.model import Json
from refloat.plan.manifests import at
from refloat.protocol.events import Facts
from refloat_executor.failures import facts

REPEATED_WITHIN: Final = timedelta(minutes=30)
"""An operator that still wants a pod asks again this soon, even at its longest backoff."""
_STATUSES: Final = {
    r'\S+ "[^"]*" is invalid': 422,
    r'\S+ "[^"]*" is forbidden': 403,
    r'admission webhook "[^"]*" denied the request': 400,
    r"(Internal error occurred: )?failed calling webhook": 500,
}
"""How each refusal begins, and the HTTP status that it had. The operators leave the status out."""
_INVALID: Final = ("FailedValidation", "ValidationError")
"""How the reason ends with which Kubeflow's operators reject a job, and then ignore it."""


def quoted_refusal(text: str) -> Facts | None:
    for pattern, status in _STATUSES.items():
        if found := re.search(f"{pattern}.*", text):
            return facts("create", "FailedCreate", found[0], http_status=status)
    return None


def refusal_in(event: Json) -> Facts | None:
    """The facts of the refusal that a Kubernetes event reports, if it reports one."""
    reason, message = event.get("reason", ""), event.get("message", "")
    if event["involvedObject"].get("kind") == "Pod":
        return None
    if reason.endswith(_INVALID):
        return facts("start", "ResourceInvalid", message)
    if reason == "FailedCreate":  # Kubernetes' own controllers use this for nothing else.
        return quoted_refusal(message) or facts("create", reason, message, http_status=500)
    # Other events may repeat what the user's code said, as Argo's do for each step that fails.
    return quoted_refusal(message) if re.search("Creat|Reconcil", reason) else None


def refused_pod(event: Json) -> str | None:
    """The start of the refused pod's name, "" if it is not given, or None if no pod was refused."""
    if named := re.search(r'\b(?:pods|Pod) "([^"]*)"', event.get("message", "")):
        return named[1]
    reason = event.get("reason", "")
    return "" if reason == "FailedCreate" or "Pod" in reason else None


def last_seen(event: Json) -> datetime:
    stamps = ("series.lastObservedTime", "lastTimestamp", "eventTime", "metadata.creationTimestamp")
    return datetime.fromisoformat(next(filter(None, (at(event, each) for each in stamps))))
