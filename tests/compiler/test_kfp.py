"""IR from the real SDK, compiled but not run."""

import pytest
import yaml

from refloat_compiler.compile import compile_source
from tests.support.compiling import launch_of
from tests.support.kfp import compiled


def test_retry_and_resources():
    result = compile_source(compiled("flat:sized"))
    policy = result.plan.graphs["main"].nodes["with-default"].retry
    assert (policy.limit, policy.backoff, policy.factor, policy.max_backoff) == (3, 120, 1.5, 3600)
    needs = launch_of(result, "with-default").requirements
    assert (needs.requests, needs.limits) == (
        {"cpu": "500m"},
        {"memory": "1Gi", "nvidia.com/gpu": "1"},
    )


@pytest.mark.parametrize(
    ("params", "path", "said"),
    [
        ({"limit": "4GB"}, "resourceMemoryLimit", "4Gi"),
        ({"limt": "4G"}, "params.limt", "Did you mean 'limit'?"),
        ({"limit": 4}, "params.limit", "not text"),
    ],
)
def test_bad_parameters(params, path, said):
    [problem] = compile_source(compiled("flat:sized"), params).problems
    assert problem.path.endswith(path)
    assert said in f"{problem.message} {problem.fix}"


def test_json_and_yaml_give_the_same_parameters():
    as_yaml, as_json = (
        compile_source(compiled("flat:values", suffix)) for suffix in (".yaml", ".json")
    )
    assert repr(sorted(as_yaml.params.items())) == repr(sorted(as_json.params.items()))
    assert repr(as_yaml.params) == repr({"on": False, "real": 1.0, "text": "1e-3", "whole": 3})


def edited(change):
    spec = yaml.safe_load(compiled("flat:values"))
    change(spec["root"]["dag"]["tasks"]["by-path"])
    return compile_source(yaml.safe_dump(spec))


def test_a_producer_is_a_dependency_even_if_it_is_not_listed():
    result = edited(lambda task: task.pop("dependentTasks"))
    assert result.plan.graphs["main"].nodes["by-path"].after == ["returned"]


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"retryPolcy": {"maxRetryCount": 1}}, "Did you mean 'retryPolicy'?"),
        ({"dependentTasks": ["by-path"]}, "cycle"),
        ({"dependentTasks": ["retuned"]}, "Did you mean 'returned'?"),
        ({"componentRef": {"name": "comp-by-pth"}}, "Did you mean 'comp-by-path'?"),
        ({"inputs": {}}, "'source' has no value"),
    ],
)
def test_a_damaged_task_is_refused_by_name(fields, said):
    [problem] = edited(lambda task: task.update(fields)).problems
    assert problem.path.startswith("root.dag.tasks.by-path")
    assert said in f"{problem.message} {problem.fix}"
