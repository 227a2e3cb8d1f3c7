"""Builds and takes apart the ids of nodes. No other module knows their syntax.

An id is a path from the top of the run. A node in a group or a called pipeline is `parent/name`,
and an item of a loop or a trial of a search is `parent[number]`, as in `folds[2]/fit`.
"""

import re
from collections.abc import Iterator


def child_id(parent: str | None, name: str) -> str:
    """The id of a named node. Its parent is None at the top of the run."""
    return f"{parent}/{name}" if parent else name


def item_id(parent: str, number: int) -> str:
    return f"{parent}[{number}]"


def item_number(node_id: str) -> int:
    """The number of a loop's item or a search's trial."""
    return int(node_id.rpartition("[")[2][:-1])


def short_name(node_id: str) -> str:
    """The id without the groups around it, so `a/b[2]` gives `b[2]`."""
    return node_id.rpartition("/")[2]


def names_in(node_id: str) -> list[str]:
    """The name at each level, from the top and without item numbers."""
    return [re.sub(r"(\[\d+\])+$", "", part) for part in node_id.split("/")]


def ancestors(node_id: str) -> Iterator[str]:
    """The ids of the nodes that contain this one, starting with its parent."""
    while (cut := max(node_id.rfind("/"), node_id.rfind("["))) > 0:
        yield (node_id := node_id[:cut])


def is_inside(node_id: str, ancestor: str) -> bool:
    return node_id.startswith((f"{ancestor}/", f"{ancestor}["))
