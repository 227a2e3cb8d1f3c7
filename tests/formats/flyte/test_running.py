"""What Flyte's back end does with tasks, and flytekit's local execution does not show."""

import json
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
        (tmp_path / "codebase").mkdir(exist_ok=True)
        (path := tmp_path / "codebase/flow.py").write_text(HEAD + textwrap.dedent(body))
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
    (search := tmp_path / "codebase/search.yaml").write_text(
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


async def test_files_inside_parameters_count_by_their_content(refloat, flow, tmp_path, monkeypatch):
    body = """
    from dataclasses import dataclass

    @dataclass
    class Data:
        rows: FlyteFile
        more: list[FlyteFile]

    @task(cache=Cache("1"))
    def read(files: list[FlyteFile], data: Data) -> str:
        return "".join(open(each).read() for each in (*files, data.rows, *data.more))
    """
    monkeypatch.chdir(tmp_path)
    params = {"files": '["a"]', "data": {"rows": {"path": "b"}, "more": [str(tmp_path / "c")]}}
    found = []
    for name in "abc":
        (tmp_path / name).touch()
    for name in "abcc":
        (tmp_path / name).write_text(name)
        run = await refloat.run(Path(f"{flow(body)}:read"), params)
        found.append((run.outputs.get("o0"), bool(run.nodes and run.nodes[0].cached_from)))
    assert found == [("a", False), ("ab", False), ("abc", False), ("abc", True)], run.cause


async def test_a_secrets_variable_is_there_at_import_and_the_cache_is_the_tasks_choice(
    refloat, flow, tmp_path
):
    (tmp_path / "home/secrets/keys").mkdir(parents=True)
    (tmp_path / "home/secrets/keys/token").write_text("0123456789")
    refloat.configure(defaults={"cache": True})
    body = """
    VALUE, FILE = os.environ.get("VALUE"), os.environ.get("FILE")
    as_value = Secret("keys", "token", env_var="VALUE", mount_requirement=Secret.MountType.ENV_VAR)

    @task(secret_requests=[as_value, Secret("keys", "token", env_var="FILE")])
    def lengths() -> list[int]:
        return [len(VALUE), len(open(FILE).read())]
    """
    for _ in range(2):
        run = await refloat.run(Path(f"{flow(body)}:lengths"))
        assert (run.outputs, run.nodes[0].cached_from) == ({"o0": [10, 10]}, None), run.cause


async def test_a_container_task_does_not_succeed_without_its_remote_file(refloat, flow):
    body = """
    count = ContainerTask(
        "count", image="busybox", inputs=kwtypes(file=FlyteFile), input_data_dir="/var/in",
        command=["sh", "-c", "cat {{.inputs.file}} | wc -l"],
    )

    @task
    def remote() -> FlyteFile:
        return FlyteFile("http://127.0.0.1:1/rows.csv")

    @workflow
    def both():
        count(file=remote())
    """
    run = await refloat.run(flow(body))
    assert (run.cause.node_id, run.cause.verdict) == ("count", "fatal")


async def test_a_yaml_file_is_read_as_pyflyte_reads_it(refloat, flow, tmp_path):
    (file := tmp_path / "config.yaml").write_text("augment: no\nclasses: {0: cat}\ntop: .inf\n")
    body = "@task\ndef show(config: dict) -> str:\n    return repr(config)"
    run = await refloat.run(Path(f"{flow(body)}:show"), {"config": str(file)})
    assert run.outputs == {"o0": "{'augment': False, 'classes': {0: 'cat'}, 'top': inf}"}, run


def test_a_file_read_at_import_reaches_a_task_whose_large_output_is_debugged_and_saved(
    cli, flow, tmp_path
):
    body = """
    UNUSED = open("settings.txt").read()

    @task
    def many() -> list[str]:
        return ["x" * 1000] * 1100
    """
    (flow(body).parent / "settings.txt").touch()
    cli("run", f"{flow(body)}:many", "--id", "r", cwd=flow(body).parent)
    assert 'It returned {"o0": ' in cli("debug", "r", "many").err
    cli("download", "r", "many", "o0", "-o", tmp_path / "saved")
    assert json.loads((tmp_path / "saved").read_text()) == ["x" * 1000] * 1100


async def test_a_timeout_ends_each_attempt_and_uses_up_a_retry(refloat, flow):
    body = """
    @task(timeout=timedelta(hours=1), retries=1)
    def hangs():
        time.sleep(600)

    @workflow
    def impatient():
        hangs().with_overrides(timeout=timedelta(seconds=1))
    """
    run = await refloat.run(flow(body))
    assert run.state == "failed"
    assert verdicts(run.node("hangs")) == [("user", "timeout")] * 2


async def test_tasks_inherit_interruptible_unless_they_say_otherwise(refloat, flow):
    body = """
    @task
    def inherits() -> bool:
        return "REFLOAT_CHECKPOINT" in os.environ

    @task(interruptible=False)
    def declines() -> bool:
        return "REFLOAT_CHECKPOINT" in os.environ

    @workflow(interruptible=True)
    def on_spot() -> list[bool]:
        return [inherits(), declines()]
    """
    run = await refloat.run(flow(body))
    assert run.outputs == {"o0": [True, False]}  # Only an interruptible task keeps a checkpoint.
