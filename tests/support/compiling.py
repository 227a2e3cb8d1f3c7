import textwrap

from refloat.plan.terms import evaluate_all
from refloat.protocol.internal import AttemptRequest
from refloat_compiler.compile import compile_source
from refloat_executor.render import render


def compile_text(source, params=None, **options):
    return compile_source(textwrap.dedent(source).lstrip("\n"), params, **options)


def node_of(source, params=None, name="t"):
    compiled = compile_text(source, params)
    assert not compiled.problems
    return compiled.plan.graphs["main"].nodes[name]


def request_for(compiled, name="t", tasks=None):
    assert not compiled.problems, compiled.problems
    node = compiled.plan.graphs["main"].nodes[name]
    scope = {"params": compiled.params, "run": {"id": "r"}, "tasks": tasks or {}}
    inputs = evaluate_all(node.inputs, scope)
    return AttemptRequest(
        run_id="r", run_uid="u", node_id=name, attempt=1, body=node.body, inputs=inputs
    )


def launch_of(compiled, name="t", tasks=None):
    return render(request_for(compiled, name, tasks), "/refloat", lambda uri: uri)
