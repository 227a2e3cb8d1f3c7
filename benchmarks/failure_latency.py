"""How long after the cluster shows a certain failure does the run report it?

    KUBECONFIG=... python benchmarks/failure_latency.py [rounds]

It runs `refloat up` on the cluster's default namespace, and watches the pods itself.
"""

import asyncio
import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import refloat
from refloat_executor.kubernetes.api import Api

NEVER_PULL = {"containers": [{"name": "main", "imagePullPolicy": "Never"}]}
CASES = {
    "ErrImageNeverPull": {"image": "absent:1", "command": ["true"], "pod": NEVER_PULL},
    "StartError": {"image": "python:3.11", "command": ["no-such-program"]},
}


async def first_shown(api, run_id, reason):
    path = f"/api/v1/namespaces/{api.namespace}/pods"
    async for chunk in api.stream(path, [("watch", "true")], None):
        if run_id.encode() in chunk and f'"reason":"{reason}"'.encode() in chunk:
            return time.monotonic()
    raise RuntimeError("the watch ended")


async def measure(home, rounds):
    api = Api()
    await api.open(None)
    async with refloat.Client(home=home) as client:
        for reason, task in CASES.items():
            path = home / "pipeline.json"
            path.write_text(json.dumps({"tasks": {"t": task | {"retry": 50}}}))
            delays = []
            for number in range(rounds):
                run_id = f"{reason}-{number}"
                shown = asyncio.create_task(first_shown(api, run_id, reason))
                run = await client.wait(await client.submit(path, run_id=run_id))
                delays.append(time.monotonic() - await shown)
                assert run.cause.verdict == "fatal", run
            print(f"{reason}: median {statistics.median(delays):.2f} s, worst {max(delays):.2f} s")
    await api.close()


async def main(rounds):
    with tempfile.TemporaryDirectory() as home:
        env = os.environ | {"REFLOAT_HOME": home, "REFLOAT_BACKEND": "kubernetes"}
        up = await asyncio.create_subprocess_exec(
            "refloat", "up", env=env, stderr=asyncio.subprocess.PIPE
        )
        try:
            await up.stderr.readuntil(b"ready")
            await measure(Path(home), rounds)
        finally:
            up.terminate()
            await up.wait()


asyncio.run(main(int(sys.argv[1]) if len(sys.argv) > 1 else 10))
