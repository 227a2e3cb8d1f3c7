import os

import pytest

from tests.support.deploy import ChartCluster, provided


@pytest.fixture
def engine(monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", provided("DOCKER_HOST"))


@pytest.fixture
def cluster(isolated, monkeypatch):
    """Unlike the cluster tests', it chooses no back end: that is the deployment's job."""
    cluster = ChartCluster(provided("KUBECONFIG"))
    monkeypatch.setenv("KUBECONFIG", cluster.kubeconfig)
    monkeypatch.setenv("TRAINING_IMAGE", os.environ.get("REFLOAT_TEST_KFP_IMAGE", "python:3.11"))
    yield cluster
    cluster.close()
