"""Pools and priorities across runs."""

import pytest

from refloat.bus.pool_ledger import PoolLedger
from refloat_scheduler import patrol
from tests.support.pipelines import lines
from tests.support.waiting import eventually

HOLDER = "tasks: {hold: {script: 'HOLD', pool: {name: gpu, units: 2}}}"
RECORDER = """tasks: {note: {script: 'echo $REFLOAT_RUN_ID >> "$SCRATCH/order"', pool: {name: gpu, units: 2}}}"""


@pytest.fixture
def pools(runner, monkeypatch):
    monkeypatch.setattr(patrol, "DELAY", 0.1)
    runner.configure(pools={"gpu": 2})


async def tickets(client):
    return [
        (each.run_id, each.state) for each in (await PoolLedger(client._bus, "default").read())[0]
    ]


async def in_line(runner, run_id, **options):
    await runner.submit(RECORDER, run_id=run_id, **options)

    async def is_there():
        return (run_id, "waiting") in await tickets(runner.client)

    await eventually(is_there)


async def is_empty(client):
    return not await tickets(client)


@pytest.mark.parametrize("end", ["finishes", "cancel", "force", "lost journal"])
async def test_a_pool_goes_by_priority_however_its_holder_ends(
    pools, refloat, client, tmp_path, end
):
    await refloat.submit(HOLDER, run_id="holder")
    await refloat.held()
    for run_id, priority in (("low", -1), ("usual", None), ("leaves", 9), ("high", 5)):
        await in_line(refloat, run_id, priority=priority)
    assert (await client.get("low")).node(
        "note"
    ).reason == "waiting for the pool gpu, held by hold of run holder"
    await client.cancel("leaves")
    if end == "lost journal":
        await client._bus.js.purge_stream("REFLOAT_JOURNAL", subject="refloat.journal.holder")
    elif end != "finishes":
        await client.cancel("holder", force=end == "force")
    (tmp_path / "gate").touch()
    await refloat.wait("low")
    assert lines(tmp_path / "order") == ["high", "usual", "low"]
    await eventually(lambda: is_empty(client))


async def test_a_pool_that_shrinks_fails_what_can_no_longer_fit(pools, refloat, client, tmp_path):
    await refloat.submit(HOLDER)
    await refloat.held()
    await in_line(refloat, "large")
    refloat.configure(pools={"gpu": 1, "other": 1})
    assert (await refloat.wait("large")).cause.rule == "pool-too-small"
    assert "has only 1 unit" in (await refloat.run(RECORDER)).problems[0].message
    (tmp_path / "gate").touch()


@pytest.mark.slow
async def test_a_free_slot_goes_to_the_run_with_the_highest_priority(
    start, runner, client, tmp_path
):
    await start(slots=1)
    await runner.submit("tasks: {hold: {script: 'HOLD'}}")
    await runner.held()
    loop = (
        """tasks: {n: {for_each: [1, 2, 3], script: 'echo $REFLOAT_RUN_ID >> "$SCRATCH/order"'}}"""
    )
    for run_id, priority in (("low", -1), ("usual", 0), ("high", 1)):
        await runner.until(
            await runner.submit(loop, run_id=run_id, priority=priority),
            "NodeScheduled",
            node_id="n[2]",
        )

        async def has_been_seen(run_id=run_id):
            info = await client._bus.js.consumers_info("REFLOAT_WORK")
            return any(
                each.name == f"process-{run_id}" and each.delivered.consumer_seq for each in info
            )

        await eventually(has_been_seen)
    (tmp_path / "gate").touch()
    await runner.wait("low")
    assert lines(tmp_path / "order") == ["high"] * 3 + ["usual"] * 3 + ["low"] * 3


ARGO = "{apiVersion: argoproj.io/v1alpha1, kind: Workflow, metadata: {name: w}, spec: {entrypoint: a, templates: [{name: a, container: {image: busybox, command: ['true']}}]}}"


async def test_a_pool_reaches_the_tasks_of_called_and_generated_pipelines(pools, refloat, tmp_path):
    native = "tasks: {a: {command: ['true']}}"
    tasks = {}
    for name, source in (("native", native), ("argo", ARGO)):
        (tmp_path / f"{name}.yaml").write_text(source)
        tasks[name] = {"pipeline": f"{name}.yaml", "pool": "gpu"}
        tasks[f"made-{name}"] = {"pipeline_from": f"${{{{ params.{name} }}}}", "pool": "gpu"}
    run = await refloat.run({"params": {"native": native, "argo": ARGO}, "tasks": tasks})
    events = await refloat.events(run.run_id)
    asked, ran = (
        {e.node_id for e in events if e.type == kind} for kind in ("PoolWanted", "NodeScheduled")
    )
    assert (run.state, asked, len(ran)) == ("succeeded", ran, 4)
