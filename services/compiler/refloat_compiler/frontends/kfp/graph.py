"""Reads a DAG component as a graph, and each of its tasks as a node.

The SDK compiles conditions, loops, exit handlers and sub-pipelines all to nested DAGs. Each becomes
a call of another graph, with a `when` for a condition and a `Loop` around it for a loop.
"""

import re
from dataclasses import dataclass, field, replace
from typing import Final

from refloat.common.model import Json
from refloat.common.problems import quote
from refloat.common.values import from_text, whole_numbers
from refloat.documents.fields import Place
from refloat.plan.model import Cache, Call, Graph, Loop, NodeSpec, Task
from refloat.plan.terms import Constant, Convert, FirstOf, Read, Term, addresses, apply
from refloat_compiler.frontends.common.context import Source
from refloat_compiler.frontends.common.fields import child, entries, flag, integer, items, text
from refloat_compiler.frontends.common.graphs import check_cycles, producers
from refloat_compiler.frontends.kfp import builtins
from refloat_compiler.frontends.kfp.conditions import read_condition
from refloat_compiler.frontends.kfp.container import read_container
from refloat_compiler.frontends.kfp.definitions import (
    RECOMPILE,
    Definitions,
    Dialect,
    read_definitions,
)
from refloat_compiler.frontends.kfp.markers import CHANNEL
from refloat_compiler.frontends.kfp.placeholders import Placeholders, RunPlaceholders
from refloat_compiler.frontends.kfp.pod import PodSettings
from refloat_compiler.frontends.kfp.retry import read_retry
from refloat_compiler.frontends.kfp.scope import Scope

COMPONENT: Final = (
    "inputDefinitions",
    "outputDefinitions",
    "executorLabel",
    "dag",
    "taskConfigPassthroughs",
)
_TASK: Final = (
    "taskInfo", "componentRef", "inputs", "dependentTasks", "cachingOptions", "retryPolicy",
    "triggerPolicy", "parameterIterator", "artifactIterator", "iteratorPolicy",
)  # fmt: skip
_AFTER_ANY_OUTCOME: Final = "ALL_UPSTREAM_TASKS_COMPLETED"
_STRATEGIES: Final = (
    "TRIGGER_STRATEGY_UNSPECIFIED",
    "ALL_UPSTREAM_TASKS_SUCCEEDED",
    _AFTER_ANY_OUTCOME,
)
_VERTEX_ONLY: Final = dict.fromkeys(
    ("resolver", "customJob"), "Only Vertex AI runs it. Use a container."
)
_MAX_NESTING: Final = 40
_ATTEMPT_PLACEHOLDER: Final = re.compile(r"\{\{\$(\}|\.outputs\.|\.inputs\.artifacts)")
"""The placeholders that only an attempt can fill, because they hold its local paths."""


@dataclass
class _Component:
    name: str
    place: Place
    inputs: Definitions
    outputs: Definitions


