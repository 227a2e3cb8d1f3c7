"""Builds manifests, and lets a test look at and change the test cluster through kubectl."""

import asyncio
import contextlib
import json
import os
import secrets
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import pytest

from tests.support.cli import REPOSITORY
from tests.support.waiting import eventually, wait_until

NODE_IP = "10.244.0.1"
"""The address at which pods reach the lab's cluster node. scripts/lab/cluster sets it."""
_POLLED = dict.fromkeys(("pods", "serviceaccounts", "configmaps"), "/api/v1") | {
    "jobs": "/apis/batch/v1",
    "rayjobs": "/apis/ray.io/v1",
    "pytorchjobs": "/apis/kubeflow.org/v1",
}


def manifest(version, kind, name, **fields):
    return {"apiVersion": version, "kind": kind, "metadata": {"name": name}, **fields}


def owned_by(owner, made):
    """Returns the manifest `made`, with the object `owner` as its controller."""
    reference = {key: owner[key] for key in ("apiVersion", "kind")} | {"controller": True}
    reference |= {key: owner["metadata"][key] for key in ("name", "uid")}
    return made | {"metadata": made["metadata"] | {"ownerReferences": [reference]}}


def job(script, **spec):
    """Returns a Job that runs a shell script. `container` and `sidecars` in `spec` change its pod."""
    container = {"name": "work", "image": "python:3.11", "command": ["sh", "-c", script]}
    container |= spec.pop("container", {})
    pod = {"containers": [container, *spec.pop("sidecars", [])]}
    return {"apiVersion": "batch/v1", "kind": "Job", "spec": {"template": {"spec": pod}, **spec}}


@cache
def _api_client(kubeconfig):
    from kubernetes import config  # The import is slow, and most tests have no cluster.

    return config.new_client_from_config(kubeconfig, persist_config=False)


