"""Records runs of this version into tests/journals/v<format>/, for every later one to open.

    python -m tests.journals.record

A recording that a release has shipped with is never made again, so those that exist are left alone.
"""

import asyncio
import gzip
import json
import re
import sys
import tempfile
from contextlib import AsyncExitStack
from pathlib import Path

from refloat import Client
from refloat.bus.provisioning import own_streams
from refloat.events import FORMAT_VERSION
from refloat.settings import load_settings
from refloat_cli.services import ServiceName, create_service
from tests.support.cli import REPOSITORY
from tests.support.nats import Nats
from tests.support.pipelines import Runner

HOME = "/HOME"
"""Stands for the home in which a run was recorded."""
MIXED = """
    name: mixed
    params: {code: 1, n: 2}
    tasks:
      make: {script: 'echo data > "$REFLOAT_OUTPUTS/data"; echo made', outputs: {data: path}, cache: true}
      flaky: {script: 'test $REFLOAT_ATTEMPT = 2', retry: {limit: 1, backoff: 0}, timeout: 1h}
      each:
        for_each: ${{ range(params.n) }}
        tasks:
          say: {command: [sh, -c, 'echo $0 > "$REFLOAT_OUTPUTS/n"', "${{ item }}"], outputs: {n: int}}
          odd: {command: ["false"], when: item == 1, allow_failure: true}
        outputs: {n: "${{ tasks.say.outputs.n }}"}
      tune:
        search: {space: {x: {min: 0.0, max: 1.0}}, minimize: loss, trials: 3, seed: 1, early_stopping: median}
        command: [echo, "loss=${{ item.x }}"]
      gate:
        command: [sh, -c, 'cat "$0"; exit $1', "${{ tasks.make.outputs.data }}", "${{ params.code }}"]
        after: [each, tune, flaky]
    finally:
      last: {command: [echo, "${{ run.state }}"]}
    outputs: {ns: "${{ tasks.each.outputs.n }}"}
"""


async def mixed(runner):
    await runner.run(MIXED, run_id="mixed")
    await runner.client.retry("mixed", params={"code": 2})


async def cancelled(runner):
    await runner.submit("tasks: {t: {command: [sleep, '600']}}", run_id="cancelled")
    await runner.until("cancelled", "NodeStarted")
    await runner.client.cancel("cancelled")


async def record(name, play, folder):
    home = folder / "home"
    with Nats(folder / "nats") as server:
        async with AsyncExitStack() as stack:
            for service in set(ServiceName) - {"gateway"}:
                await stack.enter_async_context(
                    create_service(service, load_settings(nats_url=server.url, home=home))
                )
            client = await stack.enter_async_context(Client(server.url))
            await play(Runner(client, folder))
            run, stored = await client.wait(name), []
            for info in await own_streams(client._bus):
                if info.config.name in ("REFLOAT_JOURNAL", "KV_REFLOAT_RUNS"):
                    for position in range(info.state.first_seq, info.state.last_seq + 1):
                        message = await client._bus.js.get_msg(info.config.name, position)
                        stored.append([message.subject, message.data.decode()])
    files = {
        str(path.relative_to(home)): path.read_text()
        for path in home.glob("store/**/*")
        if path.is_file()
    }
    text = json.dumps({"messages": stored, "files": files, "run": run.model_dump(mode="json")})
    # Tracebacks in logs name the recording machine's folders.
    text = text.replace(str(home), HOME).replace(sys.prefix, "/PYTHON")
    return re.sub(rf"{tempfile.gettempdir()}/[\w.]+", "/SCRATCH", text)


def from_file(name, path):
    return lambda runner: runner.submit(REPOSITORY / path, run_id=name)


RUNS = {
    "mixed": mixed,
    "cancelled": cancelled,
    "rejected": lambda runner: runner.submit(
        "tasks: {t: {command: [a], resources: {memory: 4GB}}}", run_id="rejected"
    ),
    "kfp": from_file("kfp", "examples/kfp_training.py"),
    "katib": from_file("katib", "examples/katib_argo.yaml"),
}

if __name__ == "__main__":
    for run_id, steps in RUNS.items():
        target = Path(__file__).parent / f"v{FORMAT_VERSION}" / f"{run_id}.json.gz"
        if not target.exists():
            with tempfile.TemporaryDirectory() as scratch:
                text = asyncio.run(record(run_id, steps, Path(scratch)))
            target.parent.mkdir(exist_ok=True)
            target.write_bytes(gzip.compress(text.encode(), mtime=0))
