"""Which front end gets a file, and what a file in no format is told."""

import pytest

from refloat.documents import yaml_tree
from refloat.documents.fields import Place, Problems
from refloat_compiler.compile import compile_source
from refloat_compiler.formats import FORMATS, detect_format


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("tasks: {}", "native"),
        ("taks: {}", "native"),
        ("kind: Job", "native"),
        ("pipelineInfo: {}", "KFP"),
        ("pipeline_spec: {}\n---\nkind: Experiment", "KFP"),
        ("kind: CronWorkflow", "Argo"),
        ("{apiVersion: v1, kind: ConfigMap}\n---\nkind: Workflow", "Argo"),
        ("kind: WorkflowTemplate\n---\nkind: Experiment", "Katib"),
    ],
)
def test_the_first_format_that_recognises_a_file_gets_it(source, name):
    trees, _ = yaml_tree.parse(source)
    assert detect_format([Place(tree, "", tree.line, Problems()) for tree in trees]).name == name


def test_another_kubernetes_object_is_refused_at_its_kind():
    [problem] = compile_source("apiVersion: batch/v1\nkind: Job").problems
    assert (problem.path, problem.line) == ("kind", 2)
    assert problem.message == "a Kubernetes Job is not a pipeline format that Refloat reads"


def test_a_file_that_is_no_pipeline_is_told_of_every_other_format():
    [problem] = compile_source("[a, list]").problems
    assert [each.name for each in FORMATS if each.name not in problem.fix] == ["native"]
