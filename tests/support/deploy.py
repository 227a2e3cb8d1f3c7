"""Refloat as it is deployed: by Compose on the test engine, and by Helm on the test cluster."""

import json
import os
import re
import secrets
import shutil
import subprocess
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

import pytest
import yaml

from refloat import Client
from refloat_cli.services import ServiceName
from tests.support.cli import REPOSITORY
from tests.support.install import call
from tests.support.kubernetes import Cluster
from tests.support.pipelines import Runner

CHART = REPOSITORY / "deploy/helm/refloat"
FLAKY = REPOSITORY / "examples/flaky.yaml"
SERVICES = {name.value for name in ServiceName}


def required_setting(name):
    """Returns the variable REFLOAT_TEST_<name>, which scripts/test sets."""
    value = os.environ.get(f"REFLOAT_TEST_{name}")
    assert value, f"use scripts/test --docker, or set REFLOAT_TEST_{name}"
    return value


def on_engine_network():
    """Returns the words to put before a command so that it reaches the engine's published ports.

    The lab's engine has a network namespace of its own. Another engine needs no prefix.
    """
    state = Path(required_setting("DOCKER_HOST").removeprefix("unix://")).parent
    if not (state / ".lab-docker").exists():
        return []
    return ["env", f"LAB_DOCKER_DIR={state}", REPOSITORY / "scripts/lab/docker", "exec"]


class Compose:
    """A Compose project with a name of its own. Calling it runs `docker compose`.

    It works in a copy of deploy/, because the `up` script writes files into its own folder.
    """

    def __init__(self, folder):
        self.folder = folder
        private = shutil.ignore_patterns(".env", ".private", "wheels")
        shutil.copytree(REPOSITORY / "deploy", folder, ignore=private)
        (folder / ".env").touch(0o600)
        self.set(
            COMPOSE_PROJECT_NAME=f"refloat-test-{secrets.token_hex(4)}",
            REFLOAT_IMAGE=required_setting("IMAGE"),
            REFLOAT_NATS_IMAGE=required_setting("NATS_IMAGE"),
            REFLOAT_NATS_PORT=0,
            REFLOAT_HTTP_PORT=0,
        )

    def set(self, **variables):
        """Adds variables to the project's .env file."""
        with (self.folder / ".env").open("a") as file:
            file.writelines(f"{name}={value}\n" for name, value in variables.items())

    def __call__(self, *args):
        return call("docker", "compose", *args, cwd=self.folder)

    def up(self, *args):
        self._exports = re.findall(r"(?m)^ +(export .*)", call(self.folder / "up", *args))

    def refloat(self, *args):
        """Runs the `refloat` command on this machine, with the exports that `up` printed."""
        script = "; ".join([*self._exports, 'exec refloat "$@"'])
        return call(*on_engine_network(), "bash", "-ec", script, "bash", *args)

    def containers(self):
        """Returns what `docker inspect` shows of each container, by service."""
        found = json.loads(call("docker", "inspect", *self("ps", "--quiet").split()))
        return {each["Config"]["Labels"]["com.docker.compose.service"]: each for each in found}

    @contextmanager
    def route_to(self, cluster):
        """Yields a kubeconfig with which containers reach the lab's cluster.

        The lab's engine and cluster share no network, so socat relays to the API server's Unix
        socket.
        """
        socket = Path(cluster.kubeconfig).with_name("api.sock")
        if not (on_engine_network() and socket.exists()):
            pytest.skip("needs the lab's engine and cluster")
        host, port = os.environ["TESTCONTAINERS_HOST_OVERRIDE"], 6443
        path = Path(cluster.kubeconfig_via(self.folder.parent, server=f"https://{host}:{port}"))
        config = json.loads(path.read_text())
        config["clusters"][0]["cluster"]["tls-server-name"] = "localhost"
        config["contexts"][0]["context"]["namespace"] = cluster.namespace
        path.write_text(json.dumps(config))
        path.chmod(0o600)
        listen = f"TCP-LISTEN:{port},bind={host},reuseaddr,fork"
        argv = [*on_engine_network(), "socat", "-lf/dev/null", listen, f"UNIX:{socket}"]
        with subprocess.Popen(argv) as relay:
            try:
                yield path
            finally:
                relay.kill()


class ChartCluster(Cluster):
    """A test namespace in which the chart is installed."""

    @asynccontextmanager
    async def connected(self, notes, folder):
        """Yields a `Runner` that connects as the chart's notes say, but on a free port."""
        export = re.search(r"export REFLOAT_TOKEN=.*", notes)[0]
        script = f'PATH={Path(self._kubectl).parent}; {export}; printf %s "$REFLOAT_TOKEN"'
        token = call("bash", "-ec", script)
        forward = re.search(r"kubectl (.* port-forward \S+) 8642 &", notes)[1].split()
        with subprocess.Popen([self._kubectl, *forward, ":8642"], stdout=subprocess.PIPE) as tunnel:
            try:
                address = re.search(r"127\.0\.0\.1:\d+", tunnel.stdout.readline().decode())[0]
                async with Client(f"http://{address}", token=token) as client:
                    yield Runner(client, folder)
            finally:
                tunnel.kill()


def helm(folder, *args, **values):
    """Runs Helm on the chart with these values, and returns what it printed."""
    (folder / "values.json").write_text(json.dumps(values))
    return call(required_setting("HELM"), *args, CHART, "--values", folder / "values.json")


def rendered(folder, *options, **values):
    """Renders the chart without installing it, and returns its objects by kind."""
    values = {"image": "refloat:1"} | values
    text = helm(folder, "template", "--namespace=ml", *options, "refloat", **values)
    kinds = {}
    for each in filter(None, yaml.safe_load_all(text)):
        kinds.setdefault(each["kind"], []).append(each)
    return kinds
