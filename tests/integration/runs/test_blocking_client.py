"""The blocking client's background thread: it must never hang a program or print at its exit."""

import asyncio
import sys
import textwrap
import threading

import pytest

from refloat import BlockingClient, Unreachable
from tests.support.waiting import TIMEOUT

pytestmark = pytest.mark.slow

SEARCH = """
tasks:
  t:
    script: echo loss=1
    search: {space: {x: {min: 0.0, max: 1.0}}, minimize: loss, trials: 5}
"""
SCRIPTS = {
    "exit without close": """
        client.list()
    """,
    "drop the client": """
        del client
        gc.collect()
    """,
    "exit in a forked child": """
        if os.fork():
            assert os.wait()[1] == 0
    """,
    "close while iterating": """
        events = client.events("held")
        next(events)
        client.close()
        client.close()
    """,
    "go on after Ctrl-C": """
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for call in (client.wait, lambda run_id: list(client.events(run_id))):
            signal.setitimer(signal.ITIMER_REAL, 0.3)
            with contextlib.suppress(KeyboardInterrupt):
                call("held")
            assert not client.get("held").finished
        client.close()
        assert threading.active_count() == 1
    """,
}


@pytest.mark.parametrize("name", SCRIPTS)
async def test_a_program_ends_quietly(start, client, nats, name):
    await start("scheduler", "compiler")  # With no executor, the run never ends.
    await client.submit("tasks: {t: {command: [echo]}}", run_id="held")
    script = (
        "import contextlib, gc, os, signal, threading, refloat\n"
        f"client = refloat.BlockingClient({nats.url!r})\n{textwrap.dedent(SCRIPTS[name])}"
    )
    # From Python 3.12 on, a fork in a program with threads gives a DeprecationWarning.
    argv = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", script]
    program = await asyncio.create_subprocess_exec(*argv, stderr=asyncio.subprocess.PIPE)
    try:
        _, errors = await asyncio.wait_for(program.communicate(), TIMEOUT)
    finally:
        if program.returncode is None:
            program.kill()
    assert (program.returncode, errors.decode()) == (0, "")


async def test_it_works_inside_a_running_loop(start, nats):
    await start("retry")
    with BlockingClient(nats.url) as client:
        assert client.list() == []


def test_a_failure_to_connect_leaves_no_thread():
    before = set(threading.enumerate())
    with pytest.raises(Unreachable, match="not running"):
        BlockingClient()
    assert set(threading.enumerate()) <= before


async def test_submit_sets_the_number_of_trials(refloat, nats):
    def search():
        with BlockingClient(nats.url) as client:
            return client.wait(client.submit(SEARCH, trials=2), timeout=TIMEOUT)

    run = await asyncio.to_thread(search)
    assert (run.state, run.node("t").items) == ("succeeded", 2)
