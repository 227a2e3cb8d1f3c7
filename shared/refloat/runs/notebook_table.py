"""A run as a short HTML table, which is how a notebook shows it. Users' text is escaped."""

from collections import Counter
from html import escape
from typing import Any, Final

from refloat.common.durations import format_duration
from refloat.common.model import utc_now
from refloat.common.values import shown

_ROWS: Final = 15
_FIRST: Final = ("failed", "running", "waiting")
_COLOURS: Final = {
    "succeeded": "#1a7f37",
    "failed": "#d1242f",
    "rejected": "#d1242f",
    "running": "#0969da",
}


def as_html(run: Any) -> str:
    """`run` is a `Run`, whose module imports this one."""
    nodes = list(run.nodes)
    telling = sorted(nodes, key=lambda node: (node.state not in _FIRST, node.parent is not None))
    chosen = {node.id for node in telling[:_ROWS]}
    rows = [_row(node) for node in nodes if node.id in chosen]
    parts = [f"<b>Run {escape(run.run_id)}</b> {_state(run.state)} {_took(run)}"]
    if rows:
        parts.append(
            f"<table><tr>{_cells('th', 'node', 'state', 'time', '')}</tr>{''.join(rows)}</table>"
        )
    if len(nodes) > _ROWS:
        tally = ", ".join(f"{n} {state}" for state, n in Counter(e.state for e in nodes).items())
        parts.append(f"<div>{_ROWS} of {len(nodes)} nodes are shown: {tally}.</div>")
    lines = [f"{name}: {shown(value)[:200]}" for name, value in list(run.outputs.items())[:_ROWS]]
    lines += (f"{problem.path}: {problem.message}. {problem.fix}" for problem in run.problems)
    if cause := run.cause:
        attempts = [a for node in nodes if node.id == cause.node_id for a in node.attempts[-1:]]
        frames = [each.facts.traceback for each in attempts if each.facts and each.facts.traceback]
        lines += [f"{cause.node_id or 'The run'} failed:", *frames, cause.message]
    if lines:
        text = escape("\n".join(lines))
        parts.append(f'<pre style="white-space:pre-wrap">{text}</pre>')
    # Without these classes, Jupyter would read the text between two dollar signs as a formula.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _row(node: Any) -> str:
    marks = ["cached"] * bool(node.cached_from) + ["kept"] * node.kept
    outputs = (
        {"best": node.outputs["best"]["params"]}
        if node.objective and "best" in node.outputs
        else node.outputs
    )
    produced = ", ".join(f"{name}={shown(value)[:60]}" for name, value in outputs.items())
    remark = escape("; ".join(filter(None, [*marks, node.reason or produced]))[:200])
    took = _took(node.attempts[-1]) if node.attempts else ""
    return f"<tr>{_cells('td', escape(node.id), _state(node.state), took, remark)}</tr>"


def _cells(tag: str, *contents: str) -> str:
    return "".join(f'<{tag} style="text-align:left">{each}</{tag}>' for each in contents)


def _state(state: str) -> str:
    return f'<span style="color:{_COLOURS.get(state, "gray")}">{state}</span>'


def _took(timed: Any) -> str:
    if timed.started_at is None:
        return ""
    return format_duration(((timed.finished_at or utc_now()) - timed.started_at).total_seconds())
