"""The CEL interpreter gives what CEL's specification says, within a budget."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from refloat.common.problems import Invalid
from refloat.expressions import cel
from refloat.expressions.budget import Budget, OverBudget
from tests.support.examples import examples

VARIABLES = {"i": 7, "l": [1, 2, 3], "m": {"b": 2, "a": 1}, "n": None, "big": 10**25}
TIME = "timestamp('2024-03-02T03:04:05.5+02:00')"

VALUES = [
    ("1 + 2 * 3 - 4 / 2", 5),
    ("[-7 / 2, -7 % 2, 7 / -2, 7 % -2]", [-3, -1, -3, 1]),
    ("[-9223372036854775808, 0x1F, 010, 1e3, .5, 2u * 3u]", [-(2**63), 31, 10, 1000.0, 0.5, 6]),
    ("[1 == 1.0, 1u == 1, 1 == true, null == 0, 'a' == 1]", [True, True, False, False, False]),
    ("[[1] == [1.0], [1] == [true], {'a': 1} == {'a': 1.0}]", [True, False, True]),
    ("[1 < 1.5, 'a' < 'b', false < true, big > 1]", [True] * 4),
    ("[1.0 in l, true in l, 'a' in m, 'a' in l]", [True, False, True, False]),
    ("[1 < 2 == true, !!true, --1]", [True, True, 1]),
    ("false ? 1 : i > 9 ? 2 : 3", 3),
    ("[m.zz || true, m.zz && false, false && 1]", [True, False, False]),
    ("[has(m.a), has(m.zz), l[1u], {1: 'a', true: 'b'}[1]]", [True, False, 2, "a"]),
    ("[size('é'), size(b'é'), l.size(), size(m)]", [1, 2, 3, 2]),
    (r"""['\x41\u00e9\101\n\?', r'\n', "'"]""", ["AéA\n?", "\\n", "'"]),
    ('"""a"b""" // a comment', 'a"b'),
    ("[[1, 2,], {'a': 1, 'a': 2,}]", [[1, 2], {"a": 2}]),
    ("[int(-1.9), int('+12'), uint(1), double('1e3'), bool('True')]", [-1, 12, 1, 1000.0, True]),
    (
        "[1.0, 1e21, 1e-7, big, b'a'].map(x, string(x))",
        ["1", "1" + "0" * 21, "0.0000001", str(10**25), "a"],
    ),
    ("[type(l) == list, type(1) == double, type(n) == null_type]", [True, False, True]),
    ("['abc'.contains('b'), 'abc'.endsWith('b'), 'a\\nb'.matches('^b')]", [True, False, False]),
    ("[l.map(x, x > 1, x * 2), l.filter(x, x != 2), m.map(k, k)]", [[4, 6], [1, 3], ["a", "b"]]),
    ("[l.exists_one(x, x > 1), l.exists_one(x, x > 2), [].all(x, false)]", [False, True, True]),
    ("l.map(i, l.map(i, i)[0] + i) + [i]", [2, 3, 4, 7]),
    ("[range(1, 7, 2), max(1, 2.5), l.min(), sum([[1], [2]], [])]", [[1, 3, 5], 2.5, 1, [1, 2]]),
    (
        "['90s', '+1h', '-10ms', '1.5s', '0'].map(d, string(duration(d)))",
        ["1m30s", "1h0m0s", "-10ms", "1.5s", "0s"],
    ),
    (f"string({TIME} + duration('1h'))", "2024-03-02T04:04:05.500+02:00"),
    (
        f"[{TIME}].map(t, [t.getMonth(), t.getDate(), t.getDayOfWeek(), t.getDayOfYear()])",
        [[2, 2, 6, 61]],
    ),
    (f"({TIME} - timestamp('2024-03-01T00:00:00Z')).getHours()", 25),
]


