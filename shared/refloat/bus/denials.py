"""Finds the permissions that a connection lacks.

A server drops what it does not permit, and says so only in an error that no call waits for. So a
connection asks the server for its own permissions, and also remembers those errors.
"""

import re
import time
from contextlib import suppress
from typing import Final

import nats.errors
from nats.aio.client import Client as Nats
from pydantic_core import from_json

from refloat.bus.permissions import INBOX, OWN_INFO, Permission, covers, includes, needs, overlap
from refloat.bus.topology import Topology

FIX: Final = "Grant what docs/permissions.conf lists for its role."
_VIOLATION: Final = re.compile(r'permissions violation for (publish|subscription) to "([^"]+)"')
_REMEMBERED_SECONDS: Final = 300


class Denials:
    """What one connection, which acts in this role, is not permitted to do."""

    def __init__(self, topology: Topology, role: str) -> None:
        self._prefix, self._role = topology.prefix, role
        self._seen: dict[Permission, float] = {}
        self._listed: list[Permission] = []

    @property
    def refused(self) -> list[Permission]:
        """What the server has lately refused."""
        since = time.monotonic() - _REMEMBERED_SECONDS
        return [each for each, at in self._seen.items() if at > since]

    @property
    def missing(self) -> list[Permission]:
        return list(dict.fromkeys([*self.refused, *self._listed]))

    def note(self, error: Exception) -> Permission | None:
        """Take an error of the connection, and return the permission if it is about one."""
        if not (found := _VIOLATION.search(str(error).lower())):
            return None
        # nats-py gives the subject in lower case, and it is the listed pattern that is of use.
        used = Permission("publish" if found[1] == "publish" else "subscribe", found[2])
        fitting = (
            n for n in self._needed() if includes(n._replace(subject=n.subject.lower()), used)
        )
        self._seen[denied := next(fitting, used)] = time.monotonic()
        return denied

    async def ask(
        self, nc: Nats, subjects: list[Permission], timeout: float = 1
    ) -> list[Permission] | None:
        """Those of `subjects` that the server would refuse, or None if it does not say."""
        if ("publish", OWN_INFO) in self.refused:  # An answer is unlikely, so the wait is short.
            timeout = 1
        with suppress(nats.errors.Error, TimeoutError, ConnectionError):
            reply = await nc.request(OWN_INFO, b"", timeout)
            info = from_json(reply.data).get("data") or {}
            rules = info.get("permissions") or {}
            return [each for each in subjects if not _is_permitted(each, rules)]
        return None

    async def check(self, nc: Nats) -> list[Permission]:
        """Ask the server again, and return all that is missing."""
        needed = self._needed()
        if (lacking := await self.ask(nc, needed)) is not None:
            self._listed = lacking
            # A subscription that was refused stays so, until the service makes it again.
            for each in [p for p in self._seen if p in needed and p not in lacking]:
                if each.verb == "publish":
                    del self._seen[each]
                else:
                    self._listed.append(each)
        return self.missing

    def _needed(self) -> list[Permission]:
        return needs(self._prefix, self._role)


def _is_permitted(wanted: Permission, rules: dict[str, dict[str, list[str]] | None]) -> bool:
    if wanted == ("publish", INBOX) and rules.get("responses"):
        return True
    own = rules.get(wanted.verb) or {}
    allowed, denied = ([e.split()[0] for e in own.get(key) or ()] for key in ("allow", "deny"))
    is_allowed = not allowed or any(covers(each, wanted.subject) for each in allowed)
    return is_allowed and not any(overlap(each, wanted.subject) for each in denied)
