"""Reads a call of a template as a node, and a `steps` or `dag` template as a graph.

Every call of a graph is inline, which means that the graph also sees its caller's scope. That keeps
the workflow's own variables in scope at any depth.
"""

import json
import re
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Final

from refloat.common.model import Json
from refloat.common.problems import Invalid
from refloat.documents.fields import Place
from refloat.plan.identity import digest
from refloat.plan.model import Call, Graph, Loop, NodeSpec, Task
from refloat.plan.terms import Constant, FirstOf, Read, Term, addresses, apply, text_operator
from refloat_compiler.frontends.argo.arguments import Arguments, bind_inputs, read_arguments
from refloat_compiler.frontends.argo.fields import LOOPS, is_on, loop_of, meaning, read_fields
from refloat_compiler.frontends.argo.functions import choose
from refloat_compiler.frontends.argo.global_outputs import (
    PREFIX,
    GlobalOutputs,
    Writer,
    carried,
    carrier,
    latest,
    read_in,
)
from refloat_compiler.frontends.argo.hooks import CALL, read_hooks
from refloat_compiler.frontends.argo.leaves import read_leaf
from refloat_compiler.frontends.argo.locks import read_locks
from refloat_compiler.frontends.argo.memoize import memoize
from refloat_compiler.frontends.argo.order import Order, order_dag, order_steps
from refloat_compiler.frontends.argo.races import Use, check_dag_order, check_reads
from refloat_compiler.frontends.argo.results import EXIT_CODE, results
from refloat_compiler.frontends.argo.retry import read_retry
from refloat_compiler.frontends.argo.scope import Scope, Variables, as_variables
from refloat_compiler.frontends.argo.templates import Library, Template
from refloat_compiler.frontends.common.context import CompileContext
from refloat_compiler.frontends.common.fields import child, text
from refloat_compiler.frontends.common.graphs import check_cycles
from refloat_compiler.frontends.common.searches import COUNT

_STEP: Final = (*CALL, *LOOPS, "name", "when", "continueOn", "onExit", "hooks")
_RESULT: Final = re.compile(r"([A-Za-z0-9-]{1,128})\W{0,5}outputs\W{1,3}result")
_VERDICTS: Final = {"failed": ["user", "fatal"], "error": ["system"]}
"""The verdicts that each field of `continueOn` allows."""
_DELAYS: Final = {"retryStrategy", "synchronization"}
"""A template that has one of these may start an attempt long after its step was ready."""


@dataclass
class _Step:
    name: str
    place: Place
    fields: dict[str, Place]
    template: Template
    gives_result: bool
    """Whether anything reads its `outputs.result`. Standard output is saved only then."""

    @property
    def loop(self) -> str | None:
        return loop_of(self.place)

    @property
    def has_hooks(self) -> bool:
        return bool(self.fields.keys() & {"onExit", "hooks"})

    @property
    def outputs(self) -> list[str]:
        return list(self.template.keys.values())


@dataclass
class _Called:
    """A `steps` or `dag` template that has been called, with its static inputs and its callers."""

    template: Template
    known: dict[str, Json]
    callers: tuple[Template, ...]


