"""What Flyte's back end does with tasks, and flytekit's local execution does not show."""

import textwrap
from pathlib import Path

import pytest

from tests.support.pipelines import lines, verdicts
from tests.support.waiting import eventually

HEAD = """
import os, time
from datetime import datetime, timedelta
from typing import Optional
from flytekit import Cache, ContainerTask, CronSchedule, Deck, ImageSpec, LaunchPlan, Resources, Secret
from flytekit import WorkflowFailurePolicy, approve, current_context, kwtypes, sleep, task, wait_for_input, workflow
from flytekit.exceptions.user import FlyteRecoverableException
from flytekit.types.error import FlyteError
from flytekit.types.file import FlyteFile

def note(text):
    with open(os.path.join(os.environ["SCRATCH"], "notes"), "a") as stream:
        print(text, file=stream)
"""

pytestmark = pytest.mark.slow


@pytest.fixture
def flow(tmp_path):
    def write(body):
        (tmp_path / "project").mkdir(exist_ok=True)
        (path := tmp_path / "project/flow.py").write_text(HEAD + textwrap.dedent(body))
        return path

    return write


async def test_only_a_recoverable_error_is_retried_and_a_checkpoint_outlives_it(refloat, flow):
    body = """
    @task(retries=2)
    def flaky() -> int:
        checkpoint = current_context().checkpoint
        if checkpoint.read() is None:
            checkpoint.write(b"7")
            raise FlyteRecoverableException("again")
        return int(checkpoint.read())

    @task(retries=2)
    def wrong(n: int):
        raise ValueError(f"no {n}")

    @workflow
    def both():
        wrong(n=flaky())
    """
    run = await refloat.run(flow(body))
    assert [each and each[0] for each in verdicts(run.node("flaky"))] == ["user", None]
    assert [each[0] for each in verdicts(run.node("wrong"))] == ["fatal"]
    assert "ValueError: no 7" in run.cause.message


FAILING = """
    @task
    def slow():
        note("began")
        while not os.path.exists(os.path.join(os.environ["SCRATCH"], "gate")):
            time.sleep(0.05)

    @task
    def fails():
        while not os.path.exists(os.path.join(os.environ["SCRATCH"], "notes")):
            time.sleep(0.05)
        raise ValueError("broken")

    @task
    def clean_up(name: str, err: Optional[FlyteError] = None):
        note(f"{name}:{err.failed_node_id}:{'broken' in err.message}")

    @workflow(on_failure=clean_up, failure_policy=WorkflowFailurePolicy.%s)
    def both(name: str = "n"):
        slow()
        fails()
"""


@pytest.mark.parametrize(
    ("policy", "other"),
    [("FAIL_IMMEDIATELY", "cancelled"), ("FAIL_AFTER_EXECUTABLE_NODES_COMPLETE", "succeeded")],
)
async def test_a_failure_stops_the_others_by_the_policy_and_runs_the_failure_node(
    refloat, flow, tmp_path, policy, other
):
    run_id = await refloat.submit(flow(FAILING % policy))
    await refloat.until(run_id, "NodeFinished", node_id="fails")
    if other == "succeeded":
        (tmp_path / "gate").touch()
    run = await refloat.wait(run_id)
    assert (run.state, run.cause.node_id, run.node("slow").state) == ("failed", "fails", other)
    assert lines(tmp_path / "notes") == ["began", "n:fails:True"]


async def test_a_retry_with_a_fix_keeps_what_succeeded_and_the_cache_ignores_what_it_is_told_to(
    refloat, flow, tmp_path
):
    body = """
    image = ImageSpec(env={"GREETING": "hello"})

    @task(container_image=image, cache=Cache(version="1", ignored_inputs=["verbose"]))
    def load(verbose: bool) -> str:
        note("load")
        return os.environ["GREETING"]

    @task(container_image=image, requests=Resources(mem="1Gi"))
    def fit(text: str) -> int:
        return len(text) // %d

    @workflow
    def train(verbose: bool = False) -> int:
        return fit(text=load(verbose=verbose))

    plan = LaunchPlan.get_or_create(train, "plan", default_inputs={"verbose": True})
    """
    run = await refloat.run(file := flow(body % 0))
    assert "ZeroDivisionError" in run.cause.message
    flow(body % 1)
    await refloat.client.retry(run.run_id)
    assert (await refloat.wait(run.run_id)).outputs == {"o0": 5}
    assert (await refloat.run(Path(f"{file}:plan"))).outputs == {"o0": 5}
    assert lines(tmp_path / "notes") == ["load"]


