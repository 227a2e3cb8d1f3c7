"""Writes a workflow's nodes and what connects them, from the objects that flytekit has built.

flytekit numbers its nodes, so that adding one would rename all later ones, and a resume could keep
none of them. Here a node is named after its function.
"""

from __future__ import annotations

import re
from collections import Counter
from typing import Any, Protocol

from flytekit import LaunchPlan
from flytekit.core.array_node import ArrayNode
from flytekit.core.array_node_map_task import ArrayNodeMapTask
from flytekit.core.condition import BranchNode
from flytekit.core.gate import Gate
from flytekit.core.promise import ComparisonExpression, Promise
from flytekit.core.workflow import WorkflowBase, WorkflowFailurePolicy
from flytekit.models.literals import Literal

from refloat.steps.errors import Mistake
from refloat.steps.flyte import kinds, tasks
from refloat.steps.flyte.literals import as_map
from refloat.steps.flyte.places import Place, place_of


class Source(Protocol):
    """What all the graphs of one source share. `sources.py` has it."""

    def graph(self, workflow: Any, interruptible: bool) -> str: ...
    def task(self, task: Any, node: Any, metadata: Any, interruptible: bool | None) -> str: ...
    def constant(self, literal: Any, declared: Any) -> dict[str, Any]: ...
    def fixed_inputs(self, plan: Any) -> dict[str, Any]: ...
    def check_launch_plan(self, plan: Any, *, is_main: bool) -> None: ...
    def note(self, place: Place, message: str) -> None: ...
    def place(self, place: Place) -> Place: ...


