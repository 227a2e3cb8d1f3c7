"""Schedulers share out the partitions from each other's heartbeats alone."""

from hypothesis import given
from hypothesis import strategies as st

from refloat.bus.topology import PARTITIONS
from refloat_scheduler.membership import DEAD_AFTER, Heartbeat, Membership

EVERYTHING = set(range(PARTITIONS))


def test_a_replica_that_hears_only_itself_has_every_partition():
    membership = Membership("a")
    assert not membership.record(Heartbeat(replica="a"), now=0)
    assert membership.partitions(now=0) == EVERYTHING


@given(
    st.lists(st.text(min_size=1), min_size=1, max_size=PARTITIONS + 4, unique=True), st.randoms()
)
def test_replicas_divide_the_partitions_evenly_whatever_order_they_hear_each_other_in(
    names, random
):
    shares = []
    for name in names:
        membership = Membership(name)
        for other in random.sample(names, len(names)):
            membership.record(Heartbeat(replica=other), now=0)
        shares.append(membership.partitions(now=1))
    assert sorted(number for share in shares for number in share) == sorted(EVERYTHING)
    assert max(map(len, shares)) - min(map(len, shares)) <= 1


def test_a_silent_replica_loses_its_share_counted_from_its_last_heartbeat():
    membership = Membership("a")
    membership.record(Heartbeat(replica="b"), now=0)
    membership.record(Heartbeat(replica="b"), now=2)
    assert len(membership.partitions(now=2 + DEAD_AFTER - 0.01)) == PARTITIONS / 2
    assert membership.partitions(now=2 + DEAD_AFTER) == EVERYTHING


def test_a_replica_that_says_it_is_leaving_loses_its_share_at_once():
    membership = Membership("a")
    membership.record(Heartbeat(replica="b"), now=0)
    membership.record(Heartbeat(replica="b", leaving=True), now=0)
    assert membership.partitions(now=0) == EVERYTHING


def test_only_an_arrival_or_a_departure_counts_as_a_change():
    membership = Membership("a")
    beats = [Heartbeat(replica="b", leaving=leaving) for leaving in (False, False, True, True)]
    assert [membership.record(beat, now=0) for beat in beats] == [True, False, True, False]


def test_most_partitions_stay_where_they_are_when_a_replica_joins():
    def share(name, names):
        membership = Membership(name)
        for other in names:
            membership.record(Heartbeat(replica=other), now=0)
        return membership.partitions(now=0)

    stayed = 0
    for trial in range(50):
        names = [f"{trial}-{number}" for number in range(4)]
        stayed += sum(len(share(name, names[:3]) & share(name, names)) for name in names[:3])
    # The newcomer must take a quarter. Dealing the partitions out in turn would keep only a third.
    assert stayed / (50 * PARTITIONS) > 0.6
