"""What is known about each step of a plan before anything has run."""

from collections.abc import Iterator
from contextlib import suppress

from refloat.model import Json
from refloat.plan import Plan, Runnable
from refloat.problems import Invalid
from refloat.terms import addresses, evaluate_all


def foresee(plan: Plan, params: dict[str, Json]) -> Iterator[tuple[Runnable, dict[str, Json]]]:
    """Each task and resource, with those of its inputs that depend only on parameters."""
    for node in plan.graphs[plan.entry].nodes.values():
        known: dict[str, Json] = {}
        for name, term in node.inputs.items():
            if all(address[0] == "params" for address in addresses(term)):
                with suppress(Invalid):  # The front end has reported it, with its place.
                    known |= evaluate_all({name: term}, {"params": params})
        yield node.body, known
