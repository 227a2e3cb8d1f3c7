"""Refloat as deploy/up starts it with Docker Compose."""

import json
import re
import sys

import pytest

from tests.support.deploy import FLAKY, SERVICES, Compose, on_engine_network
from tests.support.install import call
from tests.support.pipelines import write

pytestmark = pytest.mark.docker

GET = """
import sys, urllib.request as web
headers = {"Authorization": f"Bearer {sys.argv[2]}"}
print(web.urlopen(web.Request(sys.argv[1], headers=headers)).read().decode())
"""


@pytest.fixture
def compose(engine, tmp_path):
    """A Compose project that is not started yet. Afterwards its logs are printed and it is removed."""
    compose = Compose(tmp_path / "deploy")
    yield compose
    compose.set(REFLOAT_NATS_TOKEN="wanted-even-by-down")
    print(compose("logs", "--tail=40"))
    compose("down", "--volumes", "--timeout=0")


def test_it_does_not_start_without_a_token(compose):
    with pytest.raises(AssertionError, match="REFLOAT_NATS_TOKEN is missing"):
        compose("up", "--detach")


def check_containers_are_healthy_and_listen_only_on_loopback(compose):
    containers = compose.containers()
    health = {name: each["State"]["Health"]["Status"] for name, each in containers.items()}
    assert health == dict.fromkeys({"nats", *SERVICES}, "healthy")
    published = [
        (name, binding["HostIp"])
        for name, each in containers.items()
        for bindings in each["NetworkSettings"]["Ports"].values()
        for binding in bindings or ()
    ]
    assert sorted(published) == [("gateway", "127.0.0.1"), ("nats", "127.0.0.1")]


def check_the_bus_needs_its_token_and_syncs_each_write(compose):
    with pytest.raises(AssertionError, match="Authorization Violation"):
        compose("exec", "-T", "-e", "REFLOAT_NATS_TOKEN=", "executor", "refloat", "list")
    compose("exec", "-T", "executor", "refloat", "doctor")
    jetstream = compose("exec", "-T", "nats", "wget", "-qO-", "-Yoff", "http://127.0.0.1:8222/jsz")
    assert json.loads(jetstream)["config"]["sync_always"]


def run_the_example(compose):
    run = json.loads(compose.refloat("run", FLAKY, "--id", "first", "--json"))
    assert run["outputs"] == {"slope": pytest.approx(3)}
    return run


def submit_a_run_that_waits_for_a_file(compose, folder):
    waits = """
        tasks:
          t: {script: test -e /var/lib/refloat/gate, retry: {limit: 1000, max_backoff: 1s}}
        """
    compose.refloat("submit", write(folder, waits), "--id", "live")


def check_the_generated_tokens(compose, settings, run):
    assert re.search(r"(?m)^REFLOAT_NATS_TOKEN=[0-9a-f]{48}$", settings)
    token = re.search(r"(?m)^REFLOAT_HTTP_TOKEN=(.+)$", settings)[1]
    url = f"http://{compose('port', 'gateway', '8642').strip()}/api/v1/runs/first"
    reply = call(*on_engine_network(), sys.executable, "-c", GET, url, token)
    assert json.loads(reply)["outputs"] == run["outputs"]


def check_a_restart_keeps_settings_and_runs(compose, settings, run):
    # The first release made the volume readable by all.
    compose("exec", "-T", "executor", "chmod", "755", "/var/lib/refloat")
    compose("restart")
    compose.up()
    assert compose("exec", "-T", "executor", "stat", "-c%a", "/var/lib/refloat") == "700\n"
    assert (compose.folder / ".env").read_text() == settings
    assert json.loads(compose.refloat("get", "first", "--json")) == run
    compose("exec", "-T", "executor", "touch", "/var/lib/refloat/gate")
    assert json.loads(compose.refloat("watch", "live", "--json"))["state"] == "succeeded"


def check_new_containers_find_the_runs_in_the_volumes(compose):
    compose("down")
    compose.up()
    assert "The slope is 3" in compose.refloat("logs", "first", "report")


def test_it_runs_a_pipeline_and_keeps_it_over_a_restart(compose, tmp_path):
    compose.up()
    check_containers_are_healthy_and_listen_only_on_loopback(compose)
    check_the_bus_needs_its_token_and_syncs_each_write(compose)
    run = run_the_example(compose)
    submit_a_run_that_waits_for_a_file(compose, tmp_path)
    settings = (compose.folder / ".env").read_text()
    check_the_generated_tokens(compose, settings, run)
    check_a_restart_keeps_settings_and_runs(compose, settings, run)
    check_new_containers_find_the_runs_in_the_volumes(compose)


@pytest.mark.cluster
def test_with_a_kubeconfig_tasks_are_pods(compose, cluster, tmp_path):
    source = """
        tasks:
          t:
            image: python:3.11
            script: cp /var/run/secrets/kubernetes.io/serviceaccount/namespace "$REFLOAT_OUTPUTS"
            outputs: {namespace: str}
        outputs: {namespace: "${{ tasks.t.outputs.namespace }}"}
        """
    # NATS would take this for a number if it were not quoted.
    compose.set(REFLOAT_NATS_TOKEN="12e4")
    with compose.route_to(cluster) as kubeconfig:
        compose.up("--kubeconfig", kubeconfig)
        run = json.loads(compose.refloat("run", write(tmp_path, source), "--json"))
    assert run["outputs"] == {"namespace": cluster.namespace}
