"""Approvals, sleeps, pools and triggers in Python steps, and deploying a codebase."""

import asyncio
import shutil
import subprocess
import sys

import pytest

from tests.support.pipelines import lines
from tests.support.waiting import TIMEOUT, eventually

pytestmark = pytest.mark.slow

STEPS = """
    @refloat.task
    def note(word):
        with open(os.environ["SCRATCH"] + "/notes", "a") as notes:
            print(word, file=notes)
        return word

    def ask(message="Go on?"):
        return refloat.approval(message)

    @refloat.pipeline
    def review(message):
        return ask(message).by

    @refloat.pipeline(dynamic=True)
    def review_if(needed):
        if needed:
            ask()
"""


async def approve(runner, run_id, node, **params):
    await runner.until(run_id, "GateReached", node_id=node)
    noted = lines(runner.folder / "notes")
    await runner.client.approve(run_id, node, params, by="lead")
    return noted


async def test_no_step_below_an_approval_runs_before_it_is_given(refloat, codebase):
    refloat.configure(pools={"gpu": 1})
    body = """
    @refloat.pipeline
    def train():
        message = note.options(pool="gpu")("Publish?")
        note("fitted")
        inputs = {"title": str, "copies": {"type": int, "default": 2}}
        answer = refloat.approval(message, inputs=inputs, timeout="1d", name="publish")
        note("published")
        refloat.sleep(0.1)
        reviewers = review.map(["a"])
        note("reviewed")
        review_if(False)
        review_if(True)
        note("last")
        return {"title": answer.title, "copies": answer["copies"], "by": reviewers}
    """
    run_id = await refloat.submit(codebase.write(STEPS + body))
    assert sorted(await approve(refloat, run_id, "publish", title="v1")) == ["Publish?", "fitted"]
    assert (await approve(refloat, run_id, "review[0]/approval"))[2:] == ["published"]
    assert (await approve(refloat, run_id, "review_if-2/graph/approval"))[3:] == ["reviewed"]
    run = await refloat.wait(run_id)
    assert (run.outputs, run.cause) == ({"title": "v1", "copies": 2, "by": ["lead"]}, None)
    assert (run.node("publish").approval.message, run.node("note-5").state) == (
        "Publish?",
        "succeeded",
    )


async def test_an_approval_that_is_skipped_or_rejected_lets_nothing_through(refloat, codebase):
    body = """
    @refloat.pipeline
    def skipped_inside():
        ask(note.options(when=False)("never"))

    @refloat.task
    def asks_in_a_step():
        ask()

    @refloat.pipeline
    def direct():
        skipped_inside()
        note("unapproved")

    @refloat.pipeline
    def given_nothing():
        review(note.options(when=False)("never"))
        note.map(["unapproved"])

    @refloat.pipeline
    def of_no_items():
        review.map([])
        note("unapproved")

    @refloat.pipeline
    def rejected():
        asks_in_a_step()
        refloat.approval(after=[])
        note("unapproved")
    """
    file = codebase.write(STEPS + body)
    ends = {"direct": "failed", "given_nothing": "failed", "of_no_items": "succeeded"}
    for name, state in ends.items():
        run = await refloat.run(file.with_name(f"train.py:{name}"))
        assert (run.state, lines(refloat.folder / "notes")) == (state, []), run.problems
    run_id = await refloat.submit(file.with_name("train.py:rejected"))
    await refloat.until(run_id, "GateReached")
    await refloat.client.reject(run_id, "approval")
    run = await refloat.wait(run_id)
    assert (run.state, run.node("note").state) == ("failed", "skipped")
    assert "a step cannot call refloat.approval" in run.node("asks_in_a_step").reason


DEPLOYED = """
    import sys
    import helper

    @refloat.task
    def count(rows, table, weights):
        return helper.scale(rows) + int(table.read_text()) + len(weights) + int(open("n.txt").read())

    @refloat.pipeline(triggers=[{"event": "arrived", "params": {"rows": "${{ trigger.data.rows }}"}}])
    def train(rows: int):
        return count(rows, Path(__file__).with_name("table.csv"), bytes(100_000))

    if __name__ == "__main__":
        with refloat.BlockingClient(sys.argv[1]) as client:
            print(*(client.deploy(train, name="scripted").version for _ in range(2)))
"""


async def test_a_deployed_codebase_outlives_its_files(refloat, codebase, nats):
    client, file = refloat.client, codebase.write(DEPLOYED, helper="def scale(n): return n * 2")
    codebase.put("table.csv", "30")
    codebase.put("n.txt", "400")
    assert (await client.deploy(file)).version == 1
    codebase.edit("helper.py", "2", "2")
    assert not (await client.deploy(file)).changed
    codebase.edit("helper.py", "2", "3")
    assert (await client.deploy(file)).version == 2
    argv = [sys.executable, file, nats.url]
    done = await asyncio.to_thread(subprocess.run, argv, capture_output=True, timeout=TIMEOUT)
    assert done.stdout == b"1 1\n", done.stderr.decode()
    shutil.rmtree(codebase.folder)

    await client.publish("arrived", {"rows": 2})
    await client.submit("train@1", {"rows": 2})

    async def all_started():
        return len(await client.list()) == 3

    await eventually(all_started)
    runs = [await refloat.wait(each.run_id) for each in await client.list()]
    assert {run.pipeline: run.outputs.get("result", run.cause) for run in runs} == {
        "train@1": 100_434,
        "train@2": 100_436,
        "scripted@1": 100_436,
    }
