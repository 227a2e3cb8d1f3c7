"""Recognises two kinds of text that stand for a value, besides KFP's `{{$…}}` placeholders.

The SDK leaves a `{{channel:…}}` marker where it cannot pass an f-string's value, as in an
environment variable. And since KFP runs on Argo, a pipeline can use Argo's variables, such as
`{{workflow.uid}}`. Each marker is read as the placeholder that means the same.
"""

import re
from typing import Final

from refloat.common.problems import Invalid, quote
from refloat.documents.fields import Place
from refloat_compiler.frontends.common.fields import text

CHANNEL: Final = "pipelinechannel--"
"""The SDK's prefix for a value that it passes into a nested DAG. The type that it declares for such
a value may be wrong."""
ARGO_VARIABLE: Final = r"\{\{ *(?P<variable>workflow\.[\w./-]+|pod\.name) *\}\}"
MARKER: Final = (
    r"\{\{channel:task=(?P<task>[\w -]*);name=(?P<name>[\w -]+);type=[^;]{0,200};\}\}"
    rf"|{ARGO_VARIABLE}"
)
_FROM_ARGO: Final = {
    "workflow.uid": ".pipeline_job_uuid",
    "workflow.name": ".pipeline_job_resource_name",
    "workflow.creationTimestamp": ".pipeline_job_create_time_utc",
    "workflow.creationTimestamp.RFC3339": ".pipeline_job_create_time_utc",
}
_FILLED_OR_UNUSED: Final = re.compile(
    r"\.container\.(image|(command|args)\[\d+\]|env\[\d+\]\.value|resources\..*)$"
    r"|\.(importer|runtimeValue|defaultValue|podMetadata|taskInfo)\b|\.items\.raw$|^pipelineInfo"
    r"|\.description$|\.initContainers\[\d+\]\.(image|(command|args)\[\d+\]|env\[\d+\]\.value)$"
    r"|(AsEnv|AsVolume|Mounts?(?<!volumeMounts)|Volume|PullSecret)\[\d+\]"
    r"\.(mountPath|subPath|secretName|configMapName|constant)$"
)
"""The paths of the fields in which a marker is filled in, or has no effect on the run."""


def as_placeholder(marker: re.Match[str]) -> str:
    """The inside of the `{{$…}}` that means the same."""
    if (variable := marker["variable"]) is None:
        name = "-".join(filter(None, (marker["task"], marker["name"])))
        return f".inputs.parameters['{CHANNEL}{name}']"
    if variable not in _FROM_ARGO:
        fix = "Pass the value as a parameter, or use kubernetes.use_field_path_as_env."
        raise Invalid(f"Argo's variable {quote(marker[0])} has no value here", fix)
    return _FROM_ARGO[variable]


def refuse_unfilled(place: Place) -> None:
    """Report each marker in a field that takes only plain text, where it would never be filled."""
    if place.is_mapping or place.is_list:
        for inner in place.items() if place.is_list else place.entries().values():
            refuse_unfilled(inner)
        written = " ".join(place.entries()) if place.is_mapping else ""
    else:
        written = text(place)
    if (found := re.search(MARKER, written)) and not _FILLED_OR_UNUSED.search(place.path):
        value = quote(found["name"] or found["variable"])
        place.problem(f"the value of {value} cannot be put in this field", "Write plain text here.")
