"""Turns Flyte's workflows into graphs: their tasks, calls, maps, conditionals and gates."""

from collections.abc import Mapping
from typing import Final, TypeVar

from refloat.common.problems import quote
from refloat.plan.gates import Gate, Question
from refloat.plan.manifests import at
from refloat.plan.model import Call, Generated, Graph, Loop, NodeSpec
from refloat.plan.terms import (
    Constant,
    IfPresent,
    Join,
    ListOf,
    MapOf,
    Read,
    Term,
    addresses,
    apply,
)
from refloat_compiler.frontends.common.graphs import producers
from refloat_compiler.frontends.flyte.params import shown_type
from refloat_compiler.frontends.flyte.reading import Reading
from refloat_compiler.frontends.flyte.source import Binding, Case, Condition, Node, Wait
from refloat_compiler.frontends.flyte.task import Tasks

T = TypeVar("T")

_ANSWER: Final = "value"
"""The name under which a person gives what `wait_for_input` asks for."""
_TRUE: Final = Constant(value=True)
_FALSE: Final = Constant(value=False)


class Broken(Exception):
    """The source names something that it does not have, so it is not as Refloat wrote it."""


def to_term(binding: Binding, known: Mapping[tuple[str, str], Term] | None = None) -> Term:
    """`known` has the terms that stand for outputs, by node and name. A parameter has no node."""
    if binding.items is not None:
        return ListOf(items=[to_term(each, known) for each in binding.items])
    if binding.entries is not None:
        return MapOf(entries={key: to_term(each, known) for key, each in binding.entries.items()})
    if binding.param is not None:
        key, address = ("", binding.param), tuple(["params", binding.param])  # noqa: C409
    elif binding.node is not None:
        key = binding.node, binding.output
        address = ("tasks", binding.node, "outputs", binding.output)
    else:
        return Constant(value=binding.value)
    term = (known or {}).get(key, Read(address=address))
    return apply("part", term, *(Constant(value=e) for e in binding.path)) if binding.path else term


class Workflows:
    def __init__(self, reading: Reading) -> None:
        self.reading, self.tasks = reading, Tasks(reading)
        self._begun = set[str]()

    def add(self, key: str, name: str, params: Mapping[str, Term]) -> Graph:
        """Add a workflow to the plan under `name`, unless it is there already."""
        workflow, graphs = _get(self.reading.flyte.graphs, key), self.reading.context.graphs
        if name in self._begun:
            return _get(graphs, name)
        self._begun.add(name)
        reader = _WorkflowReader(self, name, params, workflow.fails_at_once)
        nodes = reader.nodes(workflow.nodes)
        if workflow.on_failure:
            handler = reader.failure_node(workflow.on_failure, takes_error=workflow.takes_error)
            nodes[workflow.on_failure.name] = handler.model_copy(update={"after": list(nodes)})
        outputs = {each: reader.term(binding) for each, binding in workflow.outputs.items()}
        if outside := reader.add_graph(name, nodes, outputs):
            raise Broken(f"there is no node {quote(outside[0])}")
        return graphs[name]


