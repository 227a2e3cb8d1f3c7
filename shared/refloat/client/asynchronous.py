"""`Client`, the Python client. It reaches an installation through a `Transport`.

A method that changes a run sends a command to the scheduler and waits for its reply. A method that
reads a run asks a `Reader`, which needs no service to be running. Only logs and artifacts come
from an executor.
"""

import asyncio
import builtins
import copy
import os
from collections.abc import (
    AsyncGenerator,
    Mapping,
    Sequence,
)
from contextlib import aclosing, suppress
from datetime import datetime
from pathlib import Path
from typing import Any, Final, Self, TypedDict, Unpack

from pydantic import ValidationError

from refloat.bus.connect import connect
from refloat.client import (
    downloads,
    flyte_sources,
    hosting,
    local_files,
    preparing,
    python_results,
    reading,
)
from refloat.client.bus_reader import BusReader
from refloat.client.bus_transport import BusTransport
from refloat.client.preparing import Pipeline
from refloat.client.sending import Interrupted
from refloat.client.templates import TemplatePaths
from refloat.client.transport import Transport
from refloat.client.unattended import Unattended
from refloat.common import aio
from refloat.common.errors import Refused, Unreachable
from refloat.common.model import Json, utc_now
from refloat.common.teams import DEFAULT_PROJECT
from refloat.common.values import to_text
from refloat.config import shell_variables
from refloat.config.embedded_endpoint import read_endpoint
from refloat.config.settings import Settings, load_client_settings
from refloat.plan.model import BackendName
from refloat.protocol import events, trace_context
from refloat.protocol.commands import build_command, new_run_id, no_such_run
from refloat.protocol.events import CommandAccepted, Event, Forecast, RunSubmitted
from refloat.runs.models import (
    UNFINISHED,
    ListedRun,
    Node,
    NodeStateName,
    Run,
    RunStateName,
    RunSummary,
    find_attempt,
)
from refloat.runs.outputs import find_output, find_result, find_run_output, is_loop
from refloat.runs.projection import RunProjection
from refloat.runs.views import NodeQuery

_LOG_POLL_INTERVAL: Final = 0.3


class RetryOptions(TypedDict, total=False):
    """The options of `retry` and `forecast`. A test keeps them in step with the command."""

    params: Mapping[str, Json]
    """New values for some of the run's parameters."""
    pipeline: Pipeline
    """A corrected pipeline, in place of the run's."""
    from_nodes: Sequence[str]
    """Run these again, and what depends on them, even if they succeeded."""
    keep_nodes: Sequence[str]
    """Keep the results of these, even if they have changed."""
    only_nodes: Sequence[str]
    """Retry only these failed nodes. The run need not have ended."""
    trials: int
    """A new number of trials for the run's searches."""
    as_submitted: bool
    """Use the run's own code and data, although their files on this machine have changed."""
    cache: bool
    """Whether to use and fill the cache from now on."""
    if_epoch: int
    """Resume only if the run is still in this epoch, so that two callers cannot both do it."""


