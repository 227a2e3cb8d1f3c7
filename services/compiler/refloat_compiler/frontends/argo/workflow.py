"""Reads a whole Workflow: its parameters, variables, entrypoint, volume claims and hooks.

A workflow that is the whole run gives the run its `parallelism` and its deadline. Inside another
pipeline these have to be put on its graphs and nodes, and are refused where that would not mean the
same.
"""

from collections.abc import Mapping
from functools import partial
from typing import Final

from refloat.common.durations import parse_duration
from refloat.documents.fields import Place
from refloat.plan.model import Graph, NodeSpec, Resource, Task
from refloat.plan.terms import ABSENT, Read, Term, text_operator
from refloat_compiler.capabilities import USE_KUBERNETES
from refloat_compiler.frontends.argo.arguments import Arguments, bind_inputs, read_arguments
from refloat_compiler.frontends.argo.fields import SPEC, parameter_text, read_fields
from refloat_compiler.frontends.argo.graph import GraphReader
from refloat_compiler.frontends.argo.parallelism import width
from refloat_compiler.frontends.argo.parameters import ParameterReader
from refloat_compiler.frontends.argo.pod import claim_name, in_namespace
from refloat_compiler.frontends.argo.results import failures, phase
from refloat_compiler.frontends.argo.scope import NodeInputs, Scope, as_json, as_variables
from refloat_compiler.frontends.argo.templates import Library, Template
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
_OR_USE_ARGO: Final = "Or have Argo run the Workflow, with REFLOAT_ARGO=resource."


class Workflow:
    """One Workflow, at `top`, with the WorkflowTemplates that it may refer to in `others`."""

    def __init__(self, top: Place, others: list[Place], context: CompileContext) -> None:
        self._top, self._context = top, context
        top.fields(("apiVersion", "kind", "metadata", "spec", "status"))
        spec = child(top, "spec") or make_place(top, {})
        specs = {text(each, "metadata", "name"): child(each, "spec") or each for each in others}
        base = specs.get(text(spec, "workflowTemplateRef", "name"))
        merged = overlay(spec, base)
        self._library = Library(specs | {"": merged}, child(merged, "templateDefaults"), context)
        self._spec = read_fields(merged, SPEC, context)
        self._metadata = self._spec.get("workflowMetadata")
        if self._metadata and "labelsFrom" in self._metadata.fields(_METADATA):
            context.note(self._metadata, "`labelsFrom` has no effect: it labels Argo's object")
        self._has_spec = "workflowTemplateRef" not in self._spec or bool(
            self._library.owner_in(self._spec["workflowTemplateRef"])
        )
        self.arguments = self._library.declared(child(base, "arguments")) | self._library.declared(
            child(spec, "arguments")
        )
        self.entry = self._entry() if self._has_spec else None

    def interface(self, graph: str) -> Interface:
        params = dict[str, Param]()
        places = {k: place for k, place in self.arguments.items() if k.startswith("parameters.")}
        unknown = {key: Read(address=("params", key)) for key in places}
        scope = self._variables(Scope(), unknown, "", "")
        for name, place in places.items():
            term = read_arguments({name: place}, scope, self._context).terms.get(name)
            plain = child(place, "value") or child(place, "default")
            # A value that reads variables is not static, so it cannot be the parameter's default.
            # `read` applies it if no value is given.
            value = ABSENT if term is None else scope.static_value(term)
            choices = [parameter_text(each) or each.text() for each in items(place, "enum")]
            params[name.partition(".")[2]] = Param(
                "str", (plain or place).origin, value, term is None, choices or None
            )
        metadata = child(self._top, "metadata")
        name = text(metadata, "name") or text(metadata, "generateName").rstrip("-")
        outputs = [self.entry.keys[each] for each in self.entry.outputs] if self.entry else []
        return Interface(name, graph, params, outputs)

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
        self._read_namespace(scope)
        own = ParameterReader(
            self.arguments,
            given,
            self._variables(scope, {}, name, uid),
            context,
            is_run=run_interface is not None,
        ).read()
        scope = self._variables(scope, own.terms, name, uid)
        reader = GraphReader(graph, spec, self._library, scope, context)
        limit = scope.read_static(spec.get("parallelism"), COUNT)
        deadline = scope.read_static(spec.get("activeDeadlineSeconds"), parse_duration)
        if run_interface:
            run_interface.parallelism, run_interface.deadline = limit, deadline
        else:
            reader.parallelism = limit
        root = context.graphs[graph] = (
            self._main(reader, own, self.entry) if self.entry else Graph(nodes={})
        )
        hooks = reader.hooks(spec, "", scope, "workflow.status", list(root.nodes))
        root.nodes |= hooks
        if root.deciding is not None:
            root.deciding = [*root.deciding, *hooks]
        reader.finish()
        if limit and not run_interface:
            self._check_parallelism(graph, limit)
        if deadline and not run_interface:
            self._set_deadline([n for key, n in root.nodes.items() if key not in hooks], deadline)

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
        if not (entry.is_leaf or claims or "retryStrategy" in entry.fields | self._spec):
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
        keys = (entry.keys[each] for each in entry.outputs)
        outputs: dict[str, Term] = {
            key: Read(address=("tasks", entry.name, "outputs", key)) for key in keys
        }
        return Graph(nodes={**claims, entry.name: node}, outputs=outputs)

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
            "creationTimestamp.RFC3339": started,
            "mainEntrypoint": text(self._spec.get("entrypoint")),
            "serviceAccountName": text(self._spec.get("serviceAccountName")) or "default",
            "parameters.json": parameters.get("parameters.json", as_json(parameters)),
        }
        for letter in "aAbBcdHIjmMpsSyYzZ":
            terms[f"creationTimestamp.{letter}"] = text_operator("strftime", started, f"%{letter}")
        variables = dict(as_variables({f"workflow.{key}": term for key, term in terms.items()}))
        # A label may name the workflow's other variables. It is parsed only if something reads it.
        plain = scope.extended(dict(variables))
        for key in ("labels", "annotations"):
            written = entries(self._top, "metadata", key) | entries(self._metadata, key)
            for label, place in written.items():
                variables[f"workflow.{key}.{label}"] = partial(plain.text_at, place)
        variables["workflow.namespace"] = lambda: (
            scope.text(text(self._top, "metadata", "namespace"))
            or str(self._context.ask_cluster("namespace") or "default")
        )
        return scope.extended(variables)
