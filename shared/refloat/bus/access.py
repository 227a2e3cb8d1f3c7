"""Stores API tokens, sessions and people, and finds out whom a secret stands for.

A secret is `refloat.<place>.<random>`. The place names its record, which has only its SHA-256. That
needs no salt, because the random part has 256 bits. Every read goes to the stream's leader, so a
secret that has been revoked works in no replica.
"""

import hashlib
import hmac
import re
import secrets
from collections.abc import AsyncIterator
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Final, TypeVar

from pydantic_core import to_json

from refloat.bus import audit_trail
from refloat.bus.connection import Bus
from refloat.bus.lookup import if_found
from refloat.bus.publisher import SequenceConflict
from refloat.common.durations import parse_duration
from refloat.common.errors import Refused
from refloat.common.model import Model, utc_now
from refloat.common.problems import Invalid, quote
from refloat.common.teams import user_name
from refloat.config.identities import Identity
from refloat.protocol.access import (
    TOKEN_NAME_PATTERN,
    ApiToken,
    CreatedToken,
    Credential,
    NewToken,
    Offer,
    Person,
)
from refloat.protocol.audit_trail import Action, AuditEntry

M = TypeVar("M", bound=Model)

_SECRET: Final = re.compile(r"refloat\.([\w-]{1,63}\.[\w-]{1,63})\.[0-9a-f]{64}", re.ASCII)
_SESSIONS: Final = "_session"
"""It takes the place of a project's name, and cannot be one."""
_OFFER_LASTS: Final = timedelta(minutes=1)
_LONGEST: Final = 10 * 366 * 86_400


