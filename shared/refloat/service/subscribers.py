"""Keeps FastStream's pull subscribers from outliving their connection.

Their loop swallows the error of a closed connection and fetches again without yielding. Nothing
else runs in the process from then on, not even a signal's handler.
"""

from typing import Any

from faststream.nats import NatsBroker
from nats.aio.msg import Msg
from nats.errors import ConnectionClosedError
from nats.js import JetStreamContext


def halt(broker: NatsBroker) -> None:
    for subscriber in broker.subscribers:
        subscriber.running = False


def halt_when_closed(broker: NatsBroker) -> None:
    """For a broker that has started. nats-py's own callback comes too late, after a yield."""
    for subscriber in broker.subscribers:
        subscription = getattr(subscriber, "subscription", None)
        if isinstance(subscription, JetStreamContext.PullSubscription):
            _watch(subscription, broker)


def _watch(subscription: JetStreamContext.PullSubscription, broker: NatsBroker) -> None:
    fetch = subscription.fetch

    async def watched(*args: Any, **options: Any) -> list[Msg]:
        try:
            return await fetch(*args, **options)
        except ConnectionClosedError:
            halt(broker)
            raise

    subscription.fetch = watched  # type: ignore[method-assign]
