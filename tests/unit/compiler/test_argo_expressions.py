"""Argo's expressions, `when` conditions and resource selectors."""

import pytest

from refloat.common.problems import Invalid
from refloat.plan.resource_kinds import holds
from refloat.plan.terms import NOTHING, evaluate
from refloat_compiler.frontends.argo.resource import selector
from refloat_compiler.frontends.argo.scope import Scope, as_variables, required

VALUES = {
    "n": "12",
    "word": "a b || true",
    "json": '{"a": [{"b": 1}, {"b": "x"}]}',
    "with-dash": "Yes",
    "empty": "",
}
SCOPE = Scope().extended(
    as_variables({f"inputs.parameters.{name}": value for name, value in VALUES.items()})
)


def expanded(text):
    """Expands `P`, which the tables use as short for `inputs.parameters`."""
    return text.replace("P.", "inputs.parameters.").replace("P[", "inputs.parameters[")


@pytest.mark.parametrize(
    ("source", "value"),
    [
        ("asInt(P.n) * 2 + 1", "25"),
        ("asFloat(P.n) / 8", "1.5"),
        ("-2 ** 2 + 7 % 4", "-1"),
        ("P['with-dash'] == 'Yes' ? 'on' : 'off'", "on"),
        ("P.n in ['11', '12'] && not (1 > 2)", "true"),
        ("3 not in [1, 2]", "true"),
        ("jsonpath(P.json, '$.a[1].b')", "x"),
        ("toJson(jsonpath(P.json, '$.a[*].b'))", '[1,"x"]'),
        ("sprig.fromJson(P.json).a[0]", '{"b":1}'),
        ("sprig.replace(' ', '_', sprig.upper(sprig.trunc(3, P.word)))", "A_B"),
        ("sprig.default('none', P.empty)", "none"),
        ("sprig.add(P.n, 1)", "13"),
        ("fromBase64(sprig.b64enc(P.n)) + string(3)", "123"),
        ("len(split(P.word, ' '))", "4"),
        ("P.word[2:3]", "b"),
        ("P.word matches '^a.b' and P.word startsWith 'a'", "true"),
        ("nil ?? 'fallback'", "fallback"),
        ("fromJSON(P.json).z.y ?? 'fallback'", "fallback"),
        ("P.nope ?? 'fallback'", "fallback"),
        ("toJson(filter([1, 3, 5], {# > 1}))", "[3,5]"),
        ("1..3 | map(# * asInt(P.n)) | toJson()", "[12,24,36]"),
        ("map(fromJSON(P.json).a, {{c: .b} })[1]", '{"c":"x"}'),
        ("map([1], {c: #})", '[{"c":1}]'),
        ("[all([1, 2], # > 1), any([1, 2], # > 1), none([1], # > 1)]", "[false,true,true]"),
        ("""jsonpath(P.json, '$.a[?(@.b == "x")].b')""", '["x"]'),
        ("P.word not contains 'z'", "true"),
        ("sprig.max(P.n, '9') + sprig.add(1, 2, 3) + sprig.mulf('0.5', 3)", "19.5"),
        ("sprig.round('2.345', 1) + sprig.floor('1.5')", "3.3"),
        ("sprig.printf('%03d-%s', asInt(P.n), sprig.substr(0, 1, P.word))", "012-a"),
        ("sprig.regexReplaceAll('([a-z]) ', P.word, '${1}_')", "a_b_|| true"),
        ("sprig.coalesce(P.empty, sprig.base('a/b.txt'))", "b.txt"),
        ("sprig.date('2006-01-02 15:04', asInt('1941388200'))", "2031-07-09 18:30"),
    ],
)
def test_expr(source, value):
    assert evaluate(SCOPE.text("{{=" + expanded(source) + "}}"), {}) == value


@pytest.mark.parametrize(
    ("source", "value"),
    [
        ("{{P.n}} > 9", True),
        ("{{P.n}} == 12.0 && {{P.with-dash}} == Yes", True),
        ("'{{P.word}}' == 'a b || true'", True),
        ("{{P.word}} == heads", False),
        ("'{{P.empty}}' != '' || !({{P.n}} % 2 == 0)", False),
        ("{{P.with-dash}} =~ '^Y' && run-{{P.n}} == 'run-12'", True),
        ("{{P.n}} in (11, 12)", True),
        ("{{=asInt(P.n) < 3}}", False),
        ("{{P.n}} > 1e-3", True),
    ],
)
def test_when(source, value):
    assert evaluate(SCOPE.condition(expanded(source)), {}) is value


def test_braces_that_are_not_argos_are_left_alone():
    assert SCOPE.text("{{ user }} {{.Values.x}} {{items}}") == "{{ user }} {{.Values.x}} {{items}}"
    assert evaluate(SCOPE.text("{{{inputs.parameters.n}}}"), {}) == "{12}"


@pytest.mark.parametrize(
    ("source", "joiner", "value"),
    [
        ("status.succeeded > 0", "&&", True),
        ("status.succeeded > 0, status.failed > 0", "&&", False),
        ("status.failed > 0,status.phase in (Failed, Done)", "||", True),
        ("status.phase notin (Done)", "&&", False),
        ("status.phase=Done,status.ready == true,status.succeeded=2", "&&", True),
        ("status.conditions.0.type == Ready, status.gone != x", "&&", True),
        ("status.phase, !status.gone", "&&", True),
    ],
)
def test_selectors(source, joiner, value):
    status = {"succeeded": 2, "phase": "Done", "ready": True, "conditions": [{"type": "Ready"}]}
    assert holds(selector(source, joiner), {"status": status}) is value


@pytest.mark.parametrize(
    "source", ["map([1], map([1], #))", "#", "1 +", "sprig.now()", "P.nope", "(" * 500]
)
def test_an_expression_that_cannot_be_read(source):
    with pytest.raises(Invalid):
        SCOPE.expression(expanded(source))


def test_an_operator_that_fails_keeps_its_own_message():
    with pytest.raises(Invalid) as caught:
        evaluate(required(NOTHING, "inputs.parameters.x"), {})
    assert caught.value.message == "there is no value for inputs.parameters.x"