class Access:
    def __init__(self, bus: Bus) -> None:
        self._bus, self._bucket = bus, bus.topology.access_bucket

    async def holder_of(self, secret: str) -> str | None:
        """A name for a valid secret, which `identity_of` takes and which does not give it away."""
        if found := _SECRET.fullmatch(secret):
            credential, _ = await self._get(f"secrets.{found[1]}", Credential)
            if credential and hmac.compare_digest(credential.digest, _digest(secret)):
                return f"{found[1]}.{credential.digest[:16]}"
        return None

    async def identity_of(self, holder: str) -> Identity | None:
        """Whom a secret stands for now, or None if it has expired or been revoked."""
        place, _, start = holder.rpartition(".")
        credential, _ = await self._get(f"secrets.{place}", Credential)
        is_same = credential and credential.digest[:16] == start
        return await self._identity(credential) if is_same else None

    async def identity_named(self, project: str, name: str) -> Identity | None:
        """Whom a name stands for now. A token that is created again under its name counts."""
        if name.startswith("token:"):
            place = f"{project}.{name.removeprefix('token:')}"
            return await self._identity((await self._get(f"secrets.{place}", Credential))[0])
        return _identity_of((await self.person(name))[0])

    async def create_token(self, project: str, new: NewToken, by: str) -> CreatedToken:
        """Raises Refused."""
        try:
            if not 1 <= (seconds := parse_duration(new.expires)) <= _LONGEST:
                raise Invalid("a token lasts from a second to ten years", "Write 90d, say.")
        except Invalid as error:
            raise Refused("invalid", f"expires: {error.message}. {error.fix}") from None
        now, place = utc_now(), f"{project}.{new.name}"
        end = now + timedelta(seconds=seconds)
        about = {"name": new.name, "project": project, "role": new.role, "created_by": by}
        token = ApiToken.model_validate(about | {"created_at": now, "expires_at": end})
        old, revision = await self._get(f"secrets.{place}", Credential)
        if old is None or old.expires_at <= now:
            with suppress(SequenceConflict):
                credential = Credential(digest="", expires_at=end, token=token)
                secret = await self._issue(place, credential, revision)
                await self._record(token, "created", by)
                return CreatedToken(**dict(token), token=secret)
        fix = "Revoke it first, or choose another name."
        raise Refused("conflict", f"the project {project} has a token {new.name} already. {fix}")

    async def tokens(self, project: str) -> list[ApiToken]:
        found = [each.token async for _, each, _ in self._all(f"secrets.{project}.*", Credential)]
        return sorted(filter(None, found), key=lambda each: each.name)

    async def revoke_token(self, project: str, name: str, by: str) -> None:
        key, is_name = f"secrets.{project}.{name}", re.fullmatch(TOKEN_NAME_PATTERN, name)
        credential, revision = await self._get(key, Credential) if is_name else (None, 0)
        if not (credential and credential.token):
            fix = "`refloat token list` shows its tokens."
            raise Refused("not_found", f"the project {project} has no token {quote(name)}. {fix}")
        await self._remove(key, revision)
        await self._record(credential.token, "revoked", by)

    async def start_session(self, person: Person, until: datetime) -> str:
        session = Credential(digest="", expires_at=until, person=person.name, person_uid=person.uid)
        return await self._issue(f"{_SESSIONS}.{secrets.token_hex(8)}", session, 0)

    async def end_session(self, holder: str) -> None:
        if holder.startswith(f"{_SESSIONS}."):
            await self._remove(f"secrets.{holder.rpartition('.')[0]}")

    async def let_terminal_in(self, code: str, holder: str) -> None:
        """Offer the terminal that shows `code` a session that expires when this one does."""
        session, _ = await self._get(f"secrets.{holder.rpartition('.')[0]}", Credential)
        with suppress(SequenceConflict):
            offer = Offer(session=session, expires_at=utc_now() + _OFFER_LASTS)
            await self._put(f"offers.{code}", offer, 0)

    async def take_offer(self, code: str) -> str | None:
        """The secret of the session that was offered to a terminal. Only one caller gets it."""
        offer, revision = await self._get(key := f"offers.{code}", Offer)
        if offer and offer.session and utc_now() < offer.expires_at:
            with suppress(SequenceConflict):
                await self._put(key, offer.model_copy(update={"session": None}), revision)
                return await self._issue(f"{_SESSIONS}.{secrets.token_hex(8)}", offer.session, 0)
        return None

    async def remove_expired(self) -> None:
        """An API token stays, so that `refloat token list` shows why a program has stopped."""
        for found in (
            self._all(f"secrets.{_SESSIONS}.*", Credential),
            self._all("offers.*", Offer),
        ):
            async for key, each, revision in found:
                if each.expires_at <= utc_now():
                    await self._remove(key, revision)

    async def person(self, name: str) -> tuple[Person | None, int]:
        """A person, and the revision to name when writing them."""
        return await self._get(f"people.{_digest(name)}", Person)

    def people(self) -> AsyncIterator[tuple[str, Person, int]]:
        return self._all("people.*", Person)

    async def put_person(self, person: Person, revision: int) -> int:
        return await self._put(f"people.{_digest(person.name)}", person, revision)

    async def remove_person(self, name: str, revision: int) -> None:
        """Their sessions and their triggers stop with this."""
        await self._remove(f"people.{_digest(name)}", revision)

    async def forget(self, name: str) -> None:
        """Remove a person at an admin's wish. Raises Refused if there is none of that name."""
        person, revision = await self.person(user_name(name))
        if person is None:
            fix = "Give the name that `refloat audit` shows."
            raise Refused("not_found", f"nobody has signed in as {quote(name)}. {fix}")
        await self.remove_person(person.name, revision)

    async def _identity(self, credential: Credential | None) -> Identity | None:
        if credential is None or credential.expires_at <= utc_now():
            return None
        if token := credential.token:
            return Identity(f"token:{token.name}", grant=(token.project, token.role))
        person, _ = await self.person(credential.person)
        return _identity_of(person) if person and person.uid == credential.person_uid else None

    async def _issue(self, place: str, credential: Credential, revision: int) -> str:
        secret = f"refloat.{place}.{secrets.token_hex(32)}"
        stored = credential.model_copy(update={"digest": _digest(secret)})
        await self._put(f"secrets.{place}", stored, revision)
        return secret

    async def _record(self, token: ApiToken, action: Action, by: str) -> None:
        entry = AuditEntry(
            time=utc_now(),
            project=token.project,
            by=by,
            action=action,
            kind="token",
            name=token.name,
            detail=f"{token.role} until {token.expires_at:%Y-%m-%d %H:%M} UTC",
        )
        await audit_trail.record(self._bus, entry, secrets.token_hex(8))

    async def _get(self, key: str, kind: type[M]) -> tuple[M | None, int]:
        stream, subject = f"KV_{self._bucket}", f"$KV.{self._bucket}.{key}"
        if stored := await if_found(self._bus.js.get_last_msg(stream, subject)):
            return kind.model_validate_json(stored.data or b""), stored.seq or 0
        return None, 0

    async def _all(self, keys: str, kind: type[M]) -> AsyncIterator[tuple[str, M, int]]:
        stream, start, position = f"KV_{self._bucket}", f"$KV.{self._bucket}.", 0
        end = await self._bus.last_position(stream)
        while position < end and (
            stored := await if_found(
                self._bus.js.get_msg(stream, position + 1, start + keys, next=True)
            )
        ):
            position, key = stored.seq or 0, (stored.subject or "").removeprefix(start)
            yield key, kind.model_validate_json(stored.data or b""), position

    async def _put(self, key: str, value: Model, revision: int) -> int:
        return await self._bus.put(self._bucket, key, to_json(value), revision)

    async def _remove(self, key: str, up_to: int | None = None) -> None:
        """A purge needs no room on the server, so a secret can be revoked even when it is full."""
        stream, subject = f"KV_{self._bucket}", f"$KV.{self._bucket}.{key}"
        await self._bus.js.purge_stream(stream, up_to and up_to + 1, subject)


def is_session(secret: str) -> bool:
    """Whether a secret has the form of a session's, and not of an API token's."""
    return secret.startswith(f"refloat.{_SESSIONS}.")


def _identity_of(person: Person | None) -> Identity | None:
    if person is None or (person.trusted_until and person.trusted_until <= utc_now()):
        return None
    return Identity(person.name, tuple(person.groups), issuer=person.claims["iss"])


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()
