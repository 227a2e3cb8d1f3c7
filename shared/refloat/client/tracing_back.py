"""Works out the lineage of an output: each attempt behind it, with its code and its inputs."""

from collections import deque
from contextlib import suppress
from typing import Final

from refloat.client.data_flow import DataFlow, Found, Sources
from refloat.client.past import EventReader, Past
from refloat.client.reading import run_with_node
from refloat.common.errors import Refused
from refloat.common.problems import Invalid
from refloat.common.values import brief, to_text
from refloat.plan.model import ARGUMENT, NodeSpec, Resource, Task
from refloat.plan.terms import Join, Read, Term, evaluate
from refloat.protocol import events, internal
from refloat.runs.details import origin_of
from refloat.runs.lineage import Fingerprint, Input, Lineage, Maker, Source
from refloat.runs.outputs import find_result, find_run_output

_MAKERS: Final = 200
_CODE_CHARS: Final = 1000


async def lineage_of(reader: EventReader, run_id: str, node_id: str | None, output: str) -> Lineage:
    """Raises Refused if there is no such output."""
    flow, past = DataFlow(reader), await Past.of(reader, run_id)
    if node_id is None:
        value = find_run_output(await reader.overview(run_id), output)
        sources = await flow.of_run_output(past, output)
    else:
        value = find_result(await run_with_node(reader, run_id, node_id), node_id, output)
        sources = await flow.of_output(past, node_id, output)
    makers: dict[tuple[str, str, int], Maker] = {}
    pending = deque(sources)
    while pending:
        source, then = pending.popleft()
        if not (then and source.node_id):
            continue
        if (key := (source.run_id, source.node_id, source.attempt)) in makers:
            continue
        if len(makers) == _MAKERS:
            flow.notes[f"only the {_MAKERS} nearest makers are listed"] = None
            break
        makers[key], further = await _maker(flow, then, source.node_id, source.attempt)
        pending += further
    run_ids, runs = list(dict.fromkeys([run_id, *(each.run_id for each in makers.values())])), []
    for each in run_ids:  # The list grows as triggers are found.
        with suppress(Refused):
            runs.append(run := await reader.summary(each))
            if run.trigger and run.trigger.kind == "run" and run.trigger.source not in run_ids:
                run_ids.append(run.trigger.source)
    return Lineage(
        run_id=run_id,
        node_id=node_id,
        output=output,
        value=brief(value),
        sources=_distinct(sources),
        makers=list(makers.values()),
        runs=runs,
        notes=list(flow.notes),
    )


async def _maker(flow: DataFlow, past: Past, node_id: str, attempt: int) -> tuple[Maker, Sources]:
    """Describe an attempt, and return the sources that come before it."""
    begun = await past.every(internal.NodeScheduled, node_id)
    ended = await past.every(events.AttemptEnded, node_id)
    start = next((each for each in begun if each.attempt == attempt), None)
    end = next((each for each in ended if each.attempt == attempt), None)
    closed = await past.last(events.GateClosed, node_id)
    last = end or closed or await past.last(events.NodeFinished, node_id)
    assert last is not None
    then = past.at(start or last)
    maker = Maker(
        run_id=past.run_id,
        node_id=node_id,
        attempt=attempt,
        epoch=last.epoch,
        finished_at=last.time,
    )
    if isinstance(end, events.NodeSucceeded) and end.cached_from:
        maker.cached_from, origin = await _origin(flow, end)
        if origin:
            return maker, [Found(maker.cached_from, origin)]
    else:
        maker.git, maker.pipeline = then.submissions[-1].git, then.submissions[-1].pipeline
    maker.approved_by = closed.by if closed and not end else ""
    if (spec := await then.spec(node_id)) is None:
        return maker, []
    maker.code, further = _code_of(spec, start), list[Found]()
    for name, term in spec.inputs.items():
        if start is None or name in start.inputs:
            further += (found := await flow.of_term(then, node_id, term))
            value = brief(start.inputs[name]) if start else None
            name = name.removeprefix(ARGUMENT)
            maker.inputs.append(Input(name=name, value=value, sources=_distinct(found)))
    after = await flow.of_order(then, node_id)
    maker.after = _distinct(after)
    maker.ran_with = [Fingerprint(**dict(each)) for each in end.dependencies] if end else []
    return maker, further + after


async def _origin(flow: DataFlow, cached: events.NodeSucceeded) -> tuple[Source, Past | None]:
    """The attempt that made a cached result, and its run unless that is gone."""
    origin, run_id = origin_of(cached), cached.cached_from or ""
    past = await flow.run(run_id) if origin else None
    if origin and past and past.run_events[0].run_uid == origin.run_uid:
        return Source(run_id=run_id, node_id=origin.node_id, attempt=origin.attempt), past
    note = f"{cached.node_id} was made in run {run_id}, whose record of it is gone"
    flow.notes[f"{note}. Its inputs here are the same as there"] = None
    return Source(run_id=run_id), None


def _code_of(spec: NodeSpec, start: internal.NodeScheduled | None) -> str:
    body = spec.body
    if isinstance(body, Resource) and start:
        with suppress(Invalid, KeyError, TypeError):
            return f"a {evaluate(body.manifest.term, {'inputs': start.inputs})['kind']}"
    if not isinstance(body, Task):
        return ""
    if body.step:
        return body.step.call
    words = [body.script] if body.script is not None else [*body.command, *body.args]
    text = " ".join(map(_as_written, words)).strip()
    return text if len(text) <= _CODE_CHARS else f"{text[:_CODE_CHARS]}…"


def _as_written(term: Term) -> str:
    if isinstance(term, Join):
        return "".join(map(_as_written, term.parts))
    if isinstance(term, Read):
        return f"<{term.address[-1]}>"
    return term if isinstance(term, str) else to_text(getattr(term, "value", "<…>"))


def _distinct(found: Sources) -> list[Source]:
    return list({tuple(source): source for source, _ in found}.values())
