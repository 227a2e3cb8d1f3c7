"""Finds the services that are running, and asks them questions.

Every replica answers a plain NATS request on its role's subject with a description of itself.
Nothing is stored, so a replica that has died simply does not answer.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Final, get_args

from nats.errors import NoRespondersError
from pydantic import Field
from pydantic_core import to_json

from refloat.bus.connection import BUS_ERRORS, Bus, read_json
from refloat.bus.denials import FIX
from refloat.common.errors import Unreachable
from refloat.common.model import Json, Model
from refloat.common.problems import count
from refloat.plan.model import BackendName

ROLES: Final = (
    "scheduler",
    "compiler",
    "retry",
    "tuner",
    "triggers",
    *(f"executor.{backend}" for backend in get_args(BackendName)),
    "gateway",
)
THOROUGH: Final = b"thorough"
"""With this as its request, a replica first asks the server for its permissions again."""
_SHOWN: Final = 5


class Finding(Model):
    """One line of `refloat doctor`."""

    part: str
    ok: bool
    message: str
    fix: str = ""


class Replica(Model):
    """What one process of a service says about itself."""

    role: str
    id: str
    host: str
    version: str
    full: str = ""
    """If an executor's disk is too full for new runs, the message for their submitters."""
    unwritable: str = ""
    """If an executor cannot write to its store, the reason."""
    failing: tuple[str, ...] = ()
    """The background tasks of its process that keep failing, each with its last error."""
    denied: tuple[str, ...] = ()
    """The permissions on NATS that it lacks."""
    findings: list[Finding] = Field(default_factory=list)
    """Whatever else `refloat doctor` should say of it."""
    format: int = 1
    """The stored format that it writes. Releases of format 1 do not send this field."""


def lacking_permissions(part: str, who: str, denied: Sequence[object]) -> list[Finding]:
    if not denied:
        return []
    more = (
        f", and lacks {count(len(denied) - _SHOWN, 'more permission')}"
        if len(denied) > _SHOWN
        else ""
    )
    message = f"NATS does not permit {who} to {' or '.join(map(str, denied[:_SHOWN]))}{more}"
    return [
        Finding(
            part=part, ok=False, message=message, fix=f"{FIX} If that was to subscribe, restart it."
        )
    ]


async def any_replica(bus: Bus, role: str, timeout: float = 2) -> Replica | None:
    """Return the first replica of a role to answer, or None if none does."""
    with suppress(NoRespondersError, TimeoutError):
        reply = await bus.nc.request(bus.topology.discovery(role), b"", timeout)
        return Replica.model_validate_json(reply.data)
    return None


async def every_replica(
    bus: Bus, role: str, timeout: float = 0.5, request: bytes = b""
) -> list[Replica]:
    """Collect answers until none has come for `timeout` seconds. The first gets four times that."""
    inbox = bus.nc.new_inbox()
    found: list[Replica] = []
    replies = await bus.nc.subscribe(inbox)
    await bus.nc.publish(bus.topology.discovery(role), request, reply=inbox)
    with suppress(TimeoutError):
        # If nobody subscribes, the server says so at once, in a message with no data.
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


_LOOKUP_TIMEOUT: Final = 8


async def look_up(bus: Bus, project: str, question: tuple[str, ...]) -> Json:
    """Ask an executor about its cluster. Raises Unreachable if none answers, or it cannot tell."""
    try:
        asked = to_json({"project": project, "question": question})
        message = await bus.nc.request(bus.topology.lookups, asked, _LOOKUP_TIMEOUT)
    except BUS_ERRORS:
        raise Unreachable("no executor of the kubernetes back end answers") from None
    reply = read_json(message.data)
    if "error" in reply:
        raise Unreachable(reply["error"])
    return reply["answer"]
