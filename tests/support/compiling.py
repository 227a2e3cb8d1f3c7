"""Compiles a pipeline and prepares its tasks in this process, with no bus and no service."""

import textwrap

from refloat.plan.terms import evaluate_all
from refloat.protocol.internal import AttemptRequest
from refloat_compiler.compile import compile_source
from refloat_executor.render import render


def compile_text(source, params=None, **options):
    """Compiles a source that may be indented to fit the test."""
    return compile_source(textwrap.dedent(source).lstrip("\n"), params, **options)


def node_of(source, params=None, name="t"):
    """Compiles a valid source, and returns the `NodeSpec` of one top-level task."""
    compiled = compile_text(source, params)
    assert not compiled.problems
    return compiled.plan.graphs["main"].nodes[name]


def request_for(compiled, name="t", tasks=None):
    """Returns the request that an executor would get for the first attempt of a task.

    `tasks` stands for the results of upstream nodes, as expressions read them.
    """
    assert not compiled.problems, compiled.problems
    node = compiled.plan.graphs["main"].nodes[name]
    scope = {"params": compiled.params, "run": {"id": "r"}, "tasks": tasks or {}}
    inputs = evaluate_all(node.inputs, scope)
    return AttemptRequest(
        run_id="r", run_uid="u", node_id=name, attempt=1, body=node.body, inputs=inputs
    )


def launch_of(compiled, name="t", tasks=None):
    """Returns what an executor would start for a task, with its inputs filled in."""
    return render(request_for(compiled, name, tasks), "/refloat", lambda uri: uri)
