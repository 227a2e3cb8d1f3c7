"""The types of the decorators, for mypy and editors. Nothing imports this module at run time.

Inside a pipeline a call gives a value that is not there yet. It is typed as the value itself, so
that a type checker compares one task's result with the next one's parameter.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import timedelta
from typing import Any, Generic, ParamSpec, Protocol, TypedDict, TypeVar, Unpack, overload

P = ParamSpec("P")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)


class Options(TypedDict, total=False):
    """The fields of a task in the native format."""

    after: object
    allow_failure: bool
    cache: bool
    checkpoint: bool | Mapping[str, Any]
    description: str
    env: Mapping[str, Any]
    files: str | Sequence[str]
    image: str
    interruptible: bool
    reuse: bool | Mapping[str, Any]
    packages: str | Sequence[str]
    parallelism: int
    pod: Mapping[str, Any]
    pool: str | Mapping[str, Any]
    resources: Mapping[str, str | float]
    retry: int | Mapping[str, Any]
    timeout: str | float | timedelta
    when: bool


class PipelineOptions(Options, total=False):
    deadline: str | float | timedelta
    dynamic: bool
    name: str
    notify: Sequence[Mapping[str, Any]]
    triggers: Sequence[Mapping[str, Any]]


class Outputs(Protocol[R_co]):
    @property
    def result(self) -> R_co: ...


class BestTrial(Protocol[R_co]):
    number: int
    params: Any
    metrics: Any

    @property
    def outputs(self) -> Outputs[R_co]: ...


class Searched(Protocol[R_co]):
    trials: list[Any]
    pareto: list[Any]

    @property
    def best(self) -> BestTrial[R_co]: ...


class Function(Protocol, Generic[P, R]):
    """A function that is decorated as a task or as a pipeline."""

    __name__: str

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R: ...

    def map(self, *lists: Iterable[Any], **shared: Any) -> list[R]:
        """Call it once for each item. The lists are zipped, and every call gets `shared`."""

    @overload
    def options(self, **options: Unpack[Options]) -> Function[P, R]: ...
    @overload
    def options(
        self, *, search: Mapping[str, Any], **options: Unpack[Options]
    ) -> Callable[..., Searched[R]]: ...


class Recorder(Protocol):
    """What the calls of decorated functions are added to. It is a `Graph` of tracing.py."""

    def add_call(self, definition: Any, args: Any, kwargs: dict[str, Any]) -> Any: ...

    def add_map(self, definition: Any, lists: Any, shared: dict[str, Any]) -> Any: ...

    def add_approval(
        self,
        stem: str,
        message: Any,
        inputs: dict[str, Any],
        approvers: Any,
        timeout: Any,
        after: Any,
    ) -> Any: ...

    def add_sleep(self, stem: str, duration: Any, after: Any) -> None: ...

    def add_labels(self, labels: dict[str, Any]) -> None: ...

    def add_previous(self, labels: dict[str, Any]) -> Any: ...


class TaskDecorator(Protocol):
    @overload
    def __call__(
        self, function: Callable[P, R], /, **options: Unpack[Options]
    ) -> Function[P, R]: ...
    @overload
    def __call__(
        self, **options: Unpack[Options]
    ) -> Callable[[Callable[P, R]], Function[P, R]]: ...


class PipelineDecorator(Protocol):
    @overload
    def __call__(
        self, function: Callable[P, R], /, **options: Unpack[PipelineOptions]
    ) -> Function[P, R]: ...
    @overload
    def __call__(
        self, **options: Unpack[PipelineOptions]
    ) -> Callable[[Callable[P, R]], Function[P, R]]: ...
