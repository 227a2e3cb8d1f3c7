"""Pipelines from the real KFP SDK, compiled but not run: settings, notes and refusals."""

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
    ("params", "path", "phrase"),
    [
        ({"limit": "4GB"}, "resourceMemoryLimit", "4Gi"),
        ({"limt": "4G"}, "params.limt", "Did you mean 'limit'?"),
        ({"limit": 4}, "params.limit", "not text"),
    ],
)
def test_bad_parameters(params, path, phrase):
    [problem] = compile_source(compiled("flat:sized"), params).problems
    assert problem.path.endswith(path)
    assert phrase in f"{problem.message} {problem.fix}"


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
    ("fields", "phrase"),
    [
        ({"retryPolcy": {"maxRetryCount": 1}}, "Did you mean 'retryPolicy'?"),
        ({"dependentTasks": ["by-path"]}, "cycle"),
        ({"dependentTasks": ["retuned"]}, "Did you mean 'returned'?"),
        ({"componentRef": {"name": "comp-by-pth"}}, "Did you mean 'comp-by-path'?"),
        ({"inputs": {}}, "'source' has no value"),
    ],
)
def test_a_damaged_task_is_refused_by_name(fields, phrase):
    [problem] = edited(lambda task: task.update(fields)).problems
    assert problem.path.startswith("root.dag.tasks.by-path")
    assert phrase in f"{problem.message} {problem.fix}"


@pytest.mark.parametrize(
    ("name", "path", "phrase"),
    [
        ("branches:mistyped", "triggerPolicy.condition", "same type"),
        ("containers:entry_point", "container", "entry point"),
        ("containers:on_vertex", "constant", "Vertex AI"),
        ("pods:deletes_nothing", "deletepvc", "needs a cluster"),
        ("pods:lists_imports", "importer", ".artifacts"),
        ("pods:optional_settings", "configMapAsEnv", "--backend kubernetes"),
        ("markers:argo", "componentInputParameter", "{{workflow.namespace}}"),
        ("markers:out_of_reach", "env[0].value", "'echo-said' is not in this task's reach"),
        ("markers:keyed", "cacheKey", "the value of 'name'"),
        ("markers:selected", "nodeSelector.labels.disk", "the value of 'name'"),
        ("failures:guarded", "params.script", "required"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(name, path, phrase):
    [problem] = compile_source(compiled(name)).problems
    assert problem.path.endswith(path)
    assert phrase in f"{problem.message} {problem.fix}"


def test_a_process_is_refused_each_setting_that_needs_a_pod():
    problems = compile_source(compiled("pods:mounted")).problems
    assert [problem.path.rpartition(".")[2] for problem in problems] == [
        "configMapAsEnv", "configMapAsVolume", "emptyDirMounts", "fieldPathAsEnv",
        "initContainers", "secretAsVolume",
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("old", "new", "phrase"),
    [
        ("schemaVersion: 2.1.0", "schemaVersion: 2.2.0", "schema versions"),
        ("      container:", "      resolver:", "Vertex AI"),
        ("  kubernetes:", "  google_cloud:", "'google_cloud' cannot be honoured"),
        ("- sh\n", "- '{{$.workspace_path}}'\n", "the pipeline has none"),
        ("nodeSelector:", "nodeChooser:", "unknown field 'nodeChooser'"),
    ],
)
def test_what_the_sdk_does_not_write_is_refused_by_name(old, new, phrase):
    [problem] = compile_source(compiled("pods:selected").replace(old, new, 1)).problems
    assert phrase in f"{problem.message} {problem.fix}"


@pytest.mark.parametrize(
    ("source", "phrase"),
    [
        ("pipelineSpec: {schemaVersion: 2.0.0, root: {}}\nruntimeConfig: {}", "again with kfp 2"),
        ("{schemaVersion: 2.0.0, root: {old: 1}}", "kfp 1.8"),
        ("{name: Add, inputs: [], implementation: {container: {}}}", "load_component_from_file"),
    ],
)
def test_a_file_of_kfp_1_has_one_problem(source, phrase):
    [problem] = compile_source(source).problems
    assert phrase in f"{problem.message} {problem.fix}"


def test_a_vertex_job_is_told_where_its_values_go():
    job = {"pipelineSpec": yaml.safe_load(compiled("served:says")), "runtimeConfig": {}}
    [problem] = compile_source(yaml.safe_dump(job)).problems
    assert (problem.path, "with -p" in problem.fix) == ("runtimeConfig", True)


def test_a_pipeline_needs_no_name():
    source = compiled("served:says").replace("  name: says", "  name: ''")
    assert compile_source(source).plan.name == "pipeline"


def test_what_is_met_in_another_way_is_noted():
    notes = compile_source(compiled("containers:met_otherwise")).plan.notes
    phrase = " ".join(note.message for note in notes)
    assert [word for word in ("REFLOAT_STORE", "set_debug_pause") if word not in phrase] == []


def test_a_parameter_keeps_to_its_literals():
    spec = yaml.safe_load(compiled("branches:choose"))
    spec["root"]["inputDefinitions"]["parameters"]["n"]["literals"] = [1.0, 2.0]
    assert compile_source(yaml.safe_dump(spec), {"n": "2"}).params == {"n": 2}
    [problem] = compile_source(yaml.safe_dump(spec), {"n": 3}).problems
    assert "not allowed" in problem.message


def test_the_old_resource_fields_serve_alone():
    spec = yaml.safe_load(compiled("flat:sized"))
    spec["deploymentSpec"]["executors"]["exec-with-default"]["container"]["resources"] = {
        "cpuLimit": 0.5,
        "memoryLimit": 1.073741824,
        "accelerator": {"type": "nvidia.com/gpu", "count": "2"},
    }
    needs = launch_of(compile_source(yaml.safe_dump(spec)), "with-default").requirements
    assert needs.limits == {"cpu": "0.5", "memory": "1073741824", "nvidia.com/gpu": "2"}


def test_the_two_documents_may_be_fields_of_one():
    spec, platform = yaml.safe_load_all(compiled("pods:slow"))
    wrapped = yaml.safe_dump({"pipeline_spec": spec, "platform_spec": platform})
    assert compile_source(wrapped).plan.graphs["main"].nodes["shell"].timeout == 1
