"""Decides which nodes a resume (`refloat retry`) reopens.

Every node that might come out differently is reset: those that did not pass, those that the user or
a revision names, those that are outdated, and all that depend on them. Resetting too many costs no
work, because a reset node whose identity is that of its last result keeps that result.
"""

from collections.abc import Callable, Iterable

from refloat.common.errors import Refused
from refloat.common.problems import Problem, quote, suggest
from refloat.plan.previous import champions
from refloat.protocol import events, internal
from refloat.protocol.events import Reopening, Revision, RunRetryRequested
from refloat.protocol.node_ids import ancestors
from refloat_scheduler.core import challenges
from refloat_scheduler.core.outdated import (
    DAMAGED,
    outdated_by,
    results_to_check,
    undone_by_finally,
)
from refloat_scheduler.core.revisions import changed_nodes
from refloat_scheduler.core.state import Frame, NodeState, RunState
from refloat_scheduler.core.transitions import Phase


def compile_request(run: RunState, command: RunRetryRequested) -> internal.CompileRequest:
    """Build the request to compile a revised run. Nothing is committed until that succeeds."""
    assert run.revised is not None
    _check_combination(command)
    if not command.dry_run:  # A forecast reports a fix's problems first.
        _check_ended(run)
    replaced = [] if command.source is None else ["source", "files", "pipelines", "git"]
    # A source that is edited in the browser comes alone, and its steps keep the run's code.
    brings_code = command.codebase or any(name.endswith(".py") for name in command.files)
    replaced += ["codebase"] if brings_code else []
    replaced += ["trials"] if replaced or command.trials else []
    replaced += ["local"] if command.source is not None or command.local else []
    submission = run.revised.model_copy(update={name: getattr(command, name) for name in replaced})
    if command.source is not None:
        submission.pipeline = command.pipeline
    # The new source travels in the submission. The copy of the command keeps only an empty one,
    # which shows that it revises the run.
    light: dict[str, object] = {
        "source": None if command.source is None else "",
        "files": {},
        "pipelines": {},
        "codebase": None,
        "local": None,
    }
    retry = command.model_copy(update=light | {"if_epoch": run.summary.epoch})
    previous = run.plan.previous if run.plan else {}
    if challenges.looks_again(run, command):
        stale = [each.labels for each in champions(previous)]
        previous = {name: each for name, each in previous.items() if each.labels not in stale}
    return internal.CompileRequest(
        run_id=command.run_id,
        submission=submission,
        retry=retry,
        premises=results_to_check(run),
        previous=previous,
        stored_as=run.summary.stored_as,
    )


def check_request(run: RunState, command: RunRetryRequested) -> internal.Compilation | None:
    """Build the request for an executor to check the results of a run that is not revised.

    Return None if there is nothing to check.
    """
    if run.plan is None or (command.only_nodes and not run.summary.finished):
        return None
    request = compile_request(run, command)
    if request.premises == internal.ResultsToCheck() and not run.plan.path_params:
        return None
    about = run.summary.model_dump(include={"run_id", "run_uid", "project"})
    return internal.Compilation(**about, plan=run.plan, params=run.params, revising=request)


