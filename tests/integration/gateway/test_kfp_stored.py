"""Uploaded pipelines and recurring runs, through an unmodified kfp.Client."""

import json
import re
import tarfile
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from refloat import BlockingClient
from tests.integration.gateway.test_kfp_client import in_thread, kfp_call, kfp_client, refused, wait
from tests.support.kfp import compile_to, compiled, pipeline
from tests.support.pipelines import HOLD, held_pids, lines
from tests.support.waiting import wait_until

__all__ = ["kfp_client"]
pytestmark = pytest.mark.filterwarnings("ignore")

NEVER = {"cron_expression": "0 0 0 1 1 *", "start_time": "2999-01-01T00:00:00Z"}


def names(items):
    return [each.display_name for each in items]


@pytest.mark.slow
@in_thread
def test_uploads_are_stored_pipelines(kfp_client, nats, tmp_path):
    kfp, first = kfp_client, str(compile_to(tmp_path, "served:says"))
    with tarfile.open(packed := str(tmp_path / "second.tar.gz"), "w:gz") as archive:
        archive.add(compile_to(tmp_path, "served:says_its_name"), "pipeline.yaml")
    made = kfp.upload_pipeline(first, description="It speaks")
    says = made.pipeline_id
    assert (kfp.get_pipeline_id("says"), kfp.get_pipeline_id("other")) == (says, None)
    assert (kfp.get_pipeline(says), made.description) == (made, "It speaks")
    same = kfp.upload_pipeline_version_from_pipeline_func(pipeline("served:says"), "same", says)
    second = kfp.upload_pipeline_version(packed, "second", pipeline_name="says")
    versions = kfp.list_pipeline_versions(says).pipeline_versions
    assert names(versions) == ["says", "same", "second"]
    spec = kfp.get_pipeline_version(says, second.pipeline_version_id).pipeline_spec
    assert spec["pipelineInfo"]["name"] == "says-its-name"
    assert refused(kfp.upload_pipeline, first)[0] == 409
    assert refused(kfp.upload_pipeline_version, packed, "same", says)[0] == 409

    with BlockingClient(nats.url) as own:
        assert [(each.name, each.version) for each in own.pipelines()] == [("says", 2)]
        pinned = kfp.run_pipeline(
            None, "a", None, {"word": "one"}, says, version_id=same.pipeline_version_id
        )
        latest = kfp.run_pipeline(job_name="named", pipeline_id=says)
        assert [wait(kfp, each.run_id).state for each in (pinned, latest)] == ["SUCCEEDED"] * 2
        assert own.wait(own.submit("says@1", {"word": "two"})).state == "succeeded"
        assert sorted(lines(tmp_path / "said")) == ["named", "one", "two"]
        assert own.summary(pinned.run_id).pipeline == "says@1"
        assert latest.pipeline_version_reference.pipeline_version_id == second.pipeline_version_id

        kfp.delete_pipeline_version(says, second.pipeline_version_id)
        assert own.pipeline("says").versions[0].digest == own.pipeline("says").versions[2].digest
        again = kfp.upload_pipeline_version(first, "second", says)
        assert refused(kfp.get_pipeline_version, says, second.pipeline_version_id)[0] == 404
        assert "has versions" in refused(kfp.delete_pipeline, says)[1]
        for each in (versions[0], same, again):
            kfp.delete_pipeline_version(says, each.pipeline_version_id)
        kfp.delete_pipeline(says)
        assert (own.pipelines(), kfp.list_pipelines().total_size) == ([], 0)

        own.deploy("{name: says, tasks: {t: {script: exit}}}")
        assert "has stored another pipeline" in refused(kfp.upload_pipeline, first)[1]
        spaced = kfp.upload_pipeline_from_pipeline_func(pipeline("served:says"), "Say it!")
        assert names(kfp.list_pipelines().pipelines) == ["Say it!"]
        kfp._pipelines_api.pipeline_service_delete_pipeline(spaced.pipeline_id, cascade=True)
        assert [each.name for each in own.pipelines()] == ["says"]


