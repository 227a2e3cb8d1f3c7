"""Drives the compilers of kfp and Hera. It is also a script, for a Python that has no Refloat."""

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

_SENDING = {"create", "create_as_workflow", "update", "lint", "wait"}


class Mistake(Exception):
    """Something in the user's code, with its place."""


def is_workflow(value: object) -> bool:
    hera = sys.modules.get("hera.workflows")
    return hera is not None and isinstance(value, hera.Workflow)


def compile_function(pipeline: Any) -> str:
    if is_workflow(pipeline):
        with _describing():
            return _with_text_quoted(str(pipeline.to_yaml()))
    with _explaining(), tempfile.TemporaryDirectory() as folder:
        kfp = importlib.import_module("kfp")
        if not hasattr(pipeline, "pipeline_spec"):
            pipeline = kfp.dsl.pipeline(pipeline)
        path = Path(folder) / "pipeline.yaml"
        kfp.compiler.Compiler().compile(pipeline, str(path))
        return path.read_text(encoding="utf-8")


def _with_text_quoted(source: str) -> str:
    """Hera leaves the text `y` or `1e-3` without quotes, and Argo's YAML reads another type."""
    yaml = importlib.import_module("yaml")
    events = list(yaml.parse(source))
    for event in events:
        if isinstance(event, yaml.ScalarEvent) and not event.style:
            tag = yaml.resolver.Resolver().resolve(yaml.ScalarNode, event.value, (True, False))
            if tag.endswith(":str") and re.fullmatch(r"[yYnN]|[-+.0-9][\w.+-]*", event.value):
                event.style, event.implicit = "'", (False, True)
    return str(yaml.emit(events, width=1_000_000, allow_unicode=True))


def compile_file(path: Path, name: str) -> str:
    sys.path[0] = str(path.resolve().parent)
    sys.argv, sys.dont_write_bytecode = [str(path)], True
    spec = importlib.util.spec_from_file_location("refloat_pipeline", path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    # kfp takes a second to import, and a file for Hera may be run where there is none.
    is_hera = re.search(rb"(?m)^\s*(from|import) hera\b", path.read_bytes())
    sent: list[Any] = []
    with _holding_back(sent) if is_hera else _explaining() as used:
        spec.loader.exec_module(module)
    fits = is_workflow if is_hera else _is_component
    found = {key: value for key, value in vars(module).items() if fits(value)}
    for each in sent:  # One that was made inside a function has no variable.
        if not any(each is value for value in found.values()):
            found[(each.name or each.generate_name or "workflow").rstrip("-")] = each
    if is_hera and found:
        # Each WorkflowTemplate of the file goes along, for the workflow to refer to.
        shared = [key for key, value in found.items() if "Template" in value.__class__.__name__]
        name = name or _choose(
            path, {k: v for k, v in found.items() if k not in shared} or found, set()
        )
        if name in found:
            return "---\n".join(
                compile_function(found[key]) for key in [*(k for k in shared if k != name), name]
            )
    if not name:
        name = _choose(path, found, used)
    elif name not in found:
        raise Mistake(f"{path} has no pipeline {name!r}. It has: {', '.join(found) or 'none'}.")
    return compile_function(found[name])


def _is_component(value: object) -> bool:
    return isinstance(value, importlib.import_module("kfp.dsl.base_component").BaseComponent)


def _choose(path: Path, found: dict[str, Any], used: set[int]) -> str:
    """The one pipeline, or else the one component, that nothing else in the file uses."""
    free = {id(value): key for key, value in found.items() if id(value) not in used}
    pipelines = [key for key in free.values() if type(found[key]).__name__ == "GraphComponent"]
    names = pipelines or list(free.values())
    if len(names) > 1:
        raise Mistake(f"{path} has several: {', '.join(names)}. Choose one, as {path}:{names[-1]}")
    if not names:
        raise Mistake(
            f"{path} has no pipeline. Decorate a function at its top level with @dsl.pipeline, "
            "or give a Hera Workflow a name there."
        )
    return names[0]


@contextmanager
def _holding_back(sent: list[Any]) -> Iterator[set[int]]:
    """A Hera script often ends with `create()`, which would have an Argo server run it too."""
    from unittest import mock

    def hold(self: Any, *_: Any, **__: Any) -> Any:
        sent.append(self)
        return self.build()

    with _describing() as used, ExitStack() as patches:
        hera = importlib.import_module("hera.workflows")
        for kind in ("Workflow", "WorkflowTemplate", "ClusterWorkflowTemplate", "CronWorkflow"):
            for method in vars(getattr(hera, kind)).keys() & _SENDING:
                patches.enter_context(mock.patch.object(getattr(hera, kind), method, hold))
        patches.enter_context(mock.patch.object(hera.Workflow, "get_workflow_link", lambda _: ""))
        yield used


@contextmanager
def _explaining() -> Iterator[set[int]]:
    """Turns what goes wrong into a Mistake. Gives the ids of the components that were called."""
    try:
        task = importlib.import_module("kfp.dsl").PipelineTask
        component = importlib.import_module("kfp.dsl.base_component").BaseComponent
    except (ImportError, AttributeError):
        raise Mistake(
            "a pipeline in Python needs version 2 of the kfp package: pip install kfp"
        ) from None
    set_retry, call, used = task.set_retry, component.__call__, set[int]()

    # The SDK takes a number here, and crashes on it much later, far from the user's line.
    def checked(self: Any, *args: Any, **kwargs: Any) -> Any:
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

    def noted(self: Any, *args: Any, **kwargs: Any) -> Any:
        used.add(id(self))
        return call(self, *args, **kwargs)

    task.set_retry, component.__call__ = checked, noted
    try:
        with _describing(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*base_image", category=FutureWarning)
            yield used
    finally:
        task.set_retry, component.__call__ = set_retry, call


@contextmanager
def _describing() -> Iterator[set[int]]:
    try:
        yield set()
    except (Exception, SystemExit) as error:
        raise Mistake(_describe(error)) from error


def _describe(error: BaseException) -> str:
    if isinstance(error, SyntaxError):
        return f"{error.filename}:{error.lineno}: {error.msg}"
    frames = traceback.extract_tb(error.__traceback__)
    libraries = (__file__, "-packages", "<frozen", str(Path(traceback.__file__).parent))
    own = [frame for frame in frames if not any(part in frame.filename for part in libraries)]
    place = f"{own[-1].filename}:{own[-1].lineno}: " if own else ""
    return f"{place}{type(error).__name__}: {error}"


def _own_modules() -> list[str]:
    libraries = (__file__, "-packages", str(Path(traceback.__file__).parent))
    files = (
        vars(module).get("__file__")
        for module in list(sys.modules.values())
        if hasattr(module, "__dict__")
    )
    own = (
        file for file in files if isinstance(file, str) and not any(p in file for p in libraries)
    )
    return [file for file in own if Path(file).is_file()]


if __name__ == "__main__":
    script, wanted_name, output = sys.argv[1:]
    try:
        Path(output).write_text(compile_file(Path(script), wanted_name), encoding="utf-8")
        Path(output).with_suffix(".modules").write_text(json.dumps(_own_modules()))
    except Mistake as mistake:
        Path(output).write_text(str(mistake), encoding="utf-8")
        sys.exit(1)
