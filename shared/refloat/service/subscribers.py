"""Stops FastStream's pull subscribers when their connection has closed for good.

FastStream's pull loop suppresses `ConnectionClosedError` and fetches again at once. On a closed
connection each fetch fails without yielding to the event loop, so nothing else in the process ever
runs again, not even a signal handler.

No public hook can end that loop. nats-py marks the connection as closed and then yields before it
calls `closed_cb`, so the loop may already be spinning, and FastStream's middleware sees only
messages that were fetched. This module therefore uses two private attributes of a subscriber,
`running` and `subscription`. pyproject.toml pins FastStream's exact version for that reason, and
test_subscribers.py fails if they change or if the workaround is no longer needed.
"""

from typing import Any

from faststream.nats import NatsBroker
from nats.aio.msg import Msg
from nats.errors import ConnectionClosedError
from nats.js import JetStreamContext


def halt(broker: NatsBroker) -> None:
    """Make each pull loop end after its current fetch."""
    for subscriber in broker.subscribers:
        subscriber.running = False


def halt_when_closed(broker: NatsBroker) -> None:
    """Halt as soon as a fetch finds the connection closed. The broker must have started."""
    for subscriber in broker.subscribers:
        subscription = getattr(subscriber, "subscription", None)
        if isinstance(subscription, JetStreamContext.PullSubscription):
            _wrap_fetch(subscription, broker)


def _wrap_fetch(subscription: JetStreamContext.PullSubscription, broker: NatsBroker) -> None:
    fetch = subscription.fetch

    async def fetch_or_halt(*args: Any, **options: Any) -> list[Msg]:
        try:
            return await fetch(*args, **options)
        except ConnectionClosedError:
            halt(broker)
            raise

    subscription.fetch = fetch_or_halt  # type: ignore[method-assign]