@pytest.mark.slow
@in_thread
def test_a_recurring_run_loses_no_time(kfp_client, nats, tmp_path):
    """It starts in the past, is disabled at first, and has room for only two of its three runs."""
    kfp, package = kfp_client, str(compile_to(tmp_path, "served:says"))
    start = datetime.now(UTC).replace(minute=0, second=0, microsecond=0) - timedelta(days=2)
    times = [start + timedelta(hours=each) for each in (1, 2, 3)]
    span = {"start_time": start.isoformat(), "end_time": times[-1].isoformat()}
    experiment = kfp.create_experiment("nights").experiment_id
    made = kfp.create_recurring_run(
        experiment,
        "hourly job",
        cron_expression="0 0 * * * *",
        max_concurrency=2,
        params={"word": "[[ScheduledTime.2006-01-02T15]]", "then": HOLD},
        pipeline_package_path=package,
        enabled=False,
        **span,
    )
    name = made.recurring_run_id
    assert (made.status, made.trigger.cron_schedule.start_time) == ("DISABLED", start)
    assert made.runtime_config.parameters["word"] == "[[ScheduledTime.2006-01-02T15]]"
    kfp.enable_recurring_run(name)
    held_pids(tmp_path, 2)
    assert kfp.list_runs().total_size == 2
    (tmp_path / "gate").touch()
    wait_until(lambda: len(lines(tmp_path / "said")) == 3)
    assert sorted(lines(tmp_path / "said")) == [f"{each:%Y-%m-%dT%H}" for each in times]
    runs = kfp.list_runs(experiment_id=experiment, sort_by="scheduled_at").runs
    assert [(each.recurring_run_id, each.scheduled_at) for each in runs] == [
        (name, t) for t in times
    ]

    kfp.create_recurring_run(
        job_name="last",
        interval_second=3600,
        no_catchup=True,
        pipeline_package_path=package,
        **span,
    )
    wait_until(lambda: len(lines(tmp_path / "said")) == 4)
    assert lines(tmp_path / "said")[3] == f"{times[-1]:%Y-%m-%dT%H:%M:%SZ}"

    kfp.archive_experiment(experiment)
    [listed] = kfp.list_recurring_runs(experiment_id=experiment).recurring_runs
    assert (listed.mode, kfp.get_run(runs[0].run_id).storage_state) == ("DISABLE", "ARCHIVED")
    with BlockingClient(nats.url) as own:
        assert own.pipeline(name).paused
        kfp.delete_recurring_run(name)
        assert (len(own.pipelines()), refused(kfp.get_recurring_run, name)[0]) == (1, 404)


@in_thread
def test_a_recurring_run_with_no_version_follows_the_latest(kfp_client, nats, tmp_path):
    kfp = kfp_client
    says = kfp.upload_pipeline(str(compile_to(tmp_path, "served:says"))).pipeline_id
    [first] = kfp.list_pipeline_versions(says).pipeline_versions
    follows, pinned, misfit = (
        kfp.create_recurring_run(job_name="j", pipeline_id=says, **NEVER, **more).recurring_run_id
        for more in ({}, {"version_id": first.pipeline_version_id}, {"params": {"word": "w"}})
    )
    second = kfp.upload_pipeline_version(str(compile_to(tmp_path, "served:sleeps")), "2", says)
    with BlockingClient(nats.url) as own:
        assert [own.pipeline(each).version for each in (follows, pinned, misfit)] == [2, 1, 1]
    stopped = kfp.get_recurring_run(misfit)
    assert (stopped.status, "'word'" in stopped.error.message) == ("DISABLED", True)
    assert refused(kfp.enable_recurring_run, misfit)[0] == 400
    kfp.delete_pipeline_version(says, second.pipeline_version_id)
    kfp.enable_recurring_run(misfit)
    kfp.disable_recurring_run(pinned)
    listed = kfp.list_recurring_runs().recurring_runs
    assert [(each.status, each.error) for each in listed] == [
        (status, None) for status in ("ENABLED", "DISABLED", "ENABLED")
    ]


