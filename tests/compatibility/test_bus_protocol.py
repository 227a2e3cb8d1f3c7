"""A program written for a release's subjects, events and metrics works with today's code."""

import json
import re
import uuid

import jsonschema
import nats as nats_py
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.compatibility.gateway import read, start_gateway
from tests.compatibility.releases import quoted
from tests.support.nats import free_port
from tests.support.waiting import TIMEOUT, eventually

FLAKY = "tasks: {t: {script: test $REFLOAT_ATTEMPT = 3, retry: {limit: 1, backoff: 0}}}"
SLEEPER = "tasks: {t: {command: [sleep, '600']}}"


class Bus:
    """A program that knows only the release's page on events, and its schema."""

    def __init__(self, release, connection):
        self.connection, self.streams = connection, connection.jetstream()
        self.subjects = {name.split(".")[1]: name for name in release.names("events.md", "Subject")}
        self.codes, self._schema = set(), release.json("docs/events.schema.json")

    def subject(self, kind, **words):
        return re.sub(r"<(\w+)>", lambda match: words[match[1]], self.subjects[kind])

    def check(self, message):
        """A message of a public type must fit the release's schema."""
        reference = {"$ref": f"#/$defs/{message['type']}"}
        if reference in self._schema["oneOf"]:
            schema = reference | {"$defs": self._schema["$defs"]}
            jsonschema.Draft202012Validator(schema).validate(message)
        return message

    async def send(self, kind, run_id, **fields):
        """Gives the code of the refusal, or None."""
        command = {"type": kind, "run_id": run_id, "command_id": uuid.uuid4().hex, **fields}
        replies = await self.connection.subscribe(self.subject("replies", **command))
        await self.streams.publish(
            self.subject("commands", Type=kind), json.dumps(command).encode(), TIMEOUT
        )
        code = self.check(json.loads((await replies.next_msg(TIMEOUT)).data)).get("code")
        self.codes.add(code)
        return code

    async def journal(self, run_id):
        subject, events = self.subject("journal", run_id=run_id), []
        commits = await self.streams.subscribe(
            subject, stream="REFLOAT_JOURNAL", ordered_consumer=True
        )
        while True:
            commit = await commits.next_msg(TIMEOUT)
            events += map(self.check, json.loads(commit.data)["events"])
            if not commit.metadata.num_pending:
                return events

    async def until(self, run_id, kind, command="RunSubmitted", **fields):
        """Sends a command, and gives the run's next event of that kind."""
        status = await self.connection.subscribe(self.subject("status", run_id=run_id, Type="*"))
        assert await self.send(command, run_id, **fields) is None
        while True:
            message = await status.next_msg(TIMEOUT)
            if message.subject == self.subject("status", run_id=run_id, Type=kind):
                return json.loads(message.data)


async def check_streams_exist(release, bus):
    for name in set(re.findall(r"`(REFLOAT_[A-Z]+)`", release.text("docs/events.md"))):
        await bus.streams.stream_info(f"OBJ_{name}" if name == "REFLOAT_BLOBS" else name)


async def make_a_resumed_a_rejected_and_a_live_run(bus):
    await bus.until("flaky", "RunFailed", source=FLAKY)
    await bus.until("flaky", "RunSucceeded", command="RunRetryRequested", if_epoch=1)
    await bus.until("wrong", "RunRejected", source="tasks: 1")
    await bus.until("long", "NodeStarted", source=SLEEPER)


async def check_refusal_codes(bus):
    for code, command, run_id, fields in (
        ("invalid", "RunSubmitted", "new", {"source": FLAKY, "no_such_field": 1}),
        ("conflict", "RunSubmitted", "flaky", {"source": SLEEPER}),
        ("not_found", "RunCancelRequested", "new", {}),
        ("finished", "RunCancelRequested", "flaky", {}),
        ("not_finished", "RunDeleteRequested", "long", {}),
        ("not_retryable", "RunRetryRequested", "flaky", {}),
        ("wrong_epoch", "RunCancelRequested", "long", {"if_epoch": 7}),
    ):
        assert await bus.send(command, run_id, **fields) == code


async def check_large_messages_go_through_the_object_store(bus):
    blobs = await bus.streams.object_store("REFLOAT_BLOBS")
    source = json.dumps({"tasks": {"t": {"command": ["true"]}}, "outputs": {"x": "x" * 250_000}})
    whole = {"type": "RunSubmitted", "run_id": "large", "source": source, "command_id": "c"}
    await blobs.put("large/command", json.dumps(whole).encode())
    end = await bus.until("large", "RunSucceeded", stored="large/command", command_id="c")
    assert bus.check(json.loads((await blobs.get(end["stored"])).data))["outputs"]["x"]


async def check_journals_have_no_gaps(bus):
    for run_id in ("flaky", "wrong", "long"):
        events = await bus.journal(run_id)
        assert [event["seq"] for event in events] == list(range(1, len(events) + 1))


async def check_an_unreadable_command_is_a_dead_letter(bus):
    async def dead_letters():
        return (await bus.streams.stream_info("REFLOAT_DEAD")).state.messages

    before = await dead_letters()
    await bus.streams.publish(bus.subject("commands", Type="RunSubmitted"), b"not JSON")

    async def is_set_aside():
        return await dead_letters() > before

    await eventually(is_set_aside)


def check_probes_and_metrics(release, port):
    assert [read(f"http://127.0.0.1:{port}/{path}") for path in ("healthz", "readyz")]
    families = text_string_to_metric_families(read(f"http://127.0.0.1:{port}/metrics"))
    series = {s.name.removesuffix("_count"): set(s.labels) for f in families for s in f.samples}
    documented = {
        quoted(n)[0]: set(quoted(labels))
        for n, labels, _ in release.rows("operations.md", "Metric")
    }
    assert {n: labels & series[n] for n, labels in documented.items() if n in series} == documented


def check_every_documented_refusal_was_seen(release, bus):
    # test_lost_messages.py provokes `internal`, and test_behaviour.py `full`.
    assert set(release.names("events.md", "Refusal `code`")) - bus.codes == {"internal", "full"}


@pytest.mark.slow
async def test_subjects_streams_refusals_and_metrics(release, today_or_release, nats):
    port = free_port()
    start_gateway(today_or_release, REFLOAT_NATS_URL=nats.url, REFLOAT_HEALTH_PORT=str(port))
    async with await nats_py.connect(nats.url) as connection:
        bus = Bus(release, connection)
        await check_streams_exist(release, bus)
        await make_a_resumed_a_rejected_and_a_live_run(bus)
        await check_refusal_codes(bus)
        await bus.until("long", "RunCancelled", command="RunCancelRequested")
        await check_large_messages_go_through_the_object_store(bus)
        await check_journals_have_no_gaps(bus)
        assert await bus.send("RunDeleteRequested", "long") is None
        await check_an_unreadable_command_is_a_dead_letter(bus)
        check_probes_and_metrics(release, port)
    check_every_documented_refusal_was_seen(release, bus)
