"""Creates and runs the services by name. Each is imported only when it is needed."""

import asyncio
from contextlib import AsyncExitStack
from enum import StrEnum
from typing import TYPE_CHECKING

import structlog

from refloat.config.home import make_private
from refloat.config.settings import Settings

if TYPE_CHECKING:
    from refloat.service.base import Service

log = structlog.get_logger()


class ServiceName(StrEnum):
    compiler = "compiler"
    scheduler = "scheduler"
    executor = "executor"
    retry = "retry"
    tuner = "tuner"
    triggers = "triggers"
    gateway = "gateway"


def create_service(name: ServiceName, settings: Settings) -> "Service":
    make_private(settings.home)
    match name:
        case ServiceName.compiler:
            from refloat_compiler.service import Compiler

            return Compiler(settings)
        case ServiceName.scheduler:
            from refloat_scheduler.service import Scheduler

            return Scheduler(settings)
        case ServiceName.executor:
            from refloat_executor.service import Executor

            return Executor(settings)
        case ServiceName.retry:
            from refloat_retry.service import Retry

            return Retry(settings)
        case ServiceName.tuner:
            from refloat_tuner.service import Tuner

            return Tuner(settings)
        case ServiceName.triggers:
            from refloat_triggers.service import Triggers

            return Triggers(settings)
        case ServiceName.gateway:
            from refloat_gateway.service import Gateway

            return Gateway(settings)


async def serve_until_closed(names: list[ServiceName], settings: Settings) -> int:
    """Run services until cancelled. If one of them closes, stop them all and raise its reason."""
    async with AsyncExitStack() as stack:
        services = [create_service(name, settings) for name in names]
        if settings.health_port:
            from refloat.service.health import serving_health

            await stack.enter_async_context(
                serving_health(services, settings.health_host, settings.health_port)
            )
        for index, name in enumerate(names):
            while not await _try_to_start(services[index], stack):
                services[index] = create_service(name, settings)
        log.info("ready", services=",".join(names))
        closings = [asyncio.create_task(service.closed.wait()) for service in services]
        await asyncio.wait(closings, return_when=asyncio.FIRST_COMPLETED)
        raise next(each for each in services if each.closed.is_set()).why_closed()


async def _try_to_start(service: "Service", stack: AsyncExitStack) -> bool:
    """Start a service. Returns False, after a pause, if the bus was lost while it started."""
    from refloat.bus.connection import BUS_ERRORS

    try:
        await stack.enter_async_context(service)
    except BUS_ERRORS as error:
        log.warning("the bus went away while starting", service=service.name, error=repr(error))
        await asyncio.sleep(1)
        return False
    return True
