"""Finds the results that a resume must not keep, although their identity is unchanged.

A result is outdated if one of its dependencies has changed, if one of its artifacts is damaged, or
if a `finally` task may have undone its work. Only an executor can see the first two. So the
scheduler sends it `results_to_check`, and gives the part that failed the check to `outdated_by`.
"""

from collections.abc import Iterable, Iterator

from refloat.common.values import artifacts_in
from refloat.plan.terms import addresses
from refloat.protocol.events import Dependency
from refloat.protocol.internal import ResultsToCheck
from refloat_scheduler.core.ordering import followed
from refloat_scheduler.core.state import Frame, NodeState, Result, RunState

DAMAGED = "an artifact that it made is missing or damaged"


def results_to_check(run: RunState) -> ResultsToCheck:
    """List the run's dependencies and artifacts, each once however many results share it."""
    results = [result for _, result in _results(run)]
    dependencies = dict.fromkeys(each for result in results for each in _checked(run, result))
    uris = dict.fromkeys(uri for result in results for uri in _uris(result))
    return ResultsToCheck(dependencies=list(dependencies), artifacts=list(uris))


def outdated_by(run: RunState, broken: ResultsToCheck) -> dict[str, str]:
    """Return, by node id, the reason for each result that relies on something in `broken`."""
    changed, damaged, reasons = set(broken.dependencies), set(broken.artifacts), {}
    for node, result in _results(run) if changed or damaged else ():
        if not damaged.isdisjoint(_uris(result)):
            reasons[node.id] = DAMAGED
        elif found := next((each for each in _checked(run, result) if each in changed), None):
            what = f"the {found.kind} {found.name}".rstrip()
            reasons[node.id] = (
                f"{what} has changed" if found.digest else f"{what} cannot be checked"
            )
    return reasons


def undone_by_finally(
    run: RunState, rerunning: Iterable[NodeState]
) -> Iterator[tuple[NodeState, str]]:
    """Yield the upstream nodes of `rerunning` whose work a `finally` task may have removed.

    Refloat cannot tell a `finally` task that cleans up from one that only notifies. But neither
    kind can touch an artifact or a number. So this concerns only nodes that are followed for their
    side effects, and nodes that gave the `finally` task some text, which may be the name of what to
    remove.
    """
    finals: dict[Frame, list[NodeState]] = {}

    def finals_around(frame: Frame) -> list[NodeState]:
        if frame not in finals:
            own = frame.nodes.values() if frame.graph else ()
            outer = finals_around(frame.owner.frame) if frame.owner else []
            finals[frame] = [node for node in own if node.spec.trigger == "always"] + outer
        return finals[frame]

    for node in rerunning:
        if node.final or not (around := finals_around(node.frame)):
            continue
        by_order = {other.name for other in followed(run, node)}
        for other in (node.frame.nodes[name] for name in node.spec.after):
            for final in around if other.outcome == "succeeded" else ():
                is_later = final.history.ran_at > other.history.ran_at > 0
                if is_later and (other.name in by_order or _may_know_names_from(final, other)):
                    yield other, f"{final.id} may have removed what it made; --keep keeps it"
                    break


def _may_know_names_from(final: NodeState, other: NodeState) -> bool:
    if final.frame is not other.frame:
        return False
    found = (address for term in final.spec.terms for address in addresses(term))
    names = (each[3] for each in found if each[:3] == ("tasks", other.name, "outputs") and each[3:])
    return other.name in final.spec.follows or any(
        isinstance(other.outputs.get(name), str) for name in names
    )


def _results(run: RunState) -> Iterator[tuple[NodeState, Result]]:
    """Yield every stored result, even of nodes that have left the graph, as they may return."""
    return ((node, node.history.result) for node in run.nodes.values() if node.history.result)


def makers_of(run: RunState, result: Result) -> list[NodeState]:
    """Return the nodes of this run that created a Secret or a ConfigMap which the result used.

    Such an object is removed when the run ends, so a resume cannot check it. It counts as unchanged
    once its node has created it again with the same identity.
    """
    return [run.nodes[each.made_by] for each in result.dependencies if each.made_by in run.nodes]


def _checked(run: RunState, result: Result) -> Iterable[Dependency]:
    outside = (each for each in result.dependencies if each.made_by not in run.nodes)
    # An attempt that failed may not have come far enough to learn a digest.
    return (each for each in outside if each.digest or not result.cause)


def _uris(result: Result) -> Iterator[str]:
    return (each["uri"] for each in artifacts_in(result.outputs) if each["uri"])
