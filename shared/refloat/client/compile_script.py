"""Runs the compilers of kfp and Hera on a user's Python code, to get a pipeline's YAML.

`python_sources.py` imports this module for a pipeline object, and runs it as a script for a file.
The script may run under another Python that has the SDK but not Refloat, so this module imports
only the standard library, and the SDKs when it needs them.

Its arguments are the file, the pipeline's name or "", and an output path. It writes the YAML there,
or an error's message with exit code 1. On success it also lists the user's own modules in a file of
the same name with the suffix `.modules`.
"""

from __future__ import annotations

import importlib
import importlib.util
import json
import re
import sys
import tempfile
import traceback
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

_SERVER_METHODS = {"create", "create_as_workflow", "update", "lint", "wait"}
"""The methods of Hera's workflows that call an Argo server."""


class UserCodeError(Exception):
    """An error in the user's code. Its message has the file and the line, if they are known."""


def is_workflow(value: object) -> bool:
    """Whether it is a Hera workflow. If Hera has not been imported, nothing can be one."""
    hera = sys.modules.get("hera.workflows")
    return hera is not None and isinstance(value, hera.Workflow)


def compile_function(pipeline: Any) -> str:
    """The YAML of a Hera workflow, of a KFP pipeline or component, or of a plain function."""
    if is_workflow(pipeline):
        with _describing_errors():
            return _with_text_quoted(str(pipeline.to_yaml()))
    with _instrumenting_kfp(), tempfile.TemporaryDirectory() as folder:
        kfp = importlib.import_module("kfp")
        if not hasattr(pipeline, "pipeline_spec"):
            pipeline = kfp.dsl.pipeline(pipeline)
        path = Path(folder) / "pipeline.yaml"
        kfp.compiler.Compiler().compile(pipeline, str(path))
        return path.read_text(encoding="utf-8")


def _with_text_quoted(source: str) -> str:
    """Put quotes around strings such as `y` and `1e-3`.

    Hera leaves them bare, because PyYAML reads them as strings. Argo's YAML reads them as a boolean
    and a number.
    """
    yaml = importlib.import_module("yaml")
    events = list(yaml.parse(source))
    for event in events:
        if isinstance(event, yaml.ScalarEvent) and not event.style:
            tag = yaml.resolver.Resolver().resolve(yaml.ScalarNode, event.value, (True, False))
            if tag.endswith(":str") and re.fullmatch(r"[yYnN]|[-+.0-9][\w.+-]*", event.value):
                event.style, event.implicit = "'", (False, True)
    return str(yaml.emit(events, width=1_000_000, allow_unicode=True))


