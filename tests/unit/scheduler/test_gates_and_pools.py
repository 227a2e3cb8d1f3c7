"""Gates, pools and graphs that fail fast, under any order of messages, repeats and crashes."""

from hypothesis import given
from hypothesis import strategies as st

from refloat.plan.gates import Gate
from refloat.plan.model import Call, Graph, Loop, NodeSpec, Plan, PoolUse, RetryPolicy, Task
from refloat.plan.terms import Constant, Read
from refloat.protocol import events
from refloat.runs.projection import RunProjection
from refloat_scheduler.core.transitions import Phase
from tests.support.simulation import Simulation, deliver_at_random, replay, snapshot

ONE = [PoolUse(name="one", size=1)]
ASK = Gate(approval=True)


def task(**fields):
    return NodeSpec(body=Task(), **fields)


def loop(count, each, **fields):
    return NodeSpec(
        inputs={"items": Constant(value=list(range(count)))}, body=Loop(each=each, **fields)
    )


def world_of(fates=None, inner=None, after_failure="go_on", **nodes):
    graphs = {
        "main": Graph(nodes=nodes, after_failure=after_failure),
        "inner": Graph(nodes=inner or {}),
    }
    return Simulation(Plan(name="p", graphs=graphs), lambda *key: (fates or {}).get(key, "ok"))


def outcomes(world):
    return {node.id: node.outcome or node.phase.name for node in world.run.root.walk()}


def answer(world, node_id, approved=True):
    world.command(events.ApprovalAnswered, node_id=node_id, approved=approved, by="a")


@given(st.data())
def test_a_run_with_gates_and_pools_ends_and_holds_nothing(data):
    world = world_of(
        {("each[1]", 1): "user", ("g/b", 1): data.draw(st.sampled_from(["ok", "fatal"]))},
        {"b": task(pools=[PoolUse(name="two", size=2)])},
        data.draw(st.sampled_from(["go_on", "start_nothing", "cancel"])),
        each=loop(3, task(pools=ONE, retry=RetryPolicy(limit=1))),
        g=NodeSpec(pools=ONE, body=Call(graph="inner")),
        ask=NodeSpec(timeout=60, body=ASK),
        nap=NodeSpec(after=["g"], inputs={"duration": "5"}, body=Gate()),
        last=task(after=["ask", "nap"]),
    )

    def check_the_pool():
        using = [
            n
            for n in world.run.nodes.values()
            if n.spec.pools == ONE and n.phase in (Phase.ATTEMPTING, Phase.OPEN)
        ]
        assert len(using) <= 1

    answers = [lambda: answer(world, "ask"), lambda: answer(world, "ask", approved=False)]
    actions = (
        ["deliver"] * 12 + [check_the_pool] * 4 + ["timer", "repeat", "crash", "retry", *answers]
    )
    deliver_at_random(world, data, actions + ["cancel"] * data.draw(st.integers(0, 1)))
    assert world.run.summary.finished
    assert (world.ledger, world.run.pool_users, world.run.summary.approvals) == ([], {}, 0)
    assert snapshot(replay(world.journal)) == snapshot(world.run)
    gates = [e.type for e in world.journal if e.type.startswith("Gate") and e.node_id == "ask"]
    assert gates == ["GateReached", "GateClosed"] * (len(gates) // 2)
    projection = RunProjection("r")
    for event in world.journal:
        projection.apply(event)
        if event.type == "NodeScheduled" and event.node_id == "last":
            assert projection.node("ask").approval.approved


def test_a_large_loop_has_few_items_in_line_for_a_pool_and_all_get_their_turn():
    world = world_of(each=loop(400, task(pools=ONE)))
    while world.in_flight:
        world.deliver(world.in_flight.pop(0))
        assert len(world.run.pool_users) <= 130 and len(world.ledger) <= 9
    assert world.run.summary.state == "succeeded"


def test_a_resumed_group_takes_its_pool_again_and_keeps_what_it_had_done():
    inner = {"a": task(), "b": task(after=["a"])}
    world = world_of({("g/b", 1): "fatal"}, inner, g=NodeSpec(pools=ONE, body=Call(graph="inner")))
    world.drain()
    world.command(events.RunRetryRequested)
    world.drain()
    asked = [e.node_id for e in world.journal if e.type in ("PoolAnswered", "NodeScheduled")]
    assert asked == ["g", "g/a", "g/b", "g", "g/b"]


def test_an_approval_is_kept_by_a_resume_until_something_before_it_runs_again():
    """The approval reads nothing that changes, and the task that runs again is not next to it."""
    reads = {"x": Read(address=("tasks", "fit", "outputs", "none"))}
    world = world_of(
        {("last", 1): "fatal"},
        {"ask": NodeSpec(body=ASK)},
        fit=task(),
        score=task(after=["fit"], inputs=reads),
        g=NodeSpec(
            after=["score"],
            inputs={"x": Read(address=("tasks", "score", "outputs", "none"))},
            body=Call(graph="inner"),
        ),
        last=task(after=["g"]),
    )
    world.drain()
    answer(world, "g/ask")
    world.drain()
    world.command(events.RunRetryRequested)
    world.drain()
    assert world.run.summary.state == "succeeded"
    world.command(events.RunRetryRequested, from_nodes=["fit"])
    world.drain()
    assert outcomes(world)["g/ask"] == "AT_GATE"


def test_a_graph_that_fails_fast_starts_nothing_more_and_a_resume_does_all_that_is_left():
    world = world_of(
        {("bad[0]", 1): "fatal"},
        after_failure="start_nothing",
        bad=loop(2, task(), parallelism=1),
        good=loop(6, task(), parallelism=1),
        tidy=task(after=["bad", "good"], trigger="always"),
    )
    world.drain()
    found = outcomes(world)
    assert [found[each] for each in ("bad[1]", "good[0]", "good[5]", "good", "tidy")] == [
        "skipped",
        "succeeded",
        "skipped",
        "failed",
        "succeeded",
    ]
    assert world.journal[-1].cause.node_id == "bad[0]"
    world.command(events.RunRetryRequested)
    world.drain()
    assert set(outcomes(world).values()) == {"succeeded"}