def decide_retry(
    run: RunState,
    command: RunRetryRequested,
    revision: Revision | None,
    broken: internal.ResultsToCheck | None = None,
) -> Reopening:
    """Return the event that resumes the run, or raise Refused.

    `broken` holds the dependencies and artifacts that failed the executor's check.
    """
    _check_combination(command)
    live = {node.id: node for node in run.root.walk()} if run.root else {}
    kept = {n.id for n in live.values() if n.history.resume_action == "keep" and not revision}
    kept |= set(command.keep_nodes)
    kept -= set(command.from_nodes)

    def is_kept(node_id: str) -> bool:
        return not kept.isdisjoint((node_id, *ancestors(node_id)))

    found = outdated_by(run, broken) if broken else {}
    outdated = {node_id: reason for node_id, reason in found.items() if not is_kept(node_id)}
    if not command.only_nodes or run.halt or run.removing:
        changes = {"params": "its data has changed"} if revision and not command.revises else {}
        _check_ended(run, changes | outdated)
    if revision is None and not command.from_nodes and DAMAGED not in outdated.values():
        _check_retryable(run)
    closure = _Closure(_find(run, live, name) for name in command.from_nodes)
    for name in command.keep_nodes:
        _check_keepable(_find(run, live, name), command)
    event = events.RunResumed(
        command_id=command.command_id,
        by=command.by,
        nodes=[],
        discard=[name for name in closure.reset if name not in command.keep_nodes],
        keep=command.keep_nodes,
        cache=command.cache,
        revision=revision,
        traceparent=command.traceparent,
        outdated=outdated,
    )
    if run.root is None:
        return event
    if command.only_nodes:
        closure.add_unfinished(_check_failed(_find(run, live, name)) for name in command.only_nodes)
    else:
        closure.add_unfinished(node for node in run.root.nodes.values() if not node.passed)
    closure.add(live[node_id] for node_id in outdated if node_id in live)
    if revision:
        closure.add(changed_nodes(run, revision))
        searches = (n for n in live.values() if n.inner and n.inner.search and command.trials)
        closure.add_groups(searches)
    _add_undone(run, closure, event, is_kept)
    if challenges.looks_again(run, command):
        _add_overwritten(run, event, is_kept)
    else:
        challenges.check_repeat(run, command, closure.reset | closure.groups)
    if revision:
        return event
    # These nodes created leftovers that have been removed, and later nodes may need them again.
    closure.add(
        n
        for n in live.values()
        if n.outcome == "succeeded" and not n.inner and not n.history.result
    )
    event.nodes, event.groups = closure.outermost(has_ended=run.summary.finished)
    if run.summary.finished:
        return event
    closure.check_idle()
    return events.NodesResumed(**event.model_dump(exclude={"revision"}, exclude_unset=True))


def _add_overwritten(run: RunState, event: Reopening, is_kept: Callable[[str], bool]) -> None:
    """What the run has published of its result so far, the new champion has replaced."""
    for node in challenges.guarded(run):
        _discard(event, _results_in(node, is_kept), "the champion has changed")


def _add_undone(
    run: RunState, closure: "_Closure", event: Reopening, is_kept: Callable[[str], bool]
) -> None:
    """Rerun the nodes whose work `finally` may have removed, and so on upstream from those."""
    seen = set[str]()
    while fresh := [n for n in (closure.reset | closure.groups).values() if n.id not in seen]:
        seen.update(node.id for node in fresh)
        # Everything inside a group that is reset may have to run too.
        fresh += [
            each for n in fresh if n.inner and n.id in closure.reset for each in n.inner.walk()
        ]
        for node, reason in list(undone_by_finally(run, fresh)):
            undone = _results_in(node, is_kept)
            if undone and undone[0] not in event.outdated:
                _discard(event, undone, reason)
                closure.add([node])


def _results_in(node: NodeState, is_kept: Callable[[str], bool]) -> list[str]:
    """The ids of the node, or of those inside it, that have a result which `--keep` does not name.

    An object that Refloat has removed itself has none, and is made again in any case.
    """
    inside = (node, *(node.inner.walk() if node.inner else ()))
    return [n.id for n in inside if n.history.result and not n.inner and not is_kept(n.id)]


def _discard(event: Reopening, node_ids: list[str], reason: str) -> None:
    event.outdated |= dict.fromkeys(node_ids, reason)
    event.discard += node_ids  # The cache would not do the work again either.


class _Closure:
    """Collects the nodes to reset and the groups to reopen.

    Adding a node also resets all that come after it, and reopens the finished groups around it.
    """

    def __init__(self, nodes: Iterable[NodeState]) -> None:
        self.reset: dict[str, NodeState] = {}
        self.groups: dict[str, NodeState] = {}
        self.add(nodes)

    def add(self, nodes: Iterable[NodeState]) -> None:
        self._add_with_dependants([(node, self.reset) for node in nodes])

    def add_groups(self, nodes: Iterable[NodeState]) -> None:
        self._add_with_dependants([(node, self.groups) for node in nodes])

    def add_unfinished(self, nodes: Iterable[NodeState]) -> None:
        """Reset these nodes. Of a group or a loop, reset only the nodes that did not pass."""
        pending = list(nodes)
        for node in pending:
            pending += (each for each in _inside(node.inner) if not each.passed)
        self._add_with_dependants(
            [(node, self.groups if node.inner else self.reset) for node in pending]
        )

    def outermost(self, *, has_ended: bool) -> tuple[list[str], list[str]]:
        """Return the ids to reset and to reopen, without those inside a node that is reset."""

        # A group that needs pools cannot just go on, because it must get them again first.
        reset = self.reset | {
            name: node
            for name, node in self.groups.items()
            if node.spec.pools or (has_ended and challenges.is_guarded(node))
        }

        def stands(node_id: str) -> bool:
            return reset.keys().isdisjoint(ancestors(node_id))

        groups = [name for name in self.groups if name not in reset]
        return list(filter(stands, reset)), list(filter(stands, groups))

    def check_idle(self) -> None:
        """Refuse to reset a node that is under way, as one that runs after a failure may be."""
        for node in self.reset.values():
            if node.phase not in (Phase.FINISHED, Phase.BLOCKED):
                message = (
                    f"{node.id} is already under way after that failure. Retry once it has ended."
                )
                raise Refused("not_finished", message)

    def _add_with_dependants(self, pending: list[tuple[NodeState, dict[str, NodeState]]]) -> None:
        for node, into in pending:
            if node.id not in into:
                into[node.id] = node
                pending += ((dependant, self.reset) for dependant in node.dependants)
                if (owner := node.frame.owner) and owner.phase is Phase.FINISHED:
                    pending.append((owner, self.groups))


