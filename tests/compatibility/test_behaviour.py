"""What only a running Refloat can show: exit codes, routes, subjects, refusals and metrics.

With `--slow`, the tests that take `either` also run on the release, which proves that they ask only
for what the release did.
"""

import json
import re
import signal
import uuid
from urllib.request import urlopen

import jsonschema
import nats as nats_py
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.compatibility.old_home import differences, expect
from tests.compatibility.releases import quoted
from tests.compatibility.schemas import Comparison
from tests.support.cli import REPOSITORY
from tests.support.nats import free_port
from tests.support.waiting import TIMEOUT, eventually, wait_until

TOKEN = "a-token-for-the-gateway"
SLEEPER = "tasks: {t: {command: [sleep, '600']}}"


@pytest.fixture(params=["today", pytest.param("then", marks=pytest.mark.slow)])
def either(request, release, cli):
    if request.param == "then":
        cli.program = release.program
    return cli


def start_gateway(cli, **env):
    up = cli.start("up", REFLOAT_HTTP_TOKEN=TOKEN, **env).ready()
    return up, re.search(r"http://127\.0\.0\.1:\d+", up.err)[0]


def read(url):
    with urlopen(url, timeout=TIMEOUT) as reply:
        return reply.read().decode()


def test_exit_codes_and_a_tasks_variables(release, either):
    pages = release.text("docs/format.md") + release.text("docs/failures.md")
    variables = set(re.findall(r"REFLOAT_[A-Z_]+", pages)) - {"REFLOAT_HOME"}
    files = {
        "good": {"command": ["printenv", *variables], "checkpoint": {"every": "5m"}},
        "bad": {"command": ["false"]},
        "wrong": {"comand": ["true"]},
        "long": {"command": ["sleep", "600"]},
    }
    for name, task in files.items():
        (either.folder / f"{name}.yaml").write_text(json.dumps({"tasks": {"t": task}}))
    expect(
        either,
        (0, "run", "good.yaml"),
        (1, "run", "bad.yaml", "--id", "bad"),
        (1, "watch", "bad"),
        (2, "run", "wrong.yaml"),
        (2, "check", "wrong.yaml"),
        (2, "cancel", "bad"),
        (0, "submit", "long.yaml", "--id", "cancelled"),
        (0, "cancel", "cancelled"),
        (1, "watch", "cancelled"),
        (3, "list", "--nats-url", f"nats://127.0.0.1:{free_port()}"),
    )
    command = either.start("run", "long.yaml")
    wait_until(lambda: "started" in command.out or command.process.poll() is not None)
    command.signal(signal.SIGTERM).finish(128 + signal.SIGTERM)


def shape(document):
    """The document with each value replaced by its type's name. An empty value shows no type."""
    if isinstance(document, dict):
        return {key: shape(value) for key, value in document.items() if value not in (None, [])}
    return list(map(shape, document[:1])) if isinstance(document, list) else type(document).__name__


def test_the_fields_of_json_output(release, cli):
    (cli.folder / "p.yaml").write_text("""
        tasks:
          make: {script: 'echo > "$REFLOAT_OUTPUTS/data"', outputs: {data: path}}
          tune: {search: {space: {x: [1]}, minimize: loss}, command: [echo, loss=1]}
          gate: {command: ["false"], after: [make, tune]}
    """)
    documents = []
    for name, program in (("then", release.program), ("today", cli.program)):
        cli.program = program
        steps = [
            (0, "check", "p.yaml"),
            (1, "run", "p.yaml", "--id", "r"),
            *((0, verb, "r") for verb in ("get", "why", "logs", "trials")),
            (0, "get", "r", "--source"),
            (0, "list"),
            (0, "retry", "r", "--dry-run"),
            (0, "download", "r", "make", "data", "-o", f"{name}.data"),
            (0, "delete", "r"),
            (2, "get", "r"),
            (0, "doctor"),
        ]
        said = expect(cli, *((*step, "--json", "--home", name) for step in steps))
        labels = (f"{step[1]} (step {number})" for number, step in enumerate(steps))
        documents.append(shape(dict(zip(labels, map(json.loads, said), strict=True))))
    assert list(differences(*documents)) == []


