"""The comparison in schemas.py finds each kind of breaking change."""

import pytest

from tests.compatibility.schemas import Comparison


def field(schema, required=True):
    return {"type": "object", "properties": {"a": schema}, "required": ["a"] if required else []}


@pytest.mark.parametrize(
    ("old", "new", "breaks_input", "breaks_output"),
    [
        ({"type": "object"}, field({}, required=False), False, False),
        ({"type": "object"}, field({}), True, False),
        (field({}), {"type": "object"}, True, True),
        (field({}), field({}, required=False), False, True),
        (field({"type": "integer"}), field({"type": "string"}), True, True),
        (field({"type": "integer"}), field({"type": ["integer", "null"]}), False, True),
        ({"enum": ["a"]}, {"enum": ["a", "b"]}, False, False),
        ({"enum": ["a", "b"]}, {"const": "a"}, True, True),
        ({"items": {"type": "string"}}, {"items": {"anyOf": [{"type": "null"}]}}, True, True),
    ],
)
def test_the_comparison_of_schemas(old, new, breaks_input, breaks_output):
    comparison = Comparison(old, new)
    assert bool(comparison.of_input(old, new, "")) == breaks_input
    assert bool(comparison.of_output(old, new, "")) == breaks_output
