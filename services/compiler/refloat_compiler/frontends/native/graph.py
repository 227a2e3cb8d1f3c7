"""Reads `tasks`, `finally` and `outputs` as a graph, and each task as a node.

A graph is read in two passes. The first finds each task's outputs, so that the second can check the
references between tasks in whatever order they are written. A node runs after the tasks that its
`after` names, and after every task that its expressions read.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

from refloat.common.problems import quote, suggest
from refloat.config.task_settings import read_bool, read_pool, read_retry, read_reuse, read_timeout
from refloat.documents.fields import Place
from refloat.plan.model import Cache, Call, Graph, Loop, NodeSpec, PoolUse, Resource, Search, Task
from refloat.plan.terms import ABSENT, Address, Join, Term, addresses, apply
from refloat_compiler.frontends.argo import embedding as argo
from refloat_compiler.frontends.common.context import Interface, Source
from refloat_compiler.frontends.common.graphs import check_cycles, producers
from refloat_compiler.frontends.common.searches import hand_on_checkpoints
from refloat_compiler.frontends.native import calls, container, gates, steps
from refloat_compiler.frontends.native.conditions import read_condition
from refloat_compiler.frontends.native.failing import read_min_successes, stop_at_failure
from refloat_compiler.frontends.native.fields import task_fields
from refloat_compiler.frontends.native.files import FileLists
from refloat_compiler.frontends.native.names import named_entries
from refloat_compiler.frontends.native.parallelism import read_parallelism
from refloat_compiler.frontends.native.python_notes import PythonNotes
from refloat_compiler.frontends.native.references import Names
from refloat_compiler.frontends.native.resource import read_resource
from refloat_compiler.frontends.native.scope import NodeInputs, Scope
from refloat_compiler.frontends.native.settings import Settings
from refloat_compiler.frontends.native.study import choices, outputs_of, read_study


@dataclass
class _Entry:
    """A task after the first pass, which finds what its siblings can refer to."""

    name: str
    place: Place
    fields: dict[str, Place]
    outputs: list[str]
    paths: list[str]
    """The outputs that may hold artifacts."""
    callee: Interface | None = None


class ReadGraph(NamedTuple):
    """A task in a group may depend on a task outside it, and then the whole group must wait."""

    after: list[str]
    """All the outside tasks that the graph depends on."""
    follows: list[str]
    """Those of them that an `after` names."""
    scope: Scope
    """What can be read once the graph's tasks have ended."""


