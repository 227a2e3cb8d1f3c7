"""KFP's routes for pipelines and their versions."""

import asyncio
from datetime import datetime
from functools import partial
from typing import Annotated, TypeAlias

from fastapi import APIRouter, Query, Request
from pydantic import Field, StringConstraints, field_validator
from pydantic_core import from_json

from refloat.common.errors import Refused
from refloat.common.model import Json
from refloat.common.problems import quote
from refloat_gateway.auth.roles import needs
from refloat_gateway.bodies import Body
from refloat_gateway.context import Context, Ctx
from refloat_gateway.idempotency import Once
from refloat_gateway.kfp import packages
from refloat_gateway.kfp.listing import Listing
from refloat_gateway.kfp.recurring import Recurring
from refloat_gateway.kfp.run_requests import single_value
from refloat_gateway.kfp.uploaded import Record, Uploads

router = APIRouter(prefix="/pipelines")

_Tag: TypeAlias = Annotated[str, StringConstraints(max_length=256)]


class Named(Body):
    """What a pipeline and a version both have."""

    name: str = Field(default="", max_length=1000)
    display_name: str = Field(default="", max_length=1000)
    description: str = Field(default="", max_length=10_000)
    tags: dict[_Tag, _Tag] = Field(default_factory=dict, max_length=100)

    def record(self, default_name: str, *more: str) -> Record:
        """These fields and `more`. Either name stands for the other."""
        if not (name := self.name or self.display_name or default_name).strip():
            raise Refused("invalid", "name: it is empty. Give a `name` or a `display_name`.")
        names = {"name": name, "display_name": self.display_name or name}
        return self.model_dump(include={"description", "tags", *more}) | names


class NewPipeline(Named):
    namespace: str = Field(default="", max_length=63)


class NewVersion(Named):
    pipeline_id: str = ""
    code_source_url: str = Field(default="", max_length=2000)
    pipeline_spec: dict[str, Json] | None = None
    package_url: Json = None

    async def source(self) -> str:
        if self.package_url or self.pipeline_spec is None:
            fix = "Give a `pipeline_spec`, or upload the file."
            raise Refused("invalid", f"Refloat fetches no `package_url`. {fix}")
        return await asyncio.to_thread(packages.source_of, self.pipeline_spec)


class NewPipelineAndVersion(Body):
    pipeline: NewPipeline
    pipeline_version: NewVersion


class Upload(Named):
    """The query of an upload, in which the tags are JSON."""

    tags: Json = Field(default="{}", validate_default=True)
    code_source_url: str = Field(default="", max_length=2000)

    @field_validator("tags")
    @classmethod
    def _read_tags(cls, text: str) -> Json:
        return Named(tags=from_json(text or "{}")).tags


class PipelineUpload(Upload):
    namespace: str = Field(default="", max_length=63)


class VersionUpload(Upload):
    pipelineid: str = ""


class Update(Body):
    """It may repeat the record's other fields, as a client does that sends back what it got."""

    model_config = Body.model_config | {"extra": "allow"}

    display_name: str = Field(default="", max_length=1000)
    tags: dict[_Tag, _Tag] | None = Field(default=None, max_length=100)

    def changes_to(self, record: Record) -> Record:
        for name, value in (self.model_extra or {}).items():
            if name != "created_at" and value != record.get(name):
                fix = "Only `display_name` and `tags` can."
                raise Refused("invalid", f"{quote(name)} cannot be changed. {fix}")
        return self.model_dump(include={"display_name", "tags"}, exclude_defaults=True)


@router.post("/upload")
@needs("runner")
async def upload_pipeline(
    context: Ctx, once: Once, request: Request, query: Annotated[PipelineUpload, Query()]
) -> Json:
    (file_name, source), uploads = await _uploaded_file(request), Uploads(context)
    fields, version = (
        query.record(file_name, "namespace"),
        query.record(file_name, "code_source_url"),
    )
    await once.make(partial(uploads.add_pipeline_and_version, fields, version, source))
    return _shown(await uploads.pipeline_named(fields["name"], query.namespace))


@router.post("/upload_version")
@needs("runner")
async def upload_pipeline_version(
    context: Ctx, once: Once, request: Request, query: Annotated[VersionUpload, Query()]
) -> Json:
    file_name, source = await _uploaded_file(request)
    if not query.pipelineid:  # kfp.Client sends none if it finds no pipeline of the name.
        raise Refused("invalid", "pipelineid is missing. Name a pipeline that has been uploaded.")
    fields = query.record(file_name, "code_source_url")
    return await _add_version(context, once, query.pipelineid, fields, source)


@router.post("")
@needs("runner")
async def create_pipeline(context: Ctx, once: Once, body: NewPipeline) -> Json:
    fields, uploads = body.record("", "namespace"), Uploads(context)
    await once.make(partial(uploads.add_pipeline, fields))
    return _shown(await uploads.pipeline_named(fields["name"], body.namespace))


@router.post("/create")
@needs("runner")
async def create_pipeline_and_version(
    context: Ctx, once: Once, body: NewPipelineAndVersion
) -> Json:
    if body.pipeline_version.pipeline_id:
        raise Refused("invalid", "pipeline_id: a new pipeline gets its own. Leave it out.")
    fields, uploads = body.pipeline.record("", "namespace"), Uploads(context)
    version = body.pipeline_version.record(fields["name"], "code_source_url")
    source = await body.pipeline_version.source()
    await once.make(partial(uploads.add_pipeline_and_version, fields, version, source))
    return _shown(await uploads.pipeline_named(fields["name"], fields["namespace"]))


