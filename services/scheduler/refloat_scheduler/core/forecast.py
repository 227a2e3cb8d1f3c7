"""Works out what a resume would do with each node, for `refloat retry --dry-run`.

The real resume is applied to a copy of the state, which then advances as far as it can without
running anything. So the forecast cannot disagree with the resume about the nodes that it reaches.
The nodes beyond those wait for results that do not exist yet, and this module reasons about them.
"""

from contextlib import suppress
from datetime import datetime

from refloat.common.problems import Invalid
from refloat.plan.model import Call, Loop, NodeSpec, Resource, Search, Task
from refloat.plan.terms import addresses, evaluate_all
from refloat.protocol.events import Event, Forecast
from refloat_scheduler.core import handle
from refloat_scheduler.core.advance import identity_of, kept_result
from refloat_scheduler.core.ordering import ordering_of
from refloat_scheduler.core.outdated import makers_of
from refloat_scheduler.core.scopes import scope_of
from refloat_scheduler.core.state import NodeState, RunState
from refloat_scheduler.core.transitions import Phase


def forecast(copy: RunState, retry: Event, now: datetime) -> list[Forecast]:
    """Raises Refused if the resume would be refused. `copy` must be thrown away afterwards."""
    before = {node.id: _standing(copy, node) for node in copy.nodes.values()}
    copy.unbounded = True
    for _ in handle(copy, retry, now):
        pass
    live = list(copy.root.walk()) if copy.root else []
    shown = (n for n in live if not n.inner or (n.inner.search and n.phase is Phase.OPEN))
    found = {node.id: _forecast(copy, node, before.get(node.id)) for node in shown}
    _propagate_through_after(copy, live, found)
    for node in (each for each in live if each.id in found and each.outcome is None):
        found[node.id].tasks = _count_tasks(copy, node.spec, {})
    return list(found.values())


def _standing(run: RunState, node: NodeState) -> str:
    """A node's outcome. One that has none is `under way`, or is still `pending`."""
    is_under_way = not run.summary.finished and node.phase not in (Phase.BLOCKED, Phase.QUEUED)
    return node.outcome or ("under way" if is_under_way else "pending")


def _count_tasks(run: RunState, spec: NodeSpec, counted: dict[str, int | None]) -> int | None:
    """How many tasks a node stands for, or None if only the run can tell.

    `counted` has the answer for each graph. It is None while the graph is being counted, which
    makes that the answer for a recursion.
    """
    body = spec.body
    if isinstance(body, Loop | Search) or (isinstance(body, Call) and body.generated):
        return None
    if not isinstance(body, Call):
        return 1
    if body.graph not in counted:
        counted[body.graph] = None
        sizes = [_count_tasks(run, each, counted) for each in run.graphs[body.graph].nodes.values()]
        counted[body.graph] = None if None in sizes else sum(filter(None, sizes))
    return counted[body.graph]


def _propagate_through_after(
    run: RunState, live: list[NodeState], found: dict[str, Forecast]
) -> None:
    """Pass `run` and `undecided` on to the nodes that may read such a node's side effects."""
    for action in ("run", "undecided"):
        pending = [n for n in live if n.id in found and found[n.id].action == action]
        seen = {node.id for node in pending}
        for node in pending:
            spreads_to = [node.frame.owner] if node.frame.owner else []
            for other in node.dependants if not node.history.removed else ():
                entry = found.get(other.id)
                is_open = (
                    entry
                    and other.phase is not Phase.FINISHED
                    and other.history.resume_action != "keep"
                )
                follows = node.name in ordering_of(run, other.spec).follows
                if not (entry and is_open and follows) or entry.action in ("run", action):
                    continue
                if action == "run" and other.spec.when is None:
                    entry.action, entry.reason = "run", f"it comes after {node.id}, which runs"
                    spreads_to.append(other)
                else:
                    entry.action, entry.reason = "undecided", f"it may run again after {node.id}"
                    spreads_to += [other] if action == "undecided" else []
            pending += (each for each in spreads_to if each.id not in seen)
            seen.update(each.id for each in spreads_to)


