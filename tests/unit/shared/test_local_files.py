"""Which records of local files a resume trusts."""

from refloat.client import local_files
from refloat.client.loading import Loaded
from refloat.protocol.events import RunSubmitted


def own(local, home):
    return local_files.own(RunSubmitted(run_id="r", local=local), home).local


def test_a_record_needs_the_key_only_once_it_names_a_path(tmp_path):
    empty = local_files.describe(Loaded("", ""), {}, [], "r", tmp_path)
    assert own(empty, tmp_path) == empty
    assert not list(tmp_path.iterdir())
    uploaded = empty.model_copy(update={"uploads": {"data": ("/data", "1")}})
    assert own(uploaded, tmp_path) is None
    sealed = local_files.sealed(uploaded, "r", tmp_path)
    assert own(sealed, tmp_path) == sealed
    assert own(sealed, tmp_path / "other") is None
