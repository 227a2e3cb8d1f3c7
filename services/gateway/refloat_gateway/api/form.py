"""The dashboard's own route, which tells its form what to show and what to send."""

import asyncio

from fastapi import APIRouter
from pydantic import BaseModel, ConfigDict, Field

from refloat.client import loading
from refloat.common.errors import Refused
from refloat.common.model import Json, Model
from refloat.common.problems import quote
from refloat.documents import yaml_tree
from refloat.plan.model import Backend
from refloat.protocol.bundles import Files, beside
from refloat.protocol.commands import build_command
from refloat.protocol.events import EncodedFile, RunSubmitted
from refloat.protocol.internal import Compilation
from refloat_gateway.context import Ctx
from refloat_gateway.parameters import ParameterField, parameter_fields

router = APIRouter()


class Draft(BaseModel):
    """A new pipeline, or with a `run_id` the changes to that run's."""

    model_config = ConfigDict(extra="forbid")

    run_id: str | None = None
    source: str | None = None
    chosen: dict[str, EncodedFile] = Field(default_factory=dict)
    backend: Backend | None = None


class Code(Model):
    source: str
    files: Files
    pipelines: dict[str, str]


class Form(Model):
    fields: list[ParameterField]
    backend: Backend | None
    """None if it is left to the scheduler, whose default the gateway does not know."""
    code: Code | None
    """What the submission or the retry must carry, or None if the run's own code is unchanged."""
    inherited: list[str]
    """The files that the run was submitted with, and that a new source still gets."""


@router.post("/form")
async def describe_form(context: Ctx, draft: Draft) -> Form:
    # In embedded mode the scheduler has the gateway's own settings.
    default = context.settings.backend if context.own_run else context.settings.chosen_backend
    backend = draft.backend or default
    code = Code(source="", files={}, pipelines={})
    stored: dict[str, Json] = {}
    unread: dict[str, Json] = {}
    if draft.run_id is not None:
        details = await context.run_cache.details(draft.run_id)
        run, last = details.run, details.submission
        code = Code(source=last.source, files=last.files, pipelines=last.pipelines)
        backend = run.backend
        stored, unread = ({}, last.params) if run.state == "rejected" else (run.params, {})

    async def compiled(code: Code) -> Compilation:
        fields = dict(code) | {"params": unread, "backend": backend}
        return await context.check(build_command(RunSubmitted, run_id="check", **fields))

    is_new = draft.source is not None or bool(draft.chosen)
    if is_new:
        code = await asyncio.to_thread(_revised, code, draft)
    compilation = await compiled(code)
    # Only the compiler knows what `files` lists. A file that was chosen for no purpose at all
    # stays in, so that the check tells the user of it.
    said = {problem.message for problem in compilation.problems}
    code.files = {
        name: content
        for name, content in code.files.items()
        if f"the file {quote(name)} was sent but not listed" not in said
        or (name in draft.chosen and name not in code.pipelines)
    }
    return Form(
        fields=parameter_fields(compilation, stored, unread),
        backend=backend,
        code=code if is_new else None,
        inherited=sorted({*code.files, *code.pipelines} - draft.chosen.keys()),
    )


def _revised(code: Code, draft: Draft) -> Code:
    """`code` with the draft's changes, and with each pipeline that it names at any depth."""
    source = code.source if draft.source is None else draft.source
    pipelines: dict[str, str] = {}
    pending: list[tuple[str | None, str]] = [(None, source)]
    for caller, text in pending:
        for named in loading.named_pipelines(text):
            name = beside(caller, named)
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
