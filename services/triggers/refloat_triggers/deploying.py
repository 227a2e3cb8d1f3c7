"""Carries out the requests that change a stored pipeline.

Each ends in one compare-and-swap on the pipeline's entry, and starts again if that fails. Whatever
the entry names is stored before it, and removed after it.
"""

import hashlib
import json
import re
import secrets
from contextlib import suppress
from typing import Final

from nats.errors import NoRespondersError
from pydantic_core import to_json

from refloat.bus.catalog import Catalog
from refloat.bus.catalog_copy import CatalogCopy
from refloat.bus.connection import Bus
from refloat.bus.discovery import not_running_message
from refloat.bus.pipeline_status import describe, status_of
from refloat.common import limits
from refloat.common.errors import Refused, Unreachable
from refloat.common.model import utc_now
from refloat.common.problems import Problem, count, quote
from refloat.config.operator_file import OperatorConfig
from refloat.plan.model import UNNAMED, BackendName, Plan
from refloat.plan.schedules import times_after
from refloat.plan.triggers import PIPELINE_NAME_PATTERN, Trigger
from refloat.protocol.attempt_names import content_digests_in
from refloat.protocol.catalog import ArmedTrigger, Entry, StoreRequest, TriggerCursor, Version
from refloat.protocol.events import RunSubmitted
from refloat.protocol.internal import Compilation, CompileRequest
from refloat.protocol.pipelines import (
    BackfillRequest,
    DeployRequest,
    PipelineRequest,
    StoredPipeline,
)
from refloat_triggers import arming
from refloat_triggers.new_files import mark_of
from refloat_triggers.store_requests import ask_store

_COMPILE_TIMEOUT: Final = 90
_PARAMS_BYTES: Final = 64 * limits.KIB
"""Larger values are left out of what is shown of a version, because an entry is one message."""
_ENTRY_BYTES: Final = 256 * limits.KIB
_BACKFILLS: Final = 20
_OPTIONS: Final = {"cron", "timezone", "triggers", "folder"}
_STORED: Final = (
    "source", "params", "files", "pipelines", "codebase", "labels", "priority", "cache",
)  # fmt: skip


