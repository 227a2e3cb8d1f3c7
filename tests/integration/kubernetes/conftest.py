import pytest


@pytest.fixture
def kubeconfig(isolated, tmp_path, monkeypatch):
    """The file that the client reads, which the test has yet to write."""
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    return tmp_path / "kubeconfig"
