"""Katib Experiments, compiled and run as processes."""

import yaml

from tests.support.argo import ECHO, workflow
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


async def test_escapes_in_a_choice_are_read_as_katib_reads_them(refloat):
    run = await refloat.run(
        experiment(job("sh", "-c", 'echo "loss=${#0}"', X), choices("x", r"a\"b"))
    )
    assert list(losses(run).values()) == [3], (run.problems, run.cause)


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


async def test_a_trial_that_diverges_is_stopped_early_or_told_so(refloat):
    script = "echo loss=$0; echo loss=$0; case $0 in nan|inf) sleep 600; esac"
    settings = [{"name": "start_step", "value": "2"}, {"name": "min_trials_required", "value": "1"}]
    source = experiment(
        job("sh", "-c", script, X),
        choices("x", "NaN", "1", "nan", "inf", "2"),
        parallelTrialCount=1,
        earlyStopping={"algorithmName": "medianstop", "algorithmSettings": settings},
    )
    run = await refloat.run(source)
    assert (run.state, run.outputs["best"]["number"]) == ("succeeded", 1)
    assert run.node("trial[0]").attempts[0].failure.rule == "metric-not-finite"
    for node in map(run.node, ("trial[2]", "trial[3]")):
        assert (node.trial.state, "only NaN or infinite" in node.reason) == ("stopped", True)
