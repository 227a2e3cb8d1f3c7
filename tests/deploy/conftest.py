"""The Docker engine and the cluster on which Refloat is deployed for a test."""

import os

import pytest

from tests.support.deploy import ChartCluster, required_setting


@pytest.fixture
def engine(monkeypatch):
    """Points the `docker` command at the test engine."""
    monkeypatch.setenv("DOCKER_HOST", required_setting("DOCKER_HOST"))


@pytest.fixture
def cluster(isolated, monkeypatch):
    """A new namespace. It sets no back end, because the deployment must choose that."""
    cluster = ChartCluster(required_setting("KUBECONFIG"))
    monkeypatch.setenv("KUBECONFIG", cluster.kubeconfig)
    monkeypatch.setenv("TRAINING_IMAGE", os.environ.get("REFLOAT_TEST_KFP_IMAGE", "python:3.11"))
    yield cluster
    cluster.close()
