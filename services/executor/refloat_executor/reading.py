"""Answers the public requests for logs and outputs, from programs that have only NATS.

It finds the node as a client would, and asks whichever executor has the file. So any executor can
answer for a run of any back end. Each reply has one piece, and an empty one marks the end.
"""

import asyncio
import json
from collections import OrderedDict
from contextlib import suppress
from typing import Final

from nats.aio.msg import Msg
from pydantic import ValidationError

from refloat.bus.connection import BUS_ERRORS, Bus
from refloat.client import downloads
from refloat.client.bus_errors import translating_errors
from refloat.client.bus_reader import BusReader
from refloat.client.bus_transport import BusTransport
from refloat.client.reading import run_with_node
from refloat.common.errors import RefloatError, Refused
from refloat.common.model import Json
from refloat.common.problems import quote, suggest
from refloat.common.values import is_artifact, to_text
from refloat.config.settings import Settings
from refloat.protocol.internal import ERROR_HEADER
from refloat.protocol.read_requests import LogRequest, OutputRequest
from refloat.runs.models import Run, find_attempt
from refloat.runs.outputs import find_output, find_result, find_run_output, is_loop
from refloat_executor.storage.file_server import PIECE

_AT_ONCE: Final = 16
_LISTINGS: Final = 8


class ReadServer:
    def __init__(self, bus: Bus, settings: Settings) -> None:
        self._bus, self._reader, self._turns = bus, BusReader(bus), asyncio.Semaphore(_AT_ONCE)
        self._transport = BusTransport(bus, settings, self._reader)
        self._listings: OrderedDict[str, dict[str, downloads.Entry]] = OrderedDict()
        """The entries of the outputs that were last asked for, since each piece needs them."""

    async def answer(self, message: Msg) -> None:
        try:
            async with self._turns:
                with translating_errors(self._bus):
                    data, headers = await self._read(
                        message.subject.rpartition(".")[2], message.data
                    )
        except ValidationError as error:
            faults = (
                f"{'.'.join(map(str, e['loc'])) or 'the request'}: {e['msg']}."
                for e in error.errors()[:20]
            )
            data, headers = " ".join(faults)[:2000].encode(), {ERROR_HEADER: "invalid"}
        except RefloatError as error:
            data = str(error).encode(errors="replace")
            headers = {ERROR_HEADER: getattr(error, "code", "unreachable")}
        with suppress(*BUS_ERRORS):
            await self._bus.nc.publish(message.reply, data, headers=headers)

    async def _read(self, kind: str, body: bytes) -> tuple[bytes, dict[str, str]]:
        if kind == "log":
            return await self._log(LogRequest.model_validate_json(body))
        if kind == "output":
            return await self._output(OutputRequest.model_validate_json(body))
        raise Refused("invalid", "the subject must end in `log` or `output`")

    async def _log(self, request: LogRequest) -> tuple[bytes, dict[str, str]]:
        run = await run_with_node(self._reader, request.run_id, request.node_id)
        attempt = find_attempt(run, request.node_id, request.attempt)
        # The run is read first, so an empty piece of a finished attempt is the log's real end.
        is_finished = bool(attempt.finished_at or run.finished)
        chunks = downloads.read_record(
            self._transport, run, request.node_id, attempt.number, request.offset
        )
        headers = {
            "Refloat-Attempt": str(attempt.number),
            "Refloat-Finished": json.dumps(is_finished),
        }
        return await anext(chunks, b""), headers

    async def _output(self, request: OutputRequest) -> tuple[bytes, dict[str, str]]:
        run, value = await self._find(request)
        entries, name = await self._entries(run, value, is_loop(run, request.node_id)), request.file
        if name not in entries or (name and not entries[name][0].is_file):
            files = [each for each, (member, _) in entries.items() if each and member.is_file]
            fix = suggest(name, files[:1000], "files")
            raise Refused("not_found", f"{request.output} has no file {quote(name)}. {fix}")
        member, content = entries[name]
        if member.is_folder:
            fields = {"name", "size", "digest", "executable", "link"}
            listed = [
                {k: v for k, v in each if k in fields} for each, _ in entries.values() if each.name
            ]
            data = json.dumps(listed).encode()
            headers = {"Refloat-Kind": "folder", "Refloat-Size": str(len(data))}
            return data[request.offset :][:PIECE], headers
        headers = {"Refloat-Kind": "file" if name or is_artifact(value) else "value"}
        headers |= {"Refloat-Size": str(member.size)}
        headers |= {"Refloat-Digest": member.digest} if member.digest else {}
        return (await anext(content(request.offset), b""))[:PIECE], headers

    async def _find(self, request: OutputRequest) -> tuple[Run, Json]:
        if request.node_id is None:
            if request.attempt:
                raise Refused("invalid", "attempt: a run's output has none. Give `node_id` too.")
            run: Run = await self._reader.overview(request.run_id)
            return run, find_run_output(run, request.output)
        run = await run_with_node(self._reader, request.run_id, request.node_id)
        if request.attempt:
            return run, find_output(run, request.node_id, request.output, request.attempt)
        return run, find_result(run, request.node_id, request.output)

    async def _entries(self, run: Run, value: Json, numbered: bool) -> dict[str, downloads.Entry]:
        key = f"{run.run_uid} {numbered} {await asyncio.to_thread(to_text, [value])}"
        if (found := self._listings.get(key)) is None:
            entries = downloads.entries_of(self._transport, run, value, numbered=numbered)
            found = self._listings[key] = {entry[0].name: entry async for entry in entries}
            if len(self._listings) > _LISTINGS:
                self._listings.popitem(last=False)
        return found