class Deployer:
    """Each method raises Refused, Unreachable, or SequenceConflict if it is to be called again."""

    def __init__(
        self,
        bus: Bus,
        known: CatalogCopy,
        config: OperatorConfig,
        project: str,
        default_backend: BackendName,
    ) -> None:
        self._bus, self._known, self._default_backend = bus, known, default_backend
        self._config, self._project, self._catalog = config, project, Catalog(bus, project)

    async def deploy(self, request: DeployRequest) -> StoredPipeline:
        if request.stored_version:
            _, earlier = await self._catalog.resolve(request.stored_version)
            given = request.model_dump(include=_OPTIONS, exclude_defaults=True)
            request = DeployRequest.model_validate(dict(request) | earlier.options | given)
        backend = request.backend or self._default_backend
        self._config.check_project(self._project, backend)
        submission = RunSubmitted(**{n: getattr(request, n) for n in _STORED}, backend=backend)
        for name in ("params", "files", "pipelines", "labels"):  # Their order is no content.
            setattr(submission, name, dict(sorted(getattr(submission, name).items())))
        plan, compilation = await self._compile(submission)
        name, triggers = _name_for(request, plan), arming.triggers_for(request, plan.triggers)
        _check_required(triggers, compilation)
        if self._config.has_several_projects:
            _check_receivers(plan)
        arming.check_no_circle(name, triggers, others := await self._known.of(self._project))

        stored, revision = await self._catalog.find(name)
        old = None if stored is None or stored.deleted else stored
        dropped = await self._dropped_values(old, submission) if old else []
        data, now = to_json(submission, exclude={"run_id"}), utc_now()
        version = Version(
            number=stored.latest.number + 1 if stored else 1,
            digest=hashlib.sha256(data).hexdigest(),
            deployed_at=now,
            by=request.by,
            is_verified=request.is_verified,
            backend=backend,
            git=request.git,
            params=submission.params if len(to_json(submission.params)) <= _PARAMS_BYTES else {},
            notify=plan.notify,
            options=request.model_dump(mode="json", include=_OPTIONS, exclude_none=True),
        )
        entry = (
            old.model_copy()
            if old
            else Entry(project=self._project, name=name, uid=secrets.token_hex(8), latest=version)
        )
        entry.triggers = arming.arm(triggers, old.triggers if old else [], now)
        if not (old and _is_same(old.latest, version) and old.triggers == entry.triggers):
            entry.latest = version
            if (paused := plan.paused if request.paused is None else request.paused) is not None:
                _set_paused(entry, paused)
            await self._store(entry, old, submission, data, revision)
        else:  # This mends a version whose blob the server has lost.
            await self._catalog.put_submission(entry.owner, data)
        notes = await self._drop_triggers(old, entry) + dropped if old else []
        notes += (
            f"no pipeline is stored as {each.source}. A run with that name still fires the trigger"
            for each in triggers
            if each.kind == "run" and each.source not in others
        )
        answer = await self._answer(entry, changed=entry != old, notes=notes)
        answer.notes += plan.notes
        return answer

    async def pause(self, request: PipelineRequest) -> StoredPipeline:
        old, revision = await self._catalog.entry(request.name)
        ended = await self._backfills(old, are_over=False)
        entry = old.model_copy(deep=True)
        _set_paused(entry, True)
        for each in (each for each in entry.triggers if each in ended):  # Its firings stay.
            cursor, _ = await self._catalog.cursor(entry, each.id)
            each.trigger.ends_at = cursor.done_until or each.since
        notes = [f"{count(len(ended), 'backfill')} stopped, and will not go on"] if ended else []
        return await self._change(entry, old, revision, notes)

    async def unpause(self, request: PipelineRequest) -> StoredPipeline:
        old, revision = await self._catalog.entry(request.name)
        _set_paused(entry := old.model_copy(), False)
        return await self._change(entry, old, revision, [])

    async def backfill(self, request: BackfillRequest) -> StoredPipeline:
        old, revision = await self._catalog.entry(request.name)
        backfills, times = arming.backfills_for(old, request, utc_now())
        if len(await self._backfills(old, are_over=False)) >= _BACKFILLS:
            fix = "Wait for them, or stop them with `refloat pause`."
            raise Refused("conflict", f"{old.name} has {_BACKFILLS} backfills under way. {fix}")
        over = (await self._backfills(old, are_over=True))[:-3]  # The last few stay to be seen.
        triggers = [each for each in old.triggers if each not in over] + backfills
        entry = old.model_copy(update={"triggers": triggers})
        return await self._change(
            entry, old, revision, [f"the backfill has {count(times, 'time')}"]
        )

    async def undeploy(self, request: PipelineRequest) -> StoredPipeline:
        entry, revision = await self._catalog.find(request.name)
        if entry is None or not entry.deleted:
            entry, revision = await self._catalog.entry(request.name)
        was_deleted, notes = entry.deleted, list[str]()
        entry.deleted, entry.triggers = True, []
        await self._catalog.put_entry(entry, revision)
        # Undeploying it again finishes this, if it is interrupted.
        await self._catalog.remove_all_of(entry)
        release = StoreRequest(action="release", owner=entry.owner)
        try:
            error = (await ask_store(self._bus, entry, release)).error
        except Unreachable as unreachable:
            error = str(unreachable)
        if error:
            notes.append(
                f"any data that it has stays in the store until it is undeployed again: {error}"
            )
        return await self._answer(entry, changed=not was_deleted, notes=notes)

    async def _dropped_values(self, old: Entry, submission: RunSubmitted) -> list[str]:
        """A deploy states all that its version has, and it is easy to forget an option."""
        try:
            before = await self._catalog.submission(old.reference)
        except Refused:  # The server has lost it, which this deploy mends.
            return []
        options = [f"-p {name}" for name in before.params if name not in submission.params]
        options += (f"--label {name}" for name in before.labels if name not in submission.labels)
        options += ["--priority"] if before.priority and submission.priority is None else []
        return [f"{old.reference} had {each}, and this version does not" for each in options]

    async def _drop_triggers(self, old: Entry, entry: Entry) -> list[str]:
        """Remove the cursors of the triggers that are gone, and return a note for each."""
        kept, notes = {each.id for each in entry.triggers}, []
        for each in (each for each in old.triggers if each.id not in kept):
            queued = len((await self._catalog.cursor(entry, each.id))[0].queued)
            await self._catalog.remove_cursor(entry, each.id)
            if not each.backfill:
                lost = f", nor the {count(queued, 'firing')} in its queue" if queued else ""
                notes.append(f"it no longer has the trigger {describe(each.trigger)}{lost}")
        return notes

    async def _compile(self, submission: RunSubmitted) -> tuple[Plan, Compilation]:
        bus = self._bus
        async with bus.blobs.for_check() as check_id:
            checked = submission.model_copy(update={"run_id": check_id, "project": self._project})
            check = CompileRequest(run_id=check_id, submission=checked, deploying=True)
            try:
                data = await bus.encode(check)
                reply = await bus.nc.request(bus.topology.check_requests, data, _COMPILE_TIMEOUT)
            except NoRespondersError:
                raise Unreachable(not_running_message("compiler")) from None
            compilation = Compilation.model_validate(await bus.decode(reply.data))
        if compilation.plan is None:
            raise Refused(
                "invalid",
                "the pipeline does not compile, so it is not stored",
                compilation.problems,
            )
        return compilation.plan, compilation

    async def _store(
        self, entry: Entry, old: Entry | None, submission: RunSubmitted, data: bytes, revision: int
    ) -> None:
        if len(to_json(entry)) > _ENTRY_BYTES:
            message = f"triggers: they may have {_ENTRY_BYTES // limits.KIB} KiB in all."
            raise Refused("invalid", message)
        known = {each.id for each in old.triggers} if old else set()
        new = [
            each for each in entry.triggers if each.trigger.kind == "files" and each.id not in known
        ]
        # The files that are there now are not new. They are listed first, as that may be refused.
        cursors = {each.id: TriggerCursor(seen=await self._marks(entry, each)) for each in new}
        for gone, successor in arming.replacements(old.triggers if old else [], entry.triggers):
            cursor, _ = await self._catalog.cursor(entry, gone.id)
            if successor.id in cursors:  # A file that still waited for its run stays new.
                waiting = set[str]()
                with suppress(Refused):  # The old pattern may be changed because it fails.
                    waiting = set(await self._marks(entry, gone)) - set(cursor.seen)
                cursor.seen = [each for each in cursors[successor.id].seen if each not in waiting]
            cursors[successor.id] = cursor.model_copy(update={"done_until": None, "fault": ""})
        parts = (
            {each.part for each in submission.codebase.files.values()}
            if submission.codebase
            else set()
        )
        terms = json.dumps(
            [submission.params, [each.model_dump(mode="json") for each in entry.triggers]]
        )
        if digests := sorted({*content_digests_in(terms), *parts} - {""}):
            keep = StoreRequest(action="keep", owner=entry.owner, digests=digests)
            if error := (await ask_store(self._bus, entry, keep)).error:
                raise Refused("store", f"its data cannot be kept: {error}")
        for trigger_id, cursor in cursors.items():
            await self._catalog.put_cursor(entry, trigger_id, cursor, 0)
        await self._catalog.put_submission(entry.owner, data)
        if old:
            await self._catalog.archive(old)
        await self._catalog.put_entry(entry, revision)

    async def _marks(self, entry: Entry, armed: ArmedTrigger) -> list[str]:
        request = StoreRequest(action="list", pattern=armed.trigger.source)
        listing = await ask_store(self._bus, entry, request)
        if listing.error:
            raise Refused(
                "invalid", f"triggers: cannot look for {request.pattern}: {listing.error}"
            )
        return [mark_of(uri, version) for uri, _, version in listing.files]

    async def _backfills(self, entry: Entry, *, are_over: bool) -> list[ArmedTrigger]:
        found = []
        for each in (each for each in entry.triggers if each.backfill):
            cursor, _ = await self._catalog.cursor(entry, each.id)
            is_over = not cursor.pending and not any(
                times_after(each.trigger, cursor.done_until or each.since)
            )
            found += [each] if is_over == are_over else []
        return found

    async def _change(
        self, entry: Entry, old: Entry, revision: int, notes: list[str]
    ) -> StoredPipeline:
        if entry != old:
            await self._catalog.put_entry(entry, revision)
        notes = notes + await self._drop_triggers(old, entry)
        return await self._answer(entry, changed=entry != old, notes=notes)

    async def _answer(self, entry: Entry, *, changed: bool, notes: list[str]) -> StoredPipeline:
        status = await status_of(self._bus, entry, is_brief=True)
        status.changed, status.notes = changed, [Problem(path="", message=each) for each in notes]
        return status


