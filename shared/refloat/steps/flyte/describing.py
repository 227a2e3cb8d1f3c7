"""Finds what is to be run in a module that uses flytekit, and describes it for the client."""

from __future__ import annotations

import inspect
import os
import sys
from types import CodeType
from typing import Any

from flytekit import FlyteContextManager, LaunchPlan
from flytekit.core.base_task import Task
from flytekit.core.workflow import WorkflowBase

from refloat.steps.errors import Mistake, suggest
from refloat.steps.flyte.literals import Codec
from refloat.steps.flyte.places import place_of
from refloat.steps.flyte.sources import Source
from refloat.steps.plain import artifact

_KINDS = (WorkflowBase, LaunchPlan, Task)


def describe(variables: dict[str, Any], default: object, request: dict[str, Any]) -> Any:
    """The answer has the shape of that for Python steps. It is None if the module has nothing."""
    found = {name: each for name, each in variables.items() if isinstance(each, _KINDS)}
    found = {each.name: each for each in LaunchPlan.CACHE.values()} | found
    if not found:
        return None
    entity = _choose(found, default, request)
    raw = FlyteContextManager.current_context().file_access.raw_output_prefix
    # Its metadata makes the client send a copy, as flytekit's own file is temporary.
    codec = Codec(raw, lambda path: artifact(os.path.abspath(path), {"constant": True}))
    source = Source(codec, os.path.dirname(request["file"]))
    text = source.write(entity)
    return {
        "source": text,
        "given": source.files,
        "names": source.calls,
        "is_flyte": True,
        "modules": {},
        "changed": [],
        "main": "__main__",
        "path": [os.path.abspath(each) for each in sys.path],
        "version": "{}.{}".format(*sys.version_info),
    }


def _choose(found: dict[str, Any], default: object, request: dict[str, Any]) -> Any:
    """Without a name, it is the one workflow that no other calls."""
    file = request["file"]
    if name := request["name"]:
        if name not in found:
            fix = suggest(name, found, "workflows, launch plans and tasks")
            raise Mistake(f"there is no workflow {name!r}", fix, (file, 0))
        return found[name]
    if isinstance(default, _KINDS):
        return default
    own = {name: each for name, each in found.items() if place_of(each)[0] == file} or found
    own = {name: each for each, name in {each: name for name, each in own.items()}.items()}
    workflows = {name: each for name, each in own.items() if isinstance(each, WorkflowBase)}
    used = [found.get(name) for each in found.values() for name in _names_in(each)]
    used += (each.workflow for each in used if isinstance(each, LaunchPlan))
    top = {name: each for name, each in (workflows or own).items() if each not in used}
    plans = [each for each in own.values() if isinstance(each, LaunchPlan) and each not in used]
    # A deploy of the workflow alone would leave out the schedule in silence.
    if len(top) == 1 and not any(each.schedule or each.trigger for each in plans):
        return next(iter(top.values()))
    names = [*(top or own), *(name for name, each in own.items() if each in plans)]
    fix = f"Choose one, as {os.path.basename(file)}:{names[-1]}"
    raise Mistake(
        f"there are several things to run: {', '.join(dict.fromkeys(names))}", fix, (file, 0)
    )


def _names_in(entity: Any) -> set[str]:
    """The names that a workflow's function uses, apart from its own."""
    function = getattr(entity, "_workflow_function", None) or getattr(entity, "task_function", None)
    code = getattr(inspect.unwrap(function), "__code__", None) if function else None
    codes, names = [code] if code else [], set()
    for each in codes:
        names |= set(each.co_names) - {codes[0].co_name}
        codes += (inner for inner in each.co_consts if isinstance(inner, CodeType))
    handler = getattr(entity, "on_failure", None)
    return names | ({handler.name.rpartition(".")[2]} if handler else set())
