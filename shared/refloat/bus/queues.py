"""Creates the durable consumer behind a queue, and counts the messages in runs' queues."""

from nats.js import JetStreamContext, api
from nats.js.errors import NotFoundError

from refloat.bus.topology import Queue


async def ensure_queue(js: JetStreamContext, queue: Queue) -> None:
    """Create the queue's durable consumer, unless it exists."""
    try:
        await js.consumer_info(queue.stream, queue.name)
    except NotFoundError:
        # Neither deliveries nor unacked messages are limited. A timer is nakked until it is due,
        # and it counts as unacked all that time, so waiting timers would block the queue.
        await js.add_consumer(
            queue.stream,
            durable_name=queue.name,
            filter_subject=queue.subject,
            ack_policy=api.AckPolicy.EXPLICIT,
            ack_wait=queue.ack_wait,
            max_deliver=-1,
            max_ack_pending=-1,
            inactive_threshold=queue.expires_after,
        )


async def count_by_run(js: JetStreamContext, queue: Queue) -> dict[str, int]:
    """For a queue whose subject ends in `*`, how many messages each run has, waiting or held."""
    subjects = (await js.stream_info(queue.stream, queue.subject)).state.subjects or {}
    return {subject.rpartition(".")[2]: count for subject, count in subjects.items()}