def compile_file(path: Path, name: str) -> str:
    """Execute a Python file, and compile its pipeline `name`, or with "" its main one."""
    sys.path[0] = str(path.resolve().parent)
    sys.argv = [str(path)]
    sys.dont_write_bytecode = True
    spec = importlib.util.spec_from_file_location("refloat_pipeline", path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    # The text tells which SDK it is, because kfp takes a second to import and may not be installed.
    is_hera = re.search(rb"(?m)^\s*(from|import) hera\b", path.read_bytes())
    intercepted: list[Any] = []
    with _intercepting_hera(intercepted) if is_hera else _instrumenting_kfp() as used:
        spec.loader.exec_module(module)
    is_candidate = is_workflow if is_hera else _is_component
    found = {key: value for key, value in vars(module).items() if is_candidate(value)}
    for each in intercepted:  # A workflow that was made inside a function has no variable.
        if not any(each is value for value in found.values()):
            found[(each.name or each.generate_name or "workflow").rstrip("-")] = each
    if is_hera and found:
        # Each WorkflowTemplate of the file is included, because the workflow may refer to it.
        templates = [key for key, value in found.items() if "Template" in value.__class__.__name__]
        name = name or _default_name(
            path, {k: v for k, v in found.items() if k not in templates} or found, set()
        )
        if name in found:
            return "---\n".join(
                compile_function(found[key]) for key in [*(k for k in templates if k != name), name]
            )
    if not name:
        name = _default_name(path, found, used)
    elif name not in found:
        raise UserCodeError(
            f"{path} has no pipeline {name!r}. It has: {', '.join(found) or 'none'}."
        )
    return compile_function(found[name])


def _is_component(value: object) -> bool:
    return isinstance(value, importlib.import_module("kfp.dsl.base_component").BaseComponent)


def _default_name(path: Path, found: dict[str, Any], used: set[int]) -> str:
    """The name of the one pipeline, or else the one component, that nothing else uses.

    `used` holds the `id()` of each component that the file called.
    """
    unused = {id(value): key for key, value in found.items() if id(value) not in used}
    pipelines = [key for key in unused.values() if type(found[key]).__name__ == "GraphComponent"]
    names = pipelines or list(unused.values())
    if len(names) > 1:
        raise UserCodeError(
            f"{path} has several: {', '.join(names)}. Choose one, as {path}:{names[-1]}"
        )
    if not names:
        raise UserCodeError(
            f"{path} has no pipeline. Decorate a function at its top level with @dsl.pipeline, "
            "or give a Hera Workflow a name there."
        )
    return names[0]


@contextmanager
def _intercepting_hera(intercepted: list[Any]) -> Iterator[set[int]]:
    """Add a workflow to `intercepted` when it is to be sent to an Argo server, and send nothing.

    A Hera script often ends with `create()`, which would make that server run the workflow too. It
    yields an empty set, to have the same shape as `_instrumenting_kfp`.
    """
    from unittest import mock

    def intercept(self: Any, *_: Any, **__: Any) -> Any:
        intercepted.append(self)
        return self.build()

    with _describing_errors() as used, ExitStack() as patches:
        hera = importlib.import_module("hera.workflows")
        for kind in ("Workflow", "WorkflowTemplate", "ClusterWorkflowTemplate", "CronWorkflow"):
            for method in vars(getattr(hera, kind)).keys() & _SERVER_METHODS:
                patches.enter_context(mock.patch.object(getattr(hera, kind), method, intercept))
        patches.enter_context(mock.patch.object(hera.Workflow, "get_workflow_link", lambda _: ""))
        yield used


@contextmanager
def _instrumenting_kfp() -> Iterator[set[int]]:
    """Patch kfp while the user's code runs. Yields the `id()` of each component called."""
    try:
        task = importlib.import_module("kfp.dsl").PipelineTask
        component = importlib.import_module("kfp.dsl.base_component").BaseComponent
    except (ImportError, AttributeError):
        raise UserCodeError(
            "a pipeline in Python needs version 2 of the kfp package: pip install kfp"
        ) from None
    set_retry, call = task.set_retry, component.__call__
    used: set[int] = set()

    # kfp accepts a number as a backoff, and crashes on it much later, far from the user's line.
    def checked_set_retry(self: Any, *args: Any, **kwargs: Any) -> Any:
        given = {**dict(zip(("", "backoff_duration", "_", "backoff_max_duration"), args)), **kwargs}  # noqa: B905
        for name in ("backoff_duration", "backoff_max_duration"):
            value = given.get(name)
            seconds = value.total_seconds() if isinstance(value, timedelta) else value
            if value and str(seconds).replace(".", "", 1).isdigit():
                wanted = f"'{round(float(str(seconds))) or 1}s'"
                raise TypeError(
                    f"set_retry needs {name} as text with a unit. Write {name}={wanted}"
                )
        return set_retry(self, *args, **kwargs)

    def recording_call(self: Any, *args: Any, **kwargs: Any) -> Any:
        used.add(id(self))
        return call(self, *args, **kwargs)

    task.set_retry, component.__call__ = checked_set_retry, recording_call
    try:
        with _describing_errors(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*base_image", category=FutureWarning)
            yield used
    finally:
        task.set_retry, component.__call__ = set_retry, call


@contextmanager
def _describing_errors() -> Iterator[set[int]]:
    """Turn any exception, and a call of `sys.exit`, into a UserCodeError."""
    try:
        yield set()
    except (Exception, SystemExit) as error:
        raise UserCodeError(_describe(error)) from error


def _describe(error: BaseException) -> str:
    """An error as one line, with the innermost place that is in the user's own code."""
    if isinstance(error, SyntaxError):
        return f"{error.filename}:{error.lineno}: {error.msg}"
    frames = traceback.extract_tb(error.__traceback__)
    libraries = (__file__, "-packages", "<frozen", str(Path(traceback.__file__).parent))
    users = [frame for frame in frames if not any(part in frame.filename for part in libraries)]
    place = f"{users[-1].filename}:{users[-1].lineno}: " if users else ""
    return f"{place}{type(error).__name__}: {error}"


def _user_modules() -> list[str]:
    """The files of the imported modules that are neither installed packages nor Python's own."""
    libraries = (__file__, "-packages", str(Path(traceback.__file__).parent))
    files = (
        vars(module).get("__file__")
        for module in list(sys.modules.values())
        if hasattr(module, "__dict__")
    )
    users = (
        file for file in files if isinstance(file, str) and not any(p in file for p in libraries)
    )
    return [file for file in users if Path(file).is_file()]


if __name__ == "__main__":
    script, wanted_name, output = sys.argv[1:]
    try:
        Path(output).write_text(compile_file(Path(script), wanted_name), encoding="utf-8")
        Path(output).with_suffix(".modules").write_text(json.dumps(_user_modules()))
    except UserCodeError as user_error:
        Path(output).write_text(str(user_error), encoding="utf-8")
        sys.exit(1)
