"""Converts between the forms of a pipeline: an uploaded file, a request's spec, and a source."""

import json
import re
from pathlib import Path
from typing import Final

import yaml

from refloat.client.loading import unpacked
from refloat.common.errors import Refused
from refloat.common.model import Json
from refloat.common.problems import Invalid, quote
from refloat.common.values import check_json
from refloat.documents import yaml_tree

JOB_NAME: Final = "{{$.pipeline_job_name}}"
_KFP_FIELDS: Final = {"root", "pipelineSpec", "pipeline_spec"}


def read_upload(content_type: str, body: bytes) -> tuple[str, str]:
    """The name and the source of the one file of a multipart form. Raises Refused."""
    found = re.fullmatch(r'multipart/form-data;.*\bboundary="?([^";]+)"?.*', content_type, re.I)
    parts = (b"\r\n" + body).split(b"\r\n--" + found[1].encode(), 3) if found else []
    head, _, data = parts[1].partition(b"\r\n\r\n") if len(parts) == 3 else (b"", b"", b"")
    if not re.search(rb'\bname="?uploadfile\b', head):
        raise Refused("invalid", "send a multipart form whose only field is the file `uploadfile`.")
    named = re.search(rb'\bfilename="([^"]{1,255})"', head)
    name = named[1].decode(errors="replace") if named else "uploadfile"
    try:
        source = yaml_tree.decode(unpacked(data, Path(name)))
        trees, _ = yaml_tree.parse(source)
    except yaml_tree.Unreadable as error:
        place = f"{name}:{error.problem.line}" if error.problem.line else name
        raise Refused("invalid", f"{place}: {error}. {error.problem.fix}") from None
    top = trees[0].entries if trees and isinstance(trees[0], yaml_tree.Mapping) else {}
    _check_is_kfp(top, name)
    return name, source


def spec_of(source: str) -> Json:
    """A source that has compiled, in the form in which kfp.Client sends a pipeline."""
    if yaml_tree.is_json(source):
        return _load_json(source)
    spec, *platforms = filter(None, yaml.load_all(source, _SpecLoader))
    merged = {key: value for each in platforms for key, value in each.items()}
    return {"pipeline_spec": spec, "platform_spec": merged} if merged else spec


def source_of(spec: Json, *, root: str = "", job_name: str | None = None) -> str:
    """The source of a spec, with a run's `pipeline_root` and display name in it."""
    try:
        check_json(spec)
    except Invalid as error:
        raise Refused("invalid", f"pipeline_spec: {error.message}. {error.fix}") from None
    _check_is_kfp(spec, "pipeline_spec")
    if root and isinstance(
        inner := spec.get("pipeline_spec", spec.get("pipelineSpec", spec)), dict
    ):
        inner["defaultPipelineRoot"] = root
    named = spec if job_name is None else _with_job_name(spec, job_name)
    return json.dumps(named, indent=1, ensure_ascii=False)


class _SpecLoader(yaml.CSafeLoader):
    """It leaves a date as text, as the compiler does."""


_SpecLoader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def _load_json(source: str) -> Json:
    try:
        return json.loads(source.removeprefix("\ufeff"))
    except ValueError:  # It is YAML that only begins like JSON.
        return next(yaml.load_all(source, _SpecLoader))


def _check_is_kfp(top: dict[str, Json], what: str) -> None:
    """Another format could bring triggers of its own, which no route here would show."""
    if _KFP_FIELDS.isdisjoint(top):
        fix = "Compile it with kfp 2. For another format, use `refloat deploy` or `refloat run`."
        raise Refused("invalid", f"{what} is not a KFP 2 pipeline, as it has no `root`. {fix}")


def _with_job_name(part: Json, name: str) -> Json:
    """A pipeline's spec, with `name` in place of each job name placeholder.

    KFP fills in the run's display name there. The compiler does not know it, and would use the id.
    """
    if isinstance(part, dict):  # A parameter's default is a value, and holds no placeholders.
        return {
            key: v if key == "defaultValue" else _with_job_name(v, name) for key, v in part.items()
        }
    if isinstance(part, list):
        return [_with_job_name(item, name) for item in part]
    if not isinstance(part, str) or JOB_NAME not in part:
        return part
    # A brace in the name could be read as a placeholder. And an argument that begins with `{"` is
    # JSON, where the name is inside a string, so it must need no escaping.
    if "{" in name or (
        part.startswith('{"') and name != json.dumps(name, ensure_ascii=False)[1:-1]
    ):
        message = f"the pipeline reads the run's name, and {quote(name)} would not arrive as it is."
        raise Refused("invalid", f"{message} Leave out braces, quotes and backslashes.")
    return part.replace(JOB_NAME, name)
