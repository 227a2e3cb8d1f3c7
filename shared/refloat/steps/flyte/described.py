"""Reads a type as `kinds.py` has described it. It needs no flytekit, so a client can use it too."""

from __future__ import annotations

from typing import Any

FILES = frozenset(("file", "folder", "dataset"))


def variants(described: dict[str, Any]) -> list[dict[str, Any]]:
    """What a value of this type may be, apart from None."""
    return [each for each in described.get("variants", [described]) if each["kind"] != "none"]


def kinds_in(described: dict[str, Any]) -> set[str]:
    """The kinds of the type itself, and of all that it holds."""
    parts = [*described.get("variants", ()), *described.get("members", {}).values()]
    parts += filter(None, [described.get("of")])
    return {described["kind"]}.union(*map(kinds_in, parts))
