"""An outline and the events that it points to give the same nodes as a replay of everything."""

import zlib
from collections import Counter

from hypothesis import given
from hypothesis import strategies as st
from pydantic_core import from_json, to_json

from refloat.protocol import events
from refloat.runs.details import RunDetails
from refloat.runs.outline import Outline
from refloat.runs.timeline import Timeline
from tests.support.examples import examples
from tests.support.journals import Compiled, loop, replayed
from tests.support.simulation import deliver_at_random
from tests.unit.scheduler.test_resume_properties import BUS, Machine, pipelines

FATES = ["ok"] * 6 + ["late", "user", "system", "fatal", "hang", "stuck"]


def restored(journal, cuts):
    """An outline that is loaded from segments that end at `cuts`, and then given the tail."""
    writer, outline, done = Outline("r"), Outline("r"), 0
    for cut in cuts:
        writer.changes = []
        for event in journal[done:cut]:
            writer.apply(event, event.seq)
        outline.restore(from_json(to_json(writer.changes)))
        outline.summary, outline.run_events, done = writer.summary, writer.run_events, cut
    for event in journal[done:]:
        outline.apply(event, event.seq)
    return outline


def details_of(journal, outline, node_ids):
    only = outline.with_their_searches(node_ids)
    places = [place for _, place in outline.run_events]
    places += [place for node_id in only for place in outline.places(node_id)]
    details = RunDetails("r", only)
    for seq, _ in sorted(places):
        details.apply(journal[seq - 1])
    return details


def check(journal, cuts):
    run, outline, timeline = replayed(journal), restored(journal, cuts), Timeline()
    for event in journal:
        if isinstance(event, events.NodeEvent):
            timeline.apply(event)
    ids = [node.id for node in run.nodes]
    assert outline.select(deep=True) == ids
    assert outline.counts() == Counter(node.state for node in run.nodes)
    assert outline.select(deep=True, queued=True) == list(filter(timeline.spans, ids))
    assert set(outline.searches()) == {node.id for node in run.nodes if node.objective}
    failed = [node for node in run.nodes if node.state == "failed"]
    assert outline.failures()[0] == [n.id for n in failed if n.attempts and not n.tolerated]
    for state in {node.state for node in run.nodes}:
        assert outline.select(state=state, deep=True) == [
            node.id for node in run.nodes if node.state == state
        ]
    for node in run.nodes:
        assert details_of(journal, outline, [node.id]).projection.node(node.id) == node
    head = dict(details_of(journal, outline, []).projection.run) | dict(outline.summary)
    assert head == dict(run) | {"nodes": []}


def ended_early(journal):
    last = journal[-1]
    about = last.model_dump(include={"run_id", "run_uid", "epoch", "time"})
    return [*journal, events.RunCancelled(**about, seq=last.seq + 1)]


def check_at_random(journal, data):
    for end in (len(journal), data.draw(st.integers(1, len(journal)))):
        cuts = sorted(data.draw(st.sets(st.integers(1, end), max_size=6)))
        check(journal[:end], cuts)
        if not isinstance(journal[end - 1], events.EPOCH_ENDS):
            check(forced := ended_early(journal[:end]), cuts)
            resume = events.RunResumed(run_id="r", seq=end + 2, epoch=9, nodes=[])
            check([*forced, resume], cuts)


@examples(100)
@given(pipelines, st.integers(), st.data())
def test_a_snapshot_and_its_tail_equal_a_replay_across_resumes(pipeline, luck, data):
    machine = Machine(pipeline, luck)
    machine.fate = lambda *about: FATES[zlib.crc32(repr((luck, about)).encode()) % len(FATES)]
    deliver_at_random(machine, data, [*BUS * 3, "cancel", "retry", machine.retry_a_failed_node])
    for fix in ({}, {"params": {"a": 6, "b": 1}}):
        for _ in range(2):  # The second cancel stops a `finally` that hangs.
            machine.command(events.RunCancelRequested)
            machine.drain()
        if fix:
            machine.in_flight.append(machine.revision(**fix))
        else:
            machine.command(events.RunRetryRequested)
        machine.drain()
    check_at_random(machine.journal, data)


def test_trials_keep_their_parameters():
    search = {"space": {"x": {"min": 1, "max": 9}}, "minimize": "loss", "trials": 4}
    task = {"search": search | {"algorithm": "random"}, "command": ["x"]}
    simulation = Compiled({"tasks": {"tune": task}}, lambda *_: "fatal")
    simulation.drain()
    simulation.command(events.RunRetryRequested)
    simulation.drain()
    journal = simulation.journal
    assert replayed(journal).node("tune[0]").trial
    for end in range(1, len(journal)):
        check(journal[:end], [end // 2])
        check(ended_early(journal[:end]), [end])


def test_the_end_of_an_epoch_cancels_what_is_unfinished_until_a_resume():
    tasks = {name: {"command": ["x"]} for name in ("ok", "hang", "stuck")}
    pipeline = {"tasks": tasks | {"later": {"after": ["hang"], **loop(2)["tasks"]["each"]}}}
    simulation = Compiled(pipeline, lambda node, _: node)
    while simulation.in_flight:
        simulation.deliver(simulation.in_flight.pop(0))
    before = [node.state for node in replayed(simulation.journal).nodes]
    assert before == ["succeeded", "running", "waiting", "pending"]
    run = replayed(journal := ended_early(simulation.journal))
    assert [node.state for node in run.nodes] == ["succeeded", *["cancelled"] * 3]
    assert [run.node(each).attempts[-1].finished_at for each in ("hang", "stuck")] == [
        run.finished_at
    ] * 2
    assert (
        details_of(journal, restored(journal, []), ["hang"])
        .graph_node("hang", Counter())
        .spans[-1]
        .end
    )
    resumed = replayed([*journal, events.RunResumed(run_id="r", nodes=["hang"])])
    assert [node.state for node in resumed.nodes] == ["succeeded", *["pending"] * 3]
