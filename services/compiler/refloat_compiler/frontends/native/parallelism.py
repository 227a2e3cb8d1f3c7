"""Reads `parallelism`. The plan holds it as a plain number, so it may read only parameters."""

from typing import Final

from refloat.documents.fields import Place, number
from refloat_compiler.frontends.native.scope import Scope

_PARALLELISM: Final = number("int", 1, 1_000_000, "It is 1 or more. For no limit, leave it out.")


def read_parallelism(place: Place | None, scope: Scope) -> int | None:
    return int(scope.read_static(place, _PARALLELISM) or 1) if place else None
