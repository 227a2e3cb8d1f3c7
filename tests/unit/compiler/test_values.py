"""Numbers keep their value or are refused, and CEL gives what its specification says."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from refloat.common.problems import Invalid
from refloat.common.values import artifact, from_text
from refloat.expressions import cel
from refloat.plan.resource_kinds import holds
from tests.support.compiling import compile_text, launch_of

LONG = 10**20 - 1


def loop(items, word):
    return f'tasks: {{t: {{for_each: {items}, command: [x, "{word}"]}}}}'


def param(declared, word="${{ params.p }}"):
    return f'params: {{p: {declared}}}\ntasks: {{t: {{command: [x, "{word}"]}}}}'


def search(dimension, word):
    study = f"{{space: {{v: {dimension}}}, minimize: loss, trials: 2}}"
    return f'tasks: {{t: {{search: {study}, command: [x, "{word}"]}}}}'


def group(value, word):
    return f'tasks: {{g: {{params: {{v: {value}}}, tasks: {{t: {{command: [x, "{word}"]}}}}}}}}'


NESTED = """
    params: {rows: [{torch: 0.10, lr: 0.5}]}
    tasks:
      g:
        for_each: ${{ params.rows }}
        params: {row: "${{ item }}"}
        tasks: {t: {for_each: [1], command: [x, "v${{ item }}", "v${{ params.row.KEY }}"]}}
    """


@pytest.mark.parametrize(
    ("source", "given", "written"),
    [
        (loop("[3.9, 3.10]", "python${{ item }}"), None, "3.10"),
        (loop("[{k8s: 1.30}]", "${{ item.k8s }}"), None, "1.30"),
        (loop("[1234e56]", "${{ item }}"), None, "1234e56"),
        (loop("[0.9, 0.10]", "torchvision==${{ item }}"), None, "0.10"),
        (loop("[0.10]", "${{ 'v' + string(item) }}"), None, "0.10"),
        (loop("[1e3]", "trainer:${{ item }}"), None, "1e3"),
        (loop("[1_000]", "${{ item }}.csv"), None, "1_000"),
        (param("3.10"), None, "3.10"),
        (param("3.9"), "3.10", "3.10"),
        (param("1"), "010", "010"),
        (param("[1]"), "[3.9, 3.10]", "3.10"),
        (param("{type: json}"), "3.10", "3.10"),
        (param("0.9", "v${{ params.p }}"), "0.10", "0.10"),
        (search("[3.9, 3.10]", "${{ item.v }}"), None, "3.10"),
        (search("[0.9, 0.10]", "v${{ item.v }}"), None, "0.10"),
        (group("3.10", "${{ params.v }}"), None, "3.10"),
        (NESTED.replace("KEY", "torch"), None, "0.10"),
        (
            "tasks: {t: {resource: {apiVersion: v1, kind: Pod, spec: {tag: 1.10}}}}",
            None,
            "1.10",
        ),
    ],
)
def test_a_number_that_may_be_text_is_refused(source, given, written):
    [problem] = compile_text(source, given and {"p": given}, backend=None).problems
    assert f"{written} is ambiguous" in problem.message
    assert "quotes" in problem.fix or "type: str" in problem.fix


@pytest.mark.parametrize(
    "source",
    [
        loop("[0.10, 0.25, 1.00, 1e3, 1_000]", "--lr=${{ item }}"),
        loop("[1e-3, 1.0e-5, 0.00001, 1.0, '3.10', 010, 0x10]", "run-${{ item }}"),
        search("{min: 0.10, max: 1.50}", "run-${{ item.v }}"),
        NESTED.replace("KEY", "lr"),
    ],
)
def test_everyday_numbers_are_accepted(source):
    assert compile_text(source).problems == []


@pytest.mark.parametrize(
    ("declared", "given", "word"),
    [
        ("{type: float, default: 1.50}", None, "v1.5"),
        ("{type: int}", "010", "v10"),
        ("{type: str, default: 3.9}", "3.10", "v3.10"),
        ("3.10", "3.11", "v3.11"),
        ("010", None, "v010"),
        ("0x10", None, "v0x10"),
        (LONG, None, f"v{LONG}"),
    ],
)
def test_a_declared_type_or_a_plain_spelling_leaves_no_doubt(declared, given, word):
    compiled = compile_text(param(declared, "v${{ [params.p][0] }}"), {"p": given})
    assert launch_of(compiled).command == ["x", word]


def test_a_large_int_is_read_exactly():
    assert from_text("1e23", "int") == 10**23


@pytest.mark.parametrize(
    ("source", "value"),
    [
        ("[long, -1]", [LONG, -1]),
        ("'n' + string(long)", f"n{LONG}"),
        ("sum([long, 1]) == max(long, 1)", False),
        ("sum([9223372036854775807, 9223372036854775807, 9223372036854775807])", 3 * (2**63 - 1)),
        ("[sum(some), min(some), max(some), sum([null])]", [3, 1, 2, 0]),
        ("{'b': 1, 'd': 1, 'a': 1, 'c': 1, 'e': 0}.filter(k, k != 'e').map(k, k)", [*"abcd"]),
        ("string(true) + string(bool('false'))", "truefalse"),
        ("[{}, {'a': ').all(x,'}].exists(m, m.a == ').all(x,' // )\n)", True),
        ("[{}.a || true, {}.a && false, true ? 1 : {}.a]", [True, False, 1]),
    ],
)
def test_cel(source, value):
    assert cel.evaluate(source, {"long": LONG, "some": [1, None, 2]}) == value


@pytest.mark.parametrize(
    ("source", "expected_text"),
    [
        ("long + 1", "64 bits"),
        ("9223372036854775807 + 1", "overflow"),
        ("min([null])", "no value"),
        ("[{}, {'a': 1}].exists(m, m.a == 2)", "no key 'a'"),
        ("[{}, {'a': 1}].exists(m, m.a == 1) && 1 / 0 == 1", "zero"),
    ],
)
def test_what_cel_cannot_compute_is_an_error(source, expected_text):
    with pytest.raises(Invalid) as raised:
        cel.evaluate(source, {"long": LONG})
    assert expected_text in f"{raised.value.message} {raised.value.fix}"


MACROS = st.sampled_from(["exists", "all"])


@given(MACROS, MACROS, st.lists(st.lists(st.sampled_from([True, False, None]), max_size=3)))
def test_a_deciding_element_wins_over_errors(outer, inner, rows):
    def expected(macro, values):
        """None stands for an error."""
        deciding = macro == "exists"
        return deciding if deciding in values else None if None in values else not deciding

    status = {"rows": [[{} if ok is None else {"ok": ok} for ok in row] for row in rows]}
    condition = f"status.rows.{outer}(row, row.{inner}(c, c.ok))"
    answer = expected(outer, [expected(inner, row) for row in rows])
    assert holds(condition, {"status": status}) is (answer is True)
    assert holds(f"!{condition}", {"status": status}) is (answer is False)


PUBLISHED = """
    tasks:
      make: {command: [x], outputs: {report.html: path}}
      t: {command: [x, "${{ tasks.make.outputs['report.html'] }}"]}
    outputs: {report.html: "${{ tasks.make.outputs['report.html'] }}"}
    """


def test_an_output_may_have_an_extension():
    compiled = compile_text(PUBLISHED)
    made = {"make": {"outputs": {"report.html": artifact("key/report.html", {})}}}
    assert compiled.plan.graphs["main"].nodes["t"].after == ["make"]
    assert launch_of(compiled, tasks=made).command == ["x", "/refloat/inputs/key/report.html"]
    [problem] = compile_text(PUBLISHED.replace("['report.html']", ".report.html", 1)).problems
    assert problem.fix == "Write tasks.make.outputs['report.html']."
    assert compile_text("tasks: {t: {command: [x], outputs: {..: path}}}").problems


async def test_an_output_with_an_extension_is_delivered_and_downloaded(refloat):
    make = {"script": 'echo page > "$REFLOAT_OUTPUTS/a.html"', "outputs": {"a.html": "path"}}
    read = {
        "env": {"PAGE": "${{ tasks.make.outputs['a.html'] }}"},
        "script": 'echo "${PAGE##*.} $(cat "$PAGE")" > "$REFLOAT_OUTPUTS/b.txt"',
        "outputs": {"b.txt": "str"},
    }
    run = await refloat.run({"tasks": {"make": make, "read": read}})
    assert run.node("read").outputs == {"b.txt": "html page"}
    saved = await refloat.client.download(run.run_id, "make", "a.html", refloat.folder / "saved")
    assert saved.read_text() == "page\n"


def test_bombs_are_reported_once_and_leave_the_cheap_expressions_working():
    bomb = "${{ range(1000).all(a, range(1000).all(b, range(1000).all(c, true))) }}"
    tasks = {f"t{number}": {"command": ["t", bomb]} for number in range(200)}
    tasks["last"] = {"command": ["t", "${{ 1 / 0 }}"], "retry": "${{ 1 + 1 }}"}
    problems = compile_text(json.dumps({"tasks": tasks})).problems
    assert [each.path.split(".")[1] for each in problems] == ["t0", "last"]
    assert "5,000,000 operations" in problems[0].message


def test_costly_expressions_that_are_valid_do_not_spoil_later_ones():
    tasks = {f"t{n}": {"for_each": "${{ range(1000000) }}", "command": ["t"]} for n in range(4)}
    tasks["last"] = {"command": ["t"], "retry": "${{ size(range(2000)) / 1000 }}"}
    compiled = compile_text(json.dumps({"tasks": tasks}))
    assert compiled.problems == []
    assert compiled.plan.graphs["main"].nodes["last"].retry.limit == 2
