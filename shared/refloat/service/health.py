"""Serves /healthz, /readyz and /metrics for the services of one process.

/healthz is the liveness probe, and fails only when a restart would help. /readyz is the readiness
probe, and also fails while a service is starting, stopping or reconnecting to the bus. /metrics is
for Prometheus.
"""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.responses import PlainTextResponse, Response
from starlette.types import Receive, Scope, Send

from refloat.bus.connection import BUS_ERRORS
from refloat.common import supervision, telemetry
from refloat.common.errors import Refused
from refloat.service.base import Service
from refloat.service.http import listen, serve_http


@asynccontextmanager
async def serving_health(services: Sequence[Service], host: str, port: int) -> AsyncIterator[None]:
    """Serve for as long as the context lasts. The services need not have started yet."""
    metrics = telemetry.enable()

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        response = await _respond(scope["path"], services, metrics)
        await response(scope, receive, send)

    try:
        listener = listen(host, port)
    except OSError as error:
        raise Refused("invalid", f"REFLOAT_HEALTH_PORT: {error.strerror}") from None
    closing = asyncio.Event()
    serving = asyncio.create_task(serve_http(app, listener, until=closing, shutdown_timeout=1))
    try:
        yield
    finally:
        closing.set()
        await serving


async def _respond(path: str, services: Sequence[Service], metrics: telemetry.Metrics) -> Response:
    match path:
        case "/healthz":
            if failing := supervision.failing():
                return PlainTextResponse("".join(f"{line}\n" for line in failing), 503)
            # Losing the bus makes a service unready but not unhealthy: a restart would not help.
            return _probe(not any(each.closed.is_set() for each in services))
        case "/readyz":
            return _probe(all(each.is_ready for each in services))
        case "/metrics":
            await _update_queue_gauges(services, metrics)
            return Response(generate_latest(), headers={"Content-Type": CONTENT_TYPE_LATEST})
    return PlainTextResponse("Try /healthz, /readyz or /metrics.\n", 404)


def _probe(passes: bool) -> Response:
    return PlainTextResponse("ok\n") if passes else PlainTextResponse("no\n", 503)


async def _update_queue_gauges(services: Sequence[Service], metrics: telemetry.Metrics) -> None:
    """Ask the server for each queue's length. Queues that share a label are added up."""
    counts = Counter[tuple[str, str]]()
    for service in (each for each in services if each.is_ready):
        for queue in service.queues:
            with suppress(*BUS_ERRORS):
                info = await service.bus.js.consumer_info(queue.stream, queue.name)
                label = telemetry.queue_label(queue.name)
                counts[label, "waiting"] += info.num_pending or 0
                counts[label, "held"] += info.num_ack_pending or 0
    for (label, state), count in counts.items():
        metrics.queue_messages.labels(label, state).set(count)
