"""The gateway's KFP API, called by an unmodified kfp.Client and by plain HTTP."""

import asyncio
import functools
import json

import aiohttp
import pytest

from tests.support.kfp import compile_to, pipeline
from tests.support.pipelines import HOLD

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def in_thread(test):
    """Runs a test in a thread, because kfp.Client blocks and the gateway needs the event loop."""

    @functools.wraps(test)
    async def threaded(**fixtures):
        await asyncio.to_thread(test, **fixtures)

    return threaded


@pytest.fixture
async def kfp_client(gateway):
    """A kfp.Client that is signed in to the gateway."""
    import kfp

    return await asyncio.to_thread(kfp.Client, host=gateway.url, existing_token=gateway.token)


@pytest.fixture
def package(tmp_path):
    """A compiled pipeline that runs until it is terminated."""
    return str(compile_to(tmp_path, "served:sleeps"))


def refused(call, *arguments, **options):
    """Makes a call that must fail, and returns the reply's HTTP status and message."""
    from kfp_server_api import ApiException

    with pytest.raises(ApiException) as caught:
        call(*arguments, **options)
    return caught.value.status, json.loads(caught.value.body)["message"]


def wait(client, run_id):
    return client.wait_for_run_completion(run_id, timeout=60, sleep_duration=0.05)


def submit_to_trials(client, flag):
    """Submits a run to the experiment `trials`. The run fails unless the file `flag` exists."""
    return client.create_run_from_pipeline_func(
        pipeline("served:needs_file"),
        {"path": str(flag)},
        "first try",
        "trials",
        pipeline_root="gs://unused",
    ).run_id


def two_finished_runs(client, package, folder):
    """Returns the ids of a run in the experiment `trials`, and of a later one in the default."""
    first = submit_to_trials(client, folder)
    wait(client, first)
    second = client.create_run_from_pipeline_package(package, run_name="sleeper").run_id
    client.terminate_run(second)
    wait(client, second)
    return first, second


@in_thread
def test_a_run_fails_and_succeeds_after_a_retry(kfp_client, tmp_path):
    flag = tmp_path / "fixed"
    first = submit_to_trials(kfp_client, flag)
    failed = wait(kfp_client, first)
    assert (failed.state, failed.display_name, "exited with code 1" in failed.error.message) == (
        "FAILED",
        "first try",
        True,
    )
    flag.touch()
    kfp_client._run_api.run_service_retry_run(first)
    retried = wait(kfp_client, first)
    assert (
        retried.state,
        retried.error,
        {task.state for task in retried.run_details.task_details},
    ) == ("SUCCEEDED", None, {"SUCCEEDED"})


@in_thread
def test_a_run_is_terminated(kfp_client, package):
    second = kfp_client.create_run_from_pipeline_package(package, run_name="sleeper").run_id
    kfp_client.terminate_run(second)
    assert wait(kfp_client, second).error.message == "the run was terminated"


@in_thread
def test_experiments_and_runs_are_listed_filtered_and_paged(kfp_client, package, tmp_path):
    first, second = two_finished_runs(kfp_client, package, tmp_path)
    trials = kfp_client.get_experiment(experiment_name="trials")
    assert [
        each.display_name for each in kfp_client.list_experiments(sort_by="name").experiments
    ] == [
        "Default",
        "trials",
    ]
    assert [
        run.run_id for run in kfp_client.list_runs(experiment_id=trials.experiment_id).runs
    ] == [first]
    page = kfp_client.list_runs(page_size=1, sort_by="created_at desc")
    rest = kfp_client.list_runs(
        page_size=1, sort_by="created_at desc", page_token=page.next_page_token
    )
    assert ([page.runs[0].run_id, rest.runs[0].run_id], rest.total_size, rest.next_page_token) == (
        [second, first],
        2,
        None,
    )


@in_thread
def test_runs_and_experiments_are_archived_and_deleted(kfp_client, package, tmp_path):
    first, second = two_finished_runs(kfp_client, package, tmp_path)
    trials = kfp_client.get_experiment(experiment_name="trials")
    kfp_client.archive_run(second)
    archived = json.dumps(
        {"predicates": [{"key": "storage_state", "operation": "EQUALS", "stringValue": "ARCHIVED"}]}
    )
    assert [run.run_id for run in kfp_client.list_runs(filter=archived).runs] == [second]
    kfp_client.archive_experiment(trials.experiment_id)
    assert kfp_client.get_run(first).storage_state == "ARCHIVED"
    kfp_client.delete_experiment(trials.experiment_id)
    kfp_client.delete_run(second)
    assert refused(kfp_client.get_run, second)[0] == 404
    assert kfp_client.list_runs().total_size == 1


