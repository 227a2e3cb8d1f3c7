"""A log keeps its start and its end, only ever grows, and says where a part is missing."""

from contextlib import closing
from types import SimpleNamespace

import pytest

from refloat_executor.storage import capped_log
from refloat_executor.storage.capped_log import CappedLog, complete_log
from tests.support.disks import fill, small_disk

LINES = [b"line %d\n" % number for number in range(20_000)]


@pytest.fixture
def clock(monkeypatch):
    """Makes the limits small, and returns the log's clock."""
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    for name, value in {"START_BYTES": 1000, "END_BYTES": 500, "_EXCERPTS": 5}.items():
        monkeypatch.setattr(capped_log, name, value)
    monkeypatch.setattr(capped_log, "time", clock)
    return clock


@pytest.mark.parametrize("size", [0, 999, 1000])
def test_a_log_within_the_limit_is_unchanged(clock, tmp_path, size):
    with closing(CappedLog(tmp_path / "log")) as log:
        log.write(b"x" * size)
    complete_log(tmp_path / "log")
    assert (tmp_path / "log").read_bytes() == b"x" * size


@pytest.mark.parametrize("piece", [7, 499, 500, 4096])
def test_a_long_log_is_bounded_and_keeps_both_ends(clock, tmp_path, piece):
    path, text, followed = tmp_path / "log", b"".join(LINES[:5000]), b""
    with closing(CappedLog(path)) as log:
        for offset in range(0, len(text), piece):
            clock.now += 60
            log.write(text[offset : offset + piece])
            followed += path.read_bytes()[len(followed) :]
    assert sum(each.stat().st_size for each in tmp_path.iterdir()) < 13_000 + 2 * piece
    complete_log(path)
    kept = path.read_bytes()
    assert kept.startswith(text[:1000] + b"\nrefloat: this log is too long")
    assert kept == followed + b"\nrefloat: the end of this log follows.\n" + text[-500:]
    assert list(tmp_path.iterdir()) == [path]


def test_excerpts_show_how_far_the_task_is(clock, tmp_path):
    with closing(CappedLog(tmp_path / "log")) as log:
        log.write(b"".join(LINES[:10_000]))
        log.write(b"".join(LINES[10_000:-1]))
        assert b"line 19998" not in (tmp_path / "log").read_bytes()
        clock.now += 2
        log.write(LINES[-1])
    assert (tmp_path / "log").read_bytes().endswith(b"line 19998\nline 19999")


def test_a_log_that_is_written_again_has_nothing_of_the_first(clock, tmp_path):
    for text in (b"".join(LINES), b"short"):
        with closing(CappedLog(tmp_path / "log")) as log:
            log.write(text)
    complete_log(tmp_path / "log")
    assert (tmp_path / "log").read_bytes() == b"short"


@pytest.mark.parametrize("after", [b"", b"after"])
def test_what_a_full_disk_did_not_take_is_marked(tmp_path, after):
    with small_disk(tmp_path / "disk", 1) as disk:
        with closing(CappedLog(disk / "log")) as log:
            filler = fill(disk)
            log.write(b"before")
            filler.unlink()
            log.write(after)
        complete_log(disk / "log")
        note = b"\nrefloat: a part of this log is lost here, as the disk did not take it.\n"
        assert (disk / "log").read_bytes() == note + after
