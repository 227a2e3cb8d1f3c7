"""`Run.node` keeps an index, which must never show."""

import pytest

from refloat import Node, Run


def run_of(*ids):
    return Run(run_id="r", nodes=[Node(id=each) for each in ids])


def test_a_node_is_found_after_the_nodes_have_changed():
    run = run_of("a", "b")
    assert run.node("b") is run.nodes[1]
    run.nodes = run_of("b", "c").nodes
    assert [run.node("b"), run.node("c")] == run.nodes
    with pytest.raises(KeyError):
        run.node("a")


def test_looking_up_a_node_does_not_change_the_run():
    used, fresh = run_of("a"), run_of("a")
    used.node("a")
    assert used == fresh
    assert dict(used) == dict(fresh)
    assert used.model_dump_json() == fresh.model_dump_json()
