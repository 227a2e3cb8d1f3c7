"""Keeps two runs from replacing the same champion, which each has found through `previous`.

Before a node that `challenges` starts, its run gets a pool of one unit for each champion. It holds
those until it ends, because only then can other runs see its labels. When they are granted, the
writer checks that the champions are still those that the run has found. If not, the node fails, and
the next resume looks them up again. After a resume, the same holds for the nodes that follow it.
"""

from collections.abc import Container
from datetime import datetime, timedelta
from typing import Final

from refloat.common.errors import Refused
from refloat.plan.previous import Previous, champions
from refloat.protocol.events import RunRetryRequested
from refloat.protocol.internal import PoolAnswered, PoolWanted
from refloat.protocol.pools import Portion
from refloat_scheduler.core import frames
from refloat_scheduler.core.state import NodeState, RunState
from refloat_scheduler.core.transitions import Transition

_OUTDATED: Final = "previous-outdated"


def must_ask(run: RunState, node: NodeState) -> bool:
    return not run.challenge and (
        node.spec.challenges or (node.spec.follows_challenge and bool(_decided(run)))
    )


def request(run: RunState, node: NodeState) -> PoolWanted:
    """It asks for all at once, so that two runs cannot each hold what the other waits for."""
    names = {_pool_of(run, each) for each in _champions(run)}
    portions = [Portion(name, 1, 1) for name in sorted(names)]
    return PoolWanted(
        node_id=node.id, attempt=node.attempt.number, portions=portions, challenges=True
    )


def needs_check(run: RunState, answer: PoolAnswered) -> bool:
    """Whether this is the grant with which the run's challenge would begin."""
    wanted = run.pool_users.get(answer.node_id)
    is_awaited = wanted is not None and wanted.challenges and wanted.seq == answer.wanted_seq
    return is_awaited and answer.answer == "granted"


def begin(run: RunState, granted: PoolWanted, now: datetime) -> None:
    """The pools pass from the node to the run, which serves every node that waits for them."""
    # Wins are ordered by this time, and another scheduler's clock may have been ahead.
    earlier = (each.found_since for each in _champions(run) if each.found_since)
    run.challenged_at = max([now, *(each + timedelta(microseconds=1) for each in earlier)])
    run.challenge = granted
    for node_id in [each for each, wanted in run.pool_users.items() if wanted.challenges]:
        del run.pool_users[node_id]
        frames.move(run, run.nodes[node_id], Transition.GRANT)


def wins(run: RunState, labels: dict[str, str]) -> list[tuple[datetime, dict[str, str]]]:
    """A win dates from the challenge, so a resume that only keeps its results does not renew it."""
    won = (each.labels for each in _champions(run) if each.labels.items() <= labels.items())
    return [(run.challenged_at, each) for each in won] if run.challenged_at else []


def has_lost(node: NodeState) -> bool:
    """Whether the node has failed because another run had replaced a champion."""
    return node.outcome == "failed" and node.cause is not None and node.cause.rule == _OUTDATED


def looks_again(run: RunState, command: RunRetryRequested) -> bool:
    """Whether this resume looks the champions up again, for which the run is compiled again.

    It also does if a champion lacked an output, which a resume of that run may have made since.
    """
    failed = [node for node in guarded(run) if node.outcome == "failed"]
    lacks = any(None in each.found["outputs"].values() for each in _champions(run) if each.found)
    return not command.only_nodes and any(
        has_lost(node) or (lacks and node.spec.challenges) for node in failed
    )


def is_guarded(node: NodeState) -> bool:
    """Whether another run undoes the node's work when it becomes the champion."""
    return node.spec.challenges or node.spec.follows_challenge


def guarded(run: RunState) -> list[NodeState]:
    return list(filter(is_guarded, run.root.nodes.values())) if run.root else []


def check_repeat(run: RunState, command: RunRetryRequested, rerunning: Container[str]) -> None:
    """A run is never compared with itself, so it replaces its own win only if someone says so.

    Keeping the node is no way out, since the run would then give a score that it never published.
    """
    for node in _decided(run) if run.summary.wins else ():
        if node.id in rerunning and node.id not in command.from_nodes:
            message = (
                f"run {command.run_id} has become a champion, and this retry could run {node.id}"
                " again with a worse result. Start a new run, which is compared with it. Or pass"
                f" --from {node.id} to replace the result in any case."
            )
            raise Refused("conflict", message)


def _decided(run: RunState) -> list[NodeState]:
    return [node for node in guarded(run) if node.spec.challenges and node.outcome == "succeeded"]


def _champions(run: RunState) -> list[Previous]:
    return champions(run.plan.previous) if run.plan else []


def _pool_of(run: RunState, champion: Previous) -> str:
    labels = ",".join(f"{name}={value}" for name, value in sorted(champion.labels.items()))
    return f"{run.summary.pipeline_name}[{labels}]"
