import os

import pytest

from tests.support.deploy import ChartCluster, required_setting


@pytest.fixture
def engine(monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", required_setting("DOCKER_HOST"))


@pytest.fixture
def cluster(isolated, monkeypatch):
    """Unlike the cluster tests', it chooses no back end: that is the deployment's job."""
    cluster = ChartCluster(required_setting("KUBECONFIG"))
    monkeypatch.setenv("KUBECONFIG", cluster.kubeconfig)
    monkeypatch.setenv("TRAINING_IMAGE", os.environ.get("REFLOAT_TEST_KFP_IMAGE", "python:3.11"))
    yield cluster
    cluster.close()
