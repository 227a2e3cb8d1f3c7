"""Expressions and conditions give the values that Argo 4.0.10 gives.

The tables hold what the versions of expr, sprig, jsonpath and govaluate in that release returned.
"""

import pytest

from refloat.plan.terms import NOTHING, evaluate
from refloat_compiler.frontends.argo.scope import Scope, as_variables

VALUES = {
    "n": "12",
    "T": "True",
    "t": "true",
    "octal": "010",
    "quoted": "'a'",
    "test": "1 > 2",
    "day": "2024-01-02",
    "word": "héllo",
    "json": '{"z": 1.0, "a": [{"b": 0.00001, "c": "<"}, {"b": 3e7}]}',
    "absent": NOTHING,
}


SCOPE = Scope().extended(as_variables({f"inputs.parameters.{k}": v for k, v in VALUES.items()}))


def expanded(text):
    """Expands `P`, which the tables use as short for `inputs.parameters`."""
    return text.replace("P.", "inputs.parameters.")


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ("[0.00001, 1.0, 1e-6, 1e-7, 1e20, 1e21]", "[0.00001,1,0.000001,1e-7,100000000000000000000,1e+21]"),
        ("jsonpath(P.json, '$.a[0].b')", "0.00001"),
        ("jsonpath(P.json, '$')", r'{"a":[{"b":0.00001,"c":"\u003c"},{"b":30000000}],"z":1}'),
        ("jsonpath(P.json, '$.a[*].c')", r'["\u003c"]'),
        ("jsonpath('[[1,2],[3]]', '$[*][*]')", "[[1,2],[3]]"),
        ("toJson({b: 1.0, a: 2})", '{"a":2,"b":1}'),
        ("toJSON({b: [1], a: []})", '{\n  "a": [],\n  "b": [\n    1\n  ]\n}'),
        ("sprig.toRawJson({b: 1, a: '<'})", '{"a":"<","b":1}'),
        ("string([1, 2])", "[1 2]"),
        ("string({b: 1, a: [1.0, 'x', nil]})", "map[a:[1 x <nil>] b:1]"),
        ("[string(fromJSON(P.json).a[1].b), string(0.00001), string(30000000)]", '["3e+07","1e-05","30000000"]'),
        ("[P.n == 12, P.T == true, fromJSON('1') in [true], 1 == 1.0, 3 > 2 > 1]", "[false,false,false,true,true]"),
        (r"'\x41\u00e9\101'", "AéA"),
        ("[P.word[1:3], sprig.trunc(3, P.word), indexOf(P.word, 'l')]", '["é","hé",3]'),
        ("[upper('ßé'), sprig.title('aBC d_e')]", '["ßÉ","ABC D_e"]'),
        ("[sprig.int(P.octal), sprig.atoi(P.octal), sprig.int(''), sprig.int('1.5')]", "[8,10,0,0]"),
        ("[sprig.addf(0.1, 0.2), sprig.divf(2, 3), sprig.div(-7, 2), -7 % 4]", "[0.3,0.6666666666666667,-3,-3]"),
        ("[round(-2.5), sprig.round(-2.4, 0), sum([0.1, 0.2, 0.3])]", "[-3,-3,0.6000000000000001]"),
        ("sprig.join(',', [1.0, nil, [1, 2]])", "1,[1 2]"),
        ("sprig.sortAlpha([3, 1, 10])", '["1","10","3"]'),
        ("sprig.quote([1], 'a\\n')", r'"[1]" "a\n"'),
        ("[sprig.dir('s3://b/a/x'), sprig.ext('.rc'), sprig.base(''), sprig.get({a: 1}, 'z')]", '["s3:/b/a",".rc",".",""]'),
        ("sprig.regexReplaceAll('(?P<n>a)|x*', 'ab', '${n}$$')", "a$b$"),
        ("sprig.date('2 Jan 06 3:04:05.000PM -07:00', 1941388200)", "9 Jul 31 6:30:00.000PM +00:00"),
    ],
)  # fmt: skip
def test_expressions(source, text):
    assert evaluate(SCOPE.text("{{=" + expanded(source) + " }}"), {}) == text


@pytest.mark.parametrize(
    ("source", "holds"),
    [
        ("True == true", False),
        ("{{P.T}} == true", False),
        ("{{P.T}} == True && {{P.t}} == true", True),
        ("'{{P.t}}' == true || {{P.n}} == '12' || 1 == true", False),
        ("{{P.n}} in ('12', '13')", False),
        ("{{P.quoted}} == a", True),
        ("{{P.test}}", False),
        ("{{P.n}} + a == '12a'", True),
        ("{{P.day}} == 2021", True),
        ("'{{P.day}}' == '2024-01-02 00:00'", True),
        ("-2 ** 2 == 4 && 2 ** 3 ** 2 == 64 && 0x10 == 16", True),
        (r"'a1' =~ '^a\d'", False),
        ("[a b] == 'a b' ? a == a : false", True),
    ],
)
def test_conditions(source, holds):
    assert evaluate(SCOPE.condition(expanded(source)), {}) is holds


def test_a_condition_needs_only_the_values_that_decide_it():
    assert evaluate(SCOPE.condition(expanded("{{P.t}} || {{P.absent}} == 1")), {}) is True
