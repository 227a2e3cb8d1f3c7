"""The decorators `task` and `pipeline`.

A decorated function is an ordinary function with the attributes `map` and `options`. While a
pipeline is being traced, calling it adds a node to the graph. At any other time it just runs.
"""

from __future__ import annotations

import functools
import sys
from contextvars import ContextVar

from refloat.steps.errors import Mistake, calling_place, suggest

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from refloat.steps.interfaces import PipelineDecorator, Recorder, TaskDecorator

SETTINGS = (
    "cache", "checkpoint", "env", "files", "image", "interruptible", "packages", "pod", "pool",
    "resources", "retry", "reuse", "timeout",
)  # fmt: skip
"""The options that a pipeline passes on to its tasks."""
OF_NODE = ("after", "allow_failure", "description", "parallelism", "search", "when")
WHEN_DEPLOYED = ("notify", "triggers")
OF_RUN = ("deadline", "name", *WHEN_DEPLOYED)
_ELSEWHERE = {
    "retries": "Write retry=3.",
    **dict.fromkeys(("schedule", "cron"), 'Give the pipeline triggers=[{"cron": "0 2 * * *"}].'),
    **dict.fromkeys(WHEN_DEPLOYED, "Give it to the pipeline."),
    **{
        name: f"Call refloat.{name}(…) before it, in the pipeline."
        for name in ("approval", "sleep")
    },
    "for_each": "Call its `.map`.",
    **{name: f'Write resources={{"{name}": …}}.' for name in ("cpu", "memory", "gpu")},
}

graph: ContextVar[Recorder | None] = ContextVar("graph", default=None)
"""The graph that calls are added to, while a pipeline is being traced."""


class Definition:
    """A function, and the options that it was given, each with its file and line."""

    def __init__(self, function: Callable[..., Any], is_pipeline: bool, module: str) -> None:
        self.function, self.is_pipeline = function, is_pipeline
        self.module = module
        """The module in which it was decorated."""
        self.name: str = getattr(function, "__name__", "task")
        self.decides = False
        """Whether its decorator has an option that changes what a plain call returns."""
        self.options: dict[str, Any] = {}
        self.places: dict[str, tuple[str, int]] = {}

    def with_options(self, options: dict[str, Any], place: tuple[str, int]) -> Definition:
        known = (*SETTINGS, *OF_NODE, *((*OF_RUN, "dynamic") if self.is_pipeline else ()))
        other = Definition(self.function, self.is_pipeline, self.module)
        other.options, other.places = dict(self.options), dict(self.places)
        other.decides = self.decides
        for name, value in options.items():
            if name not in known:
                fix = _ELSEWHERE.get(name) or suggest(name, known, "options")
                raise Mistake(f"{self.name} has no option {name!r}", fix, place)
            earlier = self.options.get(name)
            is_merged = (
                name in ("env", "resources", "retry") and type(earlier) is type(value) is dict
            )
            other.options[name] = {**self.options[name], **value} if is_merged else value
            other.places[name] = place
        return other


def definition_of(value: object) -> Definition | None:
    """The definition behind a decorated function, or None for anything else."""
    # Only a function's own attributes are read, because a module's variable may be any proxy.
    return vars(value).get("_refloat") if type(value) is type(definition_of) else None


def _as_function(definition: Definition) -> Callable[..., Any]:
    @functools.wraps(definition.function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if tracing := graph.get():
            return tracing.add_call(definition, args, kwargs)
        if definition.decides and "refloat.steps.runner" in sys.modules:
            # The options in a decorator are no part of a step's code, so an edit would be missed.
            message = f"a step calls {definition.name}, whose decorator has `when` or `search`"
            raise Mistake(message, "Give that option with `.options`, where it is called.")
        if definition.options.get("when", True) is False:
            return None
        if "search" in definition.options:
            from refloat.steps.local_search import search

            return search(
                functools.partial(definition.function, *args, **kwargs),
                definition.options["search"],
            )
        return definition.function(*args, **kwargs)

    def map(*lists: Any, **shared: Any) -> Any:
        if not lists:
            raise Mistake(f"{definition.name}.map needs a list", "Give it without a keyword.")
        if tracing := graph.get():
            return tracing.add_map(definition, lists, shared)
        if definition.options.get("when", True) is False:
            return []
        return [call(*items, **shared) for items in zip(*lists, strict=True)]

    def options(**given: Any) -> Any:
        return _as_function(definition.with_options(given, calling_place()))

    vars(call).update(_refloat=definition, map=map, options=options)
    return call


def _decorator(is_pipeline: bool) -> Any:
    def decorator(function: Any = None, /, **options: Any) -> Any:
        place, module = calling_place(), sys._getframe(1).f_globals.get("__name__", "")

        def decorate(function: Any) -> Any:
            if not callable(function):
                raise Mistake(f"{function!r} is not a function", "Give options by name.", place)
            plain = Definition(function, is_pipeline, module)
            plain.decides = "when" in options or "search" in options
            return _as_function(plain.with_options(options, place))

        return decorate if function is None else decorate(function)

    return decorator


task: TaskDecorator = _decorator(is_pipeline=False)
"""Make a function a step. Its options are the fields of a task in the native format."""
pipeline: PipelineDecorator = _decorator(is_pipeline=True)
"""Make a function that calls tasks a pipeline. With `dynamic=True` it gets real values."""
