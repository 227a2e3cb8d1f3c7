"""Reads `fail_fast` and `min_successes`, which say when a group or a loop has failed."""

import re
from collections.abc import Mapping

from refloat.common.problems import Invalid, quote
from refloat.plan.model import Call, Graph, Loop, NodeSpec


def read_min_successes(text: str) -> int | float:
    """A count, or for a percentage a fraction."""
    if re.fullmatch(r"[0-9]{1,9}", text):
        return int(text)
    if re.fullmatch(r"[0-9]{1,3}(\.[0-9]+)?%", text) and float(text[:-1]) <= 100:
        return float(text[:-1]) / 100
    raise Invalid(f"{quote(text)} is not a count or a percentage", "Write one such as 8 or 80%.")


def stop_at_failure(failing: Graph | NodeSpec, graphs: Mapping[str, Graph]) -> None:
    """It holds for the loops and groups inside too, or a failure there would be seen only late."""
    if isinstance(failing, Graph):
        failing.after_failure = "cancel"
        inside = [node for node in failing.nodes.values() if node.trigger != "always"]
        for node in (node for node in inside if not node.allow_failure):
            stop_at_failure(node, graphs)
    elif isinstance(body := failing.body, Loop):
        body.after_failure = "cancel"
        stop_at_failure(body.each, graphs)
    elif isinstance(body, Call) and body.inline and body.graph in graphs:
        stop_at_failure(graphs[body.graph], graphs)
