"""Builds Katib Experiments as dictionaries."""


def job(*command, **container):
    """Returns a Job to use as a trial. Its one container is named `training`."""
    primary = {"name": "training", "image": "python:3.11", "command": list(command), **container}
    pod = {"containers": [primary], "restartPolicy": "Never"}
    return {"apiVersion": "batch/v1", "kind": "Job", "spec": {"template": {"spec": pod}}}


def choices(name, *values):
    """Returns a categorical parameter."""
    return {
        "name": name,
        "parameterType": "categorical",
        "feasibleSpace": {"list": list(map(str, values))},
    }


def experiment(trial, *parameters, template=None, **spec):
    """Returns an Experiment: a grid search that minimises `loss`, unless `spec` says otherwise."""
    own = {
        "primaryContainerName": "training",
        "trialParameters": [
            {"name": each["name"], "reference": each["name"]} for each in parameters
        ],
        **({"trialSpec": trial} if trial else {}),
    }
    usual = {
        "objective": {"type": "minimize", "objectiveMetricName": "loss"},
        "algorithm": {"algorithmName": "grid"},
        "parameters": list(parameters),
        "trialTemplate": own | (template or {}),
    }
    return {
        "apiVersion": "kubeflow.org/v1beta1",
        "kind": "Experiment",
        "metadata": {"name": "tune"},
        "spec": usual | spec,
    }


def losses(run):
    """Returns each trial's loss by its value of the parameter `x`."""
    return {trial["params"]["x"]: trial["metrics"].get("loss") for trial in run.outputs["trials"]}


async def check_pbt(runner):
    """Runs two generations of a Job whose loss is minus the number of its ancestors and itself."""
    script = "echo $X >> /var/log/pbt/history; echo loss=-$(wc -l < /var/log/pbt/history)"
    trial = job("sh", "-c", script, env=[{"name": "X", "value": "${trialParameters.x}"}])
    settings = {"suggestion_trial_dir": "/var/log/pbt/", "n_population": "2"}
    listed = [{"name": name, "value": value} for name, value in settings.items()]
    algorithm = {"algorithmName": "pbt", "algorithmSettings": listed}
    run = await runner.run(
        experiment(trial, choices("x", 1, 2), algorithm=algorithm, maxTrialCount=4)
    )
    assert run.state == "succeeded", (run.problems, run.cause)
    assert [each["metrics"]["loss"] for each in run.outputs["trials"]] == [-1, -1, -2, -2]
