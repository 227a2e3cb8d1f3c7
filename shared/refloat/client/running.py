"""`refloat.run`, which runs a pipeline from a script or a notebook and shows its progress."""

import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import Any, Final

from refloat.client import hosting, loading
from refloat.client.asynchronous import RetryOptions, transport_of
from refloat.client.blocking import BlockingClient
from refloat.client.preparing import Pipeline
from refloat.common.errors import RefloatError, Refused, Unreachable
from refloat.config.settings import Settings, load_client_settings
from refloat.display import reports
from refloat.display.outcomes import explain, services_needed
from refloat.display.progress import progress
from refloat.display.text import console, plain
from refloat.plan.model import BackendName
from refloat.protocol.events import Event, NodeFinished, NodeStarted
from refloat.runs.models import Run
from refloat.runs.projection import RunProjection

_REDRAW_SECONDS: Final = 0.25
_FEW_NODES: Final = 30
_CANCEL_SECONDS: Final = 15


def run(
    pipeline: Pipeline,
    params: Mapping[str, Any] | None = None,
    *,
    run_id: str | None = None,
    backend: BackendName | None = None,
    cache: bool = True,
    reuse: bool = False,
    trials: int | None = None,
    labels: Mapping[str, str] | None = None,
    priority: int | None = None,
    resume: str | Run | None = None,
) -> Run:
    """Run a pipeline, show its progress, and return the run once it has ended, in whatever state.

    With no deployment to use it starts embedded mode, which lasts as long as this process. With
    `resume` it resumes that run with `pipeline` as the new code. A mistake in the pipeline raises
    Refused before anything runs.
    """
    if resume and run_id:
        raise Refused("invalid", "a resumed run keeps its id. Give `resume` or `run_id`, not both.")
    if resume and labels:
        raise Refused("invalid", "a resumed run keeps its labels. Give `resume` or `labels`.")
    if resume and reuse:
        raise Refused("invalid", "a resumed run keeps its `reuse`. Give `resume` or `reuse`.")
    if resume and priority is not None:
        raise Refused("invalid", "a resumed run keeps its priority. Give `resume` or `priority`.")
    settings, loaded = load_client_settings(backend=backend), loading.load(pipeline, params)
    if settings.is_embedded:
        known = resume.backend if isinstance(resume, Run) else None
        hosting.ensure_host(settings, known or settings.backend)
    with BlockingClient() as client:
        client._client.leaves_variables = False
        after = 0
        if resume:
            run_id = resume if isinstance(resume, str) else resume.run_id
            after = _resume(client, settings, run_id, loaded, params or {}, cache, trials)
        else:
            run_id = client.submit(
                loaded,
                params,
                run_id=run_id,
                backend=backend,
                cache=cache,
                reuse=reuse,
                trials=trials,
                labels=labels,
                priority=priority,
            )
        try:
            ended = _follow(client, settings, run_id, after)
        except KeyboardInterrupt:
            _on_interrupt(client, settings, run_id)
            raise KeyboardInterrupt from None  # Where the wait was interrupted is of no use.
    if ended.state == "rejected":
        raise _with_problems(loaded, Refused("invalid", "", ended.problems))
    if not _is_notebook():
        out = console(stderr=True)
        out.print(reports.headline(ended), *reports.outputs(ended), sep="\n")
        again = "" if loaded.reloads else f"refloat.run(…, resume={ended.run_id!r})"
        explain(ended, ended.run_id, out, again)
    return ended


def _resume(
    client: BlockingClient,
    settings: Settings,
    run_id: str,
    loaded: loading.Loaded,
    params: Mapping[str, Any],
    cache: bool,
    trials: int | None,
) -> int:
    """Resume a run, and return the `seq` that it had reached before."""
    before = client.summary(run_id)
    if settings.is_embedded:
        hosting.ensure_host(settings, before.backend)
    options: RetryOptions = {"pipeline": loaded, "params": params}
    options |= {"trials": trials} if trials else {}
    options |= {} if cache else {"cache": False}
    try:
        client.retry(run_id, **options)
    except Refused as error:
        raise _with_problems(loaded, error) if error.code == "invalid" else error from None
    return before.seq


def _with_problems(loaded: loading.Loaded, error: Refused) -> Refused:
    """The refusal with its problems in its message, which is all that a traceback shows."""
    if not error.problems:
        return error
    lines = reports.problems(os.path.relpath(loaded.file or "pipeline"), error.problems)
    return Refused(error.code, "\n".join(line.plain for line in lines), error.problems)


def _follow(client: BlockingClient, settings: Settings, run_id: str, after: int) -> Run:
    events = client._iterate(transport_of(client._client).reader.follow(run_id))
    host, told = hosting.host_for(settings), set[str]()
    event: Event | None = next(filter(None, events))
    while True:  # It starts again if the server has lost events.
        projection = RunProjection(run_id)
        with _progress(projection) as show:
            while event is None or event.seq > projection.run.seq:
                if event is not None:
                    projection.apply(event)
                elif host and not host.is_alive:
                    raise Unreachable(f"Refloat has stopped. To go on: refloat retry {run_id}")
                elif not host:
                    _tell_missing_services(client, projection.run, told)
                if event is None or event.seq > after:
                    show(event)
                try:
                    event = next(events)
                except StopIteration:
                    return projection.sorted_run()


def _tell_missing_services(client: BlockingClient, run: Run, told: set[str]) -> None:
    with suppress(Unreachable):
        missing = client._call(transport_of(client._client).absences, services_needed(run))
        for message in sorted(set(missing) - told):
            told.add(message)
            console(stderr=True).print(plain(f"Waiting: {message}", "yellow"))


def _on_interrupt(client: BlockingClient, settings: Settings, run_id: str) -> None:
    """As with the command, an embedded run stops, and a deployment's goes on."""
    note = f"The run goes on. To stop it: refloat cancel {run_id}"
    if settings.is_embedded:
        note = f"The run is cancelled. To go on from here, give refloat.run resume={run_id!r}."
        with suppress(RefloatError, TimeoutError):
            client.cancel(run_id)
            client.wait(run_id, timeout=_CANCEL_SECONDS)
    console(stderr=True).print(plain(note))


def _is_notebook() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel")


@contextmanager
def _progress(projection: RunProjection) -> Iterator[Callable[[Event | None], None]]:
    """Yields what to call after each event, and with None whenever nothing has come for a while."""
    if not _is_notebook():
        with progress(console(stderr=True), projection) as show:
            yield lambda event: show(event) if event else None
        return
    handle, drawn_at = import_module("IPython.display").DisplayHandle(), 0.0
    handle.display(projection.run)

    def redraw(event: Event | None) -> None:
        nonlocal drawn_at
        is_news = (
            isinstance(event, NodeStarted | NodeFinished) and len(projection.run.nodes) < _FEW_NODES
        )
        if is_news or time.monotonic() - drawn_at > _REDRAW_SECONDS:
            handle.update(projection.run)
            drawn_at = time.monotonic()

    try:
        yield redraw
    finally:
        handle.update(projection.run)
