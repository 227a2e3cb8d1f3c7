"""The real kfp.Client, as it comes."""

import asyncio
import json

import pytest

from tests.support.kfp import compile_to, pipeline

pytestmark = pytest.mark.filterwarnings("ignore")


def drive(gateway, folder):
    import kfp
    from kfp_server_api import ApiException

    def refused(call, *arguments, **options):
        with pytest.raises(ApiException) as caught:
            call(*arguments, **options)
        return caught.value.status, json.loads(caught.value.body)["message"]

    def wait(run_id):
        return client.wait_for_run_completion(run_id, timeout=60, sleep_duration=0.05)

    client, flag = kfp.Client(host=gateway.url, existing_token=gateway.token), folder / "mended"
    first = client.create_run_from_pipeline_func(
        pipeline("served:needs_file"),
        {"path": str(flag)},
        "first try",
        "trials",
        pipeline_root="gs://unused",
    ).run_id
    failed = wait(first)
    assert (failed.state, failed.display_name, "exited with code 1" in failed.error.message) == (
        "FAILED",
        "first try",
        True,
    )
    flag.touch()
    client._run_api.run_service_retry_run(first)
    mended = wait(first)
    assert (
        mended.state,
        mended.error,
        {task.state for task in mended.run_details.task_details},
    ) == ("SUCCEEDED", None, {"SUCCEEDED"})

    package = str(compile_to(folder, "served:sleeps"))
    second = client.create_run_from_pipeline_package(package, run_name="sleeper").run_id
    client.terminate_run(second)
    assert wait(second).error.message == "the run was terminated"

    trials = client.get_experiment(experiment_name="trials")
    assert [each.display_name for each in client.list_experiments(sort_by="name").experiments] == [
        "Default",
        "trials",
    ]
    assert [run.run_id for run in client.list_runs(experiment_id=trials.experiment_id).runs] == [
        first
    ]
    page = client.list_runs(page_size=1, sort_by="created_at desc")
    rest = client.list_runs(page_size=1, sort_by="created_at desc", page_token=page.next_page_token)
    assert ([page.runs[0].run_id, rest.runs[0].run_id], rest.total_size, rest.next_page_token) == (
        [second, first],
        2,
        None,
    )
    client.archive_run(second)
    archived = json.dumps(
        {"predicates": [{"key": "storage_state", "operation": "EQUALS", "stringValue": "ARCHIVED"}]}
    )
    assert [run.run_id for run in client.list_runs(filter=archived).runs] == [second]
    client.archive_experiment(trials.experiment_id)
    assert client.get_run(first).storage_state == "ARCHIVED"
    client.delete_experiment(trials.experiment_id)
    client.delete_run(second)
    assert refused(client.get_run, second)[0] == 404

    status, message = refused(client.create_run_from_pipeline_package, package, {"typo": 1})
    assert (status, "unknown parameter 'typo'" in message, client.list_runs().total_size) == (
        400,
        True,
        1,
    )
    for call in (
        client.list_pipelines,
        client.list_recurring_runs,
        lambda: client.upload_pipeline(package),
    ):
        status, message = refused(call)
        assert (status, "no stored pipelines" in message) == (501, True)
    assert refused(kfp.Client(host=gateway.url).list_runs)[0] == 401


async def test_a_failure_a_retry_and_a_success(gateway, tmp_path):
    pipeline("served:needs_file")
    await asyncio.to_thread(drive, gateway, tmp_path)