@in_thread
def test_what_cannot_be_stored_is_refused_and_leaves_nothing(kfp_client, tmp_path):
    kfp, package = kfp_client, str(compile_to(tmp_path, "served:says"))
    for change, phrase in (
        ({"cron_expression": "0 0 25 * * *"}, "bad hour"),
        ({"cron_expression": "* * *"}, "six fields"),
        ({"max_concurrency": 11}, "max_concurrency"),
        ({"start_time": "2999-01-01T00:00:00"}, "start_time"),
        ({"end_time": "2998-01-01T00:00:00Z"}, "before start_time"),
        ({"service_account": "robot"}, "service_account"),
        ({"params": {"wrod": "x"}}, "unknown parameter 'wrod'"),
        ({"params": {"word": "run [[Index]]"}}, "[[Index]]"),
        ({"experiment_id": "none"}, "there is no experiment"),
    ):
        options = {"job_name": "j", "pipeline_package_path": package} | NEVER | change
        assert phrase in refused(kfp.create_recurring_run, **options)[1]
    for text, phrase in (
        ("tasks: {t: {script: exit}}", "not a KFP 2 pipeline"),
        ("root: [", "bad.yaml:1: not valid YAML"),
        (compiled("served:says").replace("executorLabel", "label"), "unknown field 'label'"),
    ):
        (bad := tmp_path / "bad.yaml").write_text(text)
        assert phrase in refused(kfp.upload_pipeline, str(bad), "bad")[1]
    assert (kfp.list_recurring_runs().total_size, kfp.list_pipelines().total_size) == (0, 0)


@pytest.mark.slow
async def test_the_routes_that_the_client_has_no_method_for(http):
    import kfp_server_api

    spec = json.loads(compiled("served:says", ".json"))
    both = {"pipeline": {"name": "a/b", "tags": {"team": "x"}}, "pipeline_version": {}}
    assert (await kfp_call(http, "POST", "pipelines/create", json=both))[0] == 400
    both["pipeline_version"] = {"pipeline_spec": spec}
    _, made = await kfp_call(http, "POST", "pipelines/create", json=both)
    assert await kfp_call(http, "GET", "pipelines/names/a%2Fb") == (200, made)
    _, empty = await kfp_call(http, "POST", "pipelines", json={"display_name": "empty"})
    path, version = f"pipelines/{empty['pipeline_id']}", {"name": "v", "pipeline_spec": spec}
    _, added = await kfp_call(http, "POST", f"{path}/versions", json=version)
    for target, shown in (
        (path, empty),
        (f"{path}/versions/{added['pipeline_version_id']}", added),
    ):
        changed = shown | {"display_name": "new", "tags": {"team": "y"}}
        assert await kfp_call(http, "PATCH", target, json=changed) == (200, changed)
        assert (await kfp_call(http, "PATCH", target, json={"description": "d"}))[0] == 400
    tagged = {"predicates": [{"key": "tags.team", "operation": "EQUALS", "stringValue": "x"}]}
    _, page = await kfp_call(http, "GET", "pipelines", params={"filter": json.dumps(tagged)})
    assert page["pipelines"] == [made]

    text = "".join(map(Path.read_text, Path(kfp_server_api.__file__).parent.glob("api/*.py")))
    routes = re.findall(r"'/apis/v2beta1/(\S+)', '(\w+)'", text)
    assert len(routes) > 35
    for route, method in routes:
        status, reply = await kfp_call(http, method, re.sub(r"{.*?}", "absent", route), json={})
        is_unknown = "has no route" in reply.get("message", "")
        assert (status < 500, is_unknown) == (True, route == "filters"), (route, reply)
