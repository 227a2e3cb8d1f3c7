"""Reads the custom rules that give a failure its verdict.

A task's `retry` and the operator's file write rules in the same way, so both use this module.
"""

from typing import Final

from refloat.common.durations import parse_duration
from refloat.common.problems import Invalid, quote
from refloat.common.regex import check_pattern
from refloat.common.values import from_text
from refloat.documents.fields import Place
from refloat.plan.model import CustomRule

CONDITIONS: Final = ("exit_codes", "reasons", "message", "log")
FIELDS: Final = ("name", "verdict", *CONDITIONS, "grace", "advice")
VERDICTS: Final = ("fatal", "system", "user")


def read_rules(place: Place, owner: str) -> list[CustomRule]:
    """Read a list of rules. A rule that has no `name` is called `<owner>-rule-<number>`."""
    return [_read_rule(item, f"{owner}-rule-{n}") for n, item in enumerate(place.items(), 1)]


def _read_rule(place: Place, name: str) -> CustomRule:
    fields = place.fields(FIELDS)
    if not fields.keys() & set(CONDITIONS):
        place.problem("the rule has no condition", f"Give it one of {', '.join(CONDITIONS)}.")
    if "verdict" not in fields:
        place.problem("the rule has no verdict", f"Give it one of {', '.join(VERDICTS)}.")
    # "fatal" only stands in for a missing or wrong verdict, which is reported as a problem.
    values = {"name": name, "verdict": "fatal"} | {
        key: value
        for key, field in fields.items()
        if (value := _read_field(key, field)) is not None
    }
    return CustomRule.model_validate(values)


def _read_field(key: str, place: Place) -> object:
    match key:
        case "verdict":
            return place.choice(VERDICTS, "verdicts")
        case "exit_codes":
            return [item.read(_parse_exit_code) or 0 for item in place.one_or_more()]
        case "reasons":
            return [item.text() or "" for item in place.one_or_more()]
        case "message" | "log":
            return place.read(check_pattern)
        case "grace":
            return place.read(parse_duration)
    return place.text()


def _parse_exit_code(text: str) -> int:
    code: int = from_text(text, "int")
    if not 1 <= code <= 255:
        raise Invalid(f"{quote(text)} is not a failure's exit code", "It is from 1 to 255.")
    return code
