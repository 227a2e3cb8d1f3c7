"""Reads a `suspend` template as a gate. Its `supplied` outputs are what the approval asks for."""

from refloat.common.durations import parse_duration
from refloat.documents.fields import Place
from refloat.plan.gates import BY, Gate, Question
from refloat.plan.model import NodeSpec
from refloat.plan.terms import ABSENT, FirstOf, Term, apply
from refloat_compiler.frontends.argo.arguments import Arguments, read_value
from refloat_compiler.frontends.argo.fields import parameter_text, read_fields
from refloat_compiler.frontends.argo.scope import Scope, joined
from refloat_compiler.frontends.argo.templates import Template
from refloat_compiler.frontends.common.context import CompileContext
from refloat_compiler.frontends.common.fields import child, items, text


def read_suspend(
    template: Template, arguments: Arguments, scope: Scope, context: CompileContext
) -> NodeSpec:
    """Even a wait with a `duration` is an approval, since Argo lets a person end it early."""
    questions = {
        template.keys[name]: _question(place, template.inputs.get(name), scope, context)
        for name, place in template.outputs.items()
    }
    # Argo shows the inputs to whoever answers.
    shown: list[Term] = [f"{template.name} is suspended"]
    for name, term in arguments.terms.items():
        if name.startswith("parameters.") and name not in template.outputs:
            shown += [f"\n{name.partition('.')[2]}: ", term]
    node = NodeSpec(
        inputs={"message": joined(shown)}, body=Gate(approval=True, questions=questions)
    )
    duration = read_fields(template.fields["suspend"], ("duration",), context).get("duration")
    if duration is None or not duration.text():
        return node
    if any(each.required for each in questions.values()):
        # Argo fails the step if its time is up while an output has no value.
        node.timeout = scope.read_static(duration, parse_duration)
    else:
        if scope.static_value(term := scope.text_at(duration)) not in (ABSENT, ""):
            scope.read_static(duration, parse_duration)
        node.inputs["duration"] = FirstOf(options=[apply("or_null", term)])
    return node


def _question(
    output: Place, given: Place | None, scope: Scope, context: CompileContext
) -> Question:
    """`given` is the input of the same name, which may have the default and the choices."""
    known = ("name", "valueFrom", "description", "enum", "default", "globalName")
    source = read_fields(
        read_fields(output, known, context).get("valueFrom"), ("supplied", "default"), context
    )
    if "supplied" not in source:
        output.problem(
            "a suspend's output comes from a person", "Give it valueFrom: {supplied: {}}."
        )
    if text(output, "name") == BY:
        output.problem(f"`{BY}` is the output that says who approved", "Use another name.")
    choices = items(given, "enum") or items(output, "enum")
    question = Question(
        choices=[parameter_text(each) or each.text() for each in choices],
        description=text(given, "description") or text(output, "description"),
    )
    if default := source.get("default") or child(given, "default"):
        question.default, question.required = scope.static_value(read_value(default, scope)), False
        if question.default is ABSENT:
            question.default = scope.read_static(default, str)
    if own := child(output, "default"):
        context.note(own, "as in Argo, a suspend's output has its default under `valueFrom`")
    return question