class GraphWriter:
    def __init__(self, source: Source, inputs: dict[str, Any], interruptible: bool) -> None:
        """`inputs` are the variables of the workflow's interface."""
        self._source, self._inputs, self._interruptible = source, inputs, interruptible
        self._names: dict[int, str] = {}
        self._uses = Counter[str]()
        self._nodes: list[dict[str, Any]] = []

    def workflow(self, workflow: Any) -> dict[str, Any]:
        for node in workflow.nodes:
            self._name_of(node)
        declared, policy = workflow.interface.outputs, workflow.workflow_metadata.on_failure
        graph = self._graph(
            {
                e.var: self._binding(e.binding, declared[e.var].type)
                for e in workflow.output_bindings
            }
        )
        graph["fails_at_once"] = policy == WorkflowFailurePolicy.FAIL_IMMEDIATELY
        if handler := workflow.failure_node:
            graph["on_failure"] = self._node(handler)
            graph["takes_error"] = "err" in handler.flyte_entity.interface.inputs
        return graph

    def _graph(self, outputs: dict[str, Any]) -> dict[str, Any]:
        return {"nodes": self._nodes, "outputs": outputs}

    def _name_of(self, node: Any) -> str:
        """A node that is not written yet is written here, which may be in a conditional's case."""
        if id(node) not in self._names:
            written = self._node(node)
            self._names[id(node)] = written["name"]
            self._nodes.append(written)
        return self._names[id(node)]

    def _node(self, node: Any) -> dict[str, Any]:
        entity, place = node.flyte_entity, place_of(node)
        tasks.check_can_run(target := _target(entity), place)
        if node._aliases:
            raise Mistake("`aliases` renames outputs", "Use the outputs' own names.", place)
        chosen = None if re.fullmatch(r"[df]*n\d+|efn0", node.id) else node.id
        stem = re.sub(r"[^A-Za-z0-9_]+", "_", chosen or tasks.short_name(target)).strip("_")[:50]
        stem = stem if stem[:1].isalpha() else f"node_{stem}"
        name = stem
        while self._uses[name]:
            self._uses[stem] += 1
            name = f"{stem}_{self._uses[stem]}"
        self._uses[name] += 1
        written: dict[str, Any] = {"name": name, "place": self._source.place(place)}
        written["after"] = [self._name_of(each) for each in node.upstream_nodes if each.id]
        if isinstance(entity, BranchNode):
            return written | {"cases": [self._case(each) for each in entity.refloat_cases]}
        declared = getattr(getattr(entity, "interface", None), "inputs", {})
        written["inputs"] = {
            each.var: self._binding(each.binding, getattr(declared.get(each.var), "type", None))
            for each in node.bindings
        }
        if isinstance(entity, Gate):
            return written | {"gate": _gate(entity, node)}
        if isinstance(entity, ArrayNode | ArrayNodeMapTask):
            fixed = target.fixed_inputs.literals if isinstance(target, LaunchPlan) else ()
            ratio = 1 if entity.min_success_ratio is None else entity.min_success_ratio
            written["map"] = {
                "over": [n for n in written["inputs"] if n not in (*entity.bound_inputs, *fixed)],
                "parallelism": entity.concurrency or None,
                "min_successes": entity.min_successes or float(ratio),
                "runs_all": bool(getattr(entity, "run_all_sub_nodes", False)),
            }
        return written | self._body(target, node, written["inputs"])

    def _body(self, target: Any, node: Any, inputs: dict[str, Any]) -> dict[str, Any]:
        metadata = getattr(node.flyte_entity, "sub_node_metadata", node.metadata)
        interruptible = metadata.interruptible
        if not isinstance(target, LaunchPlan | WorkflowBase):
            if target.task_type == "echo":
                return {"echoes": dict(zip(target.interface.outputs, target.interface.inputs))}  # noqa: B905
            is_on = self._interruptible or None if interruptible is None else interruptible
            return {"task": self._source.task(target, node, metadata, is_on)}
        if (
            metadata.timeout
            or metadata.cacheable
            or (metadata.retries and metadata.retries.retries)
        ):
            what = (
                "`timeout`, `retries` and `cache` have no effect on a workflow, only on its tasks"
            )
            self._source.note(place_of(node), what)
        if isinstance(target, LaunchPlan):
            self._source.check_launch_plan(target, is_main=False)
            for name, parameter in target.parameters.parameters.items():
                if name not in inputs and parameter.default:
                    inputs[name] = self._source.constant(parameter.default, parameter.var.type)
            inputs |= self._source.fixed_inputs(target)
        workflow = getattr(target, "workflow", target)
        return {"graph": self._source.graph(workflow, bool(interruptible or self._interruptible))}

    def _case(self, case: Any) -> dict[str, Any]:
        condition = None if case.expr is None else self._condition(case.expr)
        written: dict[str, Any] = {"condition": condition}
        if (result := case.output_promise) is None:
            return written | {"error": case.err or "Condition failed"}
        outer, self._nodes = self._nodes, []
        known = dict(self._names)
        if case.output_node is not None and case.output_node.id:
            self._name_of(case.output_node)
        promises = result if isinstance(result, tuple) else [result]
        outputs = {
            each.var: self._reference(each.ref) for each in promises if type(each) is Promise
        }
        written |= self._graph(outputs)
        self._nodes, self._names = outer, known
        return written

    def _condition(self, expression: Any) -> dict[str, Any]:
        is_comparison = isinstance(expression, ComparisonExpression)
        read = self._operand if is_comparison else self._condition
        sides = [read(expression.lhs), read(expression.rhs)]
        return {"operator": expression.op.value, "values" if is_comparison else "parts": sides}

    def _operand(self, operand: Any) -> dict[str, Any]:
        if isinstance(operand, Promise) and not operand.is_ready:
            return self._reference(operand.ref)
        return self._source.constant(operand.val if isinstance(operand, Promise) else operand, None)

    def _binding(self, binding: Any, declared: Any) -> dict[str, Any]:
        if binding.promise is not None:
            return self._with_type(binding.promise, declared)
        if binding.collection is not None:
            inner = _part_of(declared, "collection_type")
            return {"items": [self._binding(each, inner) for each in binding.collection.bindings]}
        if binding.map is None:
            return self._source.constant(Literal(scalar=binding.scalar), declared)
        inner = _part_of(declared, "map_value_type")
        entries = {key: self._binding(each, inner) for key, each in binding.map.bindings.items()}
        if as_map(entries) is entries:
            return {"entries": entries}
        pairs = [{"items": [{"value": key}, each]} for key, each in entries.items()]
        return {"entries": {"$items": {"items": pairs}}}

    def _with_type(self, reference: Any, declared: Any) -> dict[str, Any]:
        """In JSON a datetime looks like text. So a value that enters a union says what it is."""
        written, found = self._reference(reference), self._type_of(reference)
        if declared is None or found is None:
            return written
        made, wanted = kinds.describe(found), kinds.describe(declared)
        if (
            made["kind"] in kinds.PLAIN
            or kinds.is_ambiguous(made)
            or not kinds.is_ambiguous(wanted)
        ):
            return written
        return {"entries": {"$type": {"value": made}, "value": written}}

    def _type_of(self, reference: Any) -> Any:
        """None if it is not declared, as inside a dict without types."""
        entity = reference.node.flyte_entity
        if isinstance(entity, BranchNode):
            results = (case.output_promise for case in entity.refloat_cases)
            promises = (
                p for each in results for p in (each if isinstance(each, tuple) else [each])
            )
            same = (p for p in promises if type(p) is Promise and p.var == reference.var)
            found = next((self._type_of(p.ref) for p in same if not p.is_ready), None)
        elif isinstance(entity, Gate) and not entity.input_type:
            found = self._type_of(reference.node.bindings[0].binding.promise)
        else:
            variables = getattr(getattr(entity, "interface", None), "outputs", {})
            variable = (variables if reference.node.id else self._inputs).get(reference.var)
            found = getattr(entity, "literal_type", None) or (variable and variable.type)
        for key in reference.attr_path:
            inner = _part_of(found, "collection_type") or _part_of(found, "map_value_type")
            found = inner or kinds.members(found).get(key)
        return found

    def _reference(self, reference: Any) -> dict[str, Any]:
        path = {"path": list(reference.attr_path)} if reference.attr_path else {}
        if not reference.node.id:
            return {"param": reference.var, **path}
        return {"node": self._name_of(reference.node), "output": reference.var, **path}


def _target(entity: Any) -> Any:
    """What a node runs, which for a map task is what it maps."""
    if isinstance(entity, ArrayNodeMapTask):
        return entity.python_function_task
    return entity.target if isinstance(entity, ArrayNode) else entity


def _part_of(declared: Any, part: str) -> Any:
    options = declared.union_type.variants if declared and declared.union_type else [declared]
    return next(filter(None, (getattr(each, part, None) for each in options)), None)


def _gate(gate: Any, node: Any) -> dict[str, Any]:
    if gate.sleep_duration:
        return {"sleep": gate.sleep_duration.total_seconds()}
    asked = kinds.describe(gate.literal_type) if gate.input_type else None
    return {"message": gate.name, "asks": asked, "timeout": node.metadata.timeout.total_seconds()}
