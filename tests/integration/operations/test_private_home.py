"""Other users cannot read a home, and folders with other uses keep their modes."""

import os
import stat

import pytest

from refloat import Refused
from refloat.config.home import FOLDERS, make_private
from tests.support.pipelines import write


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def folder(path, mode=0o755):
    path.mkdir()
    path.chmod(mode)
    return path


async def test_a_service_closes_a_home_that_was_open(start, tmp_path):
    folder(folder(tmp_path / "home") / "store")
    await start("executor")
    assert mode(tmp_path / "home") == 0o700


def test_a_new_home_is_private(cli, tmp_path):
    cli("list")
    assert mode(tmp_path / "home") == 0o700


def test_a_run_leaves_nothing_open_in_a_folder_with_other_uses(cli, tmp_path):
    home = folder(tmp_path / "home")
    folder(home / "store")
    photos = folder(home / "photos")
    task = "{script: 'echo 1 > \"$REFLOAT_OUTPUTS/data\"', outputs: {data: path}, cache: true}"
    cli("run", write(tmp_path, f"tasks: {{t: {task}}}"))
    assert (mode(home), mode(photos)) == (0o755, 0o755)
    assert {each.name: mode(each) for each in home.iterdir() if each != photos} == dict.fromkeys(
        FOLDERS, 0o700
    )


@pytest.mark.parametrize("given", [0o1777, 0o755], ids=["like /tmp", "the user's own"])
def test_even_an_empty_folder_may_have_other_uses(tmp_path, monkeypatch, given):
    home = folder(tmp_path / "home", given)
    if given == 0o755:
        monkeypatch.setenv("HOME", str(home))
    make_private(home)
    assert (mode(home), mode(home / "store")) == (given, 0o700)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder away")
def test_a_folder_that_another_user_made_first_is_refused(tmp_path):
    home = folder(tmp_path / "home", 0o1777)
    os.chown(folder(home / "store"), 12345, 12345)
    with pytest.raises(Refused, match="store belongs to another user"):
        make_private(home)
