"""A scheduler takes over a large run from its saved state, or else from the journal alone."""

import os
import pickle
import zlib

import pytest

from refloat.bus.journal import Journal
from refloat.bus.snapshots import Snapshots
from refloat_scheduler import core, saved_state
from refloat_scheduler.outbox import Outbox
from refloat_scheduler.writer import RunWriter
from tests.support.simulation import replay, snapshot
from tests.support.waiting import eventually

SOURCE = """
deadline: 1h
tasks:
  first: {script: 'exit 1', retry: {limit: 1, backoff: 0}, allow_failure: true}
  tune: {search: {space: {x: [1, 2]}, minimize: loss}, script: echo loss=1, cache: true}
  each:
    after: [first, tune]
    for_each: ${{ range(20) }}
    tasks: {t: {script: 'echo 1 > "$REFLOAT_OUTPUTS/n"', outputs: {n: int}, timeout: 1h}}
  gate: {after: each, approval: {}}
  last: {after: gate, command: ["true"]}
"""


class Harmful:
    def __reduce__(self):
        return os.mkdir, (os.environ["SCRATCH"] + "/harm",)


@pytest.mark.parametrize("fault", [None, "damaged", "harmful", "other code"])
async def test_a_takeover_has_the_state_of_the_whole_journal(
    start, runner, monkeypatch, tmp_path, fault
):
    monkeypatch.setattr(saved_state, "INTERVAL", 60)
    await start()
    run_id, bus = await runner.submit(SOURCE, run_id="r"), runner.client._bus
    uid = (await runner.until(run_id, "GateReached")).run_uid
    await eventually(lambda: saved_state.SavedState(bus, run_id).load(uid, 60))
    await start.stop()
    stored = Snapshots(bus, run_id, uid)
    if fault == "damaged":
        await stored.put_state(0, b"x" * 100)
    elif fault == "harmful":
        await stored.put_state(0, zlib.compress(saved_state._version() + pickle.dumps(Harmful())))
    elif fault:
        monkeypatch.setattr(saved_state, "_version", lambda: bytes(32))
    applied, apply = [], core.apply
    with monkeypatch.context() as patch:
        patch.setattr(core, "apply", lambda run, event: (applied.append(event), apply(run, event)))
        run, _, _ = await RunWriter(bus, Outbox(bus), run_id)._replay()
    journal = [each async for commit in Journal(bus, run_id).read() for each in commit]
    assert snapshot(run) == snapshot(replay(journal))
    assert (len(applied) < len(journal), (tmp_path / "harm").exists()) == (not fault, False)
    await start()
    await runner.client.approve(run_id, "gate")
    assert (await runner.wait(run_id)).state == "succeeded"


def test_a_scheduler_whose_files_were_upgraded_saves_nothing_that_the_next_would_read(monkeypatch):
    version = saved_state._version.__wrapped__
    upgraded = version()
    assert version() == upgraded
    monkeypatch.setattr(saved_state, "_IMPORTED_AT", 0)
    assert version() != upgraded