@dataclass
class GraphReader:
    source: Source
    name: str
    dialect: Dialect
    job: RunPlaceholders
    components: dict[str, Place]
    executors: dict[str, Place]
    settings: dict[str, Place]
    """The kfp-kubernetes settings, by executor label."""
    values: dict[str, Json]
    """The values of the pipeline's static parameters."""
    _being_read: list[str] = field(default_factory=list)
    _may_cache: bool = True
    """False inside a sub-pipeline for which caching was turned off."""

    def read(
        self, graph: str, place: Place, inputs: Definitions, outer: Scope | None = None
    ) -> Scope:
        """Add a component's DAG to the plan as `graph`, and return the scope of its tasks."""
        context, dag = self.source.context, child(place, "dag")
        places = entries(dag.fields(("tasks", "outputs")).get("tasks") if dag else None)
        if not context.reserve_nodes(place, len(places)):
            places = {}
        self._being_read.append(graph)
        components = {name: self._component(task) for name, task in places.items()}
        outputs = {name: used.outputs for name, used in components.items()}
        scope = Scope(
            self.dialect,
            self.job,
            inputs,
            outputs,
            outer,
            self.values,
            lambda task: self._success_state(components[task].place),
        )
        nodes = {
            name: self._node(name, task, components[name], scope) for name, task in places.items()
        }
        check_cycles(nodes, places)
        context.graphs[graph] = Graph(
            nodes=nodes, outputs=_read_outputs(child(dag, "outputs"), scope)
        )
        self._being_read.pop()
        return scope

    def _component(self, task: Place) -> _Component:
        reference = child(task, "componentRef", "name") or task
        name = reference.choice(self.components, "components") or ""
        place = self.components.get(name, reference)
        fields = place.fields(COMPONENT) if name else {}
        inputs, outputs = (
            read_definitions(fields.get(f"{side}Definitions"), self.dialect)
            for side in ("input", "output")
        )
        return _Component(name, place, inputs, outputs)

    def _success_state(self, component: Place) -> str:
        """The word for success in the final status that `component` receives.

        KFP's SDK and Vertex AI say SUCCEEDED, and KFP's own server says COMPLETE. A component whose
        code mentions only COMPLETE was written for that server, and gets that word.
        """
        pending, seen, words = [component], set[str](), set[str]()
        while pending:
            place = pending.pop()
            executor = self.executors.get(text(place, "executorLabel"), place)
            words |= set(re.findall(r"(?<![A-Z_])(COMPLETE|SUCCEEDED)\b", repr(executor.value())))
            used = {
                text(t, "componentRef", "name") for t in entries(place, "dag", "tasks").values()
            }
            pending += (self.components[name] for name in (used - seen) & self.components.keys())
            seen |= used
        return "COMPLETE" if words == {"COMPLETE"} else "SUCCEEDED"

    def _node(self, name: str, place: Place, component: _Component, scope: Scope) -> NodeSpec:
        fields = place.fields(_TASK)
        if not re.fullmatch(r"[^/\[\]]+", name):
            place.problem(f"{quote(name)} cannot name a task", "Use letters, digits and -.")
        if not component.name:
            return NodeSpec(body=Task())
        is_dag = child(component.place, "dag") is not None
        inputs = scope.task_inputs(name, place, component.inputs, is_dag=is_dag)
        # `dependentTasks` can be incomplete, so the tasks that the inputs read are added to it.
        after = [
            text(item)
            for item in items(place, "dependentTasks")
            if scope.has_task(text(item), item)
        ]
        after += producers(inputs.values())
        iterator = fields.get("parameterIterator") or fields.get("artifactIterator")
        listed = _read_items(name, iterator, inputs, scope) if iterator else None
        if iterator:
            inputs[text(iterator, "itemInput")] = Read(address=("item",))
        policy = fields.get("triggerPolicy")
        trigger = policy.fields(("condition", "strategy")) if policy else {}
        if is_dag:
            node = self._call(place, component, inputs, scope)
        else:
            node = self._leaf(name, place, component, inputs, scope)
        if condition := trigger.get("condition"):
            node.when = condition.read(lambda source: read_condition(source, inputs))
        if retry := fields.get("retryPolicy"):
            node.retry = read_retry(retry)
        if listed is not None:
            node = _loop(node, listed, place, component.outputs)
        node.after = list(dict.fromkeys(after + producers(node.terms)))
        if (
            "strategy" in trigger
            and trigger["strategy"].choice(_STRATEGIES, "strategies") == _AFTER_ANY_OUTCOME
        ):
            # The SDK writes this strategy both for an exit task, which also runs after a cancel,
            # and for `ignore_upstream_failure`, which does not.
            handles_exit = any(re.fullmatch(r"exit-handler-\d+", other) for other in node.after)
            node.trigger = "always" if handles_exit else "ended"
        return node

    def _call(
        self, task: Place, component: _Component, inputs: dict[str, Term], scope: Scope
    ) -> NodeSpec:
        """The node for a task whose component is a DAG. The DAG is read at its first call."""
        options = child(task, "cachingOptions")
        may_cache = self._may_cache and (options is None or flag(options, "enableCache"))
        graphs = self.source.context.graphs
        graph = f"{self.source.graph}/{component.name}{'' if may_cache else '/uncached'}"
        if len(self._being_read) > _MAX_NESTING:
            component.place.problem(
                f"DAGs are nested more than {_MAX_NESTING} deep", "Flatten them."
            )
            return NodeSpec(body=Task())
        if graph not in graphs and graph not in self._being_read:
            replace(self, _may_cache=may_cache).read(
                graph, component.place, component.inputs, scope
            )
        if graph in graphs:
            # Pass only what the graph reads. The SDK also gives a loop's DAG the whole list, which
            # would be written to the journal again with each item.
            found = (address for term in graphs[graph].terms for address in addresses(term))
            read = {address[1] for address in found if address[0] == "params"}
            inputs = {
                name: inputs[name] if name in inputs else scope.unpassed_value(name)
                for name in sorted(read)
                if name in inputs or name.startswith(CHANNEL)
            }
        return NodeSpec(inputs=inputs, body=Call(graph=graph))

    def _leaf(
        self, name: str, place: Place, component: _Component, inputs: dict[str, Term], scope: Scope
    ) -> NodeSpec:
        """The node for a task whose component is a container or an importer."""
        context, reference = self.source.context, child(component.place, "executorLabel")
        label = reference and reference.choice(self.executors, "executors")
        executor = (
            self.executors[label].fields(("container", "importer"), _VERTEX_ONLY) if label else {}
        )
        if "importer" in executor:
            return builtins.read_importer(name, executor["importer"], inputs, scope, context)
        if (container := executor.get("container")) is None:
            if not place.problems:
                component.place.problem("the component has no container", RECOMPILE)
            return NodeSpec(body=Task())
        if (image := text(container, "image")) in builtins.CLAIM_IMAGES:
            return builtins.read_claim_task(place, image, inputs, context)
        placeholders = Placeholders(
            name, self.job, component.inputs, component.outputs, inputs, scope.outer_value
        )
        for key, spec in entries(place, "inputs", "parameters").items():
            constant = child(spec, "runtimeValue", "constant")
            if (
                constant
                and isinstance(value := constant.value(), str)
                and _ATTEMPT_PLACEHOLDER.search(value)
            ):
                placeholders.attempt_values[key] = constant.read(placeholders.text) or ""
        claim: Term | None = None
        if self.job.workspace and context.capabilities.runs_pods:
            inputs["$workspace"] = builtins.WORKSPACE_CLAIM
            claim = Read(address=("inputs", "$workspace"))
        settings = PodSettings(
            self.settings.get(label or ""), component.place, scope, placeholders, context, claim
        )
        task = read_container(container, placeholders, settings, context.capabilities)
        task.origins[""] = place.origin
        task.artifacts = list(entries(place, "inputs", "artifacts"))
        task.shared_folder = None if context.capabilities.runs_pods else self.job.workspace
        task.own_paths = self.job.own_paths
        return NodeSpec(
            inputs=inputs, timeout=settings.timeout, cache=self._cache(place, component), body=task
        )

    def _cache(self, task: Place, component: _Component) -> Cache | None:
        """The task's cache settings, if it may be cached.

        As in KFP, results are shared within one pipeline name, and a `cacheKey` ignores the inputs.
        """
        if (options := child(task, "cachingOptions")) is None:
            return None
        options.fields(("enableCache", "cacheKey"))
        if not (self._may_cache and flag(options, "enableCache")):
            return None
        if key := text(options, "cacheKey"):
            return Cache(scope=f"kfp/{self.name}/{component.name}/{key}", by_identity=False)
        return Cache(scope=f"kfp/{self.name}")


