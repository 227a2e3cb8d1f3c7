"""The fields of the native format, and the fixes to suggest for common wrong ones."""

from typing import Final

from refloat.config.task_settings import CONTAINER_SETTINGS, SETTINGS
from refloat.documents.fields import Place

PIPELINE: Final = (
    "version", "name", "description", "params", "files", "defaults", "tasks", "finally", "outputs",
    "deadline", "parallelism", "fail_fast", "triggers", "notify", "labels", "previous",
)  # fmt: skip
NOT_IN_PIPELINE: Final = {
    **dict.fromkeys(("steps", "jobs"), "Did you mean 'tasks'?"),
    **dict.fromkeys(("schedule", "cron", "on"), "Write triggers: [{cron: '0 2 * * *'}]."),
    **dict.fromkeys(SETTINGS, "Put it under `defaults`, or in a task."),
    "timeout": "For the whole run write `deadline`. For each attempt, put it under `defaults`.",
}

_FOR_ANY_BODY: Final = (
    "description",
    "after",
    "when",
    "for_each",
    "search",
    "parallelism",
    "allow_failure",
    "fail_fast",
    "min_successes",
)
_WITHOUT_PACKAGES: Final = tuple(name for name in SETTINGS if name != "packages")
_BY_BODY: Final = {
    "command": ("outputs", *_WITHOUT_PACKAGES),
    "script": ("outputs", *_WITHOUT_PACKAGES),
    "call": ("with", *SETTINGS),
    "resource": (
        "outputs",
        "success",
        "failure",
        "retry",
        "timeout",
        "interruptible",
        "cache",
        "pool",
    ),
    "tasks": ("outputs", "finally", "params", *SETTINGS),
    "pipeline": ("params", "retry", "timeout", "files", "pool"),
    "pipeline_from": ("params", "retry", "timeout", "files", "pool"),
    "approval": ("timeout",),
    "sleep": (),
}
"""For each field that says what a task runs, the other fields that go with it."""
BODIES: Final = tuple(_BY_BODY)
TASK: Final = tuple(
    dict.fromkeys((*BODIES, *_FOR_ANY_BODY, *(f for own in _BY_BODY.values() for f in own)))
)
_NOT_IN_TASK: Final = {
    "args": "Put the arguments in `command`.",
    "retries": "Write retry: {limit: 3}.",
    "if": "Did you mean 'when'?",
    "defaults": "Write the settings beside `tasks`. They apply to each task in it.",
    **dict.fromkeys(("depends", "depends_on", "dependencies", "needs"), "Did you mean 'after'?"),
    **dict.fromkeys(("cpu", "memory", "gpu"), "Put it under `resources`."),
    **dict.fromkeys(("loop", "withItems", "matrix"), "Did you mean 'for_each'?"),
}


def task_fields(place: Place) -> dict[str, Place]:
    """A task's fields. Those that do not go with its body are reported and left out."""
    fields = place.fields(TASK, _NOT_IN_TASK)
    body, *others = [key for key in BODIES if key in fields] or ["command"]
    # An unknown field may be a misspelt body, and has been reported already.
    if body not in fields and (
        place.is_null or (place.is_mapping and place.entries().keys() <= set(TASK))
    ):
        place.problem("the task has nothing to run", f"Give it one of {', '.join(BODIES)}.")
    for key in others:
        fields.pop(key).problem(f"a task has `{body}` or `{key}`, not both", "Remove one.")
    for key in [key for key in fields if key not in (body, *_FOR_ANY_BODY, *_BY_BODY[body])]:
        owners = " or ".join(f"`{other}`" for other, own in _BY_BODY.items() if key in own)
        fix = f"It goes with {owners}."
        if body == "resource" and key in CONTAINER_SETTINGS:
            fix = "Write it in the manifest's own fields."
        elif body == "call" and key == "outputs":
            fix = "Its one output is `result`, which is what the function returns."
        elif body.startswith("pipeline") and key != "success":
            fix = "That pipeline's own file says it."
        fields.pop(key).problem(f"a task with `{body}` has no `{key}`", fix)
    if {"for_each", "search"} <= fields.keys():
        fields.pop("for_each").problem(
            "a task has `search` or `for_each`, not both", "Put the search in a group."
        )
    if "search" in fields and body in ("approval", "sleep"):
        fields.pop("search").problem(f"a trial cannot be only a `{body}`", "Put it in a group.")
    if "parallelism" in fields and not fields.keys() & {"for_each", "search", "tasks"}:
        fields.pop("parallelism").problem("there is nothing here to run side by side", "Remove it.")
    if "fail_fast" in fields and not fields.keys() & {"for_each", "tasks"}:
        fields.pop("fail_fast").problem(
            "there is nothing here to stop", "Put it on a loop or a group."
        )
    if "min_successes" in fields and "for_each" not in fields:
        fields.pop("min_successes").problem(
            "there are no items to count", "It goes with `for_each`."
        )
    return fields
