"""A run that is costly for the scheduler holds up no other, and can be cancelled."""

import asyncio
import time

import pytest

from refloat.common import limits
from refloat_scheduler.writer import RunWriter

BOMB = "range(1000 + size(run.id)).all(a, range(1000).all(b, range(1000).all(c, true)))"
SMALL = "tasks: {t: {command: ['true']}}"
ENDLESS = {
    "bombs": f"tasks: {{t: {{for_each: '${{{{ range(10000) }}}}', when: '{BOMB}', command: [t]}}}}",
    "skipped items": "tasks: {t: {for_each: '${{ range(1000) }}', tasks: {u: {for_each: '${{ range(1000) }}', when: 'index < 0', command: [t]}}, parallelism: 1}}",
}


async def test_a_bomb_fails_its_own_node(refloat):
    run = await refloat.run(
        f"tasks: {{a: {{when: '{BOMB}', command: [a]}}, b: {{command: ['true']}}}}"
    )
    assert (run.cause.node_id, run.cause.verdict, run.node("b").state) == (
        "a",
        "fatal",
        "succeeded",
    )
    assert "5,000,000 operations" in run.cause.message


@pytest.mark.parametrize("source", ENDLESS.values(), ids=ENDLESS)
async def test_another_run_ends_and_a_cancel_works_while_a_run_never_settles(
    refloat, source, monkeypatch
):
    # A cancel waits for the bomb in hand, and on a busy machine a whole one outlasts its timeout.
    monkeypatch.setattr(limits, "OPERATIONS", limits.OPERATIONS // 10)
    run_id = await refloat.submit(source)
    await refloat.until(run_id, "NodeExpanded")
    assert (await refloat.run(SMALL)).state == "succeeded"
    await refloat.client.cancel(run_id)
    run = await refloat.wait(run_id)
    assert run.state == "cancelled"
    assert len(run.nodes) < 500_000


@pytest.mark.slow
async def test_a_slow_replay_is_not_started_again(refloat, monkeypatch):
    run = await refloat.run("tasks: {t: {command: ['false']}}")
    replays, batches, replay, process = [], [], RunWriter._replay, RunWriter.process

    async def slow_replay(self):
        replays.append(self)
        await asyncio.sleep(7 if len(replays) == 1 else 0)  # Longer than the queue's ack wait.
        return await replay(self)

    async def counted(self, batch):
        batches.extend(message.metadata.num_delivered for message in batch)
        await process(self, batch)

    monkeypatch.setattr(RunWriter, "_replay", slow_replay)
    monkeypatch.setattr(RunWriter, "process", counted)
    assert [each.action for each in await refloat.client.forecast(run.run_id)] == ["run"]
    assert set(batches) == {1}


@pytest.mark.slow
async def test_a_cancel_that_is_delivered_again_is_not_taken_for_a_second_one(refloat, monkeypatch):
    """The writer stops early for a cancel in its inbox, so that one must still be unacked."""
    run_id = await refloat.submit("tasks: {t: {script: 'HOLD'}}")
    await refloat.held()
    send_reply, queued = RunWriter._send_reply, []

    async def stall(self, reply):
        await send_reply(self, reply)
        time.sleep(6)  # No keep-alive is sent, so the queue's ack wait passes.
        await asyncio.sleep(2)
        queued.append([raw for raw in self.inbox if b"RunCancelRequested" in raw.data])

    monkeypatch.setattr(RunWriter, "_send_reply", stall)
    await refloat.client.cancel(run_id)
    assert (await refloat.wait(run_id)).state == "cancelled"
    assert queued[0] == []
