import asyncio
import json
import os
import secrets
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.support.waiting import eventually, wait_until


class Cluster:
    """A namespace of its own in the test cluster, seen through kubectl."""

    def __init__(self, kubeconfig):
        lab = Path(os.environ.get("LAB_CACHE_DIR", f"{tempfile.gettempdir()}/lab-cache"))
        self._kubectl = shutil.which("kubectl", path=f"{lab}/kubernetes/bin:{os.environ['PATH']}")
        assert self._kubectl, "the cluster tests need kubectl"
        self.kubeconfig, self.namespace = kubeconfig, f"refloat-test-{secrets.token_hex(4)}"
        self.kubectl("create", "namespace", self.namespace)
        wait_until(lambda: self.get("serviceaccounts") and self.get("configmaps"))

    def kubectl(self, *args, body=None):
        argv = [self._kubectl, "--kubeconfig", self.kubeconfig, "-n", self.namespace, *args]
        done = subprocess.run(argv, input=body and json.dumps(body), capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    async def do(self, *args, body=None):
        """The same, without holding up services that run in the test's own loop."""
        return await asyncio.to_thread(self.kubectl, *args, body=body)

    def get(self, kind):
        return json.loads(self.kubectl("get", kind, "-o", "json"))["items"]

    async def pods(self):
        return await asyncio.to_thread(self.get, "pods")

    async def pod_of(self, node_id):
        async def find():
            pods = await self.pods()
            return [
                p
                for p in pods
                if p["metadata"].get("annotations", {}).get("refloat/node-id") == node_id
            ]

        return (await eventually(find))[0]["metadata"]["name"]

    async def emptied(self):
        async def empty():
            return not await self.pods()

        return await eventually(empty)

    def close(self):
        self.kubectl("delete", "namespace", self.namespace, "--wait=false")