@dataclass
class GraphReader:
    source: Source
    files: FileLists
    notes: PythonNotes

    def read(
        self, name: str, owner: Place, fields: dict[str, Place], scope: Scope, defaults: Settings
    ) -> ReadGraph:
        """Add the graph `name` to the plan."""
        main, finals = (
            self._entries(fields.get(key), scope, defaults) for key in ("tasks", "finally")
        )
        # A function that is called as a pipeline may return at once, as at the end of a recursion.
        is_called = name != "main" or self.source.context.is_generated
        if not named_entries(fields.get("tasks")) and not (self.notes.is_traced and is_called):
            fields.get("tasks", owner).problem("there are no tasks", "Add one under `tasks`.")
        scope = _with_tasks(scope, main)
        nodes = {
            each.name: self._node(f"{name}/{each.name}", each, scope, defaults) for each in main
        }
        scope = _with_tasks(scope, finals)
        final_scope = scope.extended({"run": {"state": None, "failure": None}})
        for each in finals:
            if each.name in nodes:
                each.place.problem(
                    f"there is a task {quote(each.name)} already", "Rename one of them."
                )
                continue
            node = nodes[each.name] = self._node(f"{name}/{each.name}", each, final_scope, defaults)
            node.trigger = "always"
            node.after = [*dict.fromkeys([*(e.name for e in main), *node.after])]
        check_cycles(nodes, {each.name: each.place for each in (*finals, *main)})
        outputs = {
            n: scope.structure(place) for n, place in named_entries(fields.get("outputs")).items()
        }
        self.source.context.graphs[name] = Graph(nodes=nodes, outputs=outputs)
        awaited = [
            *producers(outputs.values()),
            *(other for node in nodes.values() for other in node.after),
        ]
        followed = [
            other for node in nodes.values() for other in node.follows if other not in nodes
        ]
        for node in nodes.values():
            node.after = [other for other in node.after if other in nodes]
            node.follows = [other for other in node.follows if other in nodes]
            if isinstance(node.body, Loop):
                read = (nodes.get(name) for name in producers([node.inputs["items"]]))
                node.body.skips_null = any(n is not None and isinstance(n.body, Loop) for n in read)
        return ReadGraph([other for other in awaited if other not in nodes], followed, scope)

    def _entries(self, listed: Place | None, scope: Scope, defaults: Settings) -> list[_Entry]:
        places = named_entries(listed)
        if listed is None or not self.source.context.reserve_nodes(listed, len(places)):
            return []
        entries = []
        for name, place in places.items():
            fields = task_fields(place)
            names = list(named_entries(fields.get("outputs")))
            entry = _Entry(name, place, fields, names, names)
            if "pipeline" in fields:
                entry.callee = calls.include(
                    fields, scope, defaults.merged_with(fields), self.files
                )
                entry.outputs = entry.paths = entry.callee.outputs if entry.callee else []
            elif "call" in fields:
                entry.outputs = entry.paths = [steps.RESULT]
            elif "approval" in fields:
                entry.outputs, entry.paths = gates.outputs_of(fields["approval"]), []
            elif "tasks" not in fields:
                declared = (
                    {} if "resource" in fields else container.read_outputs(fields.get("outputs"))
                )
                entry.paths = [n for n, output in declared.items() if output.type == "path"]
            entries.append(entry)
        return entries

    def _node(self, graph: str, entry: _Entry, scope: Scope, defaults: Settings) -> NodeSpec:
        fields, after = entry.fields, _read_after(entry.fields.get("after"), scope)
        if "search" in fields:
            node = self._search(graph, entry, scope, defaults)
        elif "for_each" in fields:
            node = self._loop(graph, entry, scope, defaults)
        else:
            node = self._without_loop(graph, entry, scope, defaults)
        node.follows = [*dict.fromkeys([*after, *node.follows])]
        node.after = [*dict.fromkeys([*after, *node.after, *producers(node.terms)])]
        node.allow_failure = read_bool(fields.get("allow_failure"), scope.read_static)
        if read_bool(fields.get("fail_fast"), scope.read_static):
            stop_at_failure(
                node.body.each if isinstance(node.body, Search) else node,
                self.source.context.graphs,
            )
        return node

    def _loop(self, graph: str, entry: _Entry, scope: Scope, defaults: Settings) -> NodeSpec:
        fields = entry.fields
        items = _read_items(fields["for_each"], scope)
        paths = [("item",)] if scope.reads_path(items) else []
        inner = scope.extended({"item": None, "index": None}, paths)
        inner = inner.with_spellings({("item",): fields["for_each"]})
        each = self._without_loop(graph, entry, inner, defaults)
        outputs = each.body.outputs if isinstance(each.body, Task) else {}
        loop = Loop(
            each=each,
            parallelism=read_parallelism(fields.get("parallelism"), scope),
            outputs=entry.outputs,
            flatten=[name for name, output in outputs.items() if output.many],
            keeps_places=True,
        )
        if "min_successes" in fields:
            loop.min_successes = scope.read_static(fields["min_successes"], read_min_successes) or 0
        node = NodeSpec(
            after=each.after, follows=each.follows, inputs={"items": items}, strict=True, body=loop
        )
        each.after, each.follows = [], []
        return node

    def _search(self, graph: str, entry: _Entry, scope: Scope, defaults: Settings) -> NodeSpec:
        study = read_study(entry.fields["search"], scope, self.source.context)
        inner = scope.extended({"item": None, "index": None})
        inner = inner.extended({"item": dict.fromkeys(study.space)})
        inner = inner.with_spellings({("item",): choices(entry.fields["search"])})
        each = self._without_loop(graph, entry, inner, defaults)
        if study.algorithm == "pbt":
            hand_on_checkpoints(each, entry.fields["search"])
        limit = read_parallelism(entry.fields.get("parallelism"), scope)
        node = NodeSpec(
            after=each.after,
            follows=each.follows,
            body=Search(each=each, parallelism=limit or 1, study=study),
        )
        each.after, each.follows = [], []
        # A condition that does not read the trial's point decides whether the whole search runs.
        if each.when is not None and not any(
            address[0] in ("item", "index") for address in addresses(each.when)
        ):
            node.when, each.when = each.when, None
        return node

    def _without_loop(
        self, graph: str, entry: _Entry, scope: Scope, defaults: Settings
    ) -> NodeSpec:
        """The node for a task without its `for_each` or `search`: what runs for each item."""
        fields, settings = entry.fields, defaults.merged_with(entry.fields)
        when = read_condition(fields["when"], scope) if "when" in fields else None
        scope = scope if when is None else replace(scope, guarded=True)
        if "tasks" in fields:
            node = self._group(graph, entry, scope, settings)
        elif fields.keys() & {"approval", "sleep"}:
            node = gates.read_gate(fields, scope)
        else:
            node = self._leaf(graph, entry, scope, settings)
            timeout = settings.latest.get("timeout")
            node.retry = read_retry(settings.retry, scope.read_static)
            node.timeout = read_timeout(timeout, scope.read_static) if timeout else None
        node.when, node.strict = when, True
        return node

    def _group(self, graph: str, entry: _Entry, scope: Scope, settings: Settings) -> NodeSpec:
        inputs, inner = calls.group_params(entry.fields.get("params"), scope)
        after, follows, _ = self.read(graph, entry.place, entry.fields, inner, settings)
        if not entry.fields.keys() & {"for_each", "search"}:
            limit = read_parallelism(entry.fields.get("parallelism"), scope)
            self.source.context.graphs[graph].parallelism = limit
        return NodeSpec(
            after=after, follows=follows, inputs=inputs, body=Call(graph=graph, inline=True)
        )

    def _leaf(self, graph: str, entry: _Entry, scope: Scope, settings: Settings) -> NodeSpec:
        """The node for a command, a script, a resource or a call of another pipeline."""
        fields, inputs = entry.fields, NodeInputs(scope)
        body: Task | Resource = Task()
        if entry.callee:
            arguments = calls.arguments(entry.place, fields.get("params"), entry.callee, scope)
            return NodeSpec(inputs=arguments, body=Call(graph=entry.callee.graph))
        if "pipeline_from" in fields:
            return calls.generated_call(fields, scope, settings, self.files)
        if "resource" in fields:
            is_plain = not fields.keys() & {"success", "failure", "outputs"}
            if is_plain and argo.is_compiled(fields["resource"], self.source.context):
                call = argo.as_call(
                    fields["resource"],
                    graph,
                    self.source.context,
                    lambda text: [term for _, term in scope.parse(text)],
                )
                call.pools += self._pools(settings, scope)
                return call
            body = read_resource(fields, inputs)
        elif "pipeline" not in fields:
            context = self.source.context
            defaults = context.environment.config.defaults
            body = container.read_container(entry.place, fields, settings, inputs, defaults)
            body.files = self.files.bundle(settings.files)
            if "call" in fields:
                steps.read_step(body, fields, settings, inputs, self.source, self.notes)
            elif body.image is None and context.needs_image:
                entry.place.problem(
                    "a pod needs an image", "Set `image` here, or under `defaults`."
                )
        node = NodeSpec(inputs=inputs.terms, body=body)
        # A switch that the pipeline leaves out is left unset, for the operator's defaults.
        if place := settings.latest.get("interruptible"):
            node.interruptible = read_bool(place, scope.read_static)
        if place := settings.latest.get("cache"):
            node.cache = Cache() if read_bool(place, scope.read_static) else None
        if place := settings.latest.get("reuse"):
            node.reuse = read_reuse(place, scope.read_static)
        node.pools = self._pools(settings, scope)
        return node

    def _pools(self, settings: Settings, scope: Scope) -> list[PoolUse]:
        place, sizes = settings.latest.get("pool"), self.source.context.environment.pool_sizes
        return read_pool(place, scope.read_static, sizes) if place else []


