"""What comes of each time of a schedule, and of each message, for each way to set a trigger."""

from datetime import UTC, datetime, timedelta

import pytest

from refloat import Refused
from refloat.plan.triggers import Trigger
from refloat.protocol.catalog import Entry, Occasion, TriggerCursor, Version
from refloat.protocol.pipelines import BackfillRequest
from refloat_compiler.compile import compile_source
from refloat_triggers import arming
from refloat_triggers.decisions import decide, next_scheduled

START = datetime(2030, 1, 1, 0, 30, tzinfo=UTC)
HOURLY = "cron: '0 * * * *'"


def deployed(*triggers, name="p"):
    source = f"params: {{n: x}}\ntasks: {{a: {{command: [x]}}}}\ntriggers: [{', '.join(f'{{{each}}}' for each in triggers)}]"
    compiled = compile_source(source)
    assert compiled.problems == []
    version = Version(number=1, digest="d", deployed_at=START, by="", backend="process", params={})
    return Entry(
        project="default",
        name=name,
        uid="u",
        latest=version,
        triggers=arming.arm(compiled.plan.triggers, [], START),
    )


def look(entry, cursor, hours, *, ends_runs=True, armed=None):
    """Decides all that is due so many hours after START. Gives `hour:state` for each firing."""
    now, armed, found = START + timedelta(hours=hours), armed or entry.triggers[0], []
    while isinstance(due := next_scheduled(entry, armed, cursor, now), Occasion):
        if (firing := decide(entry, armed, cursor, due, now)) is None:
            return " ".join([*found, "waits"])
        found.append(f"{firing.time.hour}:{firing.state}")
        cursor.started = [] if ends_runs else cursor.started
    return " ".join(found)


@pytest.mark.parametrize(
    ("fields", "hours", "expected"),
    [
        ("", 0.4, ""),
        ("", 0.5, "1:starting"),
        ("", 4, "3:skipped 4:starting"),
        (", catch_up: 2h", 4, "2:skipped 3:starting 4:starting"),
        (", catch_up: 0", 4, "4:skipped"),
        (", catch_up: 0", 0.51, "1:starting"),
        (", when: \"trigger.time != '2030-01-01T01:00:00Z'\"", 0.5, "1:skipped"),
    ],
)
def test_which_missed_times_are_run(fields, hours, expected):
    entry, cursor = deployed(HOURLY + fields), TriggerCursor()
    assert look(entry, cursor, hours) == expected
    assert look(entry, cursor, hours) == ""


def test_a_year_of_missed_seconds_is_one_firing():
    cursor = TriggerCursor()
    assert look(deployed("every: 1s"), cursor, 24 * 365) == "0:skipped 0:starting"
    assert (
        "from 2030-01-01T00:30:01+00:00 to this one" in next(iter(cursor.firings.values())).reason
    )


@pytest.mark.parametrize(
    ("overlap", "state", "replaces"),
    [("skip", "skipped", 0), ("allow", "starting", 0), ("replace", "starting", 1)],
)
def test_a_time_that_comes_while_the_last_run_is_under_way(overlap, state, replaces):
    entry, cursor = deployed(f"{HOURLY}, overlap: {overlap}"), TriggerCursor()
    assert look(entry, cursor, 0.5, ends_runs=False) == "1:starting"
    assert look(entry, cursor, 1.5, ends_runs=False) == f"2:{state}"
    assert len(cursor.pending.replaces) == replaces


@pytest.mark.parametrize("overlap", ["skip", "replace"])
def test_times_that_are_caught_up_do_not_push_each_other_out(overlap):
    entry, cursor = deployed(f"{HOURLY}, catch_up: 1d, overlap: {overlap}"), TriggerCursor()
    assert look(entry, cursor, 3, ends_runs=False) == "1:starting waits"
    cursor.started = []
    assert look(entry, cursor, 3.1, ends_runs=False) == "2:starting waits"


def test_the_last_missed_time_waits_although_it_is_only_just_past():
    entry, cursor = deployed(f"{HOURLY}, catch_up: 1d"), TriggerCursor()
    assert look(entry, cursor, 1.501, ends_runs=False) == "1:starting waits"


@pytest.mark.parametrize(
    ("fields", "overlap"),
    [
        ("event: e, params: {n: y}", "skip"),
        ("event: e, params: {n: '${{ trigger.data.n }}'}", "queue"),
        ("run: r, params: {n: '${{ trigger.run.run_id }}'}, overlap: skip", "skip"),
        ("files: /in/*", "queue"),
        ("every: 1h, params: {n: '${{ trigger.time }}'}", "skip"),
    ],
)
def test_by_default_nothing_that_brings_data_is_skipped(fields, overlap):
    assert deployed(fields).triggers[0].trigger.overlap == overlap


def test_the_times_of_a_pause_are_not_caught_up():
    entry, cursor = deployed(f"{HOURLY}, catch_up: 1d"), TriggerCursor()
    entry.paused = True
    assert look(entry, cursor, 2) == ""
    entry.paused, entry.unpaused_at = False, START + timedelta(hours=3)
    assert look(entry, cursor, 4) == "4:starting"


