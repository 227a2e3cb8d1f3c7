"""Each released version of Refloat, and a home that it has filled with runs."""

import pytest

from tests.compatibility.old_home import lock_and_restore_home
from tests.compatibility.releases import RELEASES, Release


@pytest.fixture(scope="session", params=RELEASES, ids=lambda commit: commit[:7])
def release(request, tmp_path_factory, worker_id):
    """Each release in turn, unpacked in a folder that all pytest workers share."""
    base = tmp_path_factory.getbasetemp()
    shared = base if worker_id == "master" else base.parent
    return Release(request.param, shared / f"release-{request.param[:7]}")


@pytest.fixture
def old_home(release, cli, monkeypatch):
    """A home in which the release has stored runs of every kind, and which nothing has opened since.

    It is this test's REFLOAT_HOME, so `cli` runs today's code in it.
    """
    with lock_and_restore_home(release, cli, monkeypatch) as home:
        yield home


@pytest.fixture(params=["today", pytest.param("then", marks=pytest.mark.slow)])
def today_or_release(request, release, cli):
    """The `cli` fixture, running today's code. With --slow the test also runs on the release.

    That second run proves that the test asks only for what the release did.
    """
    if request.param == "then":
        cli.program = release.program
    return cli
