"""What becomes of a queue's message when its handler fails, with either kind of consumer."""

from contextlib import AsyncExitStack

import pytest
from structlog.testing import CapturingLogger

from refloat.config.settings import load_settings
from refloat.protocol.internal import ClaimsExpired, Deletion
from refloat.service import delivery, slow_messages
from refloat.service.base import Service
from refloat.service.delivery import RedeliverLater
from refloat.service.doctor import dead_letters
from refloat.service.slow_messages import SlowMessageConsumer, decoding
from tests.support.waiting import eventually

either_consumer = pytest.mark.parametrize("kind", ["faststream", "slow"])


class Example(Service):
    name = "example"


@pytest.fixture
def logged(monkeypatch):
    logger = CapturingLogger()
    for module in (delivery, slow_messages):
        monkeypatch.setattr(module, "log", logger)
    return logger.calls


@pytest.fixture
async def deliver(bus, nats, kind, monkeypatch):
    """Sends a message to a handler that raises `errors` in turn. Returns its number of calls."""
    monkeypatch.setattr(delivery, "_DELAY_AFTER_BUS_ERROR", 0.01)
    monkeypatch.setattr(delivery, "_DELAY_AFTER_FAILURE", 0.01)
    queue = bus.topology.cleanups("process")

    async def is_acked():
        return not (await bus.js.stream_info(queue.stream)).state.messages

    async def deliver(message, *errors):
        calls = []

        async def handler(deletion: Deletion) -> None:
            calls.append(deletion)
            if len(calls) <= len(errors):
                raise errors[len(calls) - 1]

        async with AsyncExitStack() as stack:
            if kind == "slow":
                consumer = SlowMessageConsumer(bus, queue, decoding(bus, Deletion, handler))
                await consumer.start()
                stack.push_async_callback(consumer.stop, timeout=5)
            else:
                service = Example(load_settings(nats_url=nats.url))
                service.consume(queue, handler)
                await stack.enter_async_context(service)
            await bus.send(queue.subject, message)
            await eventually(is_acked)
        return len(calls)

    return deliver


@either_consumer
async def test_an_expected_error_is_redelivered_in_silence(deliver, logged):
    assert await deliver(Deletion(run_id="r"), RedeliverLater(0.01), TimeoutError()) == 3
    assert logged == []


@either_consumer
async def test_a_message_of_the_wrong_type_becomes_a_dead_letter(bus, deliver):
    assert await deliver(ClaimsExpired(run_id="r")) == 0
    total, letters = await dead_letters(bus, 1)
    assert (total, "ClaimsExpired" in letters[0]["data"]) == (1, True)


@pytest.mark.parametrize(
    ("kind", "level", "has_traceback"), [("faststream", "error", True), ("slow", "warning", False)]
)
async def test_any_other_error_is_logged_and_redelivered(deliver, logged, level, has_traceback):
    assert await deliver(Deletion(run_id="r"), PermissionError("the store is read-only")) == 2
    assert [(call.method_name, "exc_info" in call.kwargs) for call in logged] == [
        (level, has_traceback)
    ]
