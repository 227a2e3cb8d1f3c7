"""Compiles a Flyte source: its parameters, its schedule and its workflows."""

from functools import partial
from typing import Final

from pydantic import ValidationError

from refloat.common.problems import describe_errors
from refloat.common.quantities import check_quantity
from refloat.documents.fields import Place
from refloat.plan.model import Graph
from refloat.plan.schedules import read_cron
from refloat.plan.terms import Constant, IfPresent, Read, Term
from refloat.plan.triggers import Trigger
from refloat_compiler.frontends.common.context import Interface, Source
from refloat_compiler.frontends.common.params import Param
from refloat_compiler.frontends.flyte.graph import Broken, Workflows, to_term
from refloat_compiler.frontends.flyte.params import to_param
from refloat_compiler.frontends.flyte.reading import Reading
from refloat_compiler.frontends.flyte.source import FlyteSource, Schedule

_REMAKE: Final = "Refloat writes this source from a Python file. Run that file."
_ALIASES: Final = {
    "hours": "@hourly", "days": "@daily", "weeks": "@weekly", "months": "@monthly",
    "years": "@yearly",
    **{word: f"@{word}" for word in ("hourly", "daily", "weekly", "monthly", "annually", "yearly")},
}  # fmt: skip


def is_flyte(documents: list[Place]) -> bool:
    return "flytekit" in documents[0].entries()


def compile_flyte(documents: list[Place], source: Source) -> Interface:
    top, interface = documents[0], Interface("", source.graph, {}, [])
    source.context.graphs[source.graph] = Graph(nodes={})
    try:
        flyte = FlyteSource.model_validate(top.value())
    except ValidationError as error:
        top.problem(describe_errors(error), _REMAKE)
        source.declare(interface)
        return interface
    reading = Reading(flyte, source, top)
    interface.name, interface.parallelism = flyte.name, None if source.path else flyte.parallelism
    interface.params, values = _read_params(reading)
    if main := flyte.graphs.get(flyte.main):
        interface.outputs = list(main.outputs)
    source.declare(interface)
    for each in flyte.quantities:
        place = reading.at(each.place, each.path)
        amount = place.try_compute(partial(check_quantity, each.resource, each.amount))
        reading.has_bad_sizes |= amount is None
    for note in flyte.notes:
        source.context.note(reading.at(note.place, flyte.name), note.message)
    if flyte.schedule:
        interface.triggers = _read_schedule(flyte.schedule, reading)
    try:
        Workflows(reading).add(flyte.main, source.graph, values)
    except Broken as error:
        top.problem(str(error), _REMAKE)
    return interface


def _read_params(reading: Reading) -> tuple[dict[str, Param], dict[str, Term]]:
    """Also returns the terms for those of the workflow's inputs that are more than a parameter."""
    flyte, origin = reading.flyte, reading.at(reading.flyte.place, "").origin
    params = {name: to_param(each.type, origin) for name, each in flyte.params.items()}
    values = {name: to_term(each) for name, each in flyte.fixed.items()}
    for name, each in flyte.params.items():
        default, given = each.default and to_term(each.default), Read(address=("params", name))
        if isinstance(default, Constant):
            params[name].default = default.value
        elif default:  # It has files, which are parameters themselves.
            values[name] = IfPresent(test=given, then=given, otherwise=default)
        elif any(variant.kind == "none" for variant in each.type.variants):
            params[name].default = None
        else:
            params[name].required = True
    params |= {name: Param("path", origin, required=True) for name in flyte.constants}
    return params, values


def _read_schedule(schedule: Schedule, reading: Reading) -> list[Trigger]:
    """Flyte runs every time that it has missed, and lets the runs overlap."""
    place = reading.at(reading.flyte.place, f"{reading.flyte.name}.schedule")
    if reading.source.path:
        reading.context.note(place, "A schedule has no effect in a pipeline that is called")
    elif not reading.context.environment.is_stored:
        reading.context.note(place, "A schedule takes effect only through `refloat deploy`")
    trigger = Trigger(kind="every", every=schedule.every, overlap="allow", latest_only=False)
    if not schedule.every:
        written = _ALIASES.get((schedule.cron or "").lower(), schedule.cron or "")
        trigger.kind, trigger.cron = "cron", [place.try_compute(partial(read_cron, written)) or ""]
    if schedule.at_once:
        trigger.overlap, trigger.at_once = "skip", schedule.at_once
    if schedule.time_param:
        trigger.params = {schedule.time_param: Read(address=("trigger", "time"))}
    return [trigger]
