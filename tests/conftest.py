"""The options and the fixtures that all tests share. README.md describes the tiers."""

import functools
import gc
import os
from contextlib import AsyncExitStack

import pytest
from hypothesis import HealthCheck
from hypothesis import settings as hypothesis_settings

from refloat import Client
from refloat.config.settings import load_settings
from refloat_cli.services import ServiceName, create_service
from tests.support import contracts, examples, forked_commands
from tests.support.cli import Cli
from tests.support.environment import isolate, stay_off_the_cloud
from tests.support.install import install_wheel
from tests.support.nats import Nats
from tests.support.ordering import long_ones_first
from tests.support.pipelines import Runner

# Property tests draw the same examples each time, and a slow machine does not fail them.
hypothesis_settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
hypothesis_settings.load_profile("seeded")


TIERS = {
    "slow": "take long",
    "cluster": "need Kubernetes",
    "docker": "need a Docker engine",
}


def pytest_addoption(parser):
    for name, what in TIERS.items():
        parser.addoption(f"--{name}", action="store_true", help=f"also run the tests that {what}")
    parser.addoption("--reuse", action="store_true", help="submit every run with `reuse`")
    parser.addoption("--http", action="store_true", help="have `client` go through a gateway")


def pytest_configure(config):
    stay_off_the_cloud()
    # The threads of NumPy and scikit-learn spin while they wait, on cores that other tests need.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    gc.set_threshold(50_000, 20, 20)  # As in the `refloat` command.
    for name, what in TIERS.items():
        config.addinivalue_line("markers", f"{name}: tests that {what}; run with --{name}")
    config.addinivalue_line("markers", "own_pod: looks at an attempt's own pod; ignores --reuse")
    examples.SCALE = 1 if config.getoption("slow") else 0.2


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Leaves out the tests of each tier whose option was not given, and orders the rest."""
    off = [name for name in TIERS if not config.getoption(name)]
    left_out = {item for item in items if any(map(item.get_closest_marker, off))}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]
    if hasattr(config, "workerinput"):
        items[:] = long_ones_first(items, config.workerinput["workercount"])


def pytest_collection_finish():
    gc.freeze()  # Each full collection would otherwise visit every test and every SDK.


def pytest_sessionfinish():
    forked_commands.stop_parents()


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path):
    """Keeps every test away from the user's own Refloat home, cluster and terminal."""
    isolate(monkeypatch, tmp_path)


@pytest.fixture(autouse=True)
def reuses_if_asked(request, monkeypatch):
    if request.config.getoption("reuse") and not request.node.get_closest_marker("own_pod"):
        submit = Client.submit
        monkeypatch.setattr(Client, "submit", functools.partialmethod(submit, reuse=True))


@pytest.fixture(autouse=True)
def keeps_to_its_contracts(monkeypatch):
    """Fails a test in which Refloat's code breaks its schema, or needs an unlisted permission."""
    breaches = contracts.watch(monkeypatch)
    yield
    assert not breaches, "\n".join(sorted(breaches)[:10])


@pytest.fixture
def nats(tmp_path):
    """A NATS server with JetStream, for this test alone."""
    server = Nats(tmp_path / "nats")
    server.start()
    yield server
    server.kill()


@pytest.fixture
async def start(nats):
    """Starts services in this process, and stops them after the test.

    `await start()` starts all but the gateway. `await start("executor", slots=2)` starts only the
    named ones with those settings, and returns the last. `await start.stop()` stops all of them
    early.
    """
    async with AsyncExitStack() as stack:

        async def start(*names, **overrides):
            settings = load_settings(**{"nats_url": nats.url, "drain": 0} | overrides)
            for name in names or (name for name in ServiceName if name != "gateway"):
                service = await stack.enter_async_context(
                    create_service(ServiceName(name), settings)
                )
            return service

        start.stop = stack.aclose
        yield start


@pytest.fixture
async def client(request, nats):
    """A `Client` that is connected to the test's NATS server."""
    async with Client(nats.url) as client:
        if not request.config.getoption("http"):
            yield client
            return
        async with (
            create_service(ServiceName("gateway"), load_settings(nats_url=nats.url)) as gateway,
            Client(gateway.url, token=gateway.token) as remote,
        ):
            remote._bus = client._bus  # Only for tests that look at the bus themselves.
            yield remote


@pytest.fixture
def runner(client, tmp_path):
    """A `Runner` with no service behind it, for tests that call `start` themselves."""
    return Runner(client, tmp_path)


@pytest.fixture
async def refloat(start, runner):
    """A `Runner` with every service but the gateway running in this process."""
    await start()
    return runner


@pytest.fixture
def cli(tmp_path):
    """Runs the `refloat` command as a subprocess, and kills what is left of it after the test."""
    cli = Cli(tmp_path)
    yield cli
    cli.close()


@pytest.fixture(scope="session")
def installed(tmp_path_factory, worker_id):
    """The `refloat` command of a wheel, installed with its dependencies and nothing else."""
    base = tmp_path_factory.getbasetemp()
    return install_wheel((base if worker_id == "master" else base.parent) / "installed")
