"""Katib Experiments, compiled but not run: algorithms, spaces and refusals."""

import json

import pytest
import yaml

from tests.support.argo import ECHO, workflow
from tests.support.compiling import compile_text
from tests.support.katib import choices, experiment, job

X = "${trialParameters.x}"


@pytest.mark.parametrize(
    ("change", "path", "words"),
    [
        ({"algorithm": {"algorithmName": "pbt"}}, "algorithm", "pbt needs suggestion_trial_dir"),
        ({"nasConfig": {"operations": []}}, "nasConfig", "not supported"),
        *(({"metricsCollectorSpec": {"collector": {"kind": kind}}}, "kind", f"the {kind} collector") for kind in ("Push", "Custom", "PrometheusMetric")),
        ({"algorithm": {"algorithmName": "tpe", "algorithmSettings": [{"name": "gama", "value": "1"}]}}, "value", "Did you mean 'gamma'"),
        ({"maxTrialCount": 0}, "maxTrialCount", "out of range"),
        ({"trial": job("echo")}, "trialParameters[0]", "'x' is not used"),
        ({"trial": job(X, "${trialParameters.y}")}, "command[1]", "has no 'y'"),
        ({"trial": job("a", resources={"limits": {"memory": X}})}, "memory", "4GB"),
        ({"template": {"primaryContainerName": "trainer"}}, "primaryContainerName", "Did you mean 'training'"),
    ],
)  # fmt: skip
def test_an_invalid_experiment_is_refused_at_its_field(change, path, words):
    source = experiment(change.pop("trial", job("echo", X)), choices("x", "1Gi", "4GB"), **change)
    (problem,) = compile_text(json.dumps(source), backend=None).problems
    assert problem.path.endswith(path)
    assert words in f"{problem.message} {problem.fix}"


@pytest.mark.parametrize(
    ("name", "settings", "read"),
    [
        ("tpe", {"gamma": "0.3", "prior_weight": "1", "n_EI_candidates": "9"}, {"gamma": 0.3, "prior_weight": 1, "candidates": 9}),
        ("multivariate-tpe", {"n_startup_trials": "2", "n_ei_candidates": "9"}, {"initial": 2, "candidates": 9}),
        ("cmaes", {"sigma": "2", "restart_strategy": "ipop"}, {"sigma": 1, "restart": "ipop"}),
        ("bayesianoptimization", {"base_estimator": "GP", "acq_func": "gp_hedge", "n_initial_points": "4"}, {"acquisition": "ei", "initial": 4}),
        ("hyperband", {"resource_name": "y", "r_l": "9", "eta": "3"}, {"budget": "y", "max_budget": 9, "eta": 3}),
    ],
)  # fmt: skip
def test_algorithm_settings_and_distributions(name, settings, read):
    listed = [
        {"name": key, "value": value} for key, value in (settings | {"random_state": "7"}).items()
    ]
    x = {
        "name": "x",
        "parameterType": "double",
        "feasibleSpace": {"min": "1e-4", "max": "1", "distribution": "logNormal"},
    }
    y = {"name": "y", "parameterType": "int", "feasibleSpace": {"min": "1", "max": "9"}}
    source = experiment(
        job(X, "${trialParameters.y}"),
        x,
        y,
        algorithm={"algorithmName": name, "algorithmSettings": listed},
    )
    study = compile_text(json.dumps(source)).plan.graphs["main"].nodes["trial"].body.study
    assert (study.settings, study.seed) == (read, 7)
    assert (study.space["x"].log, study.space["x"].normal, study.space["y"].size) == (True, True, 9)


def study_of(source):
    compiled = compile_text(json.dumps(source))
    assert not compiled.problems
    return compiled.plan.graphs["main"].nodes["trial"].body.study


def test_fields_that_an_sdk_writes_out_empty():
    x = {"name": "x", "parameterType": "int", "feasibleSpace": {"min": "1", "max": "3", "list": []}}
    y = choices("y", "a")
    y["feasibleSpace"] |= {"min": "", "max": None}
    study = study_of(experiment(job(X, "${trialParameters.y}"), x, y, earlyStopping={}))
    assert (study.space["x"].size, study.space["y"].size, study.early_stopping) == (3, 1, None)


def test_a_budget_whose_range_is_only_for_show():
    x = {"name": "x", "parameterType": "int", "feasibleSpace": {"min": "20", "max": "20"}}
    settings = [{"name": "resource_name", "value": "x"}, {"name": "r_l", "value": "4"}]
    algorithm = {"algorithmName": "hyperband", "algorithmSettings": settings}
    budget = study_of(experiment(job(X), x, algorithm=algorithm)).space["x"]
    assert (budget.min, budget.max) == (1, 4)


def test_bayesian_optimisation_is_katibs_own_or_refused():
    x = {"name": "x", "parameterType": "double", "feasibleSpace": {"min": "1e-5", "max": "1"}}
    algorithm = {"algorithmName": "bayesianoptimization"}
    assert study_of(experiment(job(X), x, algorithm=algorithm)).space["x"].log
    algorithm["algorithmSettings"] = [{"name": "base_estimator", "value": "RF"}]
    (problem,) = compile_text(json.dumps(experiment(job(X), x, algorithm=algorithm))).problems
    assert "GP" in problem.fix


def test_a_workflow_trial_finds_its_workflow_template_in_the_file():
    shared = yaml.safe_load(workflow("templates:", ECHO))
    shared |= {"kind": "WorkflowTemplate", "metadata": {"name": "shared"}}
    spec = {
        "entrypoint": "echo",
        "workflowTemplateRef": {"name": "shared"},
        "arguments": {"parameters": [{"name": "text", "value": X}]},
    }
    trial = {"apiVersion": shared["apiVersion"], "kind": "Workflow", "spec": spec}
    source = experiment(trial, choices("x", 1), template={"primaryContainerName": "main"})
    compiled = compile_text(yaml.safe_dump_all([shared, source]), backend="process")
    assert not compiled.problems
    assert "KATIB_TRIAL_NAME" in compiled.plan.graphs["main/trial"].nodes["echo"].body.env