@in_thread
def test_an_unknown_parameter_is_refused_and_leaves_no_run(kfp_client, package):
    kfp_client.create_run_from_pipeline_package(package)
    status, message = refused(kfp_client.create_run_from_pipeline_package, package, {"typo": 1})
    assert (status, "unknown parameter 'typo'" in message, kfp_client.list_runs().total_size) == (
        400,
        True,
        1,
    )


@in_thread
def test_a_client_without_the_token_is_refused(gateway):
    import kfp

    assert refused(kfp.Client(host=gateway.url).list_runs)[0] == 401


def spec_of(folder, script, cleanup="true"):
    """A pipeline whose task gets the run's name as $0, and which has an exit task."""
    import yaml
    from kfp import compiler, dsl

    @dsl.container_component
    def shell(script: str, word: str):
        return dsl.ContainerSpec(image="python:3.11", command=["sh", "-c", script, word])

    @dsl.pipeline
    def named():
        with dsl.ExitHandler(shell(script=cleanup, word="")):
            shell(script=script, word=dsl.PIPELINE_JOB_NAME_PLACEHOLDER)

    compiler.Compiler().compile(named, str(folder / "named.yaml"))
    return yaml.safe_load((folder / "named.yaml").read_text())


async def kfp_call(http, method, path, **options):
    async with http.request(method, f"/apis/v2beta1/{path}", **options) as reply:
        return reply.status, await reply.json()


async def test_each_field_is_honoured_or_refused(http, refloat):
    run = {"pipeline_spec": spec_of(refloat.folder, 'echo "$0"'), "display_name": 'my "1st" try'}
    _, team = await kfp_call(
        http, "POST", "experiments", json={"display_name": "a", "namespace": "n"}
    )
    in_team = {"experiment_id": team["experiment_id"]}
    _, made = await kfp_call(http, "POST", "runs", json=run, params=in_team)
    assert (made["experiment_id"], made["namespace"]) == (team["experiment_id"], "n")
    ended = await refloat.wait(made["run_id"])
    assert await refloat.log(ended, "exit-handler-1/shell-2") == 'my "1st" try\n'

    for change, phrase in (
        (in_team | {"namespace": "other"}, "'n' and as 'other'"),
        ({"service_account": "default"}, "service_account"),
        ({"display_name": "{{$.pipeline_root}}"}, "would not arrive as it is"),
        ({"plugins_input": {}}, "plugins_input"),
    ):
        status, refusal = await kfp_call(http, "POST", "runs", json=run | change)
        assert (status, phrase in refusal["message"]) == (400, True), refusal

    state = {"key": "state", "operation": "EQUALS"}
    for written, found in (
        ({"predicates": [state | {"int_value": None, "string_value": "SUCCEEDED"}]}, 1),
        ({"predicates": [state | {"intValue": 3}]}, None),
        ({"predicate": [state | {"stringValue": "FAILED"}]}, None),
    ):
        status, page = await kfp_call(http, "GET", "runs", params={"filter": json.dumps(written)})
        assert (status, page.get("total_size")) == (200 if found else 400, found)


async def test_a_namespace_that_pods_would_not_get_is_refused(start, client, tmp_path):
    async def answer(question):
        await question.respond(b'{"answer": "ours"}')

    await client._bus.nc.subscribe(client._bus.topology.lookups, cb=answer)
    await client._bus.nc.flush()
    gateway = await start("gateway", backend="kubernetes")
    headers = {"Authorization": f"Bearer {gateway.token}"}
    async with aiohttp.ClientSession(gateway.url, headers=headers) as http:
        run = {"pipeline_spec": {}, "namespace": "theirs"}
        status, refusal = await kfp_call(http, "POST", "runs", json=run)
    assert (status, "runs pods in 'ours'" in refusal["message"]) == (400, True)


async def test_terminating_twice_spares_the_exit_task(http, refloat):
    spec = spec_of(refloat.folder, HOLD, cleanup=HOLD)
    run_id = (await kfp_call(http, "POST", "runs", json={"pipeline_spec": spec}))[1]["run_id"]
    for held in (1, 2):
        await refloat.held(held)
        assert (await kfp_call(http, "POST", f"runs/{run_id}:terminate"))[0] == 200
    (refloat.folder / "gate").touch()
    assert (await refloat.wait(run_id)).node("shell").state == "succeeded"
