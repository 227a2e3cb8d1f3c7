"""The rule by which pools are handed out."""

from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from refloat.protocol.node_ids import is_inside
from refloat.protocol.pools import Portion, Ticket, hand_out, waiting_for, with_run

SIZES = {"a": 2, "b": 1, "c": 1}


def ticket(run, node="n", state="waiting", priority=0, **units):
    portions = tuple(Portion(*each) for each in (units or {"a": 1}).items())
    return Ticket(run, run, node, 1, portions, priority, "/" in node, state)


def states(*tickets):
    return " ".join(each.state for each in hand_out(list(tickets), SIZES))


def test_priority_comes_first_then_the_run_that_holds_least_then_age():
    held = ticket("x", "0", "held")
    assert states(held, ticket("y"), ticket("z", priority=1)) == "held waiting granted"
    assert states(held, ticket("x"), ticket("y"), ticket("z")) == "held waiting granted waiting"


def test_small_tickets_do_not_pass_a_large_one_in_its_own_pool():
    line = ticket("x", state="held"), ticket("y", a=2), ticket("z"), ticket("w", b=1)
    assert states(*line) == "held waiting waiting granted"


def test_a_ticket_gets_all_its_pools_or_none():
    assert states(ticket("x", state="held", b=1), ticket("y", b=1, c=1)) == "held waiting"


def test_what_can_never_fit_is_refused():
    assert (
        states(ticket("x", a=3), ticket("y", gone=1), ticket("z")) == "too_large too_large granted"
    )


def test_of_two_groups_that_wait_for_each_other_the_later_is_refused():
    groups = ticket("x", "g", "held", b=1), ticket("y", "g", "held", c=1)
    result = hand_out([*groups, ticket("x", "g/n", c=1), ticket("y", "g/n", b=1)], SIZES)
    assert [each.state for each in result] == ["held", "held", "waiting", "deadlocked"]
    assert "the pool b, held by g of run x" in result[-1].reason


def test_stating_a_runs_tickets_again_keeps_their_places_and_answers():
    ledger = hand_out([ticket("x", b=1), ticket("y", b=1), ticket("z", b=1)], SIZES)
    assert with_run(with_run(ledger, "y", [ticket("y", b=1)]), "x", [ticket("x", b=1)]) == ledger
    assert waiting_for(ledger[1].portions, ledger) == "waiting for the pool b, held by n of run x"
    assert [each.run_id for each in with_run(ledger, "y", [])] == ["x", "z"]


NEEDS = st.dictionaries(st.sampled_from(list(SIZES)), st.integers(1, 2), min_size=1)


@given(
    st.lists(st.tuples(st.integers(0, 1), st.lists(NEEDS, min_size=1, max_size=3)), max_size=6),
    st.randoms(),
)
def test_no_pool_is_overdrawn_and_every_run_ends(runs, rng):
    """Each run is groups inside each other, and each of them needs some pools."""
    ledger, todo = [], {str(n): (priority, needs, []) for n, (priority, needs) in enumerate(runs)}
    while todo:
        waiting = {each.run_id for each in ledger if each.state == "waiting"}
        assert todo.keys() - waiting, f"all are waiting: {ledger}"
        run = rng.choice(sorted(todo.keys() - waiting))
        priority, needs, own = todo[run]
        is_refused = any(each.run_id == run and not each.holds for each in ledger)
        own[:] = [each._replace(state="held") for each in own]
        if is_refused or len(own) == len(needs):
            assert not is_refused or len(own) > 1 or any(u > SIZES[p] for p, u in needs[0].items())
            del todo[run], own[:]
        else:
            own.append(
                ticket(run, "/".join("g" * (len(own) + 1)), priority=priority, **needs[len(own)])
            )
            assert all(is_inside(own[-1].node_id, each.node_id) for each in own[:-1])
        ledger = hand_out(with_run(ledger, run, own), SIZES)
        used = Counter()
        for portion in (portion for each in ledger if each.holds for portion in each.portions):
            used[portion.pool] += portion.units
        assert all(used[pool] <= size for pool, size in SIZES.items())
    assert ledger == []
