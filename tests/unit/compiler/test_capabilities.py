"""The compiler knows back ends only through its table of capabilities."""

import ast
from pathlib import Path
from typing import get_args

import pytest

import refloat_compiler
from refloat.plan.model import BackendName
from refloat_compiler.capabilities import CAPABILITIES

NAMES = get_args(BackendName)


def name_comparisons(source):
    """The lines of `source` that compare, match or look up by a back end's name."""

    def is_name(node):
        match node:
            case ast.Constant(value=value):
                return value in NAMES
            case ast.Name(id="backend") | ast.Attribute(attr="backend"):
                return True
            case ast.Tuple() | ast.List() | ast.Set():
                return any(map(is_name, node.elts))
        return False

    def operands(node):
        match node:
            case ast.Compare():
                return [node.left, *node.comparators]
            case ast.Match(subject=operand) | ast.MatchValue(value=operand):
                return [operand]
            case ast.Dict():
                return node.keys
        return []

    nodes = ast.walk(ast.parse(source))
    return [node.lineno for node in nodes if any(map(is_name, operands(node)))]


def test_every_back_end_has_a_row_and_so_has_a_check_that_names_none():
    assert CAPABILITIES.keys() == {*NAMES, None}


def test_no_module_compares_the_name_of_a_back_end():
    root = Path(refloat_compiler.__file__).parent
    modules = set(root.rglob("*.py")) - {root / "capabilities.py"}
    assert root / "compile.py" in modules
    found = [f"{path}:{line}" for path in modules for line in name_comparisons(path.read_text())]
    assert not found, "Test a field of Capabilities instead."


@pytest.mark.parametrize(
    "source",
    [
        'name == "process"',
        'name not in ("kubernetes", None)',
        "request.backend != OTHER",
        'match name:\n    case "process": pass',
        '{"process": 1}[name]',
    ],
)
def test_each_way_to_compare_a_name_is_found(source):
    assert name_comparisons(source)
