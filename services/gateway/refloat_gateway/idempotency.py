"""Makes a request with an `Idempotency-Key` apply once, however often it is sent.

The id of the request's command, and that of a new run, are digests of the key and the request. So
every replica of the gateway makes the same command of it, which the scheduler applies once. The key
is also recorded on the bus, so that it can be refused for another request.

A route that changes something declares a parameter of the type `Once`, and makes its change
through that.
"""

import asyncio
import hashlib
import json
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Annotated, Final, TypeAlias, TypeVar

from fastapi import Depends, Header, Request
from nats.js.errors import APIError
from pydantic_core import to_json

from refloat.bus import command_replies
from refloat.common.errors import Refused
from refloat.common.model import Model, utc_now
from refloat.protocol import trace_context
from refloat.protocol.commands import new_run_id, run_id_stem
from refloat.protocol.events import Command, CommandAccepted
from refloat_gateway.context import Context, Ctx

M = TypeVar("M", bound=Model)

_DESCRIPTION: Final = (
    "Any text that is new for this request, such as a UUID. A request that is sent again with the "
    "same key is applied only once."
)


class Change:
    """The change that one request asks for. Without a key, each request is a new change."""

    def __init__(self, context: Context, request: Request) -> None:
        self._context, self._bus, self._request = context, context.bus, request
        self._key_digest = ""
        self._command_id: str | None = None
        self.is_repeat = False
        """Whether the same request has come before with this key, and passed its route's checks."""

    async def use_key(self, key: str) -> None:
        """Raises Refused if the key was used for another request."""
        request, who = self._request, self._context.caller
        key = json.dumps([who.name, who.grant, key])  # Each caller has keys of their own.
        head = json.dumps([key, request.method, request.url.path, request.url.query])
        digest = hashlib.sha256(head.encode())
        await asyncio.to_thread(digest.update, await request.body())
        self._command_id = digest.hexdigest()
        self._key_digest = hashlib.sha256(key.encode()).hexdigest()
        if earlier := await command_replies.find_command_id(self._bus, self._key_digest):
            self._check_same(earlier)
            self.is_repeat = request.state.may_apply = True

    def new_run_id(self, name: str) -> str:
        """With a key the id has no date, because the request may be sent again on another day."""
        if self._command_id is None:
            return new_run_id(name, utc_now())
        return f"{run_id_stem(name)}-{self._command_id[:12]}"

    async def send(self, command: Command) -> CommandAccepted:
        """Send the request's command. A repeat gets the reply that the first one got."""
        await self._record_key()
        command.command_id = self._command_id
        command.traceparent = trace_context.valid(self._request.headers.get(trace_context.HEADER))
        accepted = await self._context.transport.send(command)
        self._request.state.may_apply = True
        return accepted

    async def make(self, change: Callable[[], Awaitable[object]]) -> None:
        """Make a change that is harmless to repeat at once, such as setting a state.

        The key is recorded afterwards, so a repeat finishes a change that was cut short, and does
        not undo a later one.
        """
        if not self.is_repeat:
            self._request.state.may_apply = True
            await change()
            await self._record_key()

    async def answer(self, kind: type[M], change: Callable[[], Awaitable[M]]) -> M:
        """Like `make`, for a change with an answer. A repeat gets the answer that the first got."""
        await self._record_key()
        # No run can have the id `_answers`, so no reply of the scheduler's has this key.
        bucket, key = self._bus.topology.replies_bucket, f"_answers.{self._command_id}"
        if self.is_repeat and (stored := await self._bus.get_from_leader(bucket, key)):
            return kind.model_validate_json(stored)
        self._request.state.may_apply = True
        answer = await change()
        if self._command_id:
            with suppress(APIError):  # Undeploying must work even when the storage is full.
                await self._bus.put(bucket, key, to_json(answer))
        return answer

    async def _record_key(self) -> None:
        if self._command_id and not self.is_repeat:
            self._check_same(
                await command_replies.bind_key(self._bus, self._key_digest, self._command_id)
            )

    def _check_same(self, command_id: str) -> None:
        if command_id != self._command_id:
            raise Refused(
                "key_reused",
                "Idempotency-Key: it was used for a request with another address or body. Send "
                "that request unchanged, or use a new key.",
            )


async def _change(
    context: Ctx,
    request: Request,
    key: Annotated[
        str | None,
        Header(alias="Idempotency-Key", min_length=1, max_length=255, description=_DESCRIPTION),
    ] = None,
) -> Change:
    change = Change(context, request)
    if key is not None:
        await change.use_key(key)
    return change


Once: TypeAlias = Annotated[Change, Depends(_change)]
