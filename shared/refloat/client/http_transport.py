"""The `Transport` that goes through the gateway, which checks the caller's role for each request.

It uses the public routes where they say enough. Those under `client/` carry Refloat's own messages,
so both sides must have the same format.
"""

import asyncio
import json
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from typing import Self
from urllib.parse import quote

from pydantic import TypeAdapter, ValidationError
from pydantic_core import from_json, to_json

from refloat.client.event_data import encode_event
from refloat.client.http_connection import HttpConnection
from refloat.client.http_reader import HttpReader
from refloat.client.installation import Diagnosis, Pool
from refloat.common.errors import Refused, Unreachable
from refloat.common.model import Json
from refloat.plan.model import BackendName
from refloat.protocol.access import ApiToken, CreatedToken, NewToken, Whoami
from refloat.protocol.audit_trail import AuditPage, AuditQuery
from refloat.protocol.events import FORMAT_VERSION, Command, CommandAccepted, RunSubmitted
from refloat.protocol.internal import Compilation, Declared, FileRequest, Upload
from refloat.protocol.pipelines import RUN_HEADER, PipelineRequest, StoredPipeline
from refloat.protocol.trace_context import HEADER as TRACE_HEADER
from refloat.runs.comparisons import Comparison
from refloat.runs.models import RunSummary


class HttpTransport:
    def __init__(self, connection: HttpConnection, caller: Whoami) -> None:
        self._http, self.caller, self.reader = connection, caller, HttpReader(connection)

    @classmethod
    async def open(cls, url: str, token: str | None, project: str | None) -> Self:
        connection = HttpConnection(url, token, project)
        try:
            try:
                caller = Whoami.model_validate_json(await connection.call("GET", "me", again=False))
            except ValidationError:
                raise Unreachable(f"{url} is not a gateway. Check the address.") from None
            if caller.format != FORMAT_VERSION:
                older = "this machine's" if caller.format > FORMAT_VERSION else "the gateway's"
                message = f"{url} has the format {caller.format}, and this is {FORMAT_VERSION}"
                raise Refused("conflict", f"{message}. Upgrade {older} Refloat.")
        except BaseException:
            await connection.close()
            raise
        return cls(connection, caller)

    def within(self, project: str) -> Self:
        return type(self)(self._http.within(project), self.caller)

    async def close(self) -> None:
        await self._http.close()

    async def send(self, command: Command) -> CommandAccepted:
        run = "" if isinstance(command, RunSubmitted) else f"/runs/{command.run_id}"
        trace = {TRACE_HEADER: command.traceparent} if command.traceparent else {}
        body = await asyncio.to_thread(to_json, command)
        answer = await self._http.change(f"client{run}/{command.type}", body, None, **trace)
        return CommandAccepted.model_validate_json(answer)

    async def declared(self, submission: RunSubmitted) -> dict[str, Declared]:
        answer = await self._http.call("POST", "client/declared", to_json(submission))
        return TypeAdapter(dict[str, Declared]).validate_python(from_json(answer)["declared"])

    async def read_file(
        self, run: RunSummary, request: FileRequest, executor: str | None
    ) -> AsyncGenerator[bytes, None]:
        request, path = request.model_copy(), f"client/runs/{run.run_id}/file"
        while True:
            # Unlike pydantic, the json module can write a file name that is not UTF-8.
            body = json.dumps(dict(request), default=str).encode()
            if not (piece := await self._http.fetch(path, body, {"executor": executor})):
                return
            request.offset += len(piece)
            yield piece

    async def compare(self, run_ids: Sequence[str]) -> Comparison:
        return Comparison.model_validate(await self._get("compare", run=list(run_ids)))

    async def choose_executor(self, backend: BackendName | None) -> str:
        return str(await self._get("client/executor", backend=backend))

    async def upload(self, executor: str, request: Upload, timeout: float) -> str:
        query, body = {"executor": executor, "timeout": timeout}, to_json(request)
        # A piece may be written twice. But the last request takes the pieces away.
        again = not request.finish or bool(request.digest)
        answer = await self._http.call("POST", "client/uploads", body, again=again, query=query)
        return str(from_json(answer))

    async def pipelines(self) -> list[StoredPipeline]:
        return list(map(StoredPipeline.model_validate, await self._get("client/pipelines")))

    async def pipeline(self, name: str) -> StoredPipeline:
        return StoredPipeline.model_validate(await self._get("client/pipeline", name=name))

    async def stored_submission(self, reference: str) -> RunSubmitted:
        return RunSubmitted.model_validate(await self._get("client/version", reference=reference))

    async def stored_source(self, name: str) -> str | None:
        source: str | None = await self._get("client/source", name=name)
        return source

    async def change(self, verb: str, request: PipelineRequest) -> StoredPipeline:
        body = await asyncio.to_thread(to_json, request)
        return StoredPipeline.model_validate_json(await self._http.change(f"client/{verb}", body))

    async def publish(
        self, name: str, data: Json, event_id: str | None, run_id: str | None
    ) -> None:
        payload = encode_event(name, data, event_id, run_id)
        headers = {RUN_HEADER: run_id} if run_id else {}
        await self._http.change(f"client/events/{name}", payload, event_id, **headers)

    async def look_up(self, question: tuple[str, ...]) -> Json:
        return from_json(await self._http.call("POST", "client/lookups", to_json(question)))[0]

    async def dry_run(self, compilation: Compilation) -> Compilation:
        answer = await self._http.call("POST", "client/dry-run", to_json(compilation))
        return Compilation.model_validate_json(answer)

    async def diagnose(
        self, has_executor: Callable[[RunSummary], bool] = lambda _: True
    ) -> Diagnosis:
        return Diagnosis.model_validate(await self._get("doctor"))

    async def absences(self, roles: Iterable[str]) -> list[str]:
        query = {"role": list(roles)}
        return list(from_json(await self._http.call("GET", "absences", again=False, query=query)))

    async def pools(self) -> list[Pool]:
        return list(map(Pool.model_validate, (await self._get("pools"))["pools"]))

    async def audit_trail(self, query: AuditQuery) -> AuditPage:
        return AuditPage.model_validate(await self._get("audit", **dict(query)))

    async def create_token(self, new: NewToken) -> CreatedToken:
        answer = await self._http.call("POST", "tokens", to_json(new), again=False)
        return CreatedToken.model_validate_json(answer)

    async def tokens(self) -> list[ApiToken]:
        return list(map(ApiToken.model_validate, (await self._get("tokens"))["tokens"]))

    async def revoke_token(self, name: str) -> None:
        segment = quote(name, safe="", errors="replace").replace(".", "%2E") or "%20"
        await self._http.call("DELETE", f"tokens/{segment}", again=False)

    async def sign_out(self, name: str) -> None:
        await self._http.call("DELETE", "people", again=False, query={"name": name})

    async def _get(self, path: str, **query: Json) -> Json:
        return from_json(await self._http.call("GET", path, query=query))