def _inside(frame: Frame | None) -> Iterable[NodeState]:
    return frame.nodes.values() if frame else ()


def _find(run: RunState, live: dict[str, NodeState], name: str) -> NodeState:
    if name not in live:
        message = (
            f"run {run.summary.run_id} has no node {quote(name)}. {suggest(name, live, 'nodes')}"
        )
        raise Refused("not_found", message)
    return live[name]


def _check_combination(command: RunRetryRequested) -> None:
    if command.source is None and (command.files or command.pipelines or command.codebase):
        raise Refused(
            "invalid", "files and pipelines can be replaced only together with the source."
        )
    if command.only_nodes and (command.revises or command.from_nodes):
        message = "a retry of single nodes cannot also change the run, or rerun good nodes."
        raise Refused("invalid", message)


def _check_ended(run: RunState, outdated: dict[str, str] | None = None) -> None:
    """Refuse a run that has not ended.

    The refusal lists what is `outdated`, so that the caller can tell whether it must cancel the
    run.
    """
    summary = run.summary
    if not summary.finished:
        first = list((outdated or {}).items())[:10]
        problems = [Problem(path=node_id, message=reason) for node_id, reason in first]
        fix = "Wait for it." if run.halt else "Wait for it, cancel it, or retry one failed node."
        raise Refused(
            "not_finished", f"run {summary.run_id} is still {summary.state}. {fix}", problems
        )


def _check_retryable(run: RunState) -> None:
    run_id = run.summary.run_id
    if run.summary.state == "succeeded":
        message = (
            f"run {run_id} succeeded, so there is nothing to retry. To run a node again, "
            "name it with --from."
        )
        raise Refused("not_retryable", message)
    if run.summary.state == "rejected":
        message = f"run {run_id} was rejected. Retry it with a corrected file or parameters."
        raise Refused("not_retryable", message)


def _check_failed(node: NodeState) -> NodeState:
    if node.phase is not Phase.FINISHED or node.outcome not in ("failed", "cancelled"):
        raise Refused(
            "not_retryable", f"{node.id} has not failed; it is {node.outcome or 'under way'}."
        )
    if challenges.has_lost(node):
        message = f"{node.id} needs the new champion, so retry the whole run once it has ended."
        raise Refused("not_retryable", message)
    owner = node.frame.owner
    while owner:
        # Repeating a group replaces the nodes inside it, so nothing would wait for this attempt.
        if owner.phase in (Phase.JUDGING, Phase.BACKING_OFF):
            message = f"{owner.id} is about to run again by itself. Retry once it has ended."
            raise Refused("not_finished", message)
        owner = owner.frame.owner
    for each in (node, *(node.inner.walk() if node.inner else ())):
        if each.tolerated and each.outcome == "failed":
            message = (
                f"{each.id} may fail, so its failure is kept. Rerun from it when the run has ended."
            )
            raise Refused("not_retryable", message)
    return node


def _check_keepable(node: NodeState, command: RunRetryRequested) -> None:
    if node.id in command.from_nodes:
        raise Refused("invalid", f"{node.id} cannot be both kept and run again.")
    results = [each.history.result for each in (node, *(node.inner.walk() if node.inner else ()))]
    if not any(result and not result.cause for result in results):
        raise Refused("not_retryable", f"{node.id} has no result to keep; it is {node.outcome}.")