class Client(Unattended):
    """Submits and follows runs. Use it as `async with Client() as client`.

    `url` is a gateway's, or the bus's. Without one it uses REFLOAT_URL or REFLOAT_NATS_URL, or the
    gateway of `refloat login`, or else the server that `refloat up` keeps running for `home`. Every
    method raises Unreachable if Refloat does not answer, and Refused if it turns the request down.
    """

    leaves_variables = True
    """Whether `submit` saves this process's environment variables for the run's tasks.

    It applies in embedded mode only. `refloat run` turns it off, because it runs the tasks itself.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        token: str | None = None,
        project: str | None = None,
        prefix: str | None = None,
        home: str | os.PathLike[str] | None = None,
    ) -> None:
        address = {
            "url" if (url or "").startswith("http") and "://" in (url or "") else "nats_url": url
        }
        self._settings = load_client_settings(
            **address, token=token, project=project, prefix=prefix, home=home
        )
        if token and not self._settings.url:
            fix = "Give its `url` too. For the bus, set REFLOAT_NATS_TOKEN."
            raise Refused("invalid", f"token: it is for a gateway. {fix}")

    async def __aenter__(self) -> Self:
        settings = self._settings
        if settings.url:
            from refloat.client.http_transport import HttpTransport  # It is slow to import.

            self._transport = await HttpTransport.open(
                settings.url, settings.token, settings.project
            )
            return self
        if (url := settings.nats_url) is None:
            endpoint = read_endpoint(settings.home)
            if endpoint is None or not endpoint.alive:
                raise Unreachable(
                    f"Refloat is not running in {settings.home}. "
                    "Start `refloat up`, or set REFLOAT_URL or REFLOAT_NATS_URL."
                )
            url = endpoint.url
        settings = settings.model_copy(update={"nats_url": url})
        self._bus = await connect(settings)
        reader = BusReader(self._bus).within(settings.project or DEFAULT_PROJECT)
        self._transport = BusTransport(self._bus, settings, reader)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._transport.close()

    @property
    def _reader(self) -> reading.Reader:
        return self._transport.reader

    async def submit(
        self,
        pipeline: Pipeline,
        params: Mapping[str, Json] | None = None,
        *,
        run_id: str | None = None,
        backend: BackendName | None = None,
        cache: bool = True,
        reuse: bool = False,
        trials: int | None = None,
        labels: Mapping[str, str] | None = None,
        priority: int | None = None,
        templates: TemplatePaths | None = None,
    ) -> str:
        """Submit a pipeline, and return the run's id as soon as the submission is stored.

        `pipeline` may be a decorated function, a file's path, text, a mapping, a KFP pipeline
        function, a Hera workflow or a stored version such as `name@3`. `trials` replaces the number
        of trials of each of its searches. `templates` names files or folders with Argo's templates.

        A pipeline that does not compile becomes a run whose state is `rejected`. Submitting the
        same thing under the same id again starts nothing.
        """
        loaded, host = (
            await preparing.load(self._transport, pipeline, params, templates),
            hosting.host_for(self._settings),
        )
        values, implied = preparing.with_given(loaded, params or {})
        command = await asyncio.to_thread(
            build_command,
            events.RunSubmitted,
            run_id=new_run_id(loaded.name, utc_now()) if run_id is None else run_id,
            params=preparing.paths_as_text(values),
            **preparing.code_of(loaded),
            backend=backend
            or self._settings.chosen_backend
            or (loaded.stored and loaded.stored.backend)
            or (host and host.backend),
            cache=cache,
            reuse=reuse,
            trials=trials,
            labels=dict(labels or {}),
            priority=priority,
            traceparent=trace_context.current(),
        )
        paths, uploaded = await preparing.upload(
            self._transport, self._settings, command, loaded, values
        )
        command.params |= paths
        home = self._settings.home
        command.local = local_files.describe(loaded, uploaded, implied, command.run_id, home)
        if loaded.stored:  # The scheduler takes the code from the catalog itself.
            code: dict[str, Any] = {"source": "", "files": {}, "pipelines": {}, "codebase": None}
            command = command.model_copy(update=code | {"pipeline": loaded.version})
        if self._settings.is_embedded:
            await self._record_shell_variables(command)
        async with hosting.hosted(self._settings, command.run_id, command.backend):
            await self._transport.send(command)
        return command.run_id

    async def retry(self, run_id: str, **options: Unpack[RetryOptions]) -> int:
        """Resume a run, keeping each result that still holds. Returns the run's epoch.

        If a new `pipeline` or new `params` do not compile, it raises Refused with the `problems`.
        If the run's files on this machine have changed, pass either `pipeline` or `as_submitted`.
        Python steps need neither, and take their code as it is now.
        """
        return (await self._resume(run_id, options, dry_run=False)).epoch

    async def forecast(
        self, run_id: str, **options: Unpack[RetryOptions]
    ) -> builtins.list[Forecast]:
        """What `retry` would do with each node, and why. It changes nothing."""
        return (await self._resume(run_id, options, dry_run=True)).forecast or []

    async def source(self, run_id: str) -> str:
        """The pipeline's text as it was submitted, or as the last resume revised it."""
        return (await self._reader.submission(run_id)).source

    async def cancel(
        self, run_id: str, *, force: bool = False, if_epoch: int | None = None
    ) -> None:
        """Ask a run to stop. It ends once its attempts have ended, which `wait` waits for.

        With `force` it ends at once, and its `finally` tasks do not run.
        """
        command = build_command(
            events.RunCancelRequested, run_id=run_id, force=force, if_epoch=if_epoch
        )
        await self._transport.send(command)

    async def delete(self, run_id: str) -> None:
        """Remove a run that has ended, with its logs and artifacts."""
        await self._transport.send(build_command(events.RunDeleteRequested, run_id=run_id))

    async def get(self, run_id: str) -> Run:
        """The run as it is now, with all its nodes. For a large run, `summary` is far quicker."""
        return await self._reader.whole(run_id)

    async def summary(self, run_id: str) -> RunSummary:
        """The run's name, state and times as they are now."""
        return await self._reader.summary(run_id)

    async def nodes(
        self,
        run_id: str,
        *,
        inside: str | None = None,
        state: NodeStateName | None = None,
        offset: int = 0,
        limit: int = 200,
    ) -> builtins.list[Node]:
        """A page of up to 1,000 of the run's nodes, in the order of `Run.nodes`.

        With `inside`, it has only the nodes that this group, loop or search contains, at any depth.
        """
        try:
            query = NodeQuery(
                parent=inside, deep=True, attempted=False, state=state, offset=offset, limit=limit
            )
        except ValidationError as error:
            fault = error.errors()[0]
            name = str(fault["loc"][0]).replace("parent", "inside")
            raise Refused("invalid", f"{name}: {fault['msg']}.") from None
        page = await self._reader.nodes(run_id, query)
        # The copy is deep, because the reader keeps the events that these values come from.
        plain = [{name: getattr(each, name) for name in Node.model_fields} for each in page.nodes]
        return [Node(**fields) for fields in copy.deepcopy(plain)]

    async def wait(self, run_id: str, *, timeout: float | None = None) -> Run:
        """Return the run once it has ended. Raises TimeoutError after `timeout` seconds."""
        projection = RunProjection(run_id)

        async def follow() -> None:
            nonlocal projection
            async with aclosing(self.events(run_id)) as followed:
                async for event in followed:
                    if event.seq <= projection.run.seq:
                        projection = RunProjection(run_id)
                    projection.apply(event)

        # Not asyncio.timeout, because nats-py can lose a cancellation. See `cancel_and_wait`.
        following = asyncio.create_task(follow())
        try:
            await asyncio.wait([following], timeout=timeout)
            if not following.done():
                raise TimeoutError(
                    f"run {run_id} is still {projection.run.state} after {timeout} s"
                )
            await following
        finally:
            await aio.cancel_and_wait(following)
        return projection.sorted_run()

    async def events(self, run_id: str) -> AsyncGenerator[Event, None]:
        """Each event of a run, once and in order, from its first until the run has ended.

        It goes on across a restart of the server. Some of the events have internal types, which
        `refloat` does not export. If the server loses events that were given, they all come again
        from the first, whose `seq` is 1.
        """
        async with aclosing(self._reader.follow(run_id)) as followed:
            async for event in followed:
                if event is not None:
                    yield event

    async def logs(
        self, run: str | Run, node_id: str, attempt: int | None = None, *, follow: bool = False
    ) -> AsyncGenerator[bytes, None]:
        """An attempt's log, in chunks. By default it is that of the node's last attempt.

        With `follow`, it keeps reading until the attempt has ended. Like `events`, it then waits
        for a gateway that has gone away, for as long as that takes.
        """
        if isinstance(run, str):
            run = await reading.run_with_node(self._reader, run, node_id)
        number, uid, offset = find_attempt(run, node_id, attempt).number, run.run_uid, 0
        while True:
            try:
                chunks = downloads.read_record(self._transport, run, node_id, number, offset)
                async with aclosing(chunks):
                    async for chunk in chunks:
                        offset += len(chunk)
                        yield chunk
                is_open = not find_attempt(run, node_id, number).finished_at and not run.finished
                if not (follow and is_open and run.node(node_id).state in UNFINISHED):
                    return
                await asyncio.sleep(_LOG_POLL_INTERVAL)
                if (summary := await self._reader.summary(run.run_id)).run_uid != uid:
                    raise no_such_run(run.run_id)
                if summary.seq != run.seq:
                    run = await reading.run_with_node(self._reader, run.run_id, node_id)
            except Interrupted:  # The request has paused between its own tries already.
                if not follow:
                    raise

    async def download(
        self,
        run_id: str,
        node_id: str,
        output: str,
        to: str | os.PathLike[str],
        *,
        attempt: int | None = None,
    ) -> Path:
        """Save a node's output, which is a file, a folder or a value, at the new path `to`.

        For a node that did not succeed, it saves what a failed attempt wrote. With `attempt`, it
        saves what that attempt wrote.
        """
        run = await reading.run_with_node(self._reader, run_id, node_id)
        value = find_output(run, node_id, output, attempt)
        entries = downloads.entries_of(self._transport, run, value, numbered=is_loop(run, node_id))
        await downloads.save_entries(entries, Path(to))
        return Path(to)

    async def load(self, run_id: str, node_id: str | None, output: str = "result") -> Any:
        """A node's output as a Python value. With None for the node, it is an output of the run.

        It unpickles what the run made, which runs code. A `Path` lasts until this process ends.
        """
        if node_id is None:
            run: Run = await self._reader.overview(run_id)
            value = find_run_output(run, output)
        else:
            run = await reading.run_with_node(self._reader, run_id, node_id)
            value = find_result(run, node_id, output)
        codebase = (await self._reader.submission(run_id)).codebase
        main, what = (
            codebase.main if codebase else "__main__",
            f"the output {output} of {node_id or run_id}",
        )
        return await python_results.load_value(self._transport, run, value, main, what)

    async def list(
        self,
        limit: int | None = None,
        *,
        name: str = "",
        state: RunStateName | None = None,
        labels: Mapping[str, str] | None = None,
        by: str = "",
        since: datetime | None = None,
        until: datetime | None = None,
        sort: str = "",
    ) -> builtins.list[ListedRun]:
        """The runs that pass the filters, each with its short `params` and its `metrics`.

        The newest comes first, and a `limit` keeps those that most recently started or ended. With
        a `sort` such as `-metrics.accuracy`, it keeps those that come first in that order.
        """
        label = [f"{key}={to_text(value)}" for key, value in (labels or {}).items()]
        # A time without a zone is a local one in Python.
        since, until = (each and each.astimezone() for each in (since, until))
        filters = {"name": name, "state": state, "by": by, "since": since, "until": until}
        return (await reading.every_run(self._reader, limit, label=label, sort=sort, **filters))[0]

    async def _record_shell_variables(self, submission: RunSubmitted) -> None:
        """In embedded mode, save this process's variables for the command that runs the tasks."""
        with suppress(Refused):
            await self._reader.summary(submission.run_id)
            return  # The run exists, and keeps the variables of its first submission.
        if self.leaves_variables and submission.backend != "kubernetes":
            shell_variables.save(self._settings.home, submission.run_id)
        else:  # An earlier run with this id may have left its own.
            shell_variables.remove(self._settings.home, submission.run_id)

    async def _resume(
        self, run_id: str, options: RetryOptions, *, dry_run: bool
    ) -> CommandAccepted:
        """Send the command for a resume. It first checks local files, and uploads new data."""
        fields: dict[str, Any] = {**options, "run_id": run_id, "dry_run": dry_run}
        fields["traceparent"] = trace_context.current()
        as_submitted, params = fields.pop("as_submitted", False), fields.pop("params", None) or {}
        pipeline, before = fields.pop("pipeline", None), await self._reader.submission(run_id)
        own = local_files.own(before, home := self._settings.home)
        if pipeline is None and not as_submitted and not fields.get("only_nodes"):
            pipeline = await asyncio.to_thread(local_files.edited_file, own)
        transport = self._transport.within(before.chosen_project)
        loaded = None if pipeline is None else await preparing.load(transport, pipeline, params)
        implied = (
            [name for name in before.local.implied if name not in params] if before.local else []
        )
        if loaded:
            await asyncio.to_thread(local_files.add_templates_of, own, loaded)
            params, implied = preparing.with_given(loaded, params, before)
        else:
            params = flyte_sources.read_params(params, before.source)
        code = preparing.code_of(loaded) if loaded else {}
        command = build_command(
            events.RunRetryRequested, **fields, **code, params=preparing.paths_as_text(params)
        )
        command.pipeline = loaded.version if loaded else None
        if not as_submitted:
            if loaded is None:
                await asyncio.to_thread(local_files.check_code, run_id, own)
            await asyncio.to_thread(local_files.check_uploads, run_id, own.local, set(params))

        revised = before.model_copy(update={**code, "params": command.params})
        paths, uploaded = await preparing.upload(transport, self._settings, revised, loaded, params)
        command.params |= paths
        # The record of an earlier upload stays, unless its parameter is given again.
        is_ours = bool(loaded or own.local)  # The record that goes back, that is.
        kept = own.local if is_ours else before.local
        earlier = {n: each for n, each in (kept.uploads if kept else {}).items() if n not in params}
        uploaded = earlier | uploaded if is_ours else earlier
        if loaded:
            command.local = local_files.describe(loaded, uploaded, implied, run_id, home)
        elif before.local and params:
            local = before.local.model_copy(update={"uploads": uploaded, "implied": implied})
            command.local = local_files.sealed(local, run_id, home) if is_ours else local
        async with hosting.hosted(self._settings, run_id, before.backend):
            return await transport.send(command)


def client_for(settings: Settings) -> Client:
    """A client with settings that have been loaded already. For Refloat's own code only."""
    client = Client.__new__(Client)
    client._settings = settings
    return client


def transport_of(client: Client) -> Transport:
    """The transport of a client that is open. For Refloat's own code only."""
    return client._transport
