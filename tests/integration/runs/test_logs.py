"""Following and storing a task's log."""

from tests.support.pipelines import verdicts


async def test_a_breakpoint_is_passed_with_a_warning(refloat):
    run = await refloat.run({"tasks": {"a": {"command": ["python3", "-c", "breakpoint()"]}}})
    assert run.state == "succeeded"
    assert "a task has no terminal" in await refloat.log(run, "a")


async def test_a_log_can_be_followed_while_it_is_written(refloat, tmp_path):
    run_id = await refloat.submit("tasks: {talk: {script: 'echo one; HOLD; echo two'}}")
    await refloat.until(run_id, "NodeStarted")
    received = []
    async for chunk in refloat.client.logs(run_id, "talk", follow=True):
        received.append(chunk)
        (tmp_path / "gate").touch()
    assert received == [b"one\n", b"two\n"]


async def test_a_log_that_cannot_be_stored_fails_its_attempt(refloat, tmp_path):
    run_id = await refloat.submit(
        "tasks:\n t:\n  script: echo said; HOLD\n  retry: {system_limit: 0}"
    )
    await refloat.held()
    run = await refloat.client.get(run_id)
    (tmp_path / "home/store").mkdir(exist_ok=True)
    (tmp_path / "home/store" / f"{run_id}-{run.run_uid}").write_text("in the way")
    (tmp_path / "gate").touch()
    node = (await refloat.wait(run_id)).node("t")
    assert verdicts(node) == [("system", "storage-error")]
    assert ("its log could not be stored" in node.reason, node.attempts[0].facts.log_tail) == (
        True,
        "said",
    )
