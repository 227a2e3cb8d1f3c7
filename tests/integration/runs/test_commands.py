"""How the scheduler answers commands: resumes, refusals, duplicates and unreadable messages."""

import asyncio
import json

import pytest

from refloat import Refused
from tests.support.pipelines import lines, verdicts
from tests.support.waiting import eventually

CHAIN = """
tasks:
  a: {script: 'echo a >> "$SCRATCH/ran"; echo 5 > "$REFLOAT_OUTPUTS/n"', outputs: {n: int}}
  b:
    script: echo b >> "$SCRATCH/ran"; test -e "$SCRATCH/fixed"
    after: [a]
    retry: {limit: 1, backoff: 0}
  c: {command: [sh, -c, 'echo c$0 >> "$SCRATCH/ran"', "${{ tasks.a.outputs.n }}"], after: [b]}
"""
TRUE = "tasks: {only: {command: ['true']}}"


async def test_retry_keeps_what_succeeded_and_renews_the_budget(refloat, tmp_path):
    run = await refloat.run(CHAIN)
    assert [node.state for node in run.nodes] == ["succeeded", "failed", "skipped"]

    assert await refloat.client.retry(run.run_id) == 2
    assert (await refloat.wait(run.run_id)).state == "failed"
    (tmp_path / "fixed").touch()
    assert await refloat.client.retry(run.run_id) == 3
    run = await refloat.wait(run.run_id)

    assert (run.state, run.epoch, run.cause) == ("succeeded", 3, None)
    assert lines(tmp_path / "ran") == ["a", "b", "b", "b", "b", "b", "c5"]
    assert [attempt.number for attempt in run.node("b").attempts] == [1, 2, 3, 4, 5]
    assert [(r.run_id, r.state) for r in await refloat.client.list()] == [(run.run_id, "succeeded")]


async def test_of_two_retries_at_once_one_wins(refloat):
    run = await refloat.run(CHAIN)
    retries = [refloat.client.retry(run.run_id, if_epoch=1) for _ in range(2)]
    answers = await asyncio.gather(*retries, return_exceptions=True)
    assert sorted(str(getattr(answer, "code", answer)) for answer in answers) == [
        "2",
        "wrong_epoch",
    ]


async def code(command):
    """Awaits a command that must be refused, and returns the code of the refusal."""
    with pytest.raises(Refused) as refusal:
        await command
    return refusal.value.code


async def test_a_run_id_can_be_submitted_again_only_with_the_same_source(refloat, client):
    await refloat.run(TRUE, run_id="good")
    assert await refloat.submit(TRUE, run_id="good") == "good"
    assert await code(refloat.submit(TRUE + " # changed", run_id="good")) == "conflict"
    assert verdicts((await client.get("good")).node("only")) == [None]


async def test_a_run_that_has_succeeded_can_be_neither_resumed_nor_cancelled(refloat, client):
    await refloat.run(TRUE, run_id="good")
    assert await code(client.retry("good")) == "not_retryable"
    assert await code(client.cancel("good")) == "finished"
    assert verdicts((await client.get("good")).node("only")) == [None]


async def test_a_rejected_run_cannot_be_resumed_as_it_is(refloat, client):
    await refloat.run("tasks: {}", run_id="bad")
    assert await code(client.retry("bad")) == "not_retryable"


async def test_a_run_that_has_not_ended_cannot_be_resumed(refloat, client):
    await refloat.submit("tasks: {held: {script: 'HOLD'}}", run_id="live")
    assert await code(client.retry("live")) == "not_finished"


async def test_a_command_for_another_epoch_is_refused(refloat, client):
    await refloat.submit("tasks: {held: {script: 'HOLD'}}", run_id="live")
    assert await code(client.cancel("live", if_epoch=2)) == "wrong_epoch"


async def test_an_unknown_run_is_not_found(refloat, client):
    assert await code(client.cancel("nobody")) == "not_found"
    assert await code(client.wait("nobody")) == "not_found"


async def test_a_malformed_run_id_or_parameter_is_invalid(refloat, client):
    assert await code(client.get("a.*")) == "invalid"
    assert await code(refloat.submit(TRUE, {"x": float("nan")})) == "invalid"


async def test_a_command_applies_once_however_often_it_is_sent(refloat):
    run, js = await refloat.run(CHAIN), refloat.client._bus.js
    command = {"type": "RunRetryRequested", "run_id": run.run_id, "command_id": "again"}
    replies = await refloat.client._bus.nc.subscribe("refloat.replies.again")
    for _ in range(2):
        await js.publish("refloat.commands.RunRetryRequested", json.dumps(command).encode())
        reply = json.loads((await replies.next_msg(60)).data)
        assert (reply["type"], reply["epoch"]) == ("CommandAccepted", 2)
        assert (await refloat.wait(run.run_id)).epoch == 2


async def test_a_copy_of_a_refused_command_whose_blob_is_gone_gets_the_same_refusal(refloat):
    bus = refloat.client._bus
    replies = await bus.nc.subscribe("refloat.replies.c")
    command = {"type": "RunRetryRequested", "run_id": "x", "command_id": "c"}
    for copy in (command, command | {"stored": "x/absent"}):
        await bus.js.publish("refloat.commands.RunRetryRequested", json.dumps(copy).encode())
        assert json.loads((await replies.next_msg(60)).data)["code"] == "not_found"
    assert (await bus.js.stream_info(bus.topology.dead_stream)).state.messages == 0


async def test_unreadable_messages_become_dead_letters_and_block_nothing(refloat):
    bus = refloat.client._bus
    good = {"type": "RunSubmitted", "run_id": "x", "source": TRUE, "command_id": "c"}
    replies = await bus.nc.subscribe("refloat.replies.c")
    for change, phrase in [
        ({"parms": {}}, "Did you mean 'params'?"),
        ({"run_id": "a.b"}, "not a run id"),
        ({"source": 3}, "source:"),
        ({"backend": "slurm"}, "backend:"),
        ({"type": "RunSubmited"}, "Did you mean 'RunSubmitted'?"),
        ({"type": "RunRetryRequested"}, "subject"),
        ({"version": 9}, "version"),
        ({"stored": "x/absent"}, "not in the store"),
    ]:
        await bus.js.publish("refloat.commands.RunSubmitted", json.dumps(good | change).encode())
        reply = json.loads((await replies.next_msg(60)).data)
        assert (reply["type"], reply["code"]) == ("CommandRefused", "invalid")
        assert phrase in reply["message"]
    subjects = [
        "commands.RunSubmitted",
        "reports.0.x",
        "work.compile",
        "work.verdicts",
        "timers.{}",
    ]
    for subject in [*subjects, "work.attempts.process.x"]:
        for n, junk in enumerate((b"\xff{", b"[]", b'{"type": "Other", "run_id": "y"}')):
            await bus.js.publish(f"refloat.{subject.format(n)}", junk)

    async def all_set_aside():
        return (await bus.js.stream_info("REFLOAT_DEAD")).state.messages == 8 + 6 * 3

    await eventually(all_set_aside)
    assert (await refloat.run(TRUE)).state == "succeeded"
