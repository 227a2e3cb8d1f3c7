"""The services by name. Each is imported only when it is wanted."""

from enum import StrEnum
from typing import TYPE_CHECKING

from refloat.config.home import make_private
from refloat.config.settings import Settings

if TYPE_CHECKING:
    from refloat.service.base import Service


class ServiceName(StrEnum):
    compiler = "compiler"
    scheduler = "scheduler"
    executor = "executor"
    retry = "retry"
    tuner = "tuner"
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
        case ServiceName.gateway:
            from refloat_gateway.service import Gateway

            return Gateway(settings)
