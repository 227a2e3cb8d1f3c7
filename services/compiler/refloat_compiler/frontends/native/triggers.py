"""Reads `triggers`, which say what starts a deployed pipeline."""

import re
from collections.abc import Mapping
from typing import Final, cast, get_args

from refloat.common import buckets
from refloat.common.durations import parse_duration
from refloat.common.problems import Invalid, quote, suggest
from refloat.documents.fields import Place
from refloat.documents.yaml_tree import Scalar
from refloat.plan.schedules import read_cron, read_timezone
from refloat.plan.terms import ABSENT, Convert, Term, addresses
from refloat.plan.triggers import EVENT_NAME_PATTERN, EndState, Overlap, Trigger, TriggerKind
from refloat_compiler.frontends.common.params import Param, convert
from refloat_compiler.frontends.native.conditions import read_condition
from refloat_compiler.frontends.native.references import Names
from refloat_compiler.frontends.native.scope import OPEN, Scope

_BY_KIND: Final[dict[TriggerKind, tuple[str, ...]]] = {
    "cron": ("timezone", "catch_up"),
    "run": ("state",),
    "event": (),
    "files": ("every",),
    "every": ("catch_up",),
}
"""For each field that says what a trigger waits for, the other fields that go with it."""
_FOR_ANY_KIND: Final = ("when", "params", "overlap")
FIELDS: Final = (*_BY_KIND, "timezone", "catch_up", "state", *_FOR_ANY_KIND)
_RUN_FIELDS: Final = ("run_id", "name", "pipeline", "state", "outputs", "labels", "cause")
_NAMES: Final[dict[TriggerKind, Names]] = {
    "run": {"run": dict.fromkeys(_RUN_FIELDS)},
    "event": {"data": None},
    "files": {"uri": None, "size": None},
}
"""What expressions can read of `trigger`, besides its `time` and `date`."""
_MAX_TRIGGERS: Final = 20
_LOOK_EVERY: Final = 60


def read_triggers(listed: Place | None, params: Mapping[str, Param]) -> list[Trigger]:
    places = listed.items() if listed else []
    if listed and len(places) > _MAX_TRIGGERS:
        listed.problem(
            f"a pipeline may have {_MAX_TRIGGERS} triggers", "Deploy it under more names."
        )
    triggers: list[Trigger] = []
    for place in places[:_MAX_TRIGGERS]:
        if (trigger := _read_trigger(place, params)) in triggers:
            place.problem("the same trigger stands here twice", "Remove one.")
        elif trigger:
            triggers.append(trigger)
    return triggers


def _read_trigger(place: Place, params: Mapping[str, Param]) -> Trigger | None:
    fields = place.fields(FIELDS, {"schedule": "Did you mean 'cron'?"})
    kind = next((each for each in _BY_KIND if each in fields), None)
    if kind is None:
        if place.is_mapping and place.entries().keys() <= set(FIELDS):
            place.problem("the trigger waits for nothing", f"Give it one of {', '.join(_BY_KIND)}.")
        return None
    for key in [key for key in fields if key not in (kind, *_BY_KIND[kind], *_FOR_ANY_KIND)]:
        fix = "Make it a trigger of its own." if key in _BY_KIND else "Remove it."
        fields.pop(key).problem(f"a trigger with `{kind}` has no `{key}`", fix)
    trigger = Trigger(kind=kind)
    _read_source(trigger, fields)
    if "catch_up" in fields:
        trigger.catch_up, trigger.latest_only = fields["catch_up"].read(parse_duration), False
    scope = Scope({"trigger": {"time": None, "date": None, **_NAMES.get(kind, {})}}, {})
    trigger.when = read_condition(fields["when"], scope) if "when" in fields else None
    for name, value in fields["params"].entries().items() if "params" in fields else ():
        if name in params:
            trigger.params[name] = _read_value(value, params[name], scope)
        else:
            value.problem(f"unknown parameter {quote(name)}", suggest(name, params, "parameters"))
    chosen = (
        fields["overlap"].choice(get_args(Overlap), "policies") if "overlap" in fields else None
    )
    trigger.overlap = cast(Overlap, chosen or _default_overlap(trigger))
    return trigger


def _default_overlap(trigger: Trigger) -> Overlap:
    """A file, or a message whose data the run is given, never comes again. So it is not skipped."""
    has_data = any(any(addresses(term)) for term in trigger.params.values())
    return "queue" if trigger.kind == "files" or (has_data and not trigger.is_schedule) else "skip"


def _read_source(trigger: Trigger, fields: dict[str, Place]) -> None:
    place = fields[trigger.kind]
    match trigger.kind:
        case "cron":
            trigger.cron = [each.read(read_cron) or "" for each in place.one_or_more()]
            if not trigger.cron:
                place.problem("there is no schedule", 'Write one, such as "0 2 * * *".')
            if "timezone" in fields:
                trigger.timezone = fields["timezone"].read(read_timezone) or "UTC"
        case "run":
            trigger.source = place.text() or ""
            if re.search(r"@(\d+|latest)$", trigger.source):
                fix = "Write the name alone. A `when` can read trigger.run.pipeline."
                place.problem("a trigger hears of the runs of every version", fix)
            named = fields["state"].one_or_more() if "state" in fields else []
            states = (each.choice(get_args(EndState), "states") for each in named)
            trigger.states = [cast(EndState, each) for each in states if each] or ["succeeded"]
        case "event":
            trigger.source = place.read(_event_name) or ""
        case "files":
            trigger.source, trigger.every = place.read(_pattern) or "", _LOOK_EVERY
    if "every" in fields:
        trigger.every = fields["every"].read(_interval)


def _read_value(place: Place, param: Param, scope: Scope) -> Term:
    """A plain value stays text, which is read as the parameter's type, as one from `-p` is."""
    is_plain = isinstance(place.tree, Scalar) and not place.is_null and OPEN not in place.tree.text
    term: Term = (place.text() or "") if is_plain else scope.structure(place)
    if param.type == "str" and not (is_plain or place.is_null):
        term = Convert(term=term, to="str")
    if (
        (value := scope.static_value(term)) is not ABSENT
        and value is not None
        and (is_plain or value != "")
    ):
        place.try_compute(lambda: convert(value, param))
    return term


def _interval(text: str) -> float:
    if (seconds := parse_duration(text)) < 1 or seconds % 1:
        raise Invalid(f"{quote(text)} is not an interval", "Give whole seconds, and at least 1s.")
    return seconds


def _event_name(text: str) -> str:
    if not re.fullmatch(EVENT_NAME_PATTERN, text):
        fix = "Use words of letters, digits, _ and -, with dots between them, such as data.arrived."
        raise Invalid(f"{quote(text)} is not an event's name", fix)
    return text


def _pattern(text: str) -> str:
    if not text.strip() or "\0" in text:
        raise Invalid("this is not a pattern of files", 'Write one such as "s3://raw/*.csv".')
    if "://" in text:
        buckets.check_importable(text)
    return text
