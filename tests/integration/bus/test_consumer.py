"""The pull consumer of the scheduler and the executor, against a real server."""

import asyncio
from dataclasses import replace

import pytest

from refloat.bus import consumer as consumer_module
from refloat.bus.connection import BUS_ERRORS, retry_bus_call
from refloat.bus.consumer import Consumer
from tests.support.waiting import eventually


class Receiver:
    """Holds what a consumer delivers, and has room for `capacity` messages in all."""

    def __init__(self, bus, capacity):
        self.bus, self.capacity, self.messages = bus, capacity, []
        # No test lasts as long as this ack wait, so only a nak can cause a redelivery.
        self.queue = replace(bus.topology.compile, ack_wait=3600)
        self.consumer = Consumer(bus, self.queue, self.messages.append, self.room)

    def room(self):
        return self.capacity - len(self.messages)

    async def publish(self, *texts):
        for text in texts:
            await self.bus.js.publish(self.queue.subject, text.encode())

    async def received(self, count):
        await eventually(lambda: len(self.messages) >= count)
        return [message.data.decode() for message in self.messages]

    async def info(self):
        return await self.bus.js.consumer_info(self.queue.stream, self.queue.name)

    async def has_counted_all(self):
        """The server tells a consumer of a message only after it has answered the publisher."""
        info, stream = await self.info(), await self.bus.js.stream_info(self.queue.stream)
        return info.num_ack_pending + info.num_pending == stream.state.messages

    async def is_pulling(self):
        try:
            return (await self.info()).num_waiting > 0
        except BUS_ERRORS:
            return False


@pytest.fixture
async def receiver(bus):
    """Starts receivers, and stops them after the test."""
    started = []

    async def start(capacity):
        started.append(Receiver(bus, capacity))
        await started[-1].consumer.start()
        return started[-1]

    yield start
    for each in started:
        await each.consumer.stop()


async def test_it_never_takes_more_than_there_is_room_for(receiver):
    mine = await receiver(capacity=2)
    await mine.publish(*"abcdef")
    assert await mine.received(2) == ["a", "b"]
    await eventually(mine.has_counted_all)
    info = await mine.info()
    assert (info.num_ack_pending, info.num_pending, info.num_waiting) == (2, 4, 0)

    mine.capacity = 5
    mine.consumer.wake()
    assert await mine.received(5) == ["a", "b", "c", "d", "e"]
    info = await mine.info()
    assert (info.num_ack_pending, info.num_pending, info.num_waiting) == (5, 1, 0)


async def test_a_message_is_handed_over_before_its_batch_is_full(receiver, monkeypatch):
    monkeypatch.setattr(consumer_module, "_REQUEST_SECONDS", 3600)
    mine = await receiver(capacity=100)
    await mine.publish("a")
    assert await mine.received(1) == ["a"]


async def test_a_message_that_arrives_after_a_stop_goes_to_another_consumer(
    bus, receiver, monkeypatch
):
    monkeypatch.setattr(consumer_module, "_REQUEST_SECONDS", 3600)
    first = Receiver(bus, capacity=10)
    await first.consumer.start()
    await eventually(first.is_pulling)

    # Have the server fill the open request after `stop` is called and before it unsubscribes.
    drain = first.consumer._puller._subscription.drain

    async def publish_and_drain():
        await first.publish("late")
        while not (await first.info()).num_ack_pending:
            await asyncio.sleep(0.01)
        await drain()

    monkeypatch.setattr(first.consumer._puller._subscription, "drain", publish_and_drain)
    await first.consumer.stop()
    assert first.messages == []

    second = await receiver(capacity=10)
    assert await second.received(1) == ["late"]
    assert second.messages[0].metadata.num_delivered > 1


async def test_it_recreates_a_durable_consumer_that_was_deleted(bus, receiver):
    mine = await receiver(capacity=10)
    await eventually(mine.is_pulling)
    await bus.js.delete_consumer(mine.queue.stream, mine.queue.name)
    await mine.publish("a")
    assert await mine.received(1) == ["a"]


async def test_it_pulls_again_after_the_server_restarts(bus, nats, receiver, monkeypatch):
    # The request that the server forgets would not expire during the test.
    monkeypatch.setattr(consumer_module, "_REQUEST_SECONDS", 3600)
    mine = await receiver(capacity=10)
    await eventually(mine.is_pulling)
    nats.kill()
    nats.start()
    await eventually(lambda: bus.reconnects and bus.nc.is_connected)
    await retry_bus_call(lambda: bus.js.publish(mine.queue.subject, b"a"))
    assert (await mine.received(1))[0] == "a"
