"""The JSON Schema of the native format, for editors.

The compiler does not use the schema, and checks more than a schema can. `scripts/generate` writes
it to a file.
"""

from typing import Final

from refloat.common.model import Json
from refloat.config import notify_rules, retry_rules
from refloat.config.task_settings import RESOURCES, SETTINGS
from refloat_compiler.frontends.native import study, triggers
from refloat_compiler.frontends.native.container import TYPES
from refloat_compiler.frontends.native.fields import BODIES, PIPELINE, TASK

_SCALAR: Final = {"type": ["string", "number", "boolean"]}
_NUMBER: Final = {"type": ["number", "string"]}
_SWITCH: Final = {"type": ["boolean", "string"]}
_ANY: Final[Json] = {}
_TEXT: Final = {"type": "string"}


def _object(properties: dict[str, Json], **more: Json) -> Json:
    return {"type": "object", "properties": properties, "additionalProperties": False, **more}


def _map_of(value: Json) -> Json:
    return {"type": "object", "additionalProperties": value}


def _one_or_more(item: Json) -> Json:
    return {"anyOf": [item, {"type": "array", "items": item}]}


_TASKS: Final = _map_of({"$ref": "#/$defs/task"})
_GROWTH: Final = _object({"factor": _NUMBER, "max": _NUMBER}, required=["max"])
_RULE: Final = _object(
    dict.fromkeys(retry_rules.FIELDS, _SCALAR)
    | {
        "verdict": {"enum": retry_rules.VERDICTS},
        "exit_codes": _one_or_more(_NUMBER),
        "reasons": _one_or_more(_TEXT),
    },
    required=["verdict"],
)
_RETRY: Final = _object(
    dict.fromkeys(("limit", "system_limit", "backoff", "factor", "max_backoff", "jitter"), _NUMBER)
    | {"rules": {"type": "array", "items": _RULE}, "memory": _GROWTH, "disk": _GROWTH}
)
_FIELDS: Final[dict[str, tuple[str, Json]]] = {
    "version": ("The format's version.", {"enum": [1, "1"]}),
    "name": ("A name for people.", _SCALAR),
    "description": ("Words for people.", _SCALAR),
    "params": (
        "For a pipeline, each one's default or {type, default}. For a task, its values.",
        {"type": ["object", "string"]},
    ),
    "files": ("Paths, globs and !exclusions, copied into the working folder.", _one_or_more(_TEXT)),
    "tasks": ("Tasks by name.", _TASKS),
    "finally": ("Tasks that run last, whatever became of the others.", _TASKS),
    "outputs": (
        f"For a command, types: {', '.join(TYPES)} or [path]. Otherwise expressions.",
        _map_of({}),
    ),
    "deadline": ("How long the whole run may take.", _NUMBER),
    "parallelism": ("How many run at once.", _NUMBER),
    "command": (
        "The program and its arguments.",
        {"type": "array", "items": _SCALAR, "minItems": 1},
    ),
    "script": ("Run by sh -e, or by its #! line.", _SCALAR),
    "call": ("A Python function of the codebase, as module:name.", _TEXT),
    "with": ("The function's arguments.", _map_of({})),
    "packages": ("For Python steps: requirements, or files of them.", _one_or_more(_TEXT)),
    "pipeline_from": ("An expression that gives a pipeline's text, in any format.", _TEXT),
    "resource": (
        "Any Kubernetes manifest.",
        {"type": "object", "required": ["apiVersion", "kind"]},
    ),
    "pipeline": ("Another pipeline's file, in any format.", _TEXT),
    "success": ("CEL over the resource: when it has succeeded.", _SWITCH),
    "failure": ("CEL over the resource: when it has failed.", _SWITCH),
    "after": ("Tasks that must end well first.", _one_or_more(_SCALAR)),
    "when": ("A condition. In a loop it is evaluated for each item.", _SWITCH),
    "for_each": (
        "A list, or {zip: [lists]}. `item` and `index` are in scope.",
        {"anyOf": [{"type": ["array", "string"]}, _object({"zip": {"type": "array"}})]},
    ),
    "search": (
        "Trials whose points the tuner proposes. `item` is the point.",
        _object(dict.fromkeys(study.FIELDS, _ANY) | {"space": _map_of(_ANY)}, required=["space"]),
    ),
    "allow_failure": ("Its failure stops nothing, and does not fail the run.", _SWITCH),
    "fail_fast": ("The first failure inside it cancels the rest.", _SWITCH),
    "min_successes": ("How many of a loop's items must succeed, such as 8 or 80%.", _NUMBER),
    "image": ("The container's image.", _TEXT),
    "env": (
        "Variables.",
        _map_of(
            {
                "anyOf": [
                    _SCALAR,
                    _object({"secret": _SCALAR, "key": _SCALAR}, required=["secret", "key"]),
                ]
            }
        ),
    ),
    "resources": (
        "Kubernetes quantities.",
        _object(dict.fromkeys(RESOURCES, _NUMBER), patternProperties={"/": _NUMBER}),
    ),
    "pod": ("A strategic merge on the pod, whose container is `main`.", {"type": "object"}),
    "checkpoint": ("Gives $REFLOAT_CHECKPOINT.", {"anyOf": [_SWITCH, _object({"every": _NUMBER})]}),
    "reuse": (
        "Its attempts run in warm workers.",
        {"anyOf": [_SWITCH, _object({"idle": _NUMBER, "workers": _NUMBER})]},
    ),
    "retry": ("A number of retries, or a policy.", {"anyOf": [_NUMBER, _RETRY]}),
    "timeout": ("For each attempt, from when its process starts.", _NUMBER),
    "interruptible": ("It may run on spot capacity.", _SWITCH),
    "pool": (
        "A pool of the operator's file, of which each attempt holds units.",
        {"anyOf": [_TEXT, _object({"name": _TEXT, "units": _NUMBER}, required=["name"])]},
    ),
    "approval": (
        "Waits for a person. Its outputs are the `inputs`, and `by`.",
        {
            "anyOf": [
                _TEXT,
                _object({"message": _SCALAR, "inputs": _map_of(_ANY), "approvers": _ANY}),
            ]
        },
    ),
    "sleep": ("How long to wait.", _NUMBER),
    "triggers": (
        "What starts a run, once the pipeline is deployed.",
        {"type": "array", "items": _object(dict.fromkeys(triggers.FIELDS, _ANY))},
    ),
    "notify": (
        "Who is told of its runs, once the pipeline is deployed.",
        {"type": "array", "items": _object(dict.fromkeys(notify_rules.FIELDS, _ANY))},
    ),
    "labels": ("The run's labels. Their expressions are evaluated when it ends.", _map_of(_SCALAR)),
    "previous": (
        "Earlier runs of this pipeline, each the latest that has some labels.",
        _map_of(_object({"labels": _map_of(_SCALAR)})),
    ),
    "cache": ("Use an earlier run's result if the task computes the same.", _SWITCH),
}


def json_schema() -> Json:
    def properties(names: tuple[str, ...]) -> dict[str, Json]:
        return {name: {"description": _FIELDS[name][0], **_FIELDS[name][1]} for name in names}

    top = properties(tuple(name for name in PIPELINE if name != "defaults"))
    top["defaults"] = {"description": "Settings for every task.", **_object(properties(SETTINGS))}
    task = _object(properties(TASK), oneOf=[{"required": [body]} for body in BODIES])
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "A Refloat pipeline",
        **_object(top, required=["tasks"], patternProperties={"^x-": {}}),
        "$defs": {"task": task},
    }
