import json
import re
import uuid

import jsonschema
import nats as nats_py
from prometheus_client.parser import text_string_to_metric_families

from tests.compatibility.gateway import read, start_gateway
from tests.compatibility.releases import quoted
from tests.support.cli import REPOSITORY
from tests.support.nats import free_port
from tests.support.waiting import TIMEOUT, eventually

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


async def test_subjects_streams_refusals_and_metrics(release, either, nats):
    port = free_port()
    start_gateway(either, REFLOAT_NATS_URL=nats.url, REFLOAT_HEALTH_PORT=str(port))
    async with await nats_py.connect(nats.url) as connection:
        bus = Bus(release, connection)
        for name in set(re.findall(r"`(REFLOAT_[A-Z]+)`", release.text("docs/events.md"))):
            await bus.streams.stream_info(f"OBJ_{name}" if name == "REFLOAT_BLOBS" else name)

        async def until(run_id, kind, command="RunSubmitted", **fields):
            """Sends a command, and gives the run's next event of that kind."""
            status = await connection.subscribe(bus.subject("status", run_id=run_id, Type="*"))
            assert await bus.send(command, run_id, **fields) is None
            while True:
                message = await status.next_msg(TIMEOUT)
                if message.subject == bus.subject("status", run_id=run_id, Type=kind):
                    return json.loads(message.data)

        flaky = "tasks: {t: {script: test $REFLOAT_ATTEMPT = 3, retry: {limit: 1, backoff: 0}}}"
        await until("flaky", "RunFailed", source=flaky)
        await until("flaky", "RunSucceeded", command="RunRetryRequested", if_epoch=1)
        await until("wrong", "RunRejected", source="tasks: 1")
        await until("long", "NodeStarted", source=SLEEPER)
        for code, command, run_id, fields in (
            ("invalid", "RunSubmitted", "new", {"source": flaky, "no_such_field": 1}),
            ("conflict", "RunSubmitted", "flaky", {"source": SLEEPER}),
            ("not_found", "RunCancelRequested", "new", {}),
            ("finished", "RunCancelRequested", "flaky", {}),
            ("not_finished", "RunDeleteRequested", "long", {}),
            ("not_retryable", "RunRetryRequested", "flaky", {}),
            ("wrong_epoch", "RunCancelRequested", "long", {"if_epoch": 7}),
        ):
            assert await bus.send(command, run_id, **fields) == code
        await until("long", "RunCancelled", command="RunCancelRequested")

        # Both a command and an event may lie in the object store.
        blobs = await bus.streams.object_store("REFLOAT_BLOBS")
        source = json.dumps(
            {"tasks": {"t": {"command": ["true"]}}, "outputs": {"x": "x" * 250_000}}
        )
        whole = {"type": "RunSubmitted", "run_id": "large", "source": source, "command_id": "c"}
        await blobs.put("large/command", json.dumps(whole).encode())
        end = await until("large", "RunSucceeded", stored="large/command", command_id="c")
        assert bus.check(json.loads((await blobs.get(end["stored"])).data))["outputs"]["x"]

        for run_id in ("flaky", "wrong", "long"):
            events = await bus.journal(run_id)
            assert [event["seq"] for event in events] == list(range(1, len(events) + 1))
        assert await bus.send("RunDeleteRequested", "long") is None

        async def dead_letters():
            return (await bus.streams.stream_info("REFLOAT_DEAD")).state.messages

        before = await dead_letters()
        await bus.streams.publish(bus.subject("commands", Type="RunSubmitted"), b"not JSON")

        async def is_set_aside():
            return await dead_letters() > before

        await eventually(is_set_aside)

        assert [read(f"http://127.0.0.1:{port}/{path}") for path in ("healthz", "readyz")]
        families = text_string_to_metric_families(read(f"http://127.0.0.1:{port}/metrics"))
        series = {s.name.removesuffix("_count"): set(s.labels) for f in families for s in f.samples}
        documented = {
            quoted(n)[0]: set(quoted(labels))
            for n, labels, _ in release.rows("operations.md", "Metric")
        }
        assert {
            n: labels & series[n] for n, labels in documented.items() if n in series
        } == documented

    # Only a bug gives `internal`, and the next test provokes `full`.
    assert set(release.names("events.md", "Refusal `code`")) - bus.codes == {"internal", "full"}
    assert any(
        'Refused("internal"' in p.read_text() for p in REPOSITORY.glob("services/scheduler/**/*.py")
    )
