"""`cancel --force` and `delete` work with no executor, and on a server that is full."""

import itertools
from contextlib import suppress

import pytest
from nats.js.errors import APIError

from refloat import Refused
from refloat.bus.peeking import subjects_of
from refloat.bus.stalls import find_stalls
from refloat.bus.storage_limit import is_full
from refloat.client.sending import send_command
from refloat.config.settings import load_settings
from refloat.protocol.events import RunCancelRequested
from refloat.service.doctor import examine
from tests.support.nats import Nats
from tests.support.pipelines import is_alive, lines, stored_files
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

HELD = """
    tasks:
      first: {script: 'echo first >> $SCRATCH/starts'}
      each: {script: 'HOLD', for_each: [1, 2, 3], parallelism: 2, after: [first]}
    finally:
      tidy: {script: 'echo tidy >> $SCRATCH/starts'}
"""
LARGE = """
    tasks:
      each:
        for_each: ${{ range(30) }}
        script: 'head -c 750000 /dev/urandom | base64 -w0 > $REFLOAT_OUTPUTS/text'
        outputs: {text: str}
"""
LIMITS = {
    "server": "jetstream { max_file_store: 8MB }",
    "account": "accounts { A { jetstream { max_file: 8MB }, users [{user: u, password: p}] } }\n"
    "no_auth_user: u",
}


@pytest.fixture
def nats(request, tmp_path):
    with Nats(tmp_path / "nats", LIMITS.get(getattr(request, "param", None))) as server:
        yield server


async def test_a_forced_cancel_ends_the_run_at_once_and_a_retry_goes_on(refloat):
    client, run_id = refloat.client, await refloat.submit(HELD)
    pids = await refloat.held(2)
    await client.cancel(run_id, force=True)
    assert [each.state for each in await client.list()] == ["cancelled"]
    await eventually(lambda: not any(map(is_alive, pids)))
    assert lines(refloat.folder / "starts") == ["first"]
    with pytest.raises(Refused, match="already ended"):
        await client.cancel(run_id, force=True)

    (refloat.folder / "gate").touch()
    await client.retry(run_id)
    assert (await refloat.wait(run_id)).state == "succeeded"
    assert lines(refloat.folder / "starts") == ["first", "tidy"]


async def test_a_late_copy_of_a_forced_cancel_leaves_the_next_epoch_alone(start, runner):
    await start("scheduler", "compiler")
    bus, run_id = runner.client._bus, await runner.submit(HELD)
    await runner.until(run_id, "NodeScheduled")
    command = RunCancelRequested(run_id=run_id, force=True)
    await send_command(bus, command)
    assert await subjects_of(bus, "REFLOAT_WORK", "refloat.work.attempts.>") == {}
    await runner.client.retry(run_id)
    assert (await send_command(bus, command)).epoch == 1
    assert (await runner.client.get(run_id)).state == "running"


@pytest.mark.parametrize("nats", ["server", "account"], indirect=True)
async def test_a_run_that_has_filled_the_server_can_be_ended_and_deleted(refloat):
    client, bus = refloat.client, refloat.client._bus
    run_id, numbers = await refloat.submit(LARGE), itertools.count()

    async def fill_what_is_left():
        """Large writes fail first, and would leave room for the small ones of a cancel."""
        if (await bus.js.stream_info("OBJ_REFLOAT_BLOBS")).state.bytes < 4_000_000:
            return False
        for size in (100_000, 1000, 0):
            with suppress(APIError):
                while True:
                    await bus.put("REFLOAT_NOTES", f"filler.{next(numbers)}", bytes(size))
        return await is_full(bus)

    await eventually(fill_what_is_left)
    [summary] = await client.list()

    async def is_explained():
        await fill_what_is_left()  # Each message that a service acknowledges frees a little room.
        return "storage is full" in str(await find_stalls(bus, summary))

    await eventually(is_explained)
    await client.cancel(run_id, force=True)
    assert [each.state for each in await client.list()] == ["cancelled"]
    await fill_what_is_left()
    await client.delete(run_id)
    assert await client.list() == []
    assert await subjects_of(bus, "REFLOAT_JOURNAL") == {}
    # An executor that stops waits a minute for room, if it has an outcome to report.
    await bus.js.purge_stream("KV_REFLOAT_NOTES", subject="$KV.REFLOAT_NOTES.filler.*")


async def test_why_and_doctor_say_what_a_run_is_waiting_for(start, runner, nats):
    bus = runner.client._bus

    async def reasons():
        [summary] = await runner.client.list()
        return [(each.ok, each.message) for each in await find_stalls(bus, summary)]

    async def expect(ok, message):
        async def is_so():
            return await reasons() == [(ok, message)]

        await eventually(is_so)

    await start("scheduler")
    run_id = await runner.submit("tasks: {a: {script: 'HOLD', for_each: [1, 2, 3]}}")
    await expect(False, "the run is waiting to be compiled, but no compiler service is running")
    await start("compiler")
    absent = "the run needs an executor, but no executor of the process back end is running"
    await expect(False, absent)
    findings = await examine(bus, load_settings(nats_url=nats.url))
    assert f"{run_id}: {absent}" in [each.message for each in findings if not each.ok]
    await start("executor", slots=1)
    await expect(True, "the run has 2 attempts waiting for a free slot")


@pytest.mark.parametrize("nats", ["server"], indirect=True)
async def test_a_delete_works_although_the_reserve_is_used_up(refloat):
    client, bus = refloat.client, refloat.client._bus
    run = await refloat.run("tasks: {a: {script: 'echo logged'}}")
    await bus.js.purge_stream("KV_REFLOAT_CLAIMS", subject="$KV.REFLOAT_CLAIMS.reserve.>")
    with suppress(APIError):
        for number in itertools.count():
            await bus.put("REFLOAT_NOTES", f"filler.{number}", bytes(500_000))
    assert await is_full(bus)
    await client.delete(run.run_id)
    assert await client.list() == []
    await bus.js.purge_stream("KV_REFLOAT_NOTES")
    await eventually(lambda: not stored_files(refloat.folder))


@pytest.mark.parametrize("nats", ["server"], indirect=True)
async def test_a_result_that_does_not_fit_holds_no_slot_and_says_so(start, runner):
    await start(slots=1)
    await (await runner.client._bus.js.create_object_store("BALLAST")).put("b", bytes(5_000_000))
    script = "head -c 2900000 /dev/urandom | base64 -w0 > $REFLOAT_OUTPUTS/text"
    run_id = await runner.submit({"tasks": {"a": {"script": script, "outputs": {"text": "str"}}}})
    waiting = await runner.until(run_id, "NodeWaiting")
    assert "NATS server has no room" in waiting.facts.message
    assert (await runner.run("tasks: {a: {command: ['true']}}")).state == "succeeded"
    await runner.client.cancel(run_id)
    assert (await runner.wait(run_id)).state == "cancelled"
