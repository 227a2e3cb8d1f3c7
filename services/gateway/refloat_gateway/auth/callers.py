"""Finds out who is calling, from a token or a ticket."""

import hmac
from dataclasses import dataclass
from typing import Final
from urllib.parse import parse_qsl, urlencode

from starlette.requests import HTTPConnection

from refloat.bus.access import Access, is_session
from refloat.common.errors import Refused
from refloat.config.identities import INSTALLATION, Identity
from refloat.config.operator_file import OperatorFile
from refloat_gateway.auth import tickets
from refloat_gateway.auth.failures import Failures

_UNGUESSABLE: Final = 32
"""An installation's token of this many characters is let in even from an address that must wait.

So is any API token or session. Behind a proxy everybody may have one address, and one program with
an old token must not lock them all out.
"""
_HOW: Final = "Send `Authorization: Bearer <token>`; kfp.Client takes it as existing_token."


@dataclass
class Caller:
    identity: Identity
    holder: str = ""
    """Names their secret. It is empty for the installation's token."""


class Callers:
    """`key` signs the tickets of everybody else, whom it must not help to guess `token`."""

    def __init__(self, token: str, key: str, access: Access, config: OperatorFile) -> None:
        self.token, self._key, self._access, self._config = token, key, access, config
        self._failures = Failures()

    async def identify(self, request: HTTPConnection) -> Caller:
        """Raises Refused, or HTTPException if too many have failed."""
        scheme, _, secret = request.headers.get("authorization", "").partition(" ")
        # A ticket that is worth a token comes in the header, which no proxy's log has.
        presented = secret if scheme == "Ticket" else request.query_params.get("ticket", "")
        presented = presented if request.scope["method"] == "GET" else ""
        secret, address = secret.strip() if scheme.lower() == "bearer" else "", address_of(request)
        if not (secret or presented):
            raise Refused("unauthorized", f"the token is missing. {_HOW}")
        holder = self._holder_of_ticket(request, presented) if presented else None
        if holder is None and hmac.compare_digest(secret.encode(), self.token.encode()):
            holder = ""
        if holder is None:
            holder = await self._access.holder_of(secret)
        if holder == "" and len(self.token) < _UNGUESSABLE:
            self._failures.check(address)
        if holder is not None and (identity := await self.identity_of(holder)):
            return Caller(identity, holder)
        self._failures.check(address)
        reason = "the token is wrong, has expired or was revoked"
        reason = "your sign-in has ended" if is_session(secret) else reason
        self._failures.count(address, reason)
        raise Refused("unauthorized", f"{reason}. {_HOW}")

    async def identity_of(self, holder: str) -> Identity | None:
        if not holder:
            return INSTALLATION
        identity = await self._access.identity_of(holder)
        return identity if identity and identity.is_known(self._config.current) else None

    def ticket_for(self, caller: Caller, target: str) -> str:
        return tickets.ticket(self._key if caller.holder else self.token, target, caller.holder)

    def _holder_of_ticket(self, request: HTTPConnection, presented: str) -> str | None:
        query = parse_qsl(request.scope["query_string"].decode("latin-1"))
        rest = urlencode([pair for pair in query if pair[0] != "ticket"])
        holder, target = tickets.holder_in(presented), f"{request.scope['path']}?{rest}"
        is_valid = tickets.is_valid(presented, self._key if holder else self.token, target)
        return holder if is_valid else None


def address_of(request: HTTPConnection) -> str:
    """Uvicorn takes it from X-Forwarded-For, if that comes from one of FORWARDED_ALLOW_IPS."""
    return request.client.host if request.client else ""
