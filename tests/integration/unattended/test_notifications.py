"""Notifications, to a real HTTP server, directly and through Apprise."""

import pytest

from refloat.client import sending
from refloat.client.asynchronous import transport_of
from tests.support.pipelines import write
from tests.support.receiver import receiving
from tests.support.waiting import eventually

FAILS = "tasks: {fit: {script: 'echo ValueError: no rows >&2; exit 3'}}"


@pytest.fixture
async def receiver():
    async with receiving() as receiver:
        yield receiver


async def told(receiver, count):
    await eventually(lambda: len(receiver.taken) >= count)
    return [body for _, body in receiver.taken]


async def test_a_failure_a_rejection_and_an_approval_are_told_with_all_that_is_needed(
    start, runner, client, receiver
):
    runner.configure(notify=[{"webhook": f"http://{receiver.address}/all"}])
    await start(dashboard_url="https://refloat.example/")
    await runner.run("tasks: {a: {command: ['true']}}")
    for count, (run_id, source) in enumerate(
        (
            ("f", FAILS),
            ("r", "tasks: {a: {comand: [x]}}"),
            ("w", "tasks: {ask: {approval: Ship?}}"),
        ),
        1,
    ):
        await runner.submit(source, run_id=run_id)
        bodies = await told(receiver, count)
    failed, rejected, waiting = bodies
    assert (failed["state"], failed["verdict"], failed["rule"]) == ("failed", "user", "exit-code")
    assert failed["link"] == "https://refloat.example/#/runs/f?node=fit"
    assert "ValueError: no rows" in failed["exception"] and "ValueError: no rows" in failed["text"]
    assert rejected["state"] == "rejected" and "unknown field 'comand'" in rejected["message"]
    assert (waiting["state"], waiting["node_id"], waiting["message"]) == ("waiting", "ask", "Ship?")


@pytest.mark.slow
async def test_a_pipelines_own_receivers_are_tried_until_they_are_up(
    refloat, client, receiver, tmp_path
):
    (secret := tmp_path / "home/secrets/chat").mkdir(parents=True)
    (secret / "url").write_text(f"json://{receiver.address}/apprise\r\n")
    notify = f"notify: [{{webhook: 'http://{receiver.address}/token'}}, {{apprise: {{secret: chat, key: url}}}}]"
    await client.deploy(
        f"name: p\n{notify}\ntriggers: [{{event: go, when: trigger.data.ok}}]\n{FAILS}"
    )
    receiver.status = 503
    await refloat.run(FAILS)  # It is not that pipeline's.
    assert (await refloat.wait(await client.submit("p@1", run_id="own"))).state == "failed"
    await eventually(lambda: receiver.refusals >= 2)
    findings = (await transport_of(client).diagnose()).findings
    faults = " ".join(each.message for each in findings if each.part == "triggers" and not each.ok)
    assert "webhook on 127.0.0.1 answers 503" in faults and "token" not in faults
    receiver.status = 200
    await told(receiver, 2)
    bodies = dict(receiver.taken)
    assert (bodies["/token"]["run_id"], bodies["/apprise"]["title"]) == ("own", "Run own failed")
    await client.publish("go")
    assert all("no key 'ok'" in each["message"] for each in (await told(receiver, 4))[2:])
    await client.retry("own", pipeline=write(tmp_path, FAILS.replace("exit 3", "exit 4")))
    await told(receiver, 6)
    assert dict(receiver.taken)["/token"]["id"].endswith(".2")


@pytest.mark.slow
async def test_a_run_that_is_held_up_is_told_of_once_and_one_that_sleeps_is_not(
    start, runner, receiver
):
    runner.configure(
        notify=[{"states": ["stuck"], "stuck_after": 1, "webhook": f"http://{receiver.address}/a"}]
    )
    await start("scheduler", "compiler", "retry", "triggers")
    await runner.submit("tasks: {nap: {sleep: 1h}}")
    for count, run_id in enumerate(("first", "second"), 1):
        await runner.submit(FAILS, run_id=run_id)
        bodies = await told(receiver, count)
    assert [each["run_id"] for each in bodies] == ["first", "second"]
    assert "no executor of the process back end" in bodies[0]["message"]


@pytest.mark.slow
async def test_a_firing_that_no_scheduler_takes_is_told_of_once(
    start, runner, client, receiver, monkeypatch
):
    monkeypatch.setattr(sending, "_TIMEOUT", 0)
    runner.configure(notify=[{"stuck_after": 1, "webhook": f"http://{receiver.address}/a"}])
    await start("compiler", "triggers")
    await client.deploy(f"name: p\ntriggers: [{{every: 1s}}]\n{FAILS}")
    [body] = await told(receiver, 1)
    assert (body["state"], body["run_id"]) == ("stuck", None)
    assert "no scheduler has answered" in (await client.pipeline("p")).firings[0].reason