@pytest.mark.parametrize(("source", "value"), VALUES)
def test_a_value(source, value):
    assert repr(cel.evaluate(source, VARIABLES)) == repr(value)


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ("1 + 1.5", "+ is not defined for int and double Convert one of them, with double()"),
        ("-true", "not defined for bool"),
        ("1u - 2u", "overflows"),
        ("1.0 / 0.0", "not a finite number"),
        ("1 ? 2 : 3", "needs true or false"),
        ("l.filter(x, x)", "needs true or false"),
        ("n.x", "a null_type has no 'x'"),
        ("int('1.5')", "not an integer"),
        ("{1: 2}", "not text"),
        ("duration('1h')", "Convert it with string()"),
        ("timestamp('2024-01-02')", "not a timestamp"),
        ("'a'.matches('(')", "'(' is not a regular expression"),
        ("[1]" + f".map(a, {'[' * 29}a{']' * 29})" * 50 + ".all(v, v == v)", "nested too deeply"),
        ("range(1000001)", "at most 1,000,000"),
        ("size(1, 2)", "size() is not defined for int and int"),
        ("zz", "'zz' is not defined"),
        ("(1 + 2", ") is missing, at character 7"),
        ("1 2", "'2' is not expected, at character 3"),
        ("has(m['a'])", "has() takes a field"),
        (r"'\d'", r"\d is not an escape"),
        ("9223372036854775808", "does not fit"),
        ("(" * 500 + "1" + ")" * 500, "nested more than 32"),
    ],
)
def test_an_error_says_what_is_wrong(source, text):
    with pytest.raises(Invalid) as raised:
        cel.evaluate(source, VARIABLES)
    assert not isinstance(raised.value, cel.Missing)
    assert text in f"{raised.value.message} {raised.value.fix}"


@pytest.mark.parametrize("source", ["m.zz", "l[3]", "l[-1]", "has(m.zz.y)", "m.zz || false"])
def test_a_missing_key_or_item_is_told_apart(source):
    with pytest.raises(cel.Missing):
        cel.evaluate(source, VARIABLES)


def test_a_long_chain_needs_no_deep_stack():
    assert cel.evaluate("+".join(["1"] * 5000), {}) == 5000


def cost(source, **variables):
    with Budget(10**7) as budget:
        cel.evaluate(source, variables)
    return 10**7 - budget.remaining


def test_indexing_costs_the_same_in_a_large_list():
    assert cost("l[5].a", l=[{"a": 1}] * 10) == cost("l[5].a", l=[{"a": 1}] * 100_000)


def test_map_and_filter_work_on_100_000_items():
    source = "range(100000).map(i, {'n': i * 2}).filter(x, x.n % 3 == 0).map(x, x.n)"
    assert cel.evaluate(source, {}) == list(range(0, 200_000, 6))


BOMBS = {
    "nested loops": "range(1000).all(a, range(1000).all(b, range(1000).all(c, true)))",
    "text that doubles": "['abcdefgh']" + ".map(s, s + s)" * 60,
    "a list that doubles": "[[1]]" + ".map(l, l + l)" * 60,
    "a shared result": "[1]" + ".map(x, [x, x])" * 50,
    "a shared comparison": "[1]" + ".map(x, [x, x])" * 50 + ".all(x, x == x)",
    "a shared maximum": "size(max([[1]" + ".map(x, [x, x])" * 50 + "] + [[]]))",
    "ignored errors": "range(9999).exists(a, range(9999).exists(b, {}.x)) || true",
    "searches": "[range(99999)].all(l, l.all(x, x in l))",
    "patterns": "range(99999).all(i, !'a'.matches('(b{30}){30}' + string(i)))",
}


@pytest.mark.parametrize("source", BOMBS.values(), ids=BOMBS)
def test_a_bomb_runs_out_of_operations(source):
    with Budget(200_000), pytest.raises(OverBudget, match="operations to evaluate"):
        cel.evaluate(source, {})


PIECES = [
    *"i l m n big x 0 1 -2.5 1u 'a' b'a' true null [ ] ( ) { } , : ? . + - * / % ! == < in && ||".split(),  # noqa: SIM905
    *(f"{name}(" for name in cel.FUNCTIONS),
    ".map(x,", ".all(x,", "has(", TIME, "duration('2000000h')",
]  # fmt: skip


@examples(1000)
@given(st.lists(st.sampled_from(PIECES), max_size=8).map(" ".join) | st.text(max_size=12))
def test_any_text_gives_a_value_or_a_message(source):
    for text in (source, f"{source})"):
        try:
            cel.evaluate(text, VARIABLES)
        except Invalid as error:
            assert error.message
