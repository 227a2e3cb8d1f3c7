"""Times pods on a lab cluster, against a bare loop that only creates pods and waits for them.

It also times how soon Refloat reports a failure that no retry could fix.
"""

import asyncio
import itertools
import json
import os
import re
import subprocess
import time
from collections import defaultdict
from contextlib import aclosing, contextmanager
from pathlib import Path
from statistics import median

import refloat
from benchmarks import harness, installation
from refloat_executor.backends.kubernetes.client.api import Api

IMAGE = "python:3.11"
PODS = "/api/v1/namespaces/default/pods"
SIZES = {"chain": 10, "fanout": 50}
NEVER_PULL = {"containers": [{"name": "main", "imagePullPolicy": "Never"}]}
FAILURES = {
    "ErrImageNeverPull": {"image": "absent:1", "command": ["true"], "pod": NEVER_PULL},
    "StartError": {"image": IMAGE, "command": ["no-such-program"]},
}
names = (f"bare-{number}" for number in itertools.count())


@contextmanager
def lab_cluster(folder):
    if given := os.environ.get("REFLOAT_TEST_KUBECONFIG"):
        os.environ["KUBECONFIG"] = given
        yield
        return
    env = os.environ | {"LAB_CLUSTER_DIR": str(folder / "cluster"), "LAB_CLUSTER_PORT": "16445"}
    try:
        for verb in ("install", "up"):
            subprocess.run(["scripts/lab/cluster", verb], env=env, check=True, stdout=2)
        wanted = re.findall(r"(?m)^(?:kfp|scikit-learn)==.*", Path("constraints.txt").read_text())
        build = ["scripts/lab/cluster", "image", "kfp-python:lab", *wanted]
        image = subprocess.check_output(build, env=env, text=True).strip()
        subprocess.run(["scripts/lab/cluster", "load", image], env=env, check=True, stdout=2)
        os.environ["KUBECONFIG"] = str(folder / "cluster/kubeconfig")
        yield
    finally:
        subprocess.run(["scripts/lab/cluster", "down"], env=env, check=False, stdout=2)


async def pod_changes(api):
    """Yields a pod each time that it changes, until the API server ends the watch."""
    rest = b""
    async for chunk in api.stream(PODS, [("watch", "true")], None):
        *lines, rest = (rest + chunk).split(b"\n")
        for line in lines:
            yield json.loads(line)["object"]


async def run_bare_pods(api, count, has_helpers):
    """Creates `count` pods at once without Refloat, and waits until all have succeeded.

    The helpers are the two further containers of a pod with files, but they end at once.
    """
    container = {"name": "main", "image": IMAGE, "command": [harness.TASK]}
    spec = {"restartPolicy": "Never", "enableServiceLinks": False, "containers": [container]}
    if has_helpers:
        helper = {"image": "busybox", "imagePullPolicy": "IfNotPresent", "command": ["true"]}
        spec["initContainers"] = [helper | {"name": "before"}]
        spec["containers"].append(helper | {"name": "beside"})
    waiting = set(itertools.islice(names, count))
    await asyncio.gather(
        *(
            api.call("POST", PODS, body={"metadata": {"name": name}, "spec": spec})
            for name in waiting
        )
    )
    while waiting:  # The server may end a watch.
        async with aclosing(pod_changes(api)) as pods:
            async for pod in pods:
                if pod.get("kind") == "Pod" and pod["status"]["phase"] == "Succeeded":
                    waiting.discard(pod["metadata"]["name"])
                if not waiting:
                    break


def with_files(folder, shape, size):
    """Writes a pipeline in which each task reads a file and writes one.

    A task in a chain reads the output of the one before. The others read a file from the bundle.
    """
    (folder / "seed").write_bytes(bytes(1024))

    def task(source):
        return {
            "script": 'cp "$FROM" "$REFLOAT_OUTPUTS/data"',
            "env": {"FROM": source},
            "outputs": {"data": "path"},
        }

    tasks = {"each": task("seed") | {"for_each": list(range(size))}}
    if shape == "chain":
        tasks = {
            f"t{n}": task(f"${{{{ tasks.t{n - 1}.outputs.data }}}}" if n else "seed")
            for n in range(size)
        }
    source = {"defaults": {"image": IMAGE}, "files": ["seed"], "tasks": tasks}
    (path := folder / "files.json").write_text(json.dumps(source))
    return path


async def delete_all_pods(api):
    await api.call("DELETE", PODS)
    while (await api.call("GET", PODS))["items"]:
        await asyncio.sleep(0.5)
    await asyncio.sleep(5)  # The node goes on tidying up after the objects are gone.


async def compare(api, client, folder, shape, size, rounds):
    async def on_bare(has_helpers=False):
        for count in [1] * size if shape == "chain" else [size]:
            await run_bare_pods(api, count, has_helpers)

    async def on_refloat(path):
        await installation.follow(client, await client.submit(path, backend="kubernetes"))

    plain = installation.pipeline(folder, shape, size, {"image": IMAGE, "command": [harness.TASK]})
    runs = {
        "bare loop": on_bare,
        "bare, with helpers": lambda: on_bare(has_helpers=True),
        "Refloat": lambda: on_refloat(plain),
        "Refloat, with files": lambda: on_refloat(with_files(folder, shape, size)),
    }
    times = defaultdict(list)
    for _ in range(rounds):
        for name, run in runs.items():
            await delete_all_pods(api)
            start = time.perf_counter()
            await run()
            times[name].append(time.perf_counter() - start)
    print(f"{shape} of {size}")
    for name, each in times.items():
        ratio = median(each) / median(times["bare loop"])
        print(f"  {name:20} {median(each):5.1f} s, {ratio:.2f} of the loop's", flush=True)


async def time_failure(api, client, folder, reason, task):
    """Prints the delay from a pod's first failed status until the client sees the run end."""

    async def first_shown(run_id):
        async with aclosing(pod_changes(api)) as pods:
            async for pod in pods:
                if pod["metadata"]["name"].startswith(
                    run_id
                ) and f'"reason": "{reason}"' in json.dumps(pod):
                    break
        return time.monotonic()

    (path := folder / "failing.json").write_text(json.dumps({"tasks": {"t": task | {"retry": 50}}}))
    delays = []
    for run_id in itertools.islice(names, 10):
        shown = asyncio.create_task(first_shown(run_id))
        run = await client.wait(await client.submit(path, run_id=run_id, backend="kubernetes"))
        delays.append(time.monotonic() - await shown)
        assert run.cause.verdict == "fatal", run
    print(f"{reason}: reported after {median(delays):.2f} s, at worst {max(delays):.2f} s")


async def measure(url, folder, rounds):
    await (api := Api()).open(None)
    async with refloat.Client(url) as client:
        for reason, task in FAILURES.items():
            await time_failure(api, client, folder, reason, task)
        for shape, size in SIZES.items():
            await compare(api, client, folder, shape, size, rounds)
    await api.close()


def main(rounds):
    env = {"REFLOAT_BACKEND": "kubernetes", "REFLOAT_SLOTS": "256"}
    with (
        harness.scratch() as folder,
        lab_cluster(folder),
        installation.embedded(folder, **env) as running,
    ):
        asyncio.run(measure(running.url, folder, rounds))
