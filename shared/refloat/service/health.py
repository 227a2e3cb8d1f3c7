"""What an orchestrator asks of a service's process: /healthz, /readyz and /metrics."""

from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from refloat.bus.connection import BUS_ERRORS
from refloat.common import telemetry
from refloat.common.errors import Refused
from refloat.service.base import Service


@asynccontextmanager
async def serving_health(services: Sequence[Service], host: str, port: int) -> AsyncIterator[None]:
    metrics = telemetry.enable()

    async def handle(request: web.BaseRequest) -> web.Response:
        if request.path == "/metrics":
            await _count_messages(services, metrics)
            return web.Response(
                body=generate_latest(), headers={"Content-Type": CONTENT_TYPE_LATEST}
            )
        # Losing the bus makes a service unready, and not unhealthy: a restart would not help.
        checks = {
            "/healthz": not any(each.is_broken or each.closed.is_set() for each in services),
            "/readyz": all(each.is_ready for each in services),
        }
        if request.path not in checks:
            return web.Response(status=404, text="Try /healthz, /readyz or /metrics.\n")
        return (
            web.Response(text="ok\n")
            if checks[request.path]
            else web.Response(status=503, text="no\n")
        )

    runner = web.ServerRunner(web.Server(handle, access_log=None), shutdown_timeout=1)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port).start()
        except OSError as error:
            raise Refused("invalid", f"REFLOAT_HEALTH_PORT: {error.strerror}") from None
        yield
    finally:
        await runner.cleanup()


async def _count_messages(services: Sequence[Service], metrics: telemetry.Metrics) -> None:
    counts = Counter[tuple[str, str]]()
    for service in (each for each in services if each.is_ready):
        for queue in service.queues:
            with suppress(*BUS_ERRORS):
                info = await service.bus.js.consumer_info(queue.stream, queue.name)
                label = telemetry.queue_label(queue.name)
                counts.update(
                    {
                        (label, "waiting"): info.num_pending or 0,
                        (label, "held"): info.num_ack_pending or 0,
                    }
                )
    for (label, state), count in counts.items():
        metrics.queue_messages.labels(label, state).set(count)
