"""The routes behind the dashboard's forms for a pipeline. They are not part of the public API.

The browser cannot read a pipeline. So it sends what the user has typed and chosen, and gets back
the parameters to show as fields, and the code to put in its request.
"""

import asyncio
from datetime import datetime
from itertools import islice
from zoneinfo import ZoneInfo

from fastapi import APIRouter
from pydantic import Field

from refloat.client import loading
from refloat.common.errors import Refused
from refloat.common.model import Json, Model, utc_now
from refloat.common.problems import Invalid, quote
from refloat.documents import yaml_tree
from refloat.plan.model import BackendName
from refloat.plan.schedules import read_cron, read_timezone, times_after
from refloat.plan.triggers import Trigger
from refloat.protocol.bundles import Files, path_from_main
from refloat.protocol.events import EncodedFile
from refloat_gateway.api.commands import Checked
from refloat_gateway.api.pipelines import Deployment, as_submission
from refloat_gateway.auth.roles import needs
from refloat_gateway.bodies import Body
from refloat_gateway.context import Ctx
from refloat_gateway.parameters import ParameterField, parameter_fields

router = APIRouter()


class Draft(Body):
    """What is in the form: a new pipeline, a stored `pipeline`, or the changes to a run's."""

    run_id: str | None = None
    pipeline: str | None = None
    source: str | None = None
    chosen: dict[str, EncodedFile] = Field(default_factory=dict)
    """The files that the user has chosen in the browser, by name."""
    backend: BackendName | None = None


class Code(Model):
    """A pipeline's source with all that travels with it."""

    source: str
    files: Files
    pipelines: dict[str, str]


class Form(Model):
    fields: list[ParameterField]
    backend: BackendName | None
    """None if the choice is left to the scheduler, whose default the gateway does not know."""
    code: Code | None
    """What the submission or the retry must carry, or None if the run's own code is unchanged."""
    inherited: list[str]
    """The files that the run was submitted with, and that a new source still gets."""


class CheckedDeployment(Checked):
    replaces: str | None = None
    """The version that is the latest under this name now, if there is one."""
    next_times: list[datetime] = Field(default_factory=list)
    """The first three times that `cron` gives."""


@router.post("/form")
@needs("runner")
async def describe_form(context: Ctx, draft: Draft) -> Form:
    if draft.pipeline is not None:
        compilation = await context.check({"pipeline": draft.pipeline})
        declared = await asyncio.to_thread(parameter_fields, compilation, {}, {})
        return Form(fields=declared, backend=None, code=None, inherited=[])
    # In embedded mode the scheduler has the gateway's settings, so its default back end is known.
    default = context.settings.backend if context.run_attempts else context.settings.chosen_backend
    backend = draft.backend or default
    code = Code(source="", files={}, pipelines={})
    stored: dict[str, Json] = {}
    rejected_params: dict[str, Json] = {}
    codebase = None
    if draft.run_id is not None:
        run = await context.reader.overview(draft.run_id)
        last = await context.reader.submission(draft.run_id)
        code = Code(source=last.source, files=last.files, pipelines=last.pipelines)
        backend, codebase = run.backend, last.codebase
        if run.state == "rejected":
            rejected_params = last.params
        else:
            stored = run.params
    is_changed = draft.source is not None or bool(draft.chosen)
    if is_changed:
        code = await asyncio.to_thread(_revised, code, draft)
    fields = dict(code) | {"params": rejected_params, "backend": backend, "codebase": codebase}
    compilation = await context.check(fields)
    # A submission is rejected if it has a file that `files` does not list, and only the compiler
    # knows which those are. They are dropped here if they came from the earlier submission or were
    # chosen as a pipeline. Any other file that the user chose stays, so that the check reports it.
    messages = {problem.message for problem in compilation.problems}
    code.files = {
        name: content
        for name, content in code.files.items()
        if f"the file {quote(name)} was sent but not listed" not in messages
        or (name in draft.chosen and name not in code.pipelines)
    }
    return Form(
        fields=await asyncio.to_thread(parameter_fields, compilation, stored, rejected_params),
        backend=backend,
        code=code if is_changed else None,
        inherited=sorted({*code.files, *code.pipelines} - draft.chosen.keys()),
    )


@router.post("/form/deployment")
@needs("runner")
async def check_deployment(context: Ctx, body: Deployment) -> CheckedDeployment:
    """A preview. The triggers service has the last word, once the request is sent."""
    checked = CheckedDeployment.of(await context.check(as_submission(body), deploying=True))
    checked.name = body.name or checked.name.rstrip("-")
    entry, _ = await context.transport.catalog.find(checked.name)
    checked.replaces = entry.reference if entry and not entry.deleted else None
    if body.cron is not None:
        checked.next_times = await asyncio.to_thread(_first_times, body.cron, body.timezone)
    return checked


def _first_times(cron: str, timezone: str | None) -> list[datetime]:
    try:
        trigger = Trigger(
            kind="cron", cron=[read_cron(cron)], timezone=read_timezone(timezone or "UTC")
        )
    except Invalid as error:
        raise Refused("invalid", f"{error.message}. {error.fix}") from None
    times = islice(times_after(trigger, utc_now()), 3)
    return [each.astimezone(ZoneInfo(trigger.timezone)) for each in times]


def _revised(code: Code, draft: Draft) -> Code:
    """`code` with the draft's changes, and with each pipeline that it names at any depth."""
    source = code.source if draft.source is None else draft.source
    pipelines: dict[str, str] = {}
    pending: list[tuple[str | None, str]] = [(None, source)]
    for caller, text in pending:  # The list grows as pipelines are found.
        for named in loading.named_pipelines(text):
            name = path_from_main(caller, named)
            if name not in pipelines and (name in draft.chosen or name in code.pipelines):
                chosen = draft.chosen.get(name)
                pipelines[name] = _text_of(name, chosen) if chosen else code.pipelines[name]
                pending.append((name, pipelines[name]))
    return Code(source=source, files=code.files | draft.chosen, pipelines=pipelines)


def _text_of(name: str, file: EncodedFile) -> str:
    if name.endswith((".py", ".zip", ".tar.gz", ".tgz")):
        message = f"a task names {name}, which only `refloat run` can read as a pipeline."
        raise Refused("invalid", message)
    try:
        return yaml_tree.decode(file.base64)
    except yaml_tree.Unreadable as error:
        raise Refused("invalid", f"{name}: {error}. {error.problem.fix}") from None
