"""Limits how much work an evaluation may do, so that no expression can hang a service.

Work is counted in operations and not in seconds, so an expression has the same outcome on a fast
machine and on a busy one. An operation is roughly one step of the interpreter. Work that Python
does in bulk, such as copying text, is charged by its size, which bounds memory too.

Whoever evaluates opens a `Budget`, and code at any depth charges it with `spend`.
"""

from contextvars import ContextVar
from typing import Final, Self

from refloat.common import limits
from refloat.common.model import Json
from refloat.common.problems import Invalid

CHARS_PER_OPERATION: Final = 16
ITEMS_PER_OPERATION: Final = 4
"""For a list that is copied or scanned in one call."""
_CHEAP: Final = 1_000
"""An evaluation of this many operations costs about as much as parsing its expression."""


class OverBudget(Invalid):
    def __init__(self, what: str = "an expression") -> None:
        message = f"{what} takes more than {limits.OPERATIONS:,} operations to evaluate"
        super().__init__(message, "Compute the value in a task.")


class Budget:
    """Allows a `with` block this many operations. Inside another budget, they count towards both.

    A compilation's budget `is_lenient`: an evaluation inside it gets its full allowance even when
    this budget is used up, unless it is `optional`. That ends with the first expression that
    exceeds its own limit, so that a thousand such expressions cost no more than one.
    """

    __slots__ = ("_allowed", "_floor", "_outer", "_token", "remaining")

    def __init__(self, operations: int = limits.OPERATIONS, *, is_lenient: bool = False) -> None:
        self.remaining = operations
        self._floor = limits.OPERATIONS if is_lenient else -1
        """What an evaluation inside this budget may use, however little remains."""

    @property
    def is_exceeded(self) -> bool:
        """It stays true even if the error was caught."""
        return self.remaining < 0

    @property
    def was_full(self) -> bool:
        """Whether the block was allowed all that a node is."""
        return self._allowed >= limits.OPERATIONS

    def __enter__(self) -> Self:
        self._outer = outer = _current.get()
        if outer is not None:
            self.remaining = min(self.remaining, max(outer.remaining, outer._floor))
        self._allowed: int = self.remaining
        self._token = _current.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _current.reset(self._token)
        if self._outer is not None:
            # A charge that was refused did no work, so it costs only what was left.
            self._outer.remaining -= self._allowed - max(self.remaining, -1)
            if self.is_exceeded and self.was_full:
                self._outer._floor = min(self._outer._floor, _CHEAP)


_current: Final[ContextVar[Budget | None]] = ContextVar("budget", default=None)


def optional() -> Budget:
    """A budget for an evaluation that only looks ahead, and that the run will repeat anyway."""
    outer = _current.get()
    return Budget(
        limits.OPERATIONS if outer is None else min(max(outer.remaining, _CHEAP), limits.OPERATIONS)
    )


def spend(operations: int) -> None:
    """Charge the current budget, before the work if possible. Raises OverBudget."""
    if (budget := _current.get()) is not None:
        budget.remaining -= operations
        if budget.remaining < 0:
            raise OverBudget


def spend_on_size(value: Json) -> None:
    """Charge for everything in a value, before it is written out or compared.

    A value that holds one large list many times is cheap to build, and only this shows its size.
    """
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, str | bytes):
            spend(len(item) // CHARS_PER_OPERATION)
        elif isinstance(item, list | dict):
            spend(1 + len(item))
            pending += item
            if isinstance(item, dict):
                pending += item.values()


def spend_on_length(*values: Json) -> None:
    """Charge for one pass over each text or list, without looking inside the lists."""
    for value in values:
        if isinstance(value, str):
            spend(len(value) // CHARS_PER_OPERATION)
        elif isinstance(value, list | dict):
            spend(len(value) // ITEMS_PER_OPERATION)
