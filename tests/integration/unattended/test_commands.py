"""The commands for running unattended, in embedded mode."""

import pytest

from tests.support.pipelines import lines, write
from tests.support.waiting import wait_until

NIGHTLY = """
    params: {day: today}
    triggers: [{event: go}]
    tasks:
      ask: {approval: {message: Ship?, inputs: {title: str}}}
      ship: {env: {T: "${{ tasks.ask.outputs.title }}"}, script: 'echo $T >> "$SCRATCH/shipped"'}
"""


@pytest.mark.slow
def test_from_a_deploy_to_an_approved_run(cli, tmp_path):
    write(tmp_path, NIGHTLY, "nightly.yaml")
    refused = cli("deploy", "nightly.yaml", "--cron", "0 2 * * *", "--timezone", "Berlin", code=2)
    assert "Did you mean 'Europe/Berlin'" in refused.err
    deployed = cli("deploy", "nightly.yaml", "--cron", "0 2 29 2 *", "--timezone", "Europe/Berlin")
    assert "Deployed nightly@1" in deployed.out and deployed.out.count("02-29 02:00:00+01:00") == 3
    assert "only while `refloat up` is running" in deployed.err
    assert "is valid" in cli("check", "nightly@latest").out
    cli("publish", "go")

    cli.start("up", REFLOAT_HTTP_PORT="0").ready()
    [run] = wait_until(lambda: [r for r in cli("list", "--json").json["runs"] if r["approvals"]])
    assert f"refloat approve {run['run_id']} ask -p title=<str>" in cli("why", run["run_id"]).out
    assert "It is still waiting" in cli("approve", run["run_id"], "ask", code=2).err
    cli("approve", run["run_id"], "ask", "-p", "title=v1")
    assert "(nightly@1, triggered by event go)" in cli("watch", run["run_id"]).out
    assert lines(tmp_path / "shipped") == ["v1"]
    assert (
        "has 1 time" in cli("backfill", "nightly", "--from", "2024-02-01", "--to", "2024-02-29").err
    )
    wait_until(lambda: "nightly-20240229-020000" in cli("pipelines", "nightly").out)
    cli("pause", "nightly")
    assert "paused" in cli("pipelines").out
    cli("undeploy", "nightly")
    assert "no stored pipeline" in cli("run", "nightly@1", code=2).err