@router.get("")
@needs("viewer")
async def list_pipelines(context: Ctx, listing: Annotated[Listing, Query()]) -> Json:
    found = map(_shown, await Uploads(context).pipelines())
    return listing.page("pipelines", listing.narrowed(found))


@router.get("/names/{name:path}")
@needs("viewer")
async def get_pipeline_by_name(context: Ctx, name: str, namespace: str = "") -> Json:
    return _shown(await Uploads(context).pipeline_named(name, namespace))


@router.get("/{pipeline_id}")
@needs("viewer")
async def get_pipeline(context: Ctx, pipeline_id: str) -> Json:
    return _shown(await Uploads(context).pipeline(pipeline_id))


@router.patch("/{pipeline_id}")
@needs("runner")
async def update_pipeline(context: Ctx, once: Once, pipeline_id: str, body: Update) -> Json:
    pipeline = await (uploads := Uploads(context)).pipeline(pipeline_id)
    await once.make(partial(uploads.change, pipeline, body.changes_to(pipeline)))
    return _shown(await uploads.pipeline(pipeline_id))


@router.delete("/{pipeline_id}")
@needs("runner")
async def delete_pipeline(
    context: Ctx, once: Once, pipeline_id: str, cascade: bool = False
) -> Json:
    async def delete() -> None:
        pipeline = await (uploads := Uploads(context)).pipeline(pipeline_id)
        if not cascade and await uploads.versions(pipeline):
            fix = "Delete them first, or set cascade=true."
            raise Refused("invalid", f"the pipeline {quote(pipeline['name'])} has versions. {fix}")
        await uploads.remove_pipeline(pipeline)
        await Recurring(context).follow(pipeline_id)

    await once.make(delete)
    return {}


@router.post("/{pipeline_id}/versions")
@needs("runner")
async def create_pipeline_version(
    context: Ctx, once: Once, pipeline_id: str, body: NewVersion
) -> Json:
    single_value("pipeline_id", pipeline_id, body.pipeline_id)
    fields = body.record("", "code_source_url")
    return await _add_version(context, once, pipeline_id, fields, await body.source())


@router.get("/{pipeline_id}/versions")
@needs("viewer")
async def list_pipeline_versions(
    context: Ctx, pipeline_id: str, listing: Annotated[Listing, Query()]
) -> Json:
    uploads = Uploads(context)
    versions = await uploads.versions(await uploads.pipeline(pipeline_id))
    return listing.page("pipeline_versions", listing.narrowed(map(_shown, versions)))


@router.get("/{pipeline_id}/versions/{version_id}")
@needs("viewer")
async def get_pipeline_version(context: Ctx, pipeline_id: str, version_id: str) -> Json:
    uploads = Uploads(context)
    version = await uploads.version(await uploads.pipeline(pipeline_id), version_id)
    return await _with_spec(uploads, version)


@router.patch("/{pipeline_id}/versions/{version_id}")
@needs("runner")
async def update_pipeline_version(
    context: Ctx, once: Once, pipeline_id: str, version_id: str, body: Update
) -> Json:
    pipeline = await (uploads := Uploads(context)).pipeline(pipeline_id)
    version = await _with_spec(uploads, await uploads.version(pipeline, version_id))
    await once.make(partial(uploads.change, version, body.changes_to(version)))
    return await _with_spec(uploads, await uploads.version(pipeline, version_id))


@router.delete("/{pipeline_id}/versions/{version_id}")
@needs("runner")
async def delete_pipeline_version(
    context: Ctx, once: Once, pipeline_id: str, version_id: str
) -> Json:
    async def delete() -> None:
        pipeline = await (uploads := Uploads(context)).pipeline(pipeline_id)
        await uploads.remove_version(pipeline, await uploads.version(pipeline, version_id))
        await Recurring(context).follow(pipeline_id)

    await once.make(delete)
    return {}


async def _add_version(
    context: Context, once: Once, pipeline_id: str, fields: Record, source: str
) -> Json:
    pipeline = await (uploads := Uploads(context)).pipeline(pipeline_id)
    try:
        await once.make(partial(uploads.add_version, pipeline, fields, source))
    except Refused as error:
        if error.code == "conflict":  # It may repeat an upload that was cut short.
            await Recurring(context).follow(pipeline_id)
        raise
    await Recurring(context).follow(pipeline_id)
    return await _with_spec(uploads, await uploads.version(pipeline, name=fields["name"]))


async def _uploaded_file(request: Request) -> tuple[str, str]:
    content_type = request.headers.get("content-type", "")
    return await asyncio.to_thread(packages.read_upload, content_type, await request.body())


async def _with_spec(uploads: Uploads, version: Record) -> Record:
    spec = await asyncio.to_thread(packages.spec_of, await uploads.source(version))
    return _shown(version) | {"pipeline_spec": spec}


def _shown(record: Record) -> Record:
    public = {name: value for name, value in record.items() if name not in ("stored", "entry_uid")}
    return public | {"created_at": datetime.fromisoformat(record["created_at"])}
