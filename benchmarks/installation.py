"""Refloat as users run it, for the benchmarks, and the pipelines that they give it."""

import json
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import refloat
from benchmarks import harness
from refloat.config.embedded_endpoint import read_endpoint
from refloat_cli.embedded.server_program import find_server

REFLOAT = str(Path(sys.executable).with_name("refloat"))
SERVICES = ("compiler", "scheduler", "executor", "retry")


@dataclass
class Installation:
    """A running Refloat: the URL of its bus, and its process ids by name."""

    url: str
    pids: dict[str, int]


@contextmanager
def embedded(home: Path, **env: str) -> Iterator[Installation]:
    """`refloat up`: every service in one process, which starts the NATS server."""
    env = {"REFLOAT_HOME": str(home), "REFLOAT_SLOTS": str(harness.SLOTS), **env}
    home.mkdir(exist_ok=True)
    with harness.server(
        [REFLOAT, "up"], home / "up.log", '"ready"', REFLOAT_HTTP_PORT="0", **env
    ) as pid:
        endpoint = read_endpoint(home)
        yield Installation(endpoint.url, {"up": pid, "nats": endpoint.pid})


@contextmanager
def separate(home: Path, services: tuple[str, ...] = SERVICES) -> Iterator[Installation]:
    """A process for each service, and a server that syncs each write, as when it is deployed."""
    port = harness.free_port()
    (config := home / "nats.conf").write_text("jetstream { sync_interval: always }")
    command = [find_server(), "-c", str(config), "-sd", str(home / "server")]
    command += ["-a", "127.0.0.1", "-p", str(port)]
    with ExitStack() as stack:
        pids = {"nats": stack.enter_context(harness.server(command, home / "nats.log", port))}
        url = f"nats://127.0.0.1:{port}"
        for name in services:
            pids[name] = stack.enter_context(service(name, home, url))
        yield Installation(url, pids)


@contextmanager
def service(name: str, home: Path, url: str) -> Iterator[int]:
    """Runs `refloat serve` for one service, and yields its process id."""
    command = [REFLOAT, "serve", name, f"--home={home}", f"--slots={harness.SLOTS}"]
    log = home / f"{name}-{len(list(home.glob('*.log')))}.log"
    with harness.server(command, log, '"ready"', REFLOAT_NATS_URL=url) as pid:
        yield pid


def pipeline(folder: Path, shape: str, size: int, task: dict | None = None) -> Path:
    """A `chain`, a `fanout` by a loop, or a `wide` graph in which each task is written out."""
    task = task or {"command": [harness.TASK]}
    if shape == "fanout":
        tasks = {"each": {"for_each": f"${{{{ range({size}) }}}}", **task}}
    else:
        tasks = {
            f"t{n}": task | ({"after": [f"t{n - 1}"]} if n and shape == "chain" else {})
            for n in range(size)
        }
    (path := folder / f"{shape}-{size}.json").write_text(json.dumps({"tasks": tasks}))
    return path


async def follow(client: refloat.Client, run_id: str) -> int:
    """Read every event up to the last. Gives the number of tasks that succeeded."""
    succeeded = 0
    async for event in client.events(run_id):
        succeeded += isinstance(event, refloat.NodeSucceeded)
    if not isinstance(event, refloat.RunSucceeded):
        raise SystemExit(f"run {run_id} ended with {event}")
    return succeeded
