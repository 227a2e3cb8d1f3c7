"""The image, with each service in a container of its own and the client outside."""

import secrets
from contextlib import ExitStack

import pytest
from testcontainers.core.container import DockerContainer
from testcontainers.core.network import Network
from testcontainers.core.wait_strategies import HttpWaitStrategy, LogMessageWaitStrategy

from refloat import Client
from tests.support.deploy import FLAKY, SERVICES, required_setting
from tests.support.pipelines import Runner, verdicts

pytestmark = [pytest.mark.docker, pytest.mark.usefixtures("engine")]


@pytest.fixture
def deployed():
    """Gives the URL of the bus, and the containers by service."""
    token = secrets.token_hex(16)
    with ExitStack() as stack:
        network = stack.enter_context(Network())
        nats = DockerContainer(
            required_setting("NATS_IMAGE"), network=network, network_aliases=["nats"]
        )
        nats.with_command(f"--jetstream --auth {token}").with_exposed_ports(4222)
        stack.enter_context(nats.waiting_for(LogMessageWaitStrategy("Server is ready")))
        containers = {}
        for name in SERVICES:
            container = DockerContainer(
                required_setting("IMAGE"), network=network, command=f"serve {name}"
            )
            container.with_exposed_ports(9464).with_envs(
                REFLOAT_NATS_URL="nats://nats:4222",
                REFLOAT_NATS_TOKEN=token,
                REFLOAT_HEALTH_HOST="0.0.0.0",
                REFLOAT_HEALTH_PORT="9464",
            )
            containers[name] = stack.enter_context(container)
        for container in containers.values():
            HttpWaitStrategy(9464, "/readyz").wait_until_ready(container)
        address = f"{nats.get_container_host_ip()}:{nats.get_exposed_port(4222)}"
        yield f"nats://{token}@{address}", containers


async def test_a_run_is_submitted_and_followed_from_outside(deployed, tmp_path):
    url, containers = deployed
    async with Client(url) as client:
        runner = Runner(client, tmp_path)
        run_id = await runner.submit(FLAKY)
        seen = [event.type for event in await runner.events(run_id)]
        run = await client.get(run_id)
        assert (run.state, run.outputs) == ("succeeded", {"slope": pytest.approx(3)})
        assert seen.index("NodeFailed") < seen.index("RetryRequested")
        assert verdicts(run.node("train")) == [("user", "exit-code"), None]
        assert "The slope is 3" in await runner.log(run, "report")

        run = await runner.run(
            "tasks: {t: {script: \"id -u; python3 -c 'import adlfs, cmaes, gcsfs, s3fs, sklearn'\"}}"
        )
        assert (run.state, await runner.log(run, "t")) == ("succeeded", "10001\n")

    # As a container's first process, a service gets only the signals that it handles.
    engines = {name: each.get_wrapped_container() for name, each in containers.items()}
    for container in engines.values():
        container.kill("SIGTERM")
    codes = {name: each.wait(timeout=60)["StatusCode"] for name, each in engines.items()}
    assert codes == dict.fromkeys(SERVICES, 0)
