"""Writes the source of a workflow, a launch plan or a task, which the compiler then reads."""

from __future__ import annotations

import json
import os
from typing import Any

import flytekit
from flytekit import FlyteContextManager, LaunchPlan
from flytekit.core.context_manager import FlyteEntities
from flytekit.core.interface import transform_inputs_to_parameters
from flytekit.core.workflow import ImperativeWorkflow, WorkflowBase

from refloat.steps.errors import Mistake
from refloat.steps.flyte import kinds, tasks
from refloat.steps.flyte.containers import default_image
from refloat.steps.flyte.graphs import GraphWriter
from refloat.steps.flyte.literals import Codec
from refloat.steps.flyte.places import Place, place_of
from refloat.steps.plain import is_artifact

_WITHOUT_EFFECT = {
    "notifications": "Use `notify` in the operator's file",
    "labels": "Use --label, or a task's pod template",
    "annotations": "Use a task's pod template",
    "raw_output_data_config": "Outputs go to Refloat's store",
    "security_context": "Name the service account in a task's pod template",
    "overwrite_cache": "Use --no-cache",
}
_RATE_UNITS = {0: 60, 1: 3600, 2: 86400}


class Source:
    """Gathers the graphs and the tasks of one source. Files are named relative to `folder`."""

    def __init__(self, codec: Codec, folder: str) -> None:
        self.files: dict[str, Any] = {}
        """The artifacts among its constants. Text cannot hold those, so each is a parameter."""
        self._codec, self._folder = codec, folder
        self._graphs: dict[str, Any] = {}
        self._graph_names: dict[tuple[int, bool], str] = {}
        self._tasks: dict[str, str] = {}
        """Each task's key, by its description as JSON."""
        self._notes: dict[str, Any] = {}
        self._quantities: dict[tuple[str, str, Place], str] = {}

    def write(self, entity: Any) -> str:
        """The source of what a user runs."""
        tasks.check_can_run(entity, place_of(entity))
        target, more = entity, dict[str, Any]()
        if isinstance(entity, LaunchPlan):
            self.check_launch_plan(entity, is_main=True)
            target, parameters = entity.workflow, entity.parameters.parameters
            more = {"fixed": self.fixed_inputs(entity), "schedule": _schedule(entity)}
            more["parallelism"] = entity.max_parallelism or None
        else:
            context = FlyteContextManager.current_context()
            parameters = transform_inputs_to_parameters(context, entity.python_interface).parameters
        params = {name: self._param(each) for name, each in parameters.items()}
        main = self.graph(target if isinstance(target, WorkflowBase) else _around(target), False)
        return self._text(entity, main, params=params, **more)

    def write_dynamic(self, workflow: Any, *, interruptible: bool) -> str:
        """The source of a dynamic workflow, which has been compiled with its inputs."""
        return self._text(workflow, self.graph(workflow, interruptible), params={})

    def _text(self, entity: Any, main: str, **more: Any) -> str:
        described = {key: json.loads(text) for text, key in self._tasks.items()}
        if any(each.get("dynamic") for each in described.values()):
            for task in filter(tasks.is_supported, FlyteEntities.entities):
                self._add_quantities(task, None)
        quantities = [
            {"path": path, "resource": resource, "amount": amount, "place": self.place(place)}
            for (resource, amount, place), path in self._quantities.items()
        ]
        return json.dumps(
            {
                "flytekit": flytekit.__version__,
                "name": tasks.short_name(entity),
                "place": self.place(place_of(entity)),
                "default_image": default_image(),
                "main": main,
                **more,
                "constants": list(self.files),
                "graphs": self._graphs,
                "tasks": described,
                "quantities": quantities,
                "notes": [{"message": text, "place": at} for text, at in self._notes.items()],
            }
        )

    @property
    def calls(self) -> list[str]:
        return sorted({call for text in self._tasks if (call := json.loads(text).get("call"))})

    def graph(self, workflow: Any, interruptible: bool) -> str:
        tasks.check_can_run(workflow, place_of(workflow))
        interruptible = interruptible or bool(workflow.workflow_metadata_defaults.interruptible)
        if (key := (id(workflow), interruptible)) not in self._graph_names:
            name = self._graph_names[key] = f"{tasks.short_name(workflow)}-{len(self._graph_names)}"
            writer = GraphWriter(self, workflow.interface.inputs, interruptible)
            self._graphs[name] = writer.workflow(workflow)
        return self._graph_names[key]

    def task(self, task: Any, node: Any, metadata: Any, interruptible: bool | None) -> str:
        place = place_of(task) if place_of(task)[0] else place_of(node)
        described = tasks.describe_task(task, node, metadata, lambda text: self.note(place, text))
        text = json.dumps(described | {"interruptible": interruptible, "place": self.place(place)})
        if text not in self._tasks:
            self._tasks[text] = f"{described['name']}-{len(self._tasks)}"
            self._add_quantities(task, node)
        return self._tasks[text]

    def _add_quantities(self, task: Any, node: Any) -> None:
        for path, resource, amount, place in tasks.quantities_of(task, node):
            self._quantities.setdefault((resource, amount, place), path)

    def constant(self, literal: Any, declared: Any) -> dict[str, Any]:
        return self._bound(self._codec.to_json(literal, declared and kinds.describe(declared)))

    def _bound(self, value: Any) -> dict[str, Any]:
        if is_artifact(value):
            self.files[name := f"_constant_{len(self.files) + 1}"] = value
            return {"param": name}
        if isinstance(value, list):
            items = [self._bound(each) for each in value]
            return {"value": value} if all("value" in each for each in items) else {"items": items}
        if isinstance(value, dict):
            entries = {key: self._bound(each) for key, each in value.items()}
            if not all("value" in each for each in entries.values()):
                return {"entries": entries}
        return {"value": value}

    def _param(self, parameter: Any) -> dict[str, Any]:
        declared, default = parameter.var.type, parameter.default
        described = {"type": kinds.describe_given(declared)}
        return described | ({"default": self.constant(default, declared)} if default else {})

    def fixed_inputs(self, plan: Any) -> dict[str, Any]:
        declared, fixed = plan.workflow.interface.inputs, plan.fixed_inputs.literals
        return {name: self.constant(each, declared[name].type) for name, each in fixed.items()}

    def check_launch_plan(self, plan: Any, *, is_main: bool) -> None:
        unused = {name: fix for name, fix in _WITHOUT_EFFECT.items() if getattr(plan, name, None)}
        if not is_main and plan.max_parallelism:
            unused["max_parallelism"] = "It counts only for the launch plan that is run"
        if getattr(plan, "concurrency", None) and not (is_main and _schedule(plan)):
            unused["concurrency"] = "It counts only for the runs of a schedule"
        for name, fix in unused.items():
            self.note(place_of(plan), f"A launch plan's `{name}` has no effect. {fix}")

    def note(self, place: Place, message: str) -> None:
        self._notes.setdefault(message, self.place(place))

    def place(self, place: Place) -> Place:
        return place[0] and os.path.relpath(place[0], self._folder), place[1]


