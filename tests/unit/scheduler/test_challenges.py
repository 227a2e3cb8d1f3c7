"""A run's hold on its champions, under any order of messages, repeats and crashes."""

from hypothesis import given
from hypothesis import strategies as st

from refloat.protocol import events, internal
from refloat_scheduler.core import challenges
from refloat_scheduler.core.transitions import Phase
from tests.support.compiling import compile_text
from tests.support.simulation import Simulation, deliver_at_random, replay, snapshot

SOURCE = """
    name: train
    previous: {best: {labels: {published: "true"}}}
    labels: {published: "${{ tasks.eu.state == 'succeeded' && tasks.us.state == 'succeeded' }}"}
    tasks:
      fit: {command: [fit]}
      eu: {after: [fit], when: "${{ previous.best == null }}", retry: 1, command: [publish]}
      us: {after: [fit], when: "${{ previous.best == null }}", tasks: {t: {command: [publish]}}}
      last: {after: [eu, us], command: [tell]}
"""


def world_of(fates):
    return Simulation(compile_text(SOURCE).plan, lambda *key: fates.get(key, "ok"))


@given(st.data())
def test_no_node_publishes_unless_its_run_holds_the_champion(data):
    choices = {
        ("eu", 1): ["ok", "user"],
        ("us/t", 1): ["ok", "fatal"],
        ("last", 1): ["ok", "fatal"],
    }
    world = world_of({key: data.draw(st.sampled_from(each)) for key, each in choices.items()})

    def check_the_hold():
        nodes = (n for n in world.run.nodes.values() if n.id in ("eu", "us/t"))
        assert world.run.challenge or all(n.phase is not Phase.ATTEMPTING for n in nodes)

    actions = ["deliver"] * 12 + [check_the_hold] * 6 + ["timer", "repeat", "crash", "retry"]
    deliver_at_random(world, data, actions + ["cancel"] * data.draw(st.integers(0, 1)))
    assert world.run.summary.finished
    assert (world.ledger, world.run.pool_users, world.run.challenge) == ([], {}, None)
    assert snapshot(replay(world.journal)) == snapshot(world.run)
    is_published = world.run.summary.labels.get("published") == "true"
    assert bool(world.run.summary.wins) == is_published


def test_the_run_holds_the_champion_until_it_ends_and_again_for_what_follows():
    world = world_of({("last", 1): "hang", ("last", 2): "hang"})
    for command in (None, events.RunRetryRequested):
        if command:
            world.command(command)
        world.drain()
        [ticket] = world.ledger
        assert (ticket.portions[0].pool, ticket.state) == ("train[published=true]", "held")
        world.command(events.RunCancelRequested)
        world.drain()
        assert world.ledger == []
        assert world.run.summary.wins == [(world.run.challenged_at, {"published": "true"})]


def test_a_run_whose_champion_is_outdated_publishes_nothing():
    world = world_of({})
    while world.in_flight:
        message = world.in_flight.pop(0)
        if isinstance(message, internal.PoolAnswered) and challenges.needs_check(
            world.run, message
        ):
            message.answer = "outdated"
        world.deliver(message)
    assert (world.claimed, world.ledger) == ({("fit", 1)}, [])
    assert world.run.summary.cause.rule == "previous-outdated"
    assert challenges.looks_again(world.run, events.RunRetryRequested(run_id="r"))