async def test_gates_wait_for_people_and_pass_their_values_on(refloat, flow):
    body = """
    @task
    def double(n: int) -> int:
        return 2 * n

    @workflow
    def gated() -> int:
        nap = sleep(timedelta(milliseconds=1))
        asked = wait_for_input("size", timeout=timedelta(hours=1), expected_type=int)
        nap >> asked
        return approve(double(n=asked), "review", timeout=timedelta(hours=1))
    """
    run_id = await refloat.submit(flow(body))
    await refloat.until(run_id, "GateReached", node_id="size")
    await refloat.client.approve(run_id, "size", {"value": "4"})
    assert (await refloat.until(run_id, "GateReached", node_id="review")).message == "review: 8"
    await refloat.client.approve(run_id, "review")
    assert (await refloat.wait(run_id)).outputs == {"o0": 8}


async def test_secrets_decks_shell_tasks_and_container_tasks(refloat, flow, tmp_path):
    body = """
    from flytekit.extras.tasks.shell import OutputLocation, ShellTask

    @task(secret_requests=[Secret("my-db", "user")], enable_deck=True, deck_fields=[])
    def length() -> int:
        secrets = current_context().secrets
        Deck("report", "<p>fine</p>")
        return len(secrets.get("my-db", "user") + open(secrets.get_secrets_file("my-db", "user")).read())

    shell = ShellTask(
        "shell", script="echo {inputs.n} > {outputs.out}", inputs=kwtypes(n=int),
        output_locs=[OutputLocation("out", FlyteFile, "out.txt")],
    )
    raw = ContainerTask(
        "raw", image="busybox", inputs=kwtypes(data=FlyteFile, text=str), outputs=kwtypes(said=str),
        input_data_dir="/var/inputs", output_data_dir="/var/outputs",
        command=["sh", "-c", 'echo $(cat /var/inputs/data /var/inputs/text) "$0" > /var/outputs/said', "{{.inputs.text}}"],
    )

    @workflow
    def kinds() -> str:
        return raw(data=shell(n=length()), text="$(a);")
    """
    (secret := tmp_path / "home/secrets/my-db").mkdir(parents=True)
    (secret / "user").write_text("long-name")
    run = await refloat.run(flow(body))
    assert run.outputs == {"o0": "18 $(a); $(a);"}, run.cause or run.problems
    assert "deck.html" in run.node("length").model_dump_json()


async def test_a_launch_plans_schedule_is_deployed_and_a_workflow_is_a_trial(
    refloat, flow, tmp_path
):
    body = """
    @task
    def loss(x: float, at: datetime) -> float:
        note(at.year)
        return (x - 2) ** 2

    @workflow
    def fit(x: float, at: datetime = datetime(2001, 1, 1)) -> float:
        return loss(x=x, at=at)

    yearly = LaunchPlan.get_or_create(
        fit, "yearly", fixed_inputs={"x": 1.0},
        schedule=CronSchedule(schedule="yearly", kickoff_time_input_arg="at"),
    )
    """
    stored = await refloat.client.deploy(f"{flow(body)}:yearly")
    assert stored.triggers[0].description == "cron 0 0 1 1 * in UTC"
    await refloat.client.backfill("yearly", "2020-01-01", "2020-01-01")
    await eventually(lambda: lines(tmp_path / "notes") == ["2020"])
    (search := tmp_path / "project/search.yaml").write_text(
        """
        tasks:
          tune:
            search: {algorithm: grid, space: {x: [1.0, 2.0]}, minimize: o0}
            pipeline: flow.py:fit
            params: {x: "${{ item.x }}"}
        outputs: {x: "${{ tasks.tune.outputs.best.params.x }}"}
        """
    )
    run = await refloat.run(search)
    assert run.outputs == {"x": 2.0}, run.cause or run.problems
