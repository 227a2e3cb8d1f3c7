"""A release's exit codes, JSON output and HTTP routes are still there in today's code."""

import json
import re
import signal

import pytest

from tests.compatibility.gateway import TOKEN, read, start_gateway
from tests.compatibility.old_home import differences, expect
from tests.compatibility.schemas import Comparison
from tests.support.nats import free_port
from tests.support.waiting import TIMEOUT, wait_until

pytestmark = pytest.mark.slow


def test_exit_codes_and_a_tasks_variables(release, today_or_release):
    pages = release.text("docs/format.md") + release.text("docs/failures.md")
    variables = set(re.findall(r"REFLOAT_[A-Z_]+", pages)) - {"REFLOAT_HOME"}
    files = {
        "good": {"command": ["printenv", *variables], "checkpoint": {"every": "5m"}},
        "bad": {"command": ["false"]},
        "wrong": {"comand": ["true"]},
        "long": {"command": ["sleep", "600"]},
    }
    for name, task in files.items():
        (today_or_release.folder / f"{name}.yaml").write_text(json.dumps({"tasks": {"t": task}}))
    expect(
        today_or_release,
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
    command = today_or_release.start("run", "long.yaml")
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
        printed = expect(cli, *((*step, "--json", "--home", name) for step in steps))
        labels = (f"{step[1]} (step {number})" for number, step in enumerate(steps))
        documents.append(shape(dict(zip(labels, map(json.loads, printed), strict=True))))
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
def test_the_routes_of_kfp_client(today_or_release):
    import kfp

    @kfp.dsl.container_component
    def shell(script: str):
        return kfp.dsl.ContainerSpec(image="busybox", command=["sh", "-c", script])

    def state(run_id):
        return client.wait_for_run_completion(run_id, TIMEOUT, sleep_duration=0.1).state

    client = kfp.Client(host=start_gateway(today_or_release)[1], existing_token=TOKEN)
    experiment = client.create_experiment("old").experiment_id
    flaky = client.create_run_from_pipeline_func(
        shell, {"script": "test $REFLOAT_ATTEMPT = 2"}, experiment_id=experiment
    ).run_id
    assert state(flaky) == "FAILED"
    client._run_api.run_service_retry_run(flaky)
    assert state(flaky) == "SUCCEEDED"

    kfp.compiler.Compiler().compile(shell, package := str(today_or_release.folder / "shell.yaml"))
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


def test_a_full_disk_is_refused(today_or_release):
    (today_or_release.folder / "p.yaml").write_text("tasks: {t: {command: ['true']}}")
    refusal = today_or_release("run", "p.yaml", "--json", code=2, REFLOAT_MIN_FREE="900Pi").json
    assert refusal["error"]["code"] == "full"
