"""What every template that runs something has: a node whose inputs are all that it reads."""

from dataclasses import dataclass, field, replace
from functools import partial

from refloat.plan.terms import Read, Term, addresses
from refloat_compiler.frontends.argo.scope import Scope, Variables


@dataclass
class Leaf:
    outside: Scope
    """Its terms read the graph, and those of `inside` the node's inputs."""
    inputs: dict[str, Term] = field(default_factory=dict)

    @property
    def inside(self) -> Scope:
        layers: list[Variables] = [
            {name: partial(self._variable, name) for name in layer} for layer in self.outside.layers
        ]
        return replace(self.outside, layers=tuple(layers), split=self._split, params={})

    def take(self, name: str, term: Term) -> Term:
        if not any(addresses(term)):
            return term
        self.inputs[name] = term
        return Read(address=("inputs", name))

    def _variable(self, name: str) -> Term:
        return self.take(name, self.outside.resolve(name.split(".")))

    def _split(self, text: str) -> list[Term]:
        pieces = self.outside.split(text)
        return [p if isinstance(p, str) else self.take(next(addresses(p))[1], p) for p in pieces]
