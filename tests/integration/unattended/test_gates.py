"""Approvals and sleeps."""

import asyncio

import pytest

from refloat import Refused
from tests.support.waiting import eventually

REVIEW = """
    defaults: {timeout: 1ms, retry: 5}
    params: {loss: 0.5}
    tasks:
      review:
        approval:
          message: Publish at ${{ params.loss }}?
          inputs: {title: str, share: {type: float, choices: [0.1, 1], default: 1}}
      nap: {after: [review], sleep: 50ms}
    outputs: {said: "${{ tasks.review.outputs }}"}
"""


async def test_an_approval_outlives_the_services_and_is_answered_once(start, runner, client):
    await start()
    run_id = await runner.submit(REVIEW)
    await runner.until(run_id, "GateReached")
    await start.stop()
    node = (await client.get(run_id)).node("review")
    assert (node.state, node.waits_for, node.approval.message, node.attempts) == (
        "waiting",
        "approval",
        "Publish at 0.5?",
        [],
    )
    await start("scheduler", "retry")  # It needs no executor, and so no slot.
    await eventually(lambda: _approvals(client, 1))
    for node_id, params, words in [
        ("nap", {}, "review is waiting for one"),
        ("review", {}, "needs this value"),
        ("review", {"title": "t", "share": "0.5"}, "not allowed"),
        ("review", {"title": "t", "titel": "t"}, "does not ask for 'titel'"),
    ]:
        with pytest.raises(Refused) as raised:
            await client.approve(run_id, node_id, params)
        assert words in f"{raised.value} {raised.value.problems}"

    answers = [
        client.approve(run_id, "review", {"title": by}, by=by, comment="fine") for by in "ab"
    ]
    results = await asyncio.gather(*answers, return_exceptions=True)
    [winner] = [by for by, result in zip("ab", results, strict=True) if result is None]
    run = await runner.wait(run_id)
    assert run.outputs == {"said": {"title": winner, "share": 1.0, "by": winner}}
    assert (run.node("review").approval.by, run.node("review").approval.comment) == (winner, "fine")
    reached, closed = [e for e in await runner.events(run_id) if e.type.startswith("Gate")][2:]
    assert (reached.until - reached.time).total_seconds() == pytest.approx(0.05, abs=0.02)
    assert closed.outcome == "elapsed" and await _approvals(client, 0)


async def _approvals(client, count):
    return [each.approvals for each in await client.list()] == [count]


async def test_a_rejection_a_timeout_and_a_cancel_each_end_it_and_a_retry_asks_again(
    refloat, client
):
    source = "{params: {t: 1h}, tasks: {ask: {approval: Go?, timeout: '${{ params.t }}'}, go: {after: [ask], command: ['true']}}}"
    run_id = await refloat.submit(source)
    await refloat.until(run_id, "GateReached")
    await client.reject(run_id, "ask", by="a", comment="too slow")
    run = await refloat.wait(run_id)
    assert (run.cause.rule, run.cause.message, run.node("go").state) == (
        "approval-rejected",
        "a rejected it: too slow",
        "skipped",
    )
    await client.retry(run_id)
    await refloat.until(run_id, "GateReached", epoch=2)
    with pytest.raises(Refused, match="in epoch 2"):
        await client.approve(run_id, "ask", if_epoch=1)
    await client.cancel(run_id)
    assert (await refloat.wait(run_id)).node("ask").state == "cancelled"
    await client.retry(run_id, params={"t": "10ms"})
    assert (await refloat.wait(run_id)).cause.rule == "approval-timeout"


@pytest.mark.parametrize(
    "review",
    [
        "{approval: '${{ tasks.test.outputs.loss }}'}",
        "{when: tasks.test.outputs.loss > 1, approval: Go?}",
        "{params: {loss: '${{ tasks.test.outputs.loss }}'}, tasks: {ask: {approval: Go?}}}",
    ],
)
async def test_a_missing_value_lets_nothing_past_an_approval(refloat, review):
    run = await refloat.run(f"""
        tasks:
          test: {{when: false, command: [x], outputs: {{loss: float}}}}
          review: {review}
          publish: {{after: [review], command: ['true']}}
    """)
    assert (run.state, run.node("publish").state) == ("failed", "skipped")


async def test_a_resume_with_a_change_asks_again_unless_told_to_keep_the_answer(refloat, client):
    run_id = await refloat.submit("""
        params: {to: [staging]}
        tasks: {each: {for_each: "${{ params.to }}", tasks: {ask: {approval: Deploy?}}}}
    """)
    await refloat.until(run_id, "GateReached")
    await client.approve(run_id, "each[0]/ask")
    await refloat.wait(run_id)
    for keep, action in (([], "run"), (["each[0]/ask"], "keep")):
        [entry] = await client.forecast(run_id, params={"to": ["production"]}, keep_nodes=keep)
        assert entry.action == action


async def test_loading_a_waiting_run_again_does_not_announce_its_approval_again(
    start, runner, client
):
    await start("scheduler", "compiler")
    js = client._bus.js
    config = (await js.stream_info("REFLOAT_EVENTS")).config
    await js.update_stream(config.evolve(duplicate_window=0.1))
    await runner.until(
        await runner.submit("tasks: {ask: {approval: Go?}}", run_id="r"), "GateReached"
    )
    await start.stop()
    await start("scheduler")
    with pytest.raises(Refused):
        await client.approve("r", "other")
    assert (await js.stream_info("REFLOAT_EVENTS")).state.messages == 1
