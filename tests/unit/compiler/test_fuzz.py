"""Fuzz tests: no input crashes a parser or a front end.

A parser returns a value or raises Invalid. A front end gives a plan or problems.
"""

import copy
import json
from contextlib import suppress

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from refloat.client.loading import load
from refloat.common.durations import parse_duration
from refloat.common.problems import Invalid
from refloat.common.quantities import check_quantity
from refloat.documents import yaml_tree
from refloat.documents.fields import Place, Problems
from refloat.plan import resource_kinds
from refloat.plan.terms import evaluate
from refloat.protocol import internal
from refloat_compiler.compile import compile_source
from refloat_compiler.frontends.argo.order import Order, parse_depends
from refloat_compiler.frontends.argo.resource import selector
from refloat_compiler.frontends.argo.scope import Scope, as_variables
from refloat_compiler.frontends.katib.gjson import translate
from refloat_compiler.frontends.native import scope
from tests.support.cli import REPOSITORY
from tests.support.examples import examples

ARGO = Scope().extended(as_variables({"item": "1", "inputs.parameters.a": '{"b": [1]}'}))
NATIVE = scope.Scope({"params": {"a": None}, "tasks": {}}, {"a": [1]})
TASK = Place(yaml_tree.Mapping(1), "", 1, Problems())
RESOURCE = {"status": {"a": [{"b": 1}], "b": "x"}}
SIGNS = (
    """( ) [ ] , . ' " ! - + * / % < > == != && || ? : 1 0.5 1e999 99999999999999999999 a b \\"""
)
PARSERS = {
    "duration": (parse_duration, "1 . 5 e - + h m s ms d P T W min , 999999999 inf"),
    "quantity": (lambda text: check_quantity("memory", text), "1 . 0 e E - + Gi G B m n k 99 _"),
    "native": (lambda text: evaluate(NATIVE.text(text), {"params": NATIVE.params}), f"${{{{ }}}} {{ }} params .a range has map in {SIGNS}"),
    "native expression": (lambda text: evaluate(NATIVE.text(f"${{{{{text}}}}}"), {"params": NATIVE.params}), f"params .a range( sum( has( .map(a, in {SIGNS}"),
    "argo": (lambda text: evaluate(ARGO.text(text), {}), "{{ }} {{= { } item inputs .parameters .a . ' 1"),
    "expr": (lambda text: evaluate(ARGO.expression(text), {}), f"item inputs.parameters.a asInt( jsonpath( sprig.trunc( max( '$.b[0]' ** ?? in not matches nil {SIGNS}"),
    "when": (lambda text: evaluate(ARGO.condition(text), {}), f"{{{{item}}}} true =~ in {SIGNS}"),
    "depends": (lambda text: evaluate(parse_depends(text, Order(dict.fromkeys("ab", TASK)))[1], {}), f".Failed .AllFailed {SIGNS}"),
    "selector": (lambda text: resource_kinds.holds(selector(text, "&&"), RESOURCE), f"status .a .0 = in notin {SIGNS}"),
    "gjson": (lambda text: resource_kinds.holds(translate(text), RESOURCE), f'status.a #( )# | [@this] b=="x" b%"*" # é {SIGNS}'),
}  # fmt: skip


@pytest.mark.parametrize("name", PARSERS)
@examples(600)
@given(st.data())
def test_a_parser(name, data):
    parse, words = PARSERS[name]
    text = data.draw(
        st.lists(st.sampled_from([*words.split(), " "]), max_size=12).map("".join)
        | st.text(max_size=20)
    )
    with suppress(Invalid):
        json.dumps(parse(text), default=str)


def places(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from places(item, (*path, key))


def at(value, path):
    for key in path:
        value = value[key]
    return value


@pytest.fixture(
    scope="module",
    params=[
        "tests/fixtures/sources/native.yaml",
        "tests/fixtures/sources/workflow.yaml",
        "tests/fixtures/sources/experiment.yaml",
        "examples/katib_argo.yaml",
        "examples/kfp_training.py",
        pytest.param("tests/fixtures/flyte/graphs.py:branches", marks=pytest.mark.slow),
    ],
)
def valid_source(request):
    source = load(REPOSITORY / request.param).source
    assert compile_source(source, backend="kubernetes").problems == []
    return next(yaml.safe_load_all(source))


ODD = [
    None,
    "",
    "x",
    -1,
    0,
    1.5,
    1e300,
    True,
    [],
    {},
    [[]],
    [None],
    {"a": None},
    "{{item}}",
    "${{ item }}",
    "../x",
    "a\0b",
    "é" * 300,
]


@examples(250)
@given(data=st.data())
def test_a_front_end(valid_source, data):
    source = copy.deepcopy(valid_source)
    for _ in range(data.draw(st.integers(1, 2))):
        paths = st.sampled_from([path for path in places(source) if path])
        *parent, key = data.draw(paths)
        change = data.draw(st.sampled_from(["remove", "odd", "odd", "move"]))
        if change == "remove":
            del at(source, parent)[key]
        else:
            at(source, parent)[key] = copy.deepcopy(
                data.draw(st.sampled_from(ODD)) if change == "odd" else at(source, data.draw(paths))
            )
    compiled = compile_source(
        yaml.dump(source, Dumper=yaml.CSafeDumper),
        backend=data.draw(st.sampled_from(["process", "kubernetes"])),
    )
    assert bool(compiled.problems) != bool(compiled.plan)
    reply = internal.Compilation(run_id="r", plan=compiled.plan, problems=compiled.problems)
    assert internal.parse(json.loads(reply.model_dump_json())).problems == compiled.problems
