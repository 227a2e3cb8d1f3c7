import json

import pytest
import yaml

from refloat.common.problems import Invalid
from refloat.plan.resource_kinds import holds
from refloat_compiler.frontends.katib.gjson import translate
from tests.support.argo import ECHO, workflow
from tests.support.compiling import compile_text
from tests.support.katib import choices, experiment, job, losses

X = "${trialParameters.x}"


async def test_a_job_trial_runs_as_a_process_and_a_value_stays_a_value(refloat):
    awkward = """a "b" 'c' $(HOME) ${trialParameters.x} \\n: {"""
    script = 'printf "[%s] %s %s\\n" "$0" "$1" "$KATIB_TRIAL_NAME"; echo loss=9 acc=1; echo "loss=${#0} acc=5"; echo loss=7 acc=3'
    source = experiment(
        job("sh", "-c", script, X, "${trialParameters.name}"),
        choices("x", awkward, "abc"),
        objective={
            "type": "minimize",
            "objectiveMetricName": "loss",
            "additionalMetricNames": ["acc"],
            "metricStrategies": [{"name": "acc", "value": "latest"}],
        },
    )
    source["spec"]["trialTemplate"]["trialParameters"].append(
        {"name": "name", "reference": "${trialSpec.Name}"}
    )
    run = await refloat.run(source)
    assert run.outputs["best"]["params"] == {"x": "abc"}, (run.problems, run.cause)
    assert [trial["metrics"] for trial in run.outputs["trials"]] == [
        {"loss": 7, "acc": 3},
        {"loss": 3, "acc": 3},
    ]
    value, name, variable = (await refloat.log(run, "trial[0]")).splitlines()[0].rsplit(" ", 2)
    assert (value, name[:5], len(name), variable) == (f"[{awkward}]", "tune-", 13, name)


async def test_a_config_map_template_and_a_json_file(refloat):
    script = """echo '{"loss": "'$0'"}' > $1"""
    template = yaml.safe_dump(job("sh", "-c", script, X, "/katib/metrics.json"))
    config_map = {
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {"name": "trials"},
        "data": {"job.yaml": template},
    }
    source = experiment(
        None,
        {
            "name": "x",
            "parameterType": "double",
            "feasibleSpace": {"min": "0.1", "max": "0.3", "step": "0.1"},
        },
        template={
            "configMap": {
                "configMapName": "trials",
                "configMapNamespace": "kubeflow",
                "templatePath": "job.yaml",
            }
        },
        metricsCollectorSpec={
            "collector": {"kind": "File"},
            "source": {
                "fileSystemPath": {"path": "/katib/metrics.json", "kind": "File", "format": "JSON"}
            },
        },
    )
    run = await refloat.run(yaml.safe_dump_all([source, config_map]))
    assert losses(run) == {0.1: 0.1, 0.2: 0.2, 0.3: 0.3}, (run.problems, run.cause)


async def test_a_workflow_trial_is_compiled_and_read_from_its_primary_pod(refloat):
    steps = """
        templates:
        - name: main
          steps:
          - - {name: train, template: echo, arguments: {parameters: [{name: text, value: "${trialParameters.x}"}]}}
          - - {name: score, template: score, arguments: {parameters: [{name: model, value: "{{steps.train.outputs.result}}"}]}}
          - - {name: noise, template: echo, arguments: {parameters: [{name: text, value: loss=-1}]}}
        - name: score
          metadata: {labels: {role: scoring}}
          inputs: {parameters: [{name: model}]}
          container: {name: scoring, image: busybox, command: [echo, "loss={{inputs.parameters.model}}"]}
    """
    template = {
        "primaryContainerName": "main",
        "primaryPodLabels": {"role": "scoring"},
        "successCondition": 'status.[@this].#(phase=="Succeeded")#',
    }
    run = await refloat.run(
        experiment(yaml.safe_load(workflow(steps, ECHO)), choices("x", 5, 2), template=template)
    )
    assert losses(run) == {"5": 5, "2": 2}, (run.problems, run.cause)


async def test_the_failure_limit_is_reached_and_not_passed(refloat):
    run = await refloat.run(
        experiment(
            job("sh", "-c", "exit 1", X),
            choices("x", *range(9)),
            maxFailedTrialCount=2,
            parallelTrialCount=1,
        )
    )
    assert (run.state, run.node("trial").items) == ("failed", 2)


STATUS = {
    "phase": "Done",
    "replicas": {"ready": 3},
    "conditions": [
        {"type": "Ready", "status": "False"},
        {"type": "Complete", "status": "True", "about": {"n": 2}},
    ],
}


@pytest.mark.parametrize(
    ("condition", "value"),
    [
        ('status.conditions.#(type=="Complete")#|#(status=="True")#', True),
        ('status.conditions.#(type=="Ready")#|#(status=="True")#', False),
        ('status.[@this].#(phase=="Done")#', True),
        ('status.[@this].#(phase=="Failed")#', False),
        ('status.conditions.#(type%"Comp*")', True),
        ('status.conditions.#(type!%"*e*")#', False),
        ("status.conditions.#(about.n>1)#", True),
        ("status.[@this].#(replicas.ready>=4)#", False),
        ('status.conditions.#(absent!="x")#', False),
        ('status.conditions.#(type=="Complete")#.about', True),
        ('status.conditions.#(type=="Ready")#.about', False),
        ("status.replicas", True),
        ("status.conditions.1", True),
    ],
)
def test_gjson(condition, value):
    assert holds(translate(condition), {"status": STATUS}) is value
    assert holds(translate(condition), {}) is False


@pytest.mark.parametrize(
    "condition",
    ["status.phase", 'status.phase=="Succeeded"', 'status.conditions.#(type=="A"||type=="B")#'],
)
def test_a_condition_that_could_never_hold_is_refused(condition):
    with pytest.raises(Invalid, match="status"):
        translate(condition)


@pytest.mark.parametrize(
    ("change", "path", "words"),
    [
        ({"algorithm": {"algorithmName": "pbt"}}, "algorithmName", "pbt is not supported"),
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
def test_refusals(change, path, words):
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


async def test_escapes_in_a_choice_are_read_as_katib_reads_them(refloat):
    run = await refloat.run(
        experiment(job("sh", "-c", 'echo "loss=${#0}"', X), choices("x", r"a\"b"))
    )
    assert list(losses(run).values()) == [3], (run.problems, run.cause)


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


async def test_medianstop_compares_with_the_mean_of_the_first_reports(refloat):
    script = "echo loss=$0; if [ $0 = 9 ]; then sleep 600; fi; echo loss=0"
    settings = [{"name": "start_step", "value": "1"}]
    source = experiment(
        job("sh", "-c", script, X),
        choices("x", 1, 2, 6, 9),
        parallelTrialCount=1,
        earlyStopping={"algorithmName": "medianstop", "algorithmSettings": settings},
    )
    run = await refloat.run(source)
    assert "against a mean of 3" in run.node("trial[3]").reason
