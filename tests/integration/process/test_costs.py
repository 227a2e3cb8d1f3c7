"""What a process costs its executor, and what it cannot make it do."""

import asyncio
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from refloat_executor.backends.process.logs import MaskedLog
from refloat_executor.backends.process.sandbox.launcher import _links_below
from refloat_executor.masking import Mask
from refloat_executor.storage import disk
from tests.support.disks import small_disk
from tests.support.pipelines import verdicts
from tests.support.waiting import eventually


async def test_a_quiet_process_needs_no_thread(tmp_path):
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor())
    before = set(threading.enumerate())
    log = MaskedLog(tmp_path / "pipe", tmp_path / "log", Mask(), None)
    assert set(threading.enumerate()) <= before
    await log.close()
    assert set(threading.enumerate()) <= before


async def test_output_is_logged_after_a_silence_and_just_before_the_end(tmp_path):
    log = MaskedLog(tmp_path / "pipe", tmp_path / "log", Mask(), None)
    for expected in ("x", "xx"):
        (tmp_path / "pipe").write_text("x")
        await eventually(lambda expected=expected: (tmp_path / "log").read_text() == expected)
        await asyncio.sleep(0.1)  # The thread is given back.
    (tmp_path / "pipe").write_text("y")
    await log.close()
    await log.close()
    assert (tmp_path / "log").read_text() == "xxy"


def test_a_sandboxed_tasks_links_are_found_at_any_depth(tmp_path):
    deepest = tmp_path / "out" / ("d/" * 1200)
    subprocess.run(["mkdir", "-p", deepest], check=True)
    try:
        (deepest / "link").symlink_to(tmp_path)
        assert _links_below(tmp_path / "out") == [deepest / "link"]
    finally:
        disk.discard(tmp_path / "out")


@pytest.mark.slow
async def test_a_task_that_uses_up_the_inodes_fails_and_the_next_one_runs(start, runner, tmp_path):
    with small_disk(tmp_path / "home", 160) as home:
        subprocess.run(["mount", "-o", "remount,nr_inodes=3000", home], check=True)
        await start(min_free=1 << 20)
        script = "while true; do n=$((n+1)); touch $n-a $n-b $n-c $n-d 2> /dev/null || true; done"
        node = (await runner.run({"tasks": {"t": {"script": script}}})).node("t")
        assert [rule for _, rule in verdicts(node)] == ["filled-disk"]
        assert " files, which were removed" in node.attempts[0].facts.message
        assert (await runner.run({"tasks": {"t": {"script": "echo"}}})).state == "succeeded"
        await start.stop()
