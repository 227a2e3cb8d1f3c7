"""A file that names a namespace gets that namespace's secrets, and no other's."""

import json

import pytest
import yaml

from refloat.config.operator_file import OperatorConfig
from refloat.config.settings import Settings
from refloat_compiler.frontends.common.context import CompileEnvironment
from tests.support.argo import workflow
from tests.support.compiling import compile_text
from tests.support.katib import choices, experiment, job

ENV = [{"name": "KEY", "valueFrom": {"secretKeyRef": {"name": "db", "key": "key"}}}]
SCRIPT = 'echo "loss=${#KEY}"'


def files():
    container = {"image": "busybox", "command": ["sh", "-c", SCRIPT], "env": ENV}
    steps = yaml.safe_load(workflow("templates:", {"name": "main", "container": container}))
    trial = job("sh", "-c", SCRIPT, "${trialParameters.x}", env=ENV)
    for source, node in ((steps, "main"), (experiment(trial, choices("x", 1)), "trial[0]")):
        source["metadata"]["namespace"] = "team"
        yield pytest.param(source, node, id=source["kind"])


@pytest.mark.parametrize(("source", "node"), list(files()))
async def test_a_process_reads_the_secrets_of_the_namespace(refloat, source, node):
    def keep(folder, value):
        (path := Settings().home / "secrets" / folder).mkdir(parents=True)
        (path / "key").write_text(value)

    keep("db", "of another")
    run = await refloat.run(source)
    assert (run.state, "secrets/team/db/key" in run.cause.advice) == ("failed", True), run.problems
    keep("team/db", "the team's own")
    assert await refloat.log(await refloat.run(source), node) == "loss=14\n"


@pytest.mark.parametrize(("source", "node"), list(files()))
def test_pods_run_in_the_namespace_if_the_operator_allows_it(source, node):
    def compiled(*allowed):
        config = OperatorConfig(allowed_namespaces=list(allowed))
        environment = CompileEnvironment(config, answers={("namespace",): "refloat"})
        return compile_text(json.dumps(source), backend="kubernetes", environment=environment)

    (problem,) = compiled().problems
    assert (problem.path, "allow.namespaces" in problem.fix) == ("metadata.namespace", True)
    plan = compiled("team").plan
    assert ('"namespace":"team"' in plan.model_dump_json(), plan.notes) == (True, [])
