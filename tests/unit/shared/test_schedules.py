"""The times of a schedule, also on the two days of the year when the clocks change."""

from datetime import UTC, datetime, timedelta
from itertools import islice
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st

from refloat.common.problems import Invalid
from refloat.plan.schedules import last_time, read_cron, read_timezone, times_after
from refloat.plan.triggers import Trigger

BERLIN = ZoneInfo("Europe/Berlin")
FORWARD, BACK = "2027-03-28T00:10+01:00", "2027-10-31T00:10+02:00"


def cron(*expressions, timezone="Europe/Berlin", **fields):
    return Trigger(kind="cron", cron=list(expressions), timezone=timezone, **fields)


def first(count, trigger, after):
    times = islice(times_after(trigger, datetime.fromisoformat(after).astimezone(UTC)), count)
    return " ".join(f"{each.astimezone(BERLIN):%d.%H:%M%z}"[:-2] for each in times)


@pytest.mark.parametrize(
    ("trigger", "after", "expected"),
    [
        (cron("30 2 * * *"), FORWARD, "28.03:00+02 29.02:30+02 30.02:30+02"),
        (cron("30 2 * * *"), BACK, "31.02:30+02 01.02:30+01 02.02:30+01"),
        (cron("30 2 * * *"), "2027-10-31T02:10+01:00", "01.02:30+01 02.02:30+01 03.02:30+01"),
        (cron("30 * * * *"), FORWARD, "28.00:30+01 28.01:30+01 28.03:30+02 28.04:30+02"),
        (cron("30 * * * *"), BACK, "31.00:30+02 31.01:30+02 31.02:30+02 31.02:30+01 31.03:30+01"),
        (cron("0 2,3 * * *"), FORWARD, "28.03:00+02 29.02:00+02 29.03:00+02"),
        (cron("0 6 * * *", "0 6,7 * * *"), FORWARD, "28.06:00+02 28.07:00+02 29.06:00+02"),
        (
            Trigger(kind="every", every=3600),
            BACK,
            "31.01:00+02 31.02:00+02 31.02:00+01 31.03:00+01",
        ),
    ],
)
def test_no_time_is_lost_or_doubled_when_the_clocks_change(trigger, after, expected):
    assert first(len(expected.split()), trigger, after) == expected


@given(
    st.sampled_from(["30 2 * * *", "*/20 * * * *", "0,30 1-3 * * *", "15 */2 * * *", "0 0 * * *"]),
    st.sampled_from(
        [
            ("Europe/Berlin", FORWARD),
            ("Europe/Berlin", BACK),
            ("Australia/Lord_Howe", "2027-04-03T12:00Z"),
            ("America/Santiago", "2027-04-04T00:00Z"),
            ("America/Santiago", "2027-09-05T01:00Z"),
        ]
    ),
    st.integers(0, 6 * 3600),
)
def test_a_replica_that_starts_at_any_moment_finds_the_same_times(expression, change, seconds):
    trigger, start = (
        cron(expression, timezone=change[0]),
        datetime.fromisoformat(change[1]).astimezone(UTC),
    )
    moment, every = (
        start + timedelta(seconds=seconds),
        list(islice(times_after(trigger, start), 30)),
    )
    assert every == sorted(set(every))
    assert next(times_after(trigger, moment)) == next(each for each in every if each > moment)
    assert last_time(trigger, start, moment) == max((e for e in every if e <= moment), default=None)


def test_a_schedule_keeps_between_its_start_and_its_end():
    start = datetime(2027, 1, 1, 0, 7, tzinfo=UTC)
    trigger = Trigger(
        kind="every", every=600, starts_at=start, ends_at=start + timedelta(minutes=20)
    )
    assert first(9, trigger, "2020-01-01T00:00Z") == "01.01:07+01 01.01:17+01 01.01:27+01"


@pytest.mark.parametrize(
    ("read", "text", "words"),
    [
        (read_cron, "0 25 * * *", "bad hour"),
        (read_cron, "0 0 30 2 *", "bad day-of-month"),
        (read_cron, "* * * * * *", "five fields"),
        (read_cron, "nightly", "five fields"),
        (read_timezone, "Berlin", "Did you mean 'Europe/Berlin'"),
        (read_timezone, "../etc/passwd", "not a time zone"),
    ],
)
def test_a_bad_schedule_is_refused_with_its_fault(read, text, words):
    with pytest.raises(Invalid) as raised:
        read(text)
    assert words in f"{raised.value.message} {raised.value.fix}"
