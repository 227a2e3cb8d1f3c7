"""Signs people in, and keeps what the provider says of them up to date.

A person's triggers run while they are away, and must stop when they leave a group or the company.
So where the provider gives offline access, a gateway asks it again whenever its last word expires.
"""

import asyncio
import base64
import hashlib
import secrets
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Final

import structlog
from cryptography.fernet import Fernet, InvalidToken

from refloat.bus.access import Access
from refloat.bus.connection import BUS_ERRORS
from refloat.bus.publisher import SequenceConflict
from refloat.common import aio
from refloat.common.errors import RefloatError, Refused
from refloat.common.model import utc_now
from refloat.config.operator_file import OperatorFile
from refloat.protocol.access import Person
from refloat_gateway.auth.failures import Failures

if TYPE_CHECKING:
    from refloat_gateway.auth.provider import Provider, Statement

_ATTEMPT_SECONDS: Final = 600
_LONGEST_TRUST: Final = 900
"""For how many seconds a statement counts at most, if the provider can be asked again."""
_LONGEST_SILENCE: Final = 86_400
"""For how long it still counts if the provider fails. Some fail in place of refusing."""
_PAUSE: Final = 60
"""The longest between two looks, and the time after which a refresh that failed is tried again."""

log = structlog.get_logger()


class People:
    def __init__(self, key: str, access: Access, config: OperatorFile, secret: str | None) -> None:
        self._access, self._config, self._secret = access, config, secret
        self._cipher = Fernet(base64.urlsafe_b64encode(hashlib.sha256(key.encode()).digest()))
        self._failures, self._signed_in = Failures(), asyncio.Event()
        self._last_provider: Provider | None = None

    async def start_sign_in(self, redirect_uri: str, *, afresh: bool) -> tuple[str, str]:
        """The provider's address to go to, and what the browser must bring back from there."""
        url, attempt = await self._provider().start(redirect_uri, afresh=afresh)
        return url, self._cipher.encrypt(attempt.model_dump_json().encode()).decode()

    async def finish_sign_in(self, sealed: str, answer: Mapping[str, str], address: str) -> str:
        """Return a new session's token. Raises Refused, or HTTPException after many failures."""
        from refloat_gateway.auth.provider import Attempt

        provider = self._provider()
        try:
            try:
                opened = self._cipher.decrypt(sealed.encode(errors="replace"), _ATTEMPT_SECONDS)
                attempt = Attempt.model_validate_json(opened)
            except (InvalidToken, ValueError):
                message = "this sign-in took too long, or began in another tab. Sign in again."
                raise Refused("unauthorized", message) from None
            statement = await provider.finish(attempt, answer)
        except Refused as error:
            # Nothing here can be guessed. So others' failures must not keep a valid answer out.
            self._failures.check(address)
            self._failures.count(address, error.message)
            raise
        while True:
            known, revision = await self._access.person(statement.name)
            known = known if known and known.claims["iss"] == statement.claims["iss"] else None
            if known and known.claims["sub"] != statement.claims["sub"]:
                log.warning("another account has this name", name=known.name, address=address)
                fix = f"If it is gone, an admin can run `refloat logout --user {known.name}`."
                message = f"another account of the provider has signed in as {known.name}"
                raise Refused("forbidden", f"{message}. {fix}")
            person = self._person(statement, known.uid if known else secrets.token_hex(8))
            with suppress(SequenceConflict):
                await self._access.put_person(person, revision)
                break
        self._signed_in.set()
        log.info("signed in", name=person.name, address=address, is_followed=bool(person.due_at))
        return await self._access.start_session(person, _after(provider.oidc.session))

    async def check_provider(self) -> None:
        """Raise RefloatError unless its description can be fetched now, and will do."""
        self._last_provider = None
        await self._provider().start("", afresh=False)

    async def keep_up_to_date(self) -> None:
        while True:
            self._signed_in.clear()
            wake_at = _after(_PAUSE)
            with suppress(*BUS_ERRORS):
                if oidc := self._config.current.auth.oidc:
                    await self._access.remove_expired()
                    async for _, person, revision in self._access.people():
                        # A refresh token is for its own provider alone.
                        due = person.due_at if person.claims["iss"] == oidc.issuer else None
                        if due and due <= utc_now():
                            with suppress(SequenceConflict):  # Another gateway is doing it.
                                due = await self._ask_again(person, revision)
                        wake_at = min(wake_at, due or wake_at)
            await aio.wait_for_event(
                self._signed_in, max((wake_at - utc_now()).total_seconds(), 0.2)
            )

    async def _ask_again(self, person: Person, revision: int) -> datetime | None:
        """Return when they are next due. While the provider fails, its last word stands."""
        from refloat_gateway.auth.provider import Withdrawn

        # This write claims the refresh, because a provider may take a second use for theft.
        person.due_at = _after(_PAUSE)
        revision = await self._access.put_person(person, revision)
        try:
            provider = self._provider()
            token = await provider.refresh(self._cipher.decrypt(person.refresh_token).decode())
            person.refresh_token = self._cipher.encrypt(token["refresh_token"].encode()).decode()
            revision = await self._access.put_person(person, revision)
            statement = await provider.read_refreshed(token, person.claims)
            if statement.name != person.name:
                raise Withdrawn("unauthorized", "they have another name now")
        except Withdrawn as error:
            log.warning("somebody must sign in again", name=person.name, reason=str(error))
            await self._access.remove_person(person.name, revision)
            return None
        except (RefloatError, InvalidToken) as error:
            reason = str(error) or "they signed in at a gateway with another installation token"
            log.warning("cannot ask the provider again", name=person.name, reason=reason)
            return person.due_at
        await self._access.put_person(person := self._person(statement, person.uid), revision)
        return person.due_at

    def _person(self, statement: "Statement", uid: str) -> Person:
        person = Person(
            name=statement.name, uid=uid, groups=statement.groups, claims=statement.claims
        )
        if statement.refresh_token:
            person.refresh_token = self._cipher.encrypt(statement.refresh_token.encode()).decode()
            person.due_at = _after(min(max(statement.seconds, 1), _LONGEST_TRUST))
            person.trusted_until = _after(_LONGEST_SILENCE)
        return person

    def _provider(self) -> "Provider":
        if (oidc := self._config.current.auth.oidc) is None:
            fix = "Use a token, or add auth.oidc to the operator's file."
            raise Refused("not_found", f"this gateway has no provider to sign in with. {fix}")
        from refloat_gateway.auth.provider import Provider  # A laptop need not wait for Authlib.

        if self._last_provider is None or self._last_provider.oidc != oidc:
            self._last_provider = Provider(oidc, self._secret)
        return self._last_provider


def _after(seconds: float) -> datetime:
    return utc_now() + timedelta(seconds=seconds)
