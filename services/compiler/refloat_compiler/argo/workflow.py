"""A whole Workflow: its parameters, variables, entrypoint, claims and exit handler."""

from collections.abc import Mapping

from refloat.durations import parse_duration
from refloat.plan import Graph, Node, Resource, Task
from refloat.reader import Place
from refloat.terms import ABSENT, FirstOf, Read, Term, loosely
from refloat_compiler.argo.arguments import Arguments, bind_inputs, read_arguments
from refloat_compiler.argo.fields import SPEC, read_fields
from refloat_compiler.argo.graph import GraphReader
from refloat_compiler.argo.leaves import Leaf
from refloat_compiler.argo.pod import claim_name
from refloat_compiler.argo.results import failures, phase
from refloat_compiler.argo.scope import Scope, as_json, fixed
from refloat_compiler.argo.templates import Library, Template
from refloat_compiler.manifests import read_manifest
from refloat_compiler.params import Param
from refloat_compiler.places import built, child, entries, items, laid_over, text
from refloat_compiler.processes import USE_KUBERNETES
from refloat_compiler.studies import COUNT
from refloat_compiler.submission import Interface, Submission


class Workflow:
    def __init__(self, top: Place, others: list[Place], submission: Submission) -> None:
        self._top, self._submission = top, submission
        top.fields(("apiVersion", "kind", "metadata", "spec", "status"))
        if namespace := child(top, "metadata", "namespace"):
            submission.note(namespace, "its pods run in Refloat's namespace")
        spec = child(top, "spec") or built(top, {})
        specs = {text(each, "metadata", "name"): child(each, "spec") or each for each in others}
        base = specs.get(text(spec, "workflowTemplateRef", "name"))
        merged = laid_over(spec, base)
        self._library = Library(specs | {"": merged}, child(merged, "templateDefaults"), submission)
        self._spec = read_fields(merged, SPEC, submission)
        self._is_whole = "workflowTemplateRef" not in self._spec or bool(
            self._library.owner_in(self._spec["workflowTemplateRef"])
        )
        self.arguments = self._library.declared(child(base, "arguments")) | self._library.declared(
            child(spec, "arguments")
        )
        self.entry = self._entry() if self._is_whole else None

    def interface(self, graph: str) -> Interface:
        params, scope = dict[str, Param](), Scope()
        for name, place in self.arguments.items():
            if name.startswith("parameters."):
                term = read_arguments(
                    {name: place}, self._variables(scope, {}, "", ""), self._submission
                ).terms.get(name)
                plain = child(place, "value") or child(place, "default")
                # A value that reads variables is not a default, but what stands in for none.
                value = ABSENT if term is None else scope.value_of(term)
                choices = [each.text() for each in items(place, "enum")]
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
        whole: Interface | None,
    ) -> None:
        """Add its graphs to the plan.

        `whole` is the run's interface, if the workflow is the run.
        """
        spec, submission = self._spec, self._submission
        own = read_arguments(self.arguments, self._variables(scope, {}, name, uid), submission)
        for key, term in given.items():
            own.terms[key] = FirstOf(options=[term, own.terms[key]]) if key in own.terms else term
        scope = self._variables(scope, own.terms, name, uid)
        reader = GraphReader(graph, spec, self._library, scope, submission)
        limit = scope.known(spec.get("parallelism"), COUNT)
        deadline = scope.known(spec.get("activeDeadlineSeconds"), parse_duration)
        if whole:
            whole.parallelism, whole.deadline = limit, deadline
        elif limit or deadline:
            reader.parallelism = limit
            message = (
                "inside another pipeline, a workflow's parallelism bounds each template, and "
                "its deadline each step"
            )
            submission.note(spec.get("parallelism") or spec["activeDeadlineSeconds"], message)
        root = submission.graphs[graph] = (
            self._main(reader, own, self.entry) if self.entry else Graph(nodes={})
        )
        hooks = reader.hooks(spec, "", scope, "workflow.status", list(root.nodes))
        root.nodes |= hooks
        if root.deciding is not None:
            root.deciding = [*root.deciding, *hooks]
        reader.finish()
        for node in root.nodes.values() if deadline and not whole else ():
            node.timeout = min(deadline or 0, node.timeout or deadline or 0)

    def _entry(self) -> Template | None:
        if "entrypoint" not in self._spec:
            self._top.problem(
                "the workflow has no entrypoint", "Name a template in spec.entrypoint."
            )
            return None
        return self._library.named("", self._spec["entrypoint"])

    def _main(self, reader: GraphReader, arguments: Arguments, entry: Template) -> Graph:
        claims = {
            f"claim_{index}": self._claim(place, reader.scope)
            for index, place in enumerate(items(self._spec.get("volumeClaimTemplates")))
        }
        caller = self._spec["entrypoint"]
        if not (entry.is_leaf or claims or "retryStrategy" in entry.fields | self._spec):
            # Its steps are the run's own, which keeps their ids short.
            return reader.graph(
                reader.name,
                entry,
                bind_inputs(entry, arguments, caller, reader.scope, self._submission),
                reader.scope,
            )
        node = reader.call(entry, arguments, caller, reader.scope)
        node.after = list(claims)
        keys = (entry.keys[each] for each in entry.outputs)
        outputs: dict[str, Term] = {
            key: Read(address=("tasks", entry.name, "outputs", key)) for key in keys
        }
        return Graph(nodes={**claims, entry.name: node}, outputs=outputs)

    def _claim(self, place: Place, scope: Scope) -> Node:
        if self._submission.backend == "process":
            place.problem("a volume claim needs a cluster", USE_KUBERNETES)
            return Node(body=Task())
        leaf = Leaf(scope)
        own = {
            "apiVersion": "v1",
            "kind": "PersistentVolumeClaim",
            "metadata": {"name": claim_name(place)},
        }
        manifest = read_manifest(laid_over(built(place, own), place), leaf.inside.template)
        return Node(inputs=leaf.inputs, body=Resource(manifest=manifest))

    def _variables(
        self, scope: Scope, arguments: Mapping[str, Term], name: Term, uid: Term
    ) -> Scope:
        parameters = {key: term for key, term in arguments.items() if key.startswith("parameters.")}
        started = Read(address=("run", "started_at"))
        terms: dict[str, Term] = parameters | {
            "name": name or Read(address=("run", "id")),
            "uid": uid or Read(address=("run", "uid")),
            "status": phase("run"),
            "failures": failures(),
            "creationTimestamp": started,
            "creationTimestamp.RFC3339": started,
            "mainEntrypoint": text(self._spec.get("entrypoint")),
            "serviceAccountName": text(self._spec.get("serviceAccountName")) or "default",
            "parameters.json": parameters.get("parameters.json", as_json(parameters)),
        }
        for letter in "aAbBcdHIjmMpsSyYzZ":
            terms[f"creationTimestamp.{letter}"] = loosely("strftime", started, f"%{letter}")
        for key in ("labels", "annotations"):
            terms |= {
                f"{key}.{k}": scope.template(v)
                for k, v in entries(self._top, "metadata", key).items()
            }
        variables = dict(fixed({f"workflow.{key}": term for key, term in terms.items()}))
        variables["workflow.namespace"] = lambda: str(
            self._submission.ask("namespace") or "default"
        )
        return scope.extended(variables)
