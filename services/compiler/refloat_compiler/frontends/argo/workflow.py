"""Reads a whole Workflow: its parameters, variables, entrypoint, volume claims and hooks.

A workflow that is the whole run gives the run its `parallelism` and its deadline. Inside another
pipeline these have to be put on its graphs and nodes, and are refused where that would not mean the
same.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Final

from refloat.common.durations import parse_duration
from refloat.documents.fields import Place, number
from refloat.plan.gates import Gate
from refloat.plan.model import Call, Graph, NodeSpec, Resource, Task
from refloat.plan.terms import ABSENT, NOTHING, Constant, FirstOf, Read, Term, text_operator
from refloat_compiler.capabilities import USE_KUBERNETES
from refloat_compiler.frontends.argo.arguments import Arguments, bind_inputs, read_arguments
from refloat_compiler.frontends.argo.fields import (
    INERT_IN_SPEC,
    SPEC,
    is_on,
    parameter_text,
    read_fields,
    set_fields,
)
from refloat_compiler.frontends.argo.global_outputs import PREFIX, GlobalOutputs, carrier, latest
from refloat_compiler.frontends.argo.graph import GraphReader
from refloat_compiler.frontends.argo.locks import read_locks
from refloat_compiler.frontends.argo.parallelism import width
from refloat_compiler.frontends.argo.parameters import ParameterReader
from refloat_compiler.frontends.argo.pod import claim_name, in_namespace
from refloat_compiler.frontends.argo.results import failures, phase
from refloat_compiler.frontends.argo.scope import UNKNOWN, NodeInputs, Scope, as_json, as_variables
from refloat_compiler.frontends.argo.shelf import Shelf
from refloat_compiler.frontends.argo.surroundings import Surroundings
from refloat_compiler.frontends.argo.templates import Library, Template
from refloat_compiler.frontends.argo.undeclared import undeclared_parameters
from refloat_compiler.frontends.common.context import CompileContext, Interface
from refloat_compiler.frontends.common.fields import (
    child,
    entries,
    items,
    make_place,
    overlay,
    text,
)
from refloat_compiler.frontends.common.manifests import read_manifest
from refloat_compiler.frontends.common.namespaces import check_namespace
from refloat_compiler.frontends.common.params import Param
from refloat_compiler.frontends.common.searches import COUNT

_METADATA: Final = ("labels", "annotations", "labelsFrom")
_FOR_A_NODE: Final = {"retryStrategy", "synchronization", "memoize", "failFast"}
"""An entrypoint that has one of these needs a node of its own."""
_GIVEN_BY_CALLER: Final = tuple(
    f"workflow.{each}"
    for each in ("parameters.", "labels.", "annotations.", "outputs.", "priority")
)
_PRIORITY: Final = number("int", -(2**31), 2**31, "It is a whole number.")
_OR_USE_ARGO: Final = "Or have Argo run the Workflow, with REFLOAT_ARGO=resource."


class Workflow:
    """One Workflow, CronWorkflow or WorkflowTemplate, at `top`."""

    def __init__(
        self,
        top: Place,
        shelf: Shelf,
        context: CompileContext,
        config_maps: Sequence[Place] = (),
        *,
        is_library: bool = False,
    ) -> None:
        """With `is_library`, it is a WorkflowTemplate on which only `check_templates` is called."""
        self._top, self._context = top, context
        top.fields(("apiVersion", "kind", "metadata", "spec", "status"))
        path = ("spec", "workflowSpec") if text(top, "kind") == "CronWorkflow" else ("spec",)
        spec = child(top, *path) or make_place(top, {})
        reference = set_fields(spec).get("workflowTemplateRef")
        base = shelf.spec_of(reference) if reference else None
        merged = overlay(spec, base)
        library = self._library = Library(merged, shelf, context, is_lenient=is_library)
        self._spec = read_fields(merged, SPEC, context, INERT_IN_SPEC)
        self._metadata = self._spec.get("workflowMetadata")
        if self._metadata and "labelsFrom" in self._metadata.fields(_METADATA):
            context.note(self._metadata, "`labelsFrom` has no effect: it labels Argo's object")
        self.arguments = library.declared(child(base, "arguments")) | library.declared(
            child(spec, "arguments")
        )
        self._has_spec = base is not None or reference is None
        self.entry = self._entry() if self._has_spec and not is_library else None
        roots = library.own_templates() if is_library else filter(None, [self.entry])
        library.explore([*roots, *(library.of_hooks("", self._spec) if self._has_spec else ())])
        self._globals = GlobalOutputs(library, context)
        self._around = Surroundings(
            context,
            child(top, "metadata", "namespace") if text(top, "metadata", "namespace") else None,
            list(config_maps),
            self._spec.get("artifactRepositoryRef"),
            is_library,
            makes_config_maps=bool(re.search(r"kind\W{1,8}ConfigMap", library.text)),
        )
        if self._around.repository_reference:
            self._around.repository_reference.fields(("configMap", "key"))

    @property
    def name(self) -> str:
        metadata = child(self._top, "metadata")
        return text(metadata, "name") or text(metadata, "generateName").rstrip("-")

    def interface(self, graph: str, *, is_called: bool) -> Interface:
        """`is_called` says that a task names the file, and may give values that are not static."""
        params = dict[str, Param]()
        places = {k: place for k, place in self.arguments.items() if k.startswith("parameters.")}
        others = undeclared_parameters(
            self._top, self.entry, self._library, with_defaults=is_called
        )
        names = (*places, *(f"parameters.{name}" for name in others))
        scope = self._variables(
            Scope(), {key: Read(address=("params", key)) for key in names}, "", ""
        )
        for name, place in places.items():
            # A ConfigMap is looked for only if no value is given.
            is_in_map = child(place, "valueFrom", "configMapKeyRef") and not child(place, "value")
            own = (
                {name: UNKNOWN}
                if is_in_map
                else read_arguments({name: place}, scope, self._context).terms
            )
            plain = child(place, "value") or child(place, "default")
            # A value that reads variables is not static, so it cannot be the parameter's default.
            # `read` applies it if no value is given.
            value = scope.static_value(own[name]) if own else ABSENT
            choices = [parameter_text(each) or each.text() for each in items(place, "enum")]
            params[name.partition(".")[2]] = Param(
                "str",
                (plain or place).origin,
                value,
                not own,
                choices or None,
                text(place, "description"),
            )
        params |= {name: each for name, each in others.items() if name not in params}
        outputs = [self.entry.keys[each] for each in self.entry.outputs] if self.entry else []
        return Interface(self.name, graph, params, [*outputs, *self._global_keys().values()])

    def read(
        self,
        graph: str,
        scope: Scope,
        given: Mapping[str, Term],
        name: Term,
        uid: Term,
        run_interface: Interface | None,
    ) -> None:
        """Add the workflow's graphs to the plan.

        `given` has the terms for the caller's parameters. `name` and `uid` are the terms for those
        variables, or empty to use the run's. `run_interface` is given if the workflow is the whole
        run.
        """
        spec, context = self._spec, self._context
        if not self._has_spec:  # Anything else would be a false problem.
            context.graphs[graph] = Graph(nodes={})
            return
        self._read_namespace(scope)
        undeclared = {key: term for key, term in given.items() if key not in self.arguments}
        own = ParameterReader(
            self.arguments,
            given,
            self._variables(scope, undeclared, name, uid),
            context,
            is_run=run_interface is not None,
        ).read()
        own.terms |= undeclared
        scope = self._variables(scope, own.terms, name, uid)
        reader = GraphReader(graph, spec, self._library, scope, context, self._globals)
        limit = scope.read_static(spec.get("parallelism"), COUNT)
        deadline = scope.read_static(spec.get("activeDeadlineSeconds"), parse_duration)
        if run_interface:
            run_interface.parallelism, run_interface.deadline = limit, deadline
            run_interface.priority = scope.read_static(spec.get("priority"), _PRIORITY) or 0
        else:
            reader.parallelism = limit
            if "priority" in spec:
                context.note(spec["priority"], "`priority` has no effect inside another pipeline")
        root = context.graphs[graph] = (
            self._main(reader, own, self.entry) if self.entry else Graph(nodes={})
        )
        steps = list(root.nodes.values())
        self._add_hooks(reader, root)
        reader.finish()
        if limit and not run_interface:
            self._check_parallelism(graph, limit)
        if deadline and not run_interface:
            self._set_deadline(steps, deadline)
        self._hold_back(graph, scope)

    def check_templates(self, graph: str) -> dict[str, NodeSpec]:
        """Report what is wrong with each template, whoever may call it.

        Returns a node for each, which never runs, but lets the compiler check images and pods.
        """
        scope = self._variables(Scope(open=_GIVEN_BY_CALLER), {}, "", "")
        reader = GraphReader(graph, self._spec, self._library, scope, self._context, self._globals)
        nodes = {}
        for template in self._library.own_templates():
            given = Arguments(dict.fromkeys(template.inputs, UNKNOWN))
            nodes[template.name] = reader.call(template, given, template.place, scope)
            nodes[template.name].when = Constant(value=False)
        reader.finish()
        return nodes

    def _add_hooks(self, reader: GraphReader, root: Graph) -> None:
        """Add the workflow's hooks to the top graph, and the global outputs to its own."""
        keys = self._globals.keys_of(self.entry) if self.entry else {}
        before: dict[str, Term] = {
            PREFIX + name: FirstOf(options=[root.outputs[k] for k in own if k in root.outputs])
            for name, own in keys.items()
        }
        scope = reader.scope.extended(as_variables(before))
        hooks, writers = reader.hooks(self._spec, "", scope, "workflow.status", list(root.nodes))
        root.nodes |= hooks
        if root.deciding is not None:
            root.deciding = [*root.deciding, *hooks]
        for name in self._globals.names:
            root.outputs.pop(carrier(name), None)
        for name, key in self._global_keys().items():
            options = [*latest(name, writers), before.get(PREFIX + name, NOTHING)]
            root.outputs[key] = FirstOf(options=options)

    def _global_keys(self) -> dict[str, str]:
        """The run's output for each global one, which has its name unless that is taken."""
        own = {self.entry.keys[each] for each in self.entry.outputs} if self.entry else set()
        keys: dict[str, str] = {}
        for name in reversed(self._globals.names):
            plain = name.partition(".")[2]
            keys[name] = name if plain in own or plain in keys.values() else plain
        return dict(reversed(keys.items()))

    def _hold_back(self, graph: str, scope: Scope) -> None:
        """Make the whole workflow one group, if it must first be resumed or get its locks."""
        graphs, pools = self._context.graphs, read_locks(self._spec.get("synchronization"), scope)
        nodes = {}
        if is_on(self._spec.get("suspend")):
            message = f"{self.name or 'the workflow'} is suspended"
            nodes["resume"] = NodeSpec(inputs={"message": message}, body=Gate(approval=True))
        if not (nodes or pools):
            return
        if pools and (deadline := self._spec.get("activeDeadlineSeconds")):
            self._context.note(deadline, "the deadline includes the wait for the workflow's locks")
        inner = graphs[f"{graph}//"] = graphs[graph]
        call = Call(graph=f"{graph}//", inline=True)
        nodes["workflow"] = NodeSpec(after=list(nodes), pools=pools, body=call)
        graphs[graph] = Graph(nodes=nodes, outputs=_outputs_of("workflow", inner.outputs))

    def _read_namespace(self, scope: Scope) -> None:
        """Check the namespace, and keep it with the spec's pod settings, where each step looks."""
        if text(self._top, "metadata", "namespace"):
            place = entries(self._top, "metadata")["namespace"]
            known = scope.static_value(scope.text_at(place))
            if known is ABSENT or check_namespace(place, known, self._context):
                self._spec["namespace"] = place

    def _check_parallelism(self, graph: str, limit: int) -> None:
        if width(self._context.graphs, graph, recursion=limit) > limit:
            self._spec["parallelism"].problem(
                "inside another pipeline, these nested loops and templates could exceed the limit",
                f"Set `parallelism` on the templates instead. {_OR_USE_ARGO}",
            )

    def _set_deadline(self, nodes: list[NodeSpec], deadline: float) -> None:
        """Turn the deadline into a timeout, which means the same for one attempt of one step.

        Any other case is refused, because only a whole run can have a deadline.
        """
        if len(nodes) == 1 and isinstance(nodes[0].body, Task | Resource) and not nodes[0].retry:
            nodes[0].timeout = min(deadline, nodes[0].timeout or deadline)
        else:
            self._spec["activeDeadlineSeconds"].problem(
                "inside another pipeline, a deadline cannot span several steps or attempts",
                f"Set activeDeadlineSeconds on the templates instead. {_OR_USE_ARGO}",
            )

    def _entry(self) -> Template | None:
        if "entrypoint" not in self._spec:
            self._top.problem(
                "the workflow has no entrypoint", "Name a template in spec.entrypoint."
            )
            return None
        return self._library.named("", self._spec["entrypoint"])

    def _main(self, reader: GraphReader, arguments: Arguments, entry: Template) -> Graph:
        """The top graph: the volume claims, and then the entrypoint."""
        claims = {
            f"claim_{index}": self._claim(place, reader.scope)
            for index, place in enumerate(items(self._spec.get("volumeClaimTemplates")))
        }
        caller = self._spec["entrypoint"]
        needs_node = "retryStrategy" in self._spec or entry.fields.keys() & _FOR_A_NODE
        if not (entry.is_leaf or claims or needs_node):
            # The entrypoint's steps go straight into the top graph, which keeps their node ids
            # short.
            return reader.graph(
                reader.name,
                entry,
                bind_inputs(entry, arguments, caller, reader.scope, self._context),
                reader.scope,
            )
        node = reader.call(entry, arguments, caller, reader.scope)
        node.after = list(claims)
        keys = (*(entry.keys[each] for each in entry.outputs), *node.lasting_outputs)
        if isinstance(node.body, Task) and self._globals.keys_of(entry):
            node.body.outputs_after_failure = True  # The exit handler may read them.
        return Graph(nodes={**claims, entry.name: node}, outputs=_outputs_of(entry.name, keys))

    def _claim(self, place: Place, scope: Scope) -> NodeSpec:
        if not self._context.capabilities.creates_resources:
            place.problem("a volume claim needs a cluster", USE_KUBERNETES)
            return NodeSpec(body=Task())
        node_inputs = NodeInputs(scope)
        own = {
            "apiVersion": "v1",
            "kind": "PersistentVolumeClaim",
            "metadata": {"name": claim_name(place)} | in_namespace(self._spec),
        }
        manifest = read_manifest(
            overlay(make_place(place, own), place), node_inputs.body_scope.text_at
        )
        return NodeSpec(inputs=node_inputs.terms, body=Resource(manifest=manifest))

    def _variables(
        self, scope: Scope, arguments: Mapping[str, Term], name: Term, uid: Term
    ) -> Scope:
        """`scope` with the `workflow.*` variables added."""
        parameters = {key: term for key, term in arguments.items() if key.startswith("parameters.")}
        started = text_operator(
            "strftime", Read(address=("run", "started_at")), "%Y-%m-%dT%H:%M:%SZ"
        )
        is_steps = self.entry is not None and self.entry.body == "steps"
        terms: dict[str, Term] = parameters | {
            "name": name or Read(address=("run", "id")),
            "uid": uid or Read(address=("run", "uid")),
            "status": phase("run", may_err=not is_steps),
            "failures": failures(),
            "creationTimestamp": started,
            "scheduledTime": Read(address=("run", "scheduled_at")),
            "creationTimestamp.RFC3339": started,
            "mainEntrypoint": text(self._spec.get("entrypoint")),
            "serviceAccountName": text(self._spec.get("serviceAccountName")) or "default",
            "parameters.json": parameters.get("parameters.json", as_json(parameters)),
        }
        if "priority" in self._spec:
            terms["priority"] = text(self._spec["priority"])
        scope = replace(scope, around=self._around).extended(as_variables(self._globals.inherited))
        for letter in "aAbBcdHIjmMpsSyYzZ":
            terms[f"creationTimestamp.{letter}"] = text_operator("strftime", started, f"%{letter}")
        variables = dict(as_variables({f"workflow.{key}": term for key, term in terms.items()}))
        # A label may name the workflow's other variables. It is parsed only if something reads it.
        plain = scope.extended(dict(variables))
        for key in ("labels", "annotations"):
            written = self._own_metadata(key) | entries(self._metadata, key)
            for label, place in written.items():
                variables[f"workflow.{key}.{label}"] = partial(plain.text_at, place)
        given = self._context.environment.labels.items()
        variables |= as_variables({f"workflow.labels.{label}": value for label, value in given})
        variables["workflow.namespace"] = lambda: (
            scope.text(text(self._top, "metadata", "namespace"))
            or str(self._context.ask_cluster("namespace") or "default")
        )
        return scope.extended(variables)

    def _own_metadata(self, key: str) -> dict[str, Place]:
        """The `labels` or the `annotations` that Argo's Workflow object would have."""
        if text(self._top, "kind") != "CronWorkflow":
            return entries(self._top, "metadata", key)
        own = {"workflows.argoproj.io/cron-workflow": make_place(self._top, self.name)}
        return (own if key == "labels" else {}) | entries(
            self._top, "spec", "workflowMetadata", key
        )


def _outputs_of(node: str, keys: Iterable[str]) -> dict[str, Term]:
    return {key: Read(address=("tasks", node, "outputs", key)) for key in keys}
