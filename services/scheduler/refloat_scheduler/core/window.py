"""Limits how many of a run's attempts exist before they have started.

Without a limit, a large loop would put all its items into the executors' queue, or as pending pods
into the cluster. But an attempt that waits, say for a GPU, must not keep the run's other tasks from
starting. So waiting attempts leave the window, and count against the loops around them instead.
"""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Final

from refloat_scheduler.core.state import Frame, NodeState, RunState

WINDOW: Final = 128
"""The most attempts of a run that are queued. A loop also pauses when this many inside it wait."""
MAX_WAITING: Final = 1024
"""With this many attempts waiting, a run schedules no more at all."""


def next_ready(run: RunState) -> NodeState | None:
    """The ready node whose turn it is, or None if there is none or the run has no room."""
    most = run.plan.parallelism if run.plan else None
    if not run.unbounded and most and len(run.attempting) >= most:
        return None
    for node in run.granted.values():
        return node
    if not run.unbounded and (len(run.unstarted) >= WINDOW or len(run.waiting) >= MAX_WAITING):
        return None
    for frame, items in run.paused.items():
        if not _is_paused(run, frame):
            return next(iter(items.values()))
    while run.ready:
        node = next(iter(run.ready.values()))
        if not _is_paused(run, node.frame):
            return node
        # This only saves passing over the item again, so a replay that omits it decides the same.
        run.paused.setdefault(node.frame, OrderedDict())[node.id] = run.ready.pop(node.id)
    return None


def leave_ready(run: RunState, node: NodeState) -> None:
    run.granted.pop(node.id, None)
    if run.ready.pop(node.id, None) is None and node.frame in run.paused:
        run.paused[node.frame].pop(node.id, None)
        if not run.paused[node.frame]:
            del run.paused[node.frame]


def begin_waiting(run: RunState, node: NodeState) -> None:
    if node.id in run.unstarted:
        run.unstarted.remove(node.id)
        run.waiting.add(node.id)
        count_waiting(node, 1)


def leave(run: RunState, node: NodeState) -> None:
    """Call this when a node's attempt has started or ended."""
    run.unstarted.discard(node.id)
    if node.id in run.waiting:
        run.waiting.remove(node.id)
        count_waiting(node, -1)


def count_waiting(node: NodeState, more: int) -> None:
    """Count a node against the loops around it. One that is in line for a pool counts too."""
    for frame in _frames_around(node):
        frame.waiting += more


def _is_paused(run: RunState, frame: Frame) -> bool:
    return frame.graph is None and frame.waiting >= WINDOW and not run.unbounded


def _frames_around(node: NodeState) -> Iterator[Frame]:
    around: NodeState | None = node
    while around:
        yield around.frame
        around = around.frame.owner
