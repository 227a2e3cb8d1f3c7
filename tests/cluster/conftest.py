import os

import pytest

from tests.support.kubernetes import Cluster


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