def _forecast(run: RunState, node: NodeState, before: str | None) -> Forecast:
    """Forecast one node. `before` is how it stood before the resume."""

    def entry_for(action: str, reason: str) -> Forecast:
        return Forecast.model_validate({"node_id": node.id, "action": action, "reason": reason})

    if before == "under way":
        return entry_for("keep", "it is under way, and goes on")
    if node.inner:
        return entry_for("run", "the search goes on")
    if node.gate:
        return entry_for(
            "run", "it waits for approval" if node.gate.waits_for == "approval" else "it sleeps"
        )
    if node.phase is Phase.COMPILING:
        return entry_for("undecided", "its graph is compiled again, and what is unchanged is kept")
    if node.outcome in ("skipped", "cancelled"):
        return entry_for("skip", node.reason or "it stays cancelled")
    if node.outcome == "failed":
        return entry_for("keep", "its failure is allowed" if node.tolerated else "it stays failed")
    if node.outcome == "succeeded":
        return entry_for(
            "keep", "you asked to keep it" if node.history.resume_action else "it is unchanged"
        )
    if node.phase is Phase.JUDGING:
        return entry_for("run", "it will fail: one of its expressions cannot be evaluated")
    unfinished_upstream = [
        name for name in node.spec.after if node.frame.nodes[name].phase is not Phase.FINISHED
    ]
    if reason := _why_it_must_run(run, node, before, unfinished_upstream):
        if unfinished_upstream and node.spec.when is not None:
            return entry_for("undecided", f"it runs if its condition holds: {reason}")
        return entry_for("run", reason)
    if node.history.resume_action == "keep":
        return entry_for("keep", "you asked to keep it")
    body = node.spec.body
    read = {
        address[1]
        for term in node.spec.terms
        for address in addresses(term)
        if address[0] == "tasks"
    }
    makers = makers_of(run, node.history.result) if node.history.result else []
    if waited_for := [maker.id for maker in makers if maker.phase is not Phase.FINISHED]:
        return entry_for("undecided", f"it is kept if {', '.join(waited_for)} makes the same again")
    if isinstance(body, Task | Resource) and read.isdisjoint(unfinished_upstream):
        with suppress(Invalid):
            identity = identity_of(
                run, node, body, evaluate_all(node.spec.inputs, scope_of(run, node))
            )
            if kept_result(run, node, identity):
                return entry_for("keep", "it is unchanged")
            return entry_for("run", "its inputs have changed")
    return entry_for(
        "undecided", f"it is kept if what it gets from {', '.join(unfinished_upstream)} is the same"
    )


def _why_it_must_run(
    run: RunState, node: NodeState, before: str | None, unfinished_upstream: list[str]
) -> str:
    """Return why the node runs whatever the nodes before it produce, or "" if it might be kept."""
    result, body = node.history.result, node.spec.body
    if node.history.outdated:
        return node.history.outdated
    if node.history.resume_action == "discard":
        return "you asked to rerun it, or what it depends on"
    if before is None:
        return "it is new"
    if before in ("skipped", "cancelled", "pending") and result is None:
        return "it was cancelled" if before == "cancelled" else "it has not run"
    if before == "failed" and not node.tolerated:
        changes = _changes(run, node)
        return f"it failed, and {changes}" if changes.startswith("its code") else "it failed"
    if node.history.resume_action == "keep":
        return ""
    is_superseded = result is not None and result.seq <= node.min_result_seq
    if node.spec.trigger != "succeeded" and (unfinished_upstream or is_superseded):
        return "it must see the new outcome"
    if is_superseded:
        return "what it comes after has run again"
    if isinstance(body, Call | Loop | Search):
        return ""
    if result is None:
        return "what it made was removed when the run ended"
    return _changes(run, node)


def _changes(run: RunState, node: NodeState) -> str:
    """Say how a task's definition differs from that of its last result, or return ""."""
    result, body = node.history.result, node.spec.body
    if result is None or not isinstance(body, Task | Resource):
        return ""
    if run.hasher(body).is_definition_of(result.identity):
        return ""
    files, step = (body.files, body.step) if isinstance(body, Task) else (None, None)
    for what, before, now in (
        ("its code has", result.code, step.code if step else None),
        ("its files have", result.files, files),
    ):
        old, new = (run.bundles.get(each or "", {}) for each in (before, now))
        changed = {name for name, _ in old.items() ^ new.items()}
        # What was edited says more than what that edit has brought into reach.
        names = sorted(
            changed, key=lambda n: (n.startswith("the "), n not in old or n not in new, n)
        )
        if names and (old or not before):
            more = f" and {len(names) - 3} more" if len(names) > 3 else ""
            return f"{what} changed: {', '.join(names[:3])}{more}"
    return "its definition has changed"