def _with_tasks(scope: Scope, entries: list[_Entry]) -> Scope:
    """The scope with these tasks' states and outputs added."""
    searches = {e.name: outputs_of(e.fields["search"]) for e in entries if "search" in e.fields}
    entries = [
        replace(e, outputs=own, paths=own) if (own := searches.get(e.name)) else e for e in entries
    ]
    tasks: Names = {e.name: {"state": None, "outputs": dict.fromkeys(e.outputs)} for e in entries}
    generated = [e.name for e in entries if "pipeline_from" in e.fields and not e.outputs]
    # The outputs of a generated pipeline have names that are not known yet.
    tasks = {**tasks, **{name: {"state": None, "outputs": None} for name in generated}}
    paths: set[Address] = {
        ("tasks", entry.name, "outputs", name)[:length]
        for entry in entries
        for name in entry.paths
        for length in (2, 3, 4)
    }
    paths |= {("tasks", name, "outputs")[:length] for name in generated for length in (2, 3)}
    return scope.extended({"tasks": tasks}, paths)


def _read_after(listed: Place | None, scope: Scope) -> list[str]:
    tasks, after = scope.names["tasks"] or {}, []
    for place in listed.one_or_more() if listed else []:
        if (name := place.text()) and name in tasks:
            after.append(name)
        elif name is not None:
            place.problem(f"there is no task {quote(name)}", suggest(name, tasks, "tasks"))
    return after


def _read_items(place: Place, scope: Scope) -> Term:
    if place.is_mapping and place.entries().keys() == {"zip"}:
        zipped = apply("zip", *map(scope.structure, place.entries()["zip"].items()))
        scope.check_static(place, zipped)
        return zipped
    term = scope.structure(place)
    if isinstance(term, Join):
        place.problem("this gives text, not a list", "Put the whole expression inside one ${{ }}.")
    elif (
        not isinstance(value := scope.static_value(term), list)
        and value is not ABSENT
        and term != ""
    ):
        fix = (
            f"Write ${{{{ range({value}) }}}}."
            if type(value) is int
            else "Write a list, or ${{ }} that gives one."
        )
        place.problem(f"{quote(value)} is not a list", fix)
    return term
