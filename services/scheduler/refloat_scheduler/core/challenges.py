"""Keeps two runs from replacing the same champion, which each has found through `previous`.

Before a node that `challenges` starts, its run gets a pool of one unit for each champion. It holds
those until it ends, because only then can other runs see its labels. When they are granted, the
writer checks that the champions are still those that the run has found. If not, the node fails, and
the next resume looks them up again.
"""

from typing import Final

from refloat.plan.previous import Previous, champions
from refloat.protocol.events import RunRetryRequested
from refloat.protocol.internal import PoolAnswered, PoolWanted
from refloat.protocol.pools import Portion
from refloat_scheduler.core import frames
from refloat_scheduler.core.state import NodeState, RunState
from refloat_scheduler.core.transitions import Transition

_OUTDATED: Final = "previous-outdated"


def request(run: RunState, node: NodeState) -> PoolWanted:
    """It asks for all at once, so that two runs cannot each hold what the other waits for."""
    assert run.plan is not None
    names = {_pool_of(run, each) for each in champions(run.plan.previous).values()}
    portions = [Portion(name, 1, 1) for name in sorted(names)]
    return PoolWanted(
        node_id=node.id, attempt=node.attempt.number, portions=portions, challenges=True
    )


def needs_check(run: RunState, answer: PoolAnswered) -> bool:
    """Whether this is the grant with which the run's challenge would begin."""
    wanted = run.pool_users.get(answer.node_id)
    is_awaited = wanted is not None and wanted.challenges and wanted.seq == answer.wanted_seq
    return is_awaited and answer.answer == "granted"


def begin(run: RunState, granted: PoolWanted) -> None:
    """The pools pass from the node to the run, which serves every node that waits for them."""
    run.challenge = granted
    for node_id in [each for each, wanted in run.pool_users.items() if wanted.challenges]:
        del run.pool_users[node_id]
        frames.move(run, run.nodes[node_id], Transition.GRANT)


def won(run: RunState, labels: dict[str, str]) -> list[dict[str, str]]:
    """The labels of the champions that the run replaces, if it ends with these labels."""
    challenged = champions(run.plan.previous) if run.plan and run.challenge else {}
    return [each.labels for each in challenged.values() if each.labels.items() <= labels.items()]


def has_lost(node: NodeState) -> bool:
    """Whether the node has failed because another run had replaced a champion."""
    return node.outcome == "failed" and node.cause is not None and node.cause.rule == _OUTDATED


def looks_again(run: RunState, command: RunRetryRequested) -> bool:
    """Whether this resume looks the champions up again, for which the run is compiled again."""
    return bool(run.root and not command.only_nodes and any(map(has_lost, run.root.nodes.values())))


def _pool_of(run: RunState, champion: Previous) -> str:
    labels = ",".join(f"{name}={value}" for name, value in sorted(champion.labels.items()))
    return f"{run.summary.pipeline_name}[{labels}]"