class Cluster:
    """A new namespace in the test cluster, for one test. `close` deletes it."""

    def __init__(self, kubeconfig):
        lab = Path(os.environ.get("LAB_CACHE_DIR", f"{tempfile.gettempdir()}/lab-cache"))
        self._kubectl = shutil.which("kubectl", path=f"{lab}/kubernetes/bin:{os.environ['PATH']}")
        assert self._kubectl, "the cluster tests need kubectl"
        self.kubeconfig, self.namespace = kubeconfig, f"refloat-test-{secrets.token_hex(4)}"
        self._servers, self._tag = [], None
        self._ask("POST", "/api/v1/namespaces", manifest("v1", "Namespace", self.namespace))
        wait_until(lambda: self.get("serviceaccounts") and self.get("configmaps"))

    def kubectl(self, *args, body=None):
        argv = [self._kubectl, "--kubeconfig", self.kubeconfig, "-n", self.namespace, *args]
        done = subprocess.run(argv, input=body and json.dumps(body), capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    async def do(self, *args, body=None):
        """Runs kubectl in a thread, so that it does not block services on the test's event loop."""
        return await asyncio.to_thread(self.kubectl, *args, body=body)

    def _ask(self, method, path, body=None):
        """Calls the API for what every test does or polls, because to start kubectl costs far more."""
        from kubernetes.client import ApiException

        options = {"auth_settings": ["BearerToken"], "_return_http_data_only": True}
        try:
            reply = _api_client(self.kubeconfig).call_api(
                path, method, body=body, _preload_content=False, **options
            )
        except ApiException as error:
            raise AssertionError(error.body) from None
        return json.loads(reply.data)

    def get(self, kind):
        if kind not in _POLLED:
            return json.loads(self.kubectl("get", kind, "-o", "json"))["items"]
        listed = self._ask("GET", f"{_POLLED[kind]}/namespaces/{self.namespace}/{kind}")
        own = {"apiVersion": listed["apiVersion"], "kind": listed["kind"].removesuffix("List")}
        return [own | each for each in listed["items"]]

    async def pod(self, name):
        path = f"/api/v1/namespaces/{self.namespace}/pods/{name}"
        return await asyncio.to_thread(self._ask, "GET", path)

    async def pods(self):
        return await asyncio.to_thread(self.get, "pods")

    async def pod_of(self, node_id):
        """Waits until a node has a pod, and returns the pod's name."""

        async def find():
            return [each for each in await self.pods() if await self._runs(each, node_id)]

        return (await eventually(find))[0]["metadata"]["name"]

    async def _runs(self, pod, node_id):
        metadata = pod["metadata"]
        if "refloat/worker" not in metadata.get("labels", {}):
            return metadata.get("annotations", {}).get("refloat/node-id") == node_id
        with contextlib.suppress(AssertionError):  # It has not started.
            look = "cat /proc/[0-9]*/environ; true"
            variables = await self.do("exec", metadata["name"], "--", "sh", "-c", look)
            return f"REFLOAT_NODE_ID={node_id}" in variables.split("\0")
        return False

    async def wait_for_count(self, count, kind):
        """Waits until exactly `count` objects of a kind exist, and returns them.

        An executor reports an attempt's end first and deletes its objects afterwards, so objects
        may outlast their run for a moment.
        """
        found = []

        def counted():
            found[:] = self.get(kind)
            return len(found) == count

        await eventually(lambda: asyncio.to_thread(counted))
        return found

    async def wait_until_empty(self, kind="pods"):
        await self.wait_for_count(0, kind)

    async def apply(self, *manifests):
        body = {"apiVersion": "v1", "kind": "List", "items": manifests}
        await self.do("apply", "--server-side", "-f", "-", body=body)

    async def create(self, made):
        """Creates an object, and returns it as the server has it."""
        return json.loads(await self.do("create", "-o", "json", "-f", "-", body=made))

    async def only(self, kind):
        """Waits until an object of this kind exists, and returns the first."""
        return (await eventually(lambda: asyncio.to_thread(self.get, kind)))[0]

    async def evict(self, pod):
        body = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
        path = f"/api/v1/namespaces/{self.namespace}/pods/{pod}/eviction"
        await self.do("create", "--raw", path, "-f", "-", body=body)

    async def set_status(self, kind, name, status, subresource=True):
        """Writes an object's status, as the kind's controller would."""
        options = ["--subresource=status"] if subresource else []
        await self.do(
            "patch", kind, name, "--type=merge", *options, "-p", json.dumps({"status": status})
        )

    async def remove_finalizers(self, kind, name):
        """Removes an object's finalizers, as their controllers would."""
        await self.do("patch", kind, name, "--type=merge", "-p", '{"metadata":{"finalizers":null}}')

    async def quota(self, **hard):
        """Sets a ResourceQuota and waits until it is in force. `requests_cpu` means `requests.cpu`."""
        hard = {name.replace("_", "."): amount for name, amount in hard.items()}
        await self.apply(manifest("v1", "ResourceQuota", "quota", spec={"hard": hard}))

        async def counted():
            return (await self.only("resourcequotas")).get("status", {}).get("hard") == hard

        await eventually(counted)

    async def restrict(self):
        """Enforces the Pod Security level `restricted`."""
        level = "pod-security.kubernetes.io/enforce=restricted"
        await self.do("label", "namespace", self.namespace, level)

    def admission_scope(self):
        """Returns the selector and the rules that match the creation of this namespace's pods."""
        selector = {"matchLabels": {"kubernetes.io/metadata.name": self.namespace}}
        rule = {
            "apiGroups": [""],
            "apiVersions": ["v1"],
            "operations": ["CREATE"],
            "resources": ["pods"],
        }
        return selector, [rule]

    def on_node(self, *argv):
        """Starts a server on the network of the lab's cluster node. `close` kills it."""
        argv = [REPOSITORY / "scripts/lab/cluster", "exec", *map(str, argv)]
        env = os.environ | {"LAB_CLUSTER_DIR": str(self._lab)}
        self._servers.append(
            subprocess.Popen(argv, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        )

    def tag(self, image):
        """Points this test's own tag at one of the lab's images, and returns the tag."""
        self._tag = f"localhost/{self.namespace}:moving"
        self._images("tag", "--force", image, self._tag)
        return self._tag

    def _images(self, *args):
        ctr = ["ctr", "--address", self._lab / "containerd.sock", "--namespace", "k8s.io"]
        subprocess.run([*ctr, "images", *args], check=True, capture_output=True)

    @property
    def _lab(self):
        state = Path(self.kubeconfig).parent
        if not (state / ".lab-cluster").exists():
            pytest.skip("needs the lab cluster")
        return state

    def kubeconfig_via(self, folder, server=None, token=None):
        """Writes a kubeconfig for this cluster with another address or user, and returns its path."""
        config = json.loads(self.kubectl("config", "view", "--flatten", "--minify", "-o", "json"))
        if server:
            config["clusters"][0]["cluster"]["server"] = server
        if token:
            config["users"][0]["user"] = {"token": token}
        (folder / "kubeconfig").write_text(json.dumps(config))
        return str(folder / "kubeconfig")

    async def account_token(self, *rules):
        """Returns a token of a new service account that has only these RBAC rules."""
        role = {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": "limited"}
        subjects = [{"kind": "ServiceAccount", "name": "limited", "namespace": self.namespace}]
        await self.apply(
            manifest("v1", "ServiceAccount", "limited"),
            manifest("rbac.authorization.k8s.io/v1", "Role", "limited", rules=rules),
            manifest(
                "rbac.authorization.k8s.io/v1",
                "RoleBinding",
                "limited",
                roleRef=role,
                subjects=subjects,
            ),
        )
        return (await self.do("create", "token", "limited")).strip()

    def close(self):
        for server in self._servers:
            server.kill()
            server.wait()
        if self._tag:
            self._images("remove", self._tag)
        self._ask("DELETE", f"/api/v1/namespaces/{self.namespace}")