def _loop(each: NodeSpec, listed: Term, task: Place, outputs: Definitions) -> NodeSpec:
    """Wrap `each` in a loop. Every output of a loop is a list, so `Collected` needs no node."""
    written = child(task, "iteratorPolicy", "parallelismLimit")
    limit = integer(written) if written else 0
    loop = Loop(
        each=each,
        parallelism=limit if limit > 0 else None,
        outputs=[*outputs.parameters, *outputs.artifacts],
        flatten=list(outputs.artifacts),
    )
    return NodeSpec(inputs={"items": listed}, body=loop)


def _read_items(task: str, iterator: Place, inputs: dict[str, Term], scope: Scope) -> Term:
    source = iterator.fields(("items", "itemInput")).get("items", iterator)
    fields = (
        source.fields(("raw", "inputParameter", "inputArtifact")) if source is not iterator else {}
    )
    if raw := fields.get("raw"):
        return (
            raw.read(
                lambda given: scope.expand(whole_numbers(from_text(given, "list")), task, inputs)
            )
            or ""
        )
    place = fields.get("inputParameter") or fields.get("inputArtifact")
    if place is None or (name := place.choice(inputs, "task's inputs")) is None:
        if not iterator.problems:
            iterator.problem("the loop has no items", RECOMPILE)
        return ""
    given = FirstOf(options=[inputs[name], Constant(value=[])])
    return (
        apply("flatten", given)
        if "inputArtifact" in fields
        else Convert(term=apply("parsed", given), to="whole")
    )


def _read_outputs(place: Place | None, scope: Scope) -> dict[str, Term]:
    """A DAG's outputs. One with several sources (`dsl.OneOf`) comes from the branch that ran."""
    outputs: dict[str, Term] = {}
    for group, specs in (place.fields(("parameters", "artifacts")) if place else {}).items():
        for name, spec in specs.entries().items():
            fields = spec.fields(("valueFromParameter", "valueFromOneof", "artifactSelectors"))
            sources = [
                *items(spec, "artifactSelectors"),
                *items(spec, "valueFromOneof", "parameterSelectors"),
            ]
            sources += [fields["valueFromParameter"]] if "valueFromParameter" in fields else []
            outputs[name] = FirstOf(
                options=[scope.output_of(each, "producerSubtask", group) for each in sources]
            )
    return outputs
