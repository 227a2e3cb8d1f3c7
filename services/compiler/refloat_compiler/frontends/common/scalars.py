"""Readers of single values, for `Place.read`."""

from collections.abc import Callable

from refloat.common.model import Json
from refloat.common.problems import Invalid, quote, suggest
from refloat.common.values import ValueType, from_text


def number(kind: ValueType, low: float, high: float, fix: str) -> Callable[[str], Json]:
    def read(text: str) -> Json:
        value = from_text(text, kind)
        if not low <= value <= high:
            raise Invalid(f"{quote(text)} is out of range", fix)
        return value

    return read


def choice(*choices: str) -> Callable[[str], Json]:
    def read(text: str) -> Json:
        if text not in choices:
            raise Invalid(
                f"{quote(text)} is not one of the choices", suggest(text, choices, "choices")
            )
        return text

    return read