def operations(document):
    """By method and path: what a request may hold, and the replies that are no error."""
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            given = {f"{p['in']} {p['name']}": p for p in operation.get("parameters", ())}
            for kind, body in operation.get("requestBody", {}).get("content", {}).items():
                given[kind] = body | {"required": operation["requestBody"].get("required")}
            replies = {
                f"{status} {kind}": body.get("schema", {})
                for status, reply in operation["responses"].items()
                for kind, body in reply.get("content", {"": {}}).items()
            }
            yield f"{method.upper()} {path}", (_as_object(given), replies)


def _as_object(given):
    return {
        "type": "object",
        "properties": {name: each["schema"] for name, each in given.items()},
        "required": [name for name, each in given.items() if each.get("required")],
    }


def test_the_http_api(release, cli):
    """The docs say that /openapi.json describes the API in full."""
    documents = []
    for name, program in (("then", release.program), ("today", cli.program)):
        cli.program = program
        up, url = start_gateway(cli, REFLOAT_HOME=name)
        documents.append(json.loads(read(f"{url}/openapi.json")))
        up.signal(signal.SIGTERM).finish()
    old, new = (dict(operations(document)) for document in documents)
    assert "POST /api/v1/runs" in old
    assert old.keys() - new.keys() == set()
    comparison, losses = Comparison(*documents), []
    for route, (request, replies) in old.items():
        losses += comparison.of_input(request, new[route][0], route)
        for kind, reply in replies.items():
            losses += comparison.of_output(reply, new[route][1].get(kind, False), f"{route} {kind}")
    assert losses == []


@pytest.mark.filterwarnings("ignore")  # The client warns of its own use.
def test_the_routes_of_kfp_client(either):
    import kfp

    @kfp.dsl.container_component
    def shell(script: str):
        return kfp.dsl.ContainerSpec(image="busybox", command=["sh", "-c", script])

    def state(run_id):
        return client.wait_for_run_completion(run_id, TIMEOUT, sleep_duration=0.1).state

    client = kfp.Client(host=start_gateway(either)[1], existing_token=TOKEN)
    experiment = client.create_experiment("old").experiment_id
    flaky = client.create_run_from_pipeline_func(
        shell, {"script": "test $REFLOAT_ATTEMPT = 2"}, experiment_id=experiment
    ).run_id
    assert state(flaky) == "FAILED"
    client._run_api.run_service_retry_run(flaky)
    assert state(flaky) == "SUCCEEDED"

    kfp.compiler.Compiler().compile(shell, package := str(either.folder / "shell.yaml"))
    long = client.create_run_from_pipeline_package(package, {"script": "sleep 600"}).run_id
    client.terminate_run(long)
    assert state(long) == "FAILED"

    for archive, storage in ((client.archive_run, "ARCHIVED"), (client.unarchive_run, "AVAILABLE")):
        archive(long)
        assert client.get_run(long).storage_state == storage
    client.delete_run(long)
    assert [run.run_id for run in client.list_runs().runs] == [flaky]
    client.archive_experiment(experiment)
    assert client.get_experiment(experiment).storage_state == "ARCHIVED"
    client.unarchive_experiment(experiment)
    assert client.get_experiment(experiment_name="old").storage_state == "AVAILABLE"
    client.delete_experiment(experiment)
    assert "old" not in [each.display_name for each in client.list_experiments().experiments]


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


def test_a_full_disk_is_refused(either):
    (either.folder / "p.yaml").write_text("tasks: {t: {command: ['true']}}")
    refusal = either("run", "p.yaml", "--json", code=2, REFLOAT_MIN_FREE="900Pi").json
    assert refusal["error"]["code"] == "full"
