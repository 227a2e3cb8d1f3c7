"""Reads the tasks that wait: `approval` and `sleep`."""

from functools import partial
from typing import cast, get_args

from refloat.common.durations import parse_duration
from refloat.common.teams import read_principal
from refloat.common.values import ValueType, to_text
from refloat.config.task_settings import read_timeout
from refloat.documents.fields import Place
from refloat.documents.yaml_tree import Scalar
from refloat.plan.gates import BY, Gate, Question
from refloat.plan.model import NodeSpec
from refloat.plan.terms import ABSENT
from refloat_compiler.frontends.native.names import named_entries
from refloat_compiler.frontends.native.scope import Scope


def outputs_of(approval: Place) -> list[str]:
    return [*named_entries(_fields(approval).get("inputs")), BY]


def read_gate(fields: dict[str, Place], scope: Scope) -> NodeSpec:
    """The settings around a gate are for attempts, so it takes only a `timeout` of its own."""
    if place := fields.get("sleep"):
        duration = place.read(scope.text) or ""
        if (known := scope.static_value(duration)) is not ABSENT and place.text():
            place.try_compute(partial(parse_duration, to_text(known)))
        return NodeSpec(inputs={"duration": duration}, body=Gate())
    approval = _fields(fields["approval"])
    asked = named_entries(approval.get("inputs"))
    if BY in asked:
        asked[BY].problem(f"`{BY}` is the output that says who approved", "Use another name.")
    message = approval["message"].read(scope.text) if "message" in approval else None
    gate = Gate(approval=True, questions={n: _read_question(each) for n, each in asked.items()})
    if named := approval.get("approvers"):
        gate.approvers = [
            scope.read_static(each, read_principal) or "" for each in named.one_or_more()
        ]
        if not gate.approvers:
            named.problem("nobody could answer", "Name a user or a group, or leave it out.")
    return NodeSpec(
        inputs={"message": message or ""},
        timeout=read_timeout(fields["timeout"], scope.read_static) if "timeout" in fields else None,
        body=gate,
    )


def _fields(approval: Place) -> dict[str, Place]:
    """`approval: Publish?` is short for its message."""
    if not approval.is_mapping:
        return {"message": approval}
    return approval.fields(
        ("message", "inputs", "approvers"), {"timeout": "Write it beside `approval`."}
    )


def _read_question(place: Place) -> Question:
    """An input, written as its type alone or as a mapping."""
    known = ("type", "default", "choices", "description")
    fields = place.fields(known) if place.is_mapping else {"type": place}
    kind = fields["type"].choice(get_args(ValueType), "types") if "type" in fields else "str"
    question = Question(type=cast(ValueType, kind or "json"))

    def read(value: Place) -> object:
        given = value.tree.text if isinstance(value.tree, Scalar) else value.value()
        return value.try_compute(partial(question.read, "", given))

    question.choices = (
        [read(each) for each in fields["choices"].items()] if "choices" in fields else []
    )
    if "default" in fields:
        question.default, question.required = read(fields["default"]), False
    if "description" in fields:
        question.description = fields["description"].text() or ""
    return question