@dataclass
class GraphReader:
    name: str
    spec: dict[str, Place]
    library: Library
    scope: Scope
    """A scope that has only the workflow's variables."""
    context: CompileContext
    globals: GlobalOutputs
    parallelism: int | None = None
    """The limit for each graph and loop, when the workflow is only a part of the run."""
    _pending: dict[str, _Called] = field(default_factory=dict)
    _callers: tuple[Template, ...] = ()
    """The template that is being read, and those that led to it."""

    def call(
        self,
        template: Template,
        given: Arguments,
        caller: Place,
        graph_scope: Scope,
        *,
        result: bool = False,
    ) -> NodeSpec:
        """The node that calls `template`. If that is no leaf, `finish` adds its graph later."""
        scope = replace(self.scope, params=graph_scope.params).extended(_caller_variables(caller))
        # Global outputs are read at the call, and the same names lead to them inside it.
        outer = {name: partial(graph_scope.resolve, [name]) for name in self.globals.inherited}
        arguments = bind_inputs(template, given, caller, scope.extended(outer), self.context)
        scope = scope.extended(outer).extended(as_variables(arguments.as_inputs))
        fields = template.fields
        if template.is_leaf:
            node = read_leaf(template, arguments, scope, self.spec, result=result)
        else:
            node = self._group(template, arguments, scope)
        strategy = fields.get("retryStrategy") or self.spec.get("retryStrategy")
        if strategy and template.body != "suspend":
            node.retry = read_retry(strategy, scope, self.context, is_leaf=template.is_leaf)
        if isinstance(node.body, Call):
            node.body.repeats = node.retry is not None
        node.pools = read_locks(fields.get("synchronization"), scope)
        if "memoize" in fields:
            memoize(node, fields["memoize"], scope)
        return node

    def _group(self, template: Template, arguments: Arguments, scope: Scope) -> NodeSpec:
        known = self._static_inputs(template, arguments, scope)
        graph = f"{self.name}/{template.owner}/{template.name}"
        graph += f"#{digest(known)[:8]}" if known else ""
        self._pending.setdefault(graph, _Called(template, known, (*self._callers, template)))
        names = self.globals.names if self.globals.are_read else []
        return NodeSpec(
            inputs=arguments.terms | {carrier(n): scope.resolve([PREFIX + n]) for n in names},
            lasting_outputs=self.globals.carriers_of(template),
            body=Call(graph=graph, inline=True),
        )

    def finish(self) -> None:
        """Add a graph for each template that has been called.

        This is not done at the call, because a template may call itself.
        """
        while unread := [name for name in self._pending if name not in self.context.graphs]:
            for name in unread:
                called = self._pending[name]
                template = called.template
                self._callers = called.callers
                inputs = Arguments({key: Read(address=("params", key)) for key in template.inputs})
                scope = replace(self.scope, params={**self.scope.params, **called.known})
                self.context.graphs[name] = self.graph(name, template, inputs, scope)

    def graph(self, name: str, template: Template, inputs: Arguments, scope: Scope) -> Graph:
        """The graph for a `steps` or a `dag` template."""
        body = template.fields[template.body]
        scope = scope.extended(as_variables(inputs.as_inputs))
        if template.body == "dag":
            # Whatever `failFast` says, Argo lets the tasks that do not depend on a failure go on.
            read_fields(body, ("tasks", "target", "failFast"), self.context)
        order = order_dag(body, scope) if template.body == "dag" else order_steps(body)
        steps = (
            self._steps(template, order)
            if self.context.reserve_nodes(body, len(order.places))
            else {}
        )
        root = "tasks" if template.body == "dag" else "steps"
        readable = {
            f"{root}.{step.name}.{key}": (step.name, term)
            for step in steps.values()
            for key, term in results(
                step.name,
                step.template,
                self.scope,
                loop_in=template.body if step.loop else None,
                in_group=step.has_hooks,
            ).items()
        }
        reading: list[str] = []  # The step that is being read.

        def read(producer: str, term: Term) -> Term:
            """Give `term`, if the step that is being read runs after `producer`."""
            if (
                reading
                and producer not in order.after[reading[0]]
                and producer not in order.ancestors(order.after[reading[0]])
            ):
                raise Invalid(
                    f"{producer} has not run by then", f"Make {reading[0]} come after it."
                )
            return term

        scope = scope.extended({key: partial(read, *found) for key, found in readable.items()})
        # A step whose template is missing has been reported, and nothing more is known of it.
        missing = (f"{root}.{step}." for step in order.places if step not in steps)
        scope = replace(scope, open=(*scope.open, *missing))
        sequence = order.in_sequence() if self.globals.names else []
        writers = [self._writer(steps[each], template.owner) for each in sequence if each in steps]
        writers = [each for each in writers if each.keys]

        def read_global(name: str) -> Term:
            before = order.ancestors(order.after[reading[0]]) if reading and writers else steps
            own = latest(name, (each for each in writers if each.node in before))
            return FirstOf(options=[*own, self.globals.inherited[PREFIX + name]])

        scope = scope.extended({PREFIX + n: partial(read_global, n) for n in self.globals.names})
        own_limit = scope.read_static(template.fields.get("parallelism"), COUNT)
        limit = min(filter(None, (own_limit, self.parallelism)), default=None)
        graph = Graph(nodes={}, parallelism=limit, deciding=order.deciding)
        if fails_fast := is_on(template.fields.get("failFast")):
            graph.after_failure = "start_nothing"
        for step in steps.values():
            reading[:] = [step.name]
            node = graph.nodes[step.name] = self._node(
                f"{name}/{step.name}", step, template.owner, root, scope, limit
            )
            node.after = list(order.after[step.name])
            node.requires = order.requires.get(step.name)
            node.trigger = "succeeded" if node.requires is None else "ended"
            if fails_fast:  # Argo counts a failure even if `continueOn` covers it.
                node.allow_failure, node.allowed_verdicts = False, []
        reading.clear()
        check_cycles(graph.nodes, order.places)
        self._follow_exports(graph, steps, order, template.owner)
        if writers:
            self._check_globals(template, steps, order)
        outputs = read_arguments(template.outputs, scope, self.context, are_outputs=True).terms
        graph.outputs = {template.keys[output]: term for output, term in outputs.items()}
        graph.outputs |= carried(writers)
        return graph

    def _check_globals(self, template: Template, steps: dict[str, _Step], order: Order) -> None:
        owner, uses = template.owner, []
        is_free = not ("parallelism" in template.fields | self.spec or "retryStrategy" in self.spec)
        for step in steps.values():
            reads = read_in(step.place)
            reads |= self.globals.read_by(self.library.within(owner, step.place))
            writes, own = set(self._writer(step, owner).keys), self.globals.set_by(step.template)
            if not (reads or writes):
                continue
            is_prompt = is_free and step.template.is_leaf and not step.has_hooks
            is_prompt = is_prompt and not step.template.fields.keys() & _DELAYS
            before, is_loop = order.ancestors(order.after[step.name]), step.loop is not None
            uses.append(Use(step.name, step.place, before, reads, writes, own, is_loop, is_prompt))
            goes_on = child(step.place, "continueOn", "failed")
            if own and is_loop and step.template.is_leaf and is_on(goes_on):
                step.fields["continueOn"].problem(
                    "a loop's item that fails cannot set a global output, as it does in Argo",
                    "Put the step and its `continueOn` in a `steps` template, and loop over that.",
                )
        check_reads(uses)
        if template.body == "dag":
            check_dag_order(uses)

    def _follow_exports(
        self, graph: Graph, steps: dict[str, _Step], order: Order, owner: str
    ) -> None:
        """Have a resume run a step again after any earlier one that may have rewritten its input.

        A resume compares remote inputs before it runs anything, so it cannot see such a change.
        """
        if not any(each.exports for each in self.library.callees):
            return
        inside = {name: self.library.within(owner, step.place) for name, step in steps.items()}
        exporters = [name for name in steps if any(each.exports for each in inside[name])]
        for name, node in graph.nodes.items():
            if exporters and any(each.fetches for each in inside[name]):
                before = order.ancestors(order.after[name])
                node.follows = [each for each in exporters if each in before]
                node.after += [each for each in node.follows if each not in node.after]

    def hooks(
        self, fields: dict[str, Place], owner: str, scope: Scope, status: str, after: list[str]
    ) -> tuple[dict[str, NodeSpec], list[Writer]]:
        """The nodes for `onExit` and `hooks` (see `read_hooks`), and the globals they set."""
        writers = []

        def call(name: str, place: Place, own: dict[str, Place], scope: Scope) -> NodeSpec | None:
            if (template := self.library.for_step(owner, place, own)) is None:
                return None
            writers.append(Writer(name, self.globals.keys_of(template)))
            return self.call(template, self._arguments(own, scope), place, scope)

        return read_hooks(fields, call, scope, status, after), writers

    def _writer(self, step: _Step, owner: str) -> Writer:
        keys = self.globals.keys_of(step.template)
        if step.has_hooks:
            called = self.library.called_by(owner, step.place)
            keys = {name: [carrier(name)] for each in called for name in self.globals.keys_of(each)}
        return Writer(step.name, keys, step.loop is not None)

    def _static_inputs(
        self, template: Template, arguments: Arguments, scope: Scope
    ) -> dict[str, Json]:
        """The static inputs of a call, for which the template gets a graph of its own.

        They are needed only if some field that must be static reads an input. A recursive call has
        none, because it could ask for new graphs without end.
        """
        if not self.library.needs_static_inputs or any(each is template for each in self._callers):
            return {}
        values = {name: scope.static_value(term) for name, term in arguments.terms.items()}
        return {name: value for name, value in values.items() if isinstance(value, str)}

    def _steps(self, template: Template, order: Order) -> dict[str, _Step]:
        wanted = set(_RESULT.findall(json.dumps(template.place.value())))
        known = (*_STEP, *(("depends", "dependencies") if template.body == "dag" else ()))
        steps = {}
        for name, place in order.places.items():
            fields = read_fields(place, known, self.context)
            if len(fields.keys() & set(LOOPS)) > 1:
                place.problem("a step has one loop", f"Keep one of {', '.join(LOOPS)}.")
            if callee := self.library.for_step(template.owner, place, fields):
                steps[name] = _Step(name, place, fields, callee, name in wanted)
        return steps

    def _node(
        self, graph: str, step: _Step, owner: str, root: str, scope: Scope, limit: int | None
    ) -> NodeSpec:
        fields, inner = step.fields, scope.extended(_caller_variables(step.place))
        if step.loop:
            inner = inner.extended(as_variables({"item": Read(address=("item",))}))
        node = self.call(
            step.template,
            self._arguments(fields, inner),
            step.place,
            inner,
            result=step.gives_result,
        )
        if isinstance(node.body, Task) and node.body.outputs:
            # A loop gathers outputs only from the items that succeeded, but an item's hooks may
            # read the outputs of one that failed.
            node.body.outputs_after_failure = step.has_hooks or not step.loop
        if step.has_hooks:
            node = self._with_hooks(graph, step, node, owner, root, inner)
        if "when" in fields and fields["when"].text():
            node.when = fields["when"].read(inner.condition)
        if step.loop:
            lasting = [key for keys in self._writer(step, owner).keys.values() for key in keys]
            outputs = list(dict.fromkeys([*step.outputs, *lasting]))
            loop = Loop(each=node, parallelism=limit, outputs=outputs)
            written = self._items(step.loop, fields[step.loop], scope)
            listed: Term = text_operator("loop.items", written)
            if node.when is not None and ("item",) not in addresses(node.when):
                # The condition may be there to guard against text that is not a list. When it is
                # false, Argo does not fill in the outputs of other steps, and so finds no items.
                reads_steps = any(address[0] == "tasks" for address in addresses(written))
                fallback = (
                    Constant(value=[]) if reads_steps else text_operator("loop.itemsIfAny", written)
                )
                listed = choose(node.when, listed, fallback)
            node = NodeSpec(
                inputs={"items": listed}, strict=True, lasting_outputs=lasting, body=loop
            )
        for key, place in read_fields(fields.get("continueOn"), _VERDICTS, self.context).items():
            if place.value(meaning) is True:
                node.allow_failure = True
                node.allowed_verdicts += _VERDICTS[key]
                # In Argo a `steps` template ends as Failed, and never as Error.
                if key == "failed" and step.template.body == "steps":
                    node.allowed_verdicts += _VERDICTS["error"]
        return node

    def _with_hooks(
        self, graph: str, step: _Step, node: NodeSpec, owner: str, root: str, scope: Scope
    ) -> NodeSpec:
        """A group of the step and its hooks, so that what follows waits for them too."""
        own = results(step.name, step.template, self.scope, loop_in=None)
        scope = scope.extended(
            as_variables({f"{root}.{step.name}.{key}": term for key, term in own.items()})
        )
        writer = Writer(step.name, self.globals.keys_of(step.template))
        set_here = {
            PREFIX + name: FirstOf(
                options=[*latest(name, [writer]), scope.resolve([PREFIX + name])]
            )
            for name in writer.keys
        }
        scope, status = scope.extended(as_variables(set_here)), f"{root}.{step.name}.status"
        hooks, writers = self.hooks(step.fields, owner, scope, status, [step.name])
        for hook in hooks.values():
            hook.allow_failure, hook.trigger = True, "ended"
        outputs: dict[str, Term] = {
            key: Read(address=("tasks", step.name, "outputs", key)) for key in step.outputs
        }
        outputs[EXIT_CODE] = Read(address=("tasks", step.name, "exit_code"))
        lasting = carried([writer, *writers])
        self.context.graphs[graph] = Graph(
            nodes={step.name: node, **hooks}, outputs=outputs | lasting
        )
        return NodeSpec(lasting_outputs=list(lasting), body=Call(graph=graph, inline=True))

    def _arguments(self, fields: dict[str, Place], scope: Scope) -> Arguments:
        return read_arguments(self.library.declared(fields.get("arguments")), scope, self.context)

    def _items(self, kind: str, place: Place, scope: Scope) -> Term:
        """The items as the text of a JSON list."""
        if kind == "withItems":
            return text_operator("go.json", apply("list", *map(scope.structure, place.items())))
        if kind == "withParam":
            return scope.text_at(place)
        fields = read_fields(place, ("start", "end", "count", "format"), self.context)
        if ("end" in fields) == ("count" in fields):
            place.problem("a sequence has an `end` or a `count`", "Give it one of them.")
        defaults: dict[str, Term] = {
            "start": "0",
            "end": "0",
            "count": Constant(value=None),
            "format": "%d",
        }
        given = (scope.text_at(fields[k]) if k in fields else v for k, v in defaults.items())
        return text_operator("go.json", text_operator("count", *given))


def _caller_variables(caller: Place) -> Variables:
    """The variables in which a template finds the name of the step that calls it."""
    node = Read(address=("node", "id"))
    name = (caller.is_mapping and text(caller, "name")) or node
    return as_variables({"node.name": node, "steps.name": name, "tasks.name": name})
