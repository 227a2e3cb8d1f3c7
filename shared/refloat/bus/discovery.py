"""Which services are running."""

from contextlib import suppress
from typing import Final

from nats.errors import NoRespondersError

from refloat.bus.connection import Bus
from refloat.common.model import Model

ROLES: Final = (
    "scheduler",
    "compiler",
    "retry",
    "tuner",
    "executor.process",
    "executor.kubernetes",
    "gateway",
)


class Replica(Model):
    role: str
    id: str
    host: str
    version: str
    full: str = ""
    """If its disk is too full for new runs, what to tell their submitters."""
    unwritable: str = ""
    """If it cannot write to its store, the reason."""
    format: int = 1
    """The format that it stores. Those of format 1 do not say."""


class Finding(Model):
    """One line of `refloat doctor`."""

    part: str
    ok: bool
    message: str
    fix: str = ""


async def any_replica(bus: Bus, role: str, timeout: float = 2) -> Replica | None:
    with suppress(NoRespondersError, TimeoutError):
        reply = await bus.nc.request(bus.topology.discovery(role), b"", timeout)
        return Replica.model_validate_json(reply.data)
    return None


async def every_replica(bus: Bus, role: str, timeout: float = 0.5) -> list[Replica]:
    inbox, found = bus.nc.new_inbox(), list[Replica]()
    replies = await bus.nc.subscribe(inbox)
    await bus.nc.publish(bus.topology.discovery(role), b"", reply=inbox)
    with suppress(TimeoutError):
        while data := (await replies.next_msg(timeout if found else 4 * timeout)).data:
            found.append(Replica.model_validate_json(data))
    await replies.unsubscribe()
    return found


def not_running_message(role: str) -> str:
    name, _, backend = role.partition(".")
    if backend:
        return (
            f"no executor of the {backend} back end is running. Start one: refloat serve "
            f"executor --backend {backend}"
        )
    return f"no {name} service is running. Start one: refloat serve {name}"