def test_a_run_gets_its_time_in_the_schedules_own_zone():
    entry = deployed(
        "cron: '0 0 * * *', timezone: Asia/Tokyo, params: {n: '${{ trigger.date }} ${{ trigger.time }}'}"
    )
    look(entry, cursor := TriggerCursor(), 15)
    assert cursor.pending.submission.params == {"n": "2030-01-02 2030-01-02T00:00:00+09:00"}
    assert cursor.pending.submission.run_id.startswith("p-20300102-000000-")


def test_a_backfill_has_both_ends_of_its_span_and_the_ids_of_the_schedule():
    entry = deployed(HOURLY)
    request = BackfillRequest(name="p", start="2030-01-01T01:00", end="2030-01-01T03:00")
    [backfill], times = arming.backfills_for(entry, request, START + timedelta(days=1))
    look(entry, regular := TriggerCursor(), 0.5)
    assert (
        look(entry, cursor := TriggerCursor(), 24, armed=backfill)
        == "1:starting 2:starting 3:starting"
    )
    assert times == 3
    assert next(iter(cursor.firings.values())).run_id == regular.pending.submission.run_id


@pytest.mark.parametrize(
    ("fields", "more", "state", "reason"),
    [
        ("when: trigger.data.n > 1", {}, "skipped", "its condition is false"),
        ("when: trigger.data.m > 1", {}, "failed", "no key 'm'"),
        ("when: trigger.data.n", {}, "failed", "not true or false"),
        ("params: {n: '${{ trigger.data.m }}'}", {}, "failed", "params.n"),
        ("params: {n: '${{ range(99999) }}'}", {}, "failed", "256 KiB"),
        ("overlap: allow", {"chain": ["p", "q"]}, "failed", "p -> q -> p"),
    ],
)
def test_an_event_that_starts_nothing_says_why(fields, more, state, reason):
    entry, cursor = deployed(f"event: e, {fields}"), TriggerCursor()
    firing = decide(
        entry,
        entry.triggers[0],
        cursor,
        Occasion(key="k", time=START, values={"data": {"n": 1}}, **more),
        START,
    )
    assert (firing.state, cursor.pending) == (state, None)
    assert reason in firing.reason


def test_a_trigger_keeps_its_place_through_a_deploy_unless_it_waits_for_something_else():
    before = deployed("event: e, params: {n: a}", "event: e, params: {n: b}", HOURLY).triggers
    after = deployed("event: e, params: {n: c}", "event: e, params: {n: a}", "every: 1h").triggers
    armed = arming.arm([each.trigger for each in after], before, START)
    assert [each.id for each in armed[:2]] == [before[1].id, before[0].id]
    assert armed[2].id not in [each.id for each in before]


def test_a_circle_that_has_no_condition_is_refused():
    entries = {"b": deployed("run: a", name="b"), "c": deployed("run: b", name="c")}
    with pytest.raises(Refused, match="a -> b -> c -> a"):
        arming.check_no_circle("a", [Trigger(kind="run", source="c")], entries)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("triggers: [{cron: '61 * * * *'}]", "bad minute"),
        ("triggers: [{cron: '0 2 * * *', timezone: CEST}]", "not a time zone"),
        ("triggers: [{every: 10ms}]", "at least 1s"),
        ("triggers: [{every: 1h, timezone: UTC}]", "has no `timezone`"),
        ("triggers: [{every: 1h, event: e}]", "a trigger of its own"),
        ("triggers: [{overlap: skip}]", "waits for nothing"),
        ("triggers: [{every: 1h}, {every: 60m}]", "twice"),
        ("triggers: [{event: 'a b'}]", "not an event's name"),
        ("triggers: [{event: 'a.>'}]", "not an event's name"),
        ("triggers: [{run: r@1}]", "the name alone"),
        ("triggers: [{run: r, state: done}]", "not one of the states"),
        ("triggers: [{every: 1h, params: {m: 1}}]", "unknown parameter 'm'"),
        ("triggers: [{every: 1h, params: {n: soon}}]", "not an int"),
        ("triggers: [{every: 1h, params: {n: '${{ trigger.data.x }}'}}]", "data"),
        ("triggers: [{files: 'ftp2://x/*'}]", "is not known"),
        ("notify: [{states: [failed]}]", "either `webhook` or `apprise`"),
        ("notify: [{webhook: example}]", "not a webhook's URL"),
        ("notify: [{apprise: 'nothing://x'}]", "Apprise cannot use"),
        (
            "notify: [{states: [failed], stuck_after: 1h, webhook: 'http://x'}]",
            "does not have `stuck`",
        ),
        ("finally: {g: {sleep: soon}}", "not a duration"),
        ("finally: {g: {sleep: 1, retry: 3}}", "has no `retry`"),
        ("finally: {g: {approval: {inputs: {by: str}}}}", "says who approved"),
        ("finally: {g: {approval: {inputs: {x: path}}}}", "not one of the types"),
        ("finally: {g: {approval: {inputs: {x: {choices: [a], default: b}}}}}", "not allowed"),
        ("finally: {g: {command: [x], pool: gpu}}", "there is no pool 'gpu'"),
    ],
)
def test_a_mistake_is_found_before_anything_is_stored(text, words):
    [problem] = compile_source(f"params: {{n: 1}}\ntasks: {{a: {{command: [x]}}}}\n{text}").problems
    assert problem.line == 3
    assert words in f"{problem.message} {problem.fix}"
