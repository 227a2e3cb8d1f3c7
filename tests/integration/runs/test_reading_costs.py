"""Following a log replays no journal, and a download makes no needless request."""

from collections import Counter

import pytest

from refloat import Refused
from refloat.bus.journal import Journal
from refloat.client import asynchronous
from refloat.client.bus_reader import BusReader
from refloat.client.bus_transport import BusTransport

TALK = "tasks: {t: {script: 'echo one; HOLD; echo two'}}"


@pytest.mark.parametrize("given", ["id", "run"])
async def test_following_a_log_reads_each_event_once(refloat, tmp_path, monkeypatch, given):
    client, seen, polls, read = refloat.client, Counter(), [], Journal.read
    run_id = await refloat.submit(TALK)
    await refloat.until(run_id, "NodeStarted")

    async def counting(self):
        is_clients = self._bus is client._bus
        async for commit in read(self):
            seen.update(event.seq for event in commit if is_clients)
            yield commit

    async def polling(self, run_id):
        polls.append(run_id)
        if len(polls) == 5:
            (tmp_path / "gate").touch()
        return await summary(self, run_id)

    summary = BusReader.summary
    monkeypatch.setattr(BusReader, "summary", polling)
    monkeypatch.setattr(Journal, "read", counting)
    monkeypatch.setattr(asynchronous, "_LOG_POLL_INTERVAL", 0.01)
    run = run_id if given == "id" else await client.get(run_id)
    seen.clear()
    log = b"".join([chunk async for chunk in client.logs(run, "t", follow=True)])
    assert (log, set(seen.values())) == (b"one\ntwo\n", {1})


async def test_following_the_log_of_a_run_that_was_replaced_is_refused(refloat, client):
    await refloat.submit(TALK, run_id="r")
    await refloat.until("r", "NodeStarted")
    old = await client.get("r")
    await client.cancel("r")
    await refloat.wait("r")
    assert [chunk async for chunk in client.logs(old, "t", follow=True)] in ([], [b"one\n"])
    await client.delete("r")
    await refloat.submit(TALK, run_id="r")
    with pytest.raises(Refused, match="there is no run"):
        _ = [chunk async for chunk in client.logs(old, "t", follow=True)]


async def test_a_small_file_takes_one_request_and_an_empty_one_none(refloat, tmp_path, monkeypatch):
    script = 'mkdir "$REFLOAT_OUTPUTS/o"; cd "$REFLOAT_OUTPUTS/o"; touch $(seq 50); echo x > full'
    run = await refloat.run({"tasks": {"t": {"script": script, "outputs": {"o": "path"}}}})
    asked, read_chunk = [], BusTransport._read_chunk

    async def counting(self, subjects, request):
        asked.append(request.member)
        return await read_chunk(self, subjects, request)

    monkeypatch.setattr(BusTransport, "_read_chunk", counting)
    saved = await refloat.client.download(run.run_id, "t", "o", tmp_path / "saved")
    assert (len([*saved.iterdir()]), (saved / "full").read_text()) == (51, "x\n")
    assert [member for member in asked if member is not None] == ["full"]