def _around(task: Any) -> Any:
    """A workflow that only runs this task."""
    workflow = ImperativeWorkflow(task.name)
    types = task.python_interface.inputs
    node = workflow.add_entity(
        task, **{name: workflow.add_workflow_input(name, each) for name, each in types.items()}
    )
    node.refloat_place = place_of(task)
    for name in task.python_interface.outputs:
        workflow.add_workflow_output(name, node.outputs[name])
    return workflow


def _schedule(plan: Any) -> dict[str, Any] | None:
    schedule, place = (
        plan.schedule or getattr(plan.trigger, "_schedule", plan.trigger),
        place_of(plan),
    )
    if schedule is None:
        return None
    described = {"time_param": getattr(schedule, "kickoff_time_input_arg", None)}
    described["at_once"] = getattr(getattr(plan, "concurrency", None), "max_concurrency", None)
    if rate := getattr(schedule, "rate", None):
        return described | {"every": rate.value * _RATE_UNITS[rate.unit]}
    cron = getattr(schedule, "cron_schedule", None)
    if cron is None or cron.offset:
        fix = "Use FixedRate, or CronSchedule with `schedule` and no `offset`."
        raise Mistake(f"{plan.name} has a trigger that Refloat cannot follow", fix, place)
    return described | {"cron": cron.schedule}
