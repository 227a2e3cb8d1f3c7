"""Background tasks are started again when they fail, and named when they keep failing."""

import asyncio

import pytest
from structlog.testing import CapturingLogger

from refloat.common import aio, supervision
from refloat.common.supervision import failing, supervise


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    """Records each pause, and does not wait."""
    pauses, sleep = [], asyncio.sleep

    async def record(seconds):
        pauses.append(seconds)
        await sleep(0)

    monkeypatch.setattr(supervision.asyncio, "sleep", record)
    return pauses


async def after_failures(errors, **options):
    """Returns a supervised task that has raised each of `errors`, and is now running."""
    errors, running = list(errors), asyncio.Event()

    async def work():
        if errors:
            raise errors.pop(0)
        running.set()
        await asyncio.Event().wait()

    task = supervise("the example", work, **options)
    await running.wait()
    return task


async def test_a_failure_is_logged_and_the_task_starts_again(monkeypatch):
    monkeypatch.setattr(supervision, "log", logger := CapturingLogger())
    task = await after_failures([KeyError("x"), asyncio.CancelledError()])
    assert [call.kwargs["task"] for call in logger.calls] == ["the example"] * 2
    assert failing() == []
    await aio.cancel_and_wait(task)


async def test_a_task_that_keeps_failing_is_named_until_it_has_run_for_a_while(monkeypatch, pauses):
    task = await after_failures([KeyError("x")] * 9)
    assert pauses == [0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 6.4, 10, 10]
    assert failing() == ["the example keeps failing: KeyError('x')"]
    monkeypatch.setattr(supervision, "_RECOVERED_AFTER", 0)
    assert failing() == []
    await aio.cancel_and_wait(task)


async def test_failures_that_are_far_apart_do_not_add_up(monkeypatch, pauses):
    monkeypatch.setattr(supervision, "_RECOVERED_AFTER", 0)
    await aio.cancel_and_wait(await after_failures([KeyError("x")] * 9))
    assert pauses == [0.1] * 9


async def test_a_task_that_was_stopped_is_forgotten():
    await aio.cancel_and_wait(await after_failures([KeyError("x")] * 9))
    assert failing() == []


async def test_an_error_while_it_is_being_stopped_does_not_start_it_again():
    async def work():
        try:
            await asyncio.Event().wait()
        finally:
            raise KeyError("x")

    task = supervise("the example", work)
    await asyncio.sleep(0)
    task.cancel()
    with pytest.raises(KeyError):
        await task


async def test_work_that_cannot_start_again_is_named_at_its_first_failure():
    calls = []

    async def work():
        calls.append(1)
        raise KeyError("x")

    task = supervise("the example", work, restart=False)
    for _ in range(5):
        await asyncio.sleep(0)
    assert (calls, len(failing())) == ([1], 1)
    await aio.cancel_and_wait(task)