class _WorkflowReader:
    def __init__(
        self, workflows: Workflows, name: str, params: Mapping[str, Term], fails_at_once: bool
    ) -> None:
        self._workflows, self._reading, self._name = workflows, workflows.reading, name
        self._fails_at_once = fails_at_once
        self._known = {("", each): term for each, term in params.items()}

    def term(self, binding: Binding) -> Term:
        return to_term(binding, self._known)

    def add_graph(
        self, name: str, nodes: dict[str, NodeSpec], outputs: dict[str, Term]
    ) -> list[str]:
        """Returns the nodes outside it that it waits for."""
        awaited, earlier = producers(outputs.values()), set[str]()
        for own, node in nodes.items():
            awaited += node.after
            if (set(node.after) & nodes.keys()) - earlier:
                raise Broken(f"the node {quote(own)} comes before one that it waits for")
            node.after = [each for each in node.after if each in nodes]
            node.follows = [each for each in node.follows if each in nodes]
            earlier.add(own)
        graph = Graph(nodes=nodes, outputs=outputs)
        graph.after_failure = "cancel" if self._fails_at_once else "go_on"
        self._reading.context.graphs[name] = graph
        return [each for each in dict.fromkeys(awaited) if each not in nodes]

    def nodes(self, listed: list[Node], when: Term | None = None) -> dict[str, NodeSpec]:
        nodes = {}
        for node in listed:
            if not self._reading.context.reserve_nodes(self._reading.at(node.place, node.name), 1):
                break
            spec = nodes[node.name] = self._node(node)
            spec.when = when
            read = producers(spec.terms)
            spec.follows += (each for each in node.after if each not in (*read, *spec.after))
            spec.after = list(dict.fromkeys([*node.after, *spec.after, *read]))
        return nodes

    def failure_node(self, node: Node, *, takes_error: bool) -> NodeSpec:
        error = {"failed_node_id": "node_id", "message": "message"}
        read: dict[str, Term] = {k: Read(address=("run", "failure", v)) for k, v in error.items()}
        spec = self._node(node, {"err": MapOf(entries=read)} if takes_error else {})
        spec.trigger = "always"
        spec.when = apply("compare", Read(address=("run", "state")), "==", "failed")
        return spec

    def _node(self, node: Node, more: Mapping[str, Term] | None = None) -> NodeSpec:
        inputs = {name: self.term(each) for name, each in node.inputs.items()} | dict(more or {})
        if node.cases is not None:
            return self._conditional(node, node.cases)
        if node.gate:
            return self._gate(node, node.gate, inputs)
        if not node.map:
            return self._call(node, inputs)[0]
        lists = [apply("part", _get(inputs, name)) for name in node.map.over]
        for number, name in enumerate(node.map.over):
            inputs[name] = apply("part", Read(address=("item",)), Constant(value=number))
            # A list that says what it is must pass that on to its items.
            if tag := (node.inputs[name].entries or {}).get("$type"):
                kind = Constant(value=at(tag.value, "of"))
                inputs[name] = MapOf(entries={"$type": kind, "value": inputs[name]})
        each, outputs = self._call(node, inputs)
        loop = Loop(
            each=each,
            parallelism=node.map.parallelism,
            outputs=outputs,
            keeps_places=True,
            min_successes=node.map.min_successes,
            after_failure="go_on" if node.map.runs_all else "cancel",
        )
        return NodeSpec(inputs={"items": apply("zip", *lists)}, body=loop)

    def _call(self, node: Node, inputs: dict[str, Term]) -> tuple[NodeSpec, list[str]]:
        """The node for one run of a task or a workflow, and the names of its outputs."""
        flyte, own = self._reading.flyte, f"{self._name}/{node.name}"
        if node.graph is not None:
            name = f"{self._reading.source.graph}:{node.graph}"
            graph = self._workflows.add(node.graph, name, {})
            for constant in self._constants_of(graph):
                inputs[constant] = Read(address=("params", constant))
            return NodeSpec(inputs=inputs, body=Call(graph=name)), list(graph.outputs)
        given: dict[str, Term] = {name: Read(address=("params", name)) for name in inputs}
        if node.task is None:
            self.add_graph(own, {}, {name: _get(given, each) for name, each in node.echoes.items()})
            return NodeSpec(inputs=inputs, body=Call(graph=own)), list(node.echoes)
        task = _get(flyte.tasks, node.task)
        if not task.dynamic:
            return self._workflows.tasks.node(node.task, inputs), list(task.outputs)
        planned: dict[str, Term] = {
            name: Read(address=("tasks", "plan", "outputs", name)) for name in ("source", "params")
        }
        nodes = {
            "plan": self._workflows.tasks.node(node.task, given),
            "run": NodeSpec(
                after=["plan"], inputs=planned, body=Call(graph="", generated=Generated())
            ),
        }
        self.add_graph(
            own,
            nodes,
            {name: Read(address=("tasks", "run", "outputs", name)) for name in task.outputs},
        )
        return NodeSpec(inputs=inputs, body=Call(graph=own)), list(task.outputs)

    def _constants_of(self, graph: Graph) -> list[str]:
        """The files among a graph's constants, which it must be given as parameters."""
        graphs, found = [graph], set[str]()
        for each in graphs:
            read = (address for term in each.terms for address in addresses(term))
            found.update(address[1] for address in read if address[0] == "params")
            calls = (node.body for node in each.nodes.values() if isinstance(node.body, Call))
            graphs += (self._reading.context.graphs[call.graph] for call in calls if call.inline)
        return [name for name in self._reading.flyte.constants if name in found]

    def _gate(self, node: Node, wait: Wait, inputs: dict[str, Term]) -> NodeSpec:
        if wait.sleep is not None:
            return NodeSpec(inputs={"duration": Constant(value=wait.sleep)}, body=Gate())
        gate, shown = Gate(approval=True), list[Term]([wait.message])
        if wait.asks:
            kind = shown_type(wait.asks)
            question = Question(type="str" if kind == "path" else kind, choices=wait.asks.values)
            gate.questions[_ANSWER] = question
            self._known[node.name, "o0"] = Read(address=("tasks", node.name, "outputs", _ANSWER))
        for name, term in inputs.items():  # An approval passes on the value that it is about.
            approved = Read(address=("tasks", node.name, "outputs", "by"))
            self._known[node.name, name] = IfPresent(test=approved, then=term, otherwise=term)
            shown += [": ", apply("shown", term)]
        return NodeSpec(inputs={"message": Join(parts=shown)}, timeout=wait.timeout, body=gate)

    def _conditional(self, node: Node, cases: list[Case]) -> NodeSpec:
        """A group with the nodes of every case, in which only those of the first true one run."""
        tests = [self._condition(each.condition) if each.condition else _TRUE for each in cases]

        def choose(options: list[Term]) -> Term:
            chosen: Term = Constant(value=None)
            for test, option in zip(tests[::-1], options[::-1], strict=True):
                chosen = option if test is _TRUE else _if(test, option, chosen)
            return chosen

        nodes: dict[str, NodeSpec] = {}
        for case in cases:
            when = choose([_TRUE if each is case else _FALSE for each in cases])
            nodes |= self.nodes(case.nodes, when)
            if case.error is not None:
                fails = {"message": apply("fail", case.error)}
                nodes[f"{node.name}_fail"] = NodeSpec(
                    when=when, after=producers([when]), inputs=fails, body=Gate()
                )
        outputs = {
            name: choose([self.term(case.outputs.get(name, Binding())) for case in cases])
            for name in dict.fromkeys(name for case in cases for name in case.outputs)
        }
        followed = [each for spec in nodes.values() for each in spec.follows if each not in nodes]
        after = self.add_graph(name := f"{self._name}/{node.name}", nodes, outputs)
        return NodeSpec(after=after, follows=followed, body=Call(graph=name, inline=True))

    def _condition(self, condition: Condition) -> Term:
        """A part is evaluated only if it is needed, so a test for None can guard a comparison."""
        if condition.parts:
            left, right = map(self._condition, condition.parts)
            return (
                _if(left, right, _FALSE) if condition.operator == "and" else _if(left, _TRUE, right)
            )
        if not condition.values or condition.operator in ("and", "or"):
            raise Broken("a condition compares nothing")
        left, right = (apply("part", self.term(each)) for each in condition.values)
        return apply("compare", left, condition.operator, right)


def _if(test: Term, then: Term, otherwise: Term) -> Term:
    return IfPresent(test=apply("or_null", test), then=then, otherwise=otherwise)


def _get(named: Mapping[str, T], name: str) -> T:
    if name not in named:
        raise Broken(f"there is no {quote(name)}")
    return named[name]