def _is_same(old: Version, new: Version) -> bool:
    """Triggers run as whoever deployed them, so somebody else's deploy is a new version."""
    is_same_deployer = old.is_verified == new.is_verified and (
        old.by == new.by or not new.is_verified
    )
    return old.digest == new.digest and is_same_deployer


def _check_receivers(plan: Plan) -> None:
    """Some of Apprise's URLs name a local file to send, which could be another project's secret."""
    if any(each.by == "apprise" and isinstance(each.address, str) for each in plan.notify):
        fix = "Use `webhook`, or have the operator store the URL as a secret."
        raise Refused("invalid", f"notify: with several projects, `apprise` takes no URL. {fix}")


def _set_paused(entry: Entry, paused: bool) -> None:
    if entry.paused and not paused:
        entry.unpaused_at = utc_now()
    entry.paused = paused


def _name_for(request: DeployRequest, plan: Plan) -> str:
    own = plan.name if plan.name != UNNAMED or not request.file_name else request.file_name
    name = request.name or own.rstrip("-")
    if not re.fullmatch(PIPELINE_NAME_PATTERN, name):
        fix = "Give it one with --name, of up to 63 letters, digits, _ and -."
        raise Refused("invalid", f"name: {quote(name)} cannot name a stored pipeline. {fix}")
    return name


def _check_required(triggers: list[Trigger], compilation: Compilation) -> None:
    """A run that a person submits can give what is missing, but nobody is there at a firing."""
    missing = [
        n
        for n, each in compilation.declared.items()
        if each.required and n not in compilation.params
    ]
    problems = [
        Problem(
            path=f"params.{name}",
            message=f"it is required, and the trigger {describe(trigger)} gives it no value",
            fix=f"Add it to the trigger's `params`, or deploy with -p {name}=…",
        )
        for trigger in triggers
        for name in missing
        if name not in trigger.params
    ]
    if problems:
        raise Refused("invalid", "a trigger could never start a run, so it is not stored", problems)
