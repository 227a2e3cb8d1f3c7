"""Every test here gets a namespace of its own in a real cluster, and the Kubernetes back end.

A pod takes seconds to start. So many tests put several cases into one run, as tasks side by side.
"""

import os

import pytest

from tests.support.kubernetes import Cluster, manifest


@pytest.fixture(autouse=True)
def cluster(isolated, monkeypatch):
    kubeconfig = os.environ.get("REFLOAT_TEST_KUBECONFIG")
    assert kubeconfig, "no test cluster: use scripts/test --cluster, or set REFLOAT_TEST_KUBECONFIG"
    cluster = Cluster(kubeconfig)
    monkeypatch.setenv("KUBECONFIG", kubeconfig)
    monkeypatch.setenv("REFLOAT_BACKEND", "kubernetes")
    monkeypatch.setenv("REFLOAT_NAMESPACE", cluster.namespace)
    monkeypatch.setenv("TRAINING_IMAGE", os.environ.get("REFLOAT_TEST_KFP_IMAGE", "python:3.11"))
    yield cluster
    cluster.close()


@pytest.fixture
async def volume(cluster):
    """Makes a volume of a storage class, since the lab has no provisioner."""

    async def make(storage_class):
        spec = {
            "storageClassName": storage_class,
            "accessModes": ["ReadWriteOnce"],
            "capacity": {"storage": "1Mi"},
            "hostPath": {"path": f"/var/lib/{cluster.namespace}", "type": "DirectoryOrCreate"},
        }
        await cluster.apply(manifest("v1", "PersistentVolume", cluster.namespace, spec=spec))

    yield make
    await cluster.do("delete", "pv", cluster.namespace, "--wait=false", "--ignore-not-found")
