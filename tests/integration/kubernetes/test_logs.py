"""A container's log is copied whole, or else its gap is marked and no metric rests on it."""

import asyncio
from contextlib import AsyncExitStack
from types import SimpleNamespace

import pytest

from refloat.plan.search import Collector
from refloat_executor.attempts import resumable_log
from refloat_executor.attempts.resumable_log import ResumableLog
from refloat_executor.backends.kubernetes.client import logs
from refloat_executor.masking import Mask
from refloat_executor.metrics.meter import Meter
from refloat_executor.storage import capped_log
from refloat_executor.storage.store import Store
from tests.support.api_server import open_api
from tests.support.kubelet import Kubelet
from tests.support.waiting import TIMEOUT, eventually

GAP = resumable_log.SOURCE_GAP_NOTE.decode()


class Executor:
    """An executor's part in one log. Each has a disk of its own, and they share the store."""

    def __init__(self, path):
        self.path, self.meter = path, Meter(Collector(names=["loss"], live=True))
        self.log = ResumableLog(path, Store(path.parent / "store"), "saved", self.meter)

    async def has_read(self, loss):
        await eventually(lambda: loss in self.meter.curve)

    async def leave(self):
        await self.log.save()
        await self.follower.close()

    async def finish(self):
        """Returns the log's text, and what is known of the metric."""
        await self.follower.finish(TIMEOUT)
        capped_log.complete_log(self.path)
        return self.path.read_text(), self.meter.finish(Mask()).metrics.get("loss")


@pytest.fixture
async def kubelet(kubeconfig):
    async with Kubelet() as kubelet:
        kubelet.write_kubeconfig(kubeconfig)
        yield kubelet


@pytest.fixture
async def follow(kubelet, tmp_path):
    """Starts an executor. Each but the first adopts the log."""
    secrets = SimpleNamespace(mask=Mask(), withheld=None, refresh=lambda: asyncio.sleep(0))
    secrets.mask.add("a password", b"hunter2")
    executors = []
    async with open_api() as api, AsyncExitStack() as stack:

        async def follow(label="", container="main"):
            executors.append(executor := Executor(tmp_path / f"log-{len(executors)}"))
            if len(executors) > 1:
                await executor.log.restore()
            kubelet.streams = []
            executor.follower = logs.LogFollower(
                api,
                "/pod",
                container,
                kubelet.started_at,
                executor.log,
                secrets,
                asyncio.Event(),
                label,
            )
            executor.follower.meter = executor.meter
            stack.push_async_callback(executor.log.close)
            stack.push_async_callback(executor.follower.close)
            await eventually(lambda: kubelet.streams)
            return executor

        yield follow


async def test_a_long_log_keeps_its_ends_and_its_metrics(kubelet, follow, monkeypatch):
    monkeypatch.setattr(capped_log, "START_BYTES", 1000)
    monkeypatch.setattr(capped_log, "END_BYTES", 1000)
    monkeypatch.setattr(resumable_log, "_PART", 300)
    first = await follow("[a] ")
    await kubelet.print(*(f"hunter2 loss={number}\n" for number in range(1000)))
    await eventually(lambda: first.meter.finish(Mask()).metrics.get("loss", {}).get("max") == 999)
    await first.leave()
    kept, loss = await (await follow("[a] ")).finish()
    assert loss == {"min": 0, "max": 999, "latest": 999}
    assert kept.startswith("".join(f"[a] *** loss={number}\n" for number in range(60)))
    assert kept.endswith("[a] *** loss=999\n")
    assert "hunter2" not in kept
    assert len(kept) < 8000


async def test_a_rotation_just_before_the_end_is_no_gap(kubelet, follow):
    executor = await follow()
    await kubelet.print("loss=1\n")
    await executor.has_read(1)
    await kubelet.print("loss=2\n")
    kubelet.rotate()
    kubelet.exit()
    assert await executor.finish() == ("loss=1\nloss=2\n", {"min": 1, "max": 2, "latest": 2})


async def test_a_dead_stream_is_replaced_and_a_quiet_one_is_kept(kubelet, follow, monkeypatch):
    monkeypatch.setattr(logs, "_QUIET", 0.01)
    monkeypatch.setattr(logs, "_PATIENCE", 0.2)
    executor = await follow()
    await kubelet.print("loss=1\n")
    await executor.has_read(1)
    kubelet.drop_in_silence()
    await kubelet.print("loss=2\n")
    await executor.has_read(2)
    monkeypatch.setattr(logs, "_PATIENCE", TIMEOUT)
    kubelet.rotate()
    asked = kubelet.asked
    await eventually(lambda: kubelet.asked > asked + 3)
    await kubelet.print("loss=3\n")
    kubelet.exit()
    assert (await executor.finish())[0] == "loss=1\nloss=2\nloss=3\n"


@pytest.mark.parametrize("label", ["", "[a] "])
async def test_an_adopter_has_what_was_rotated_away(kubelet, follow, tmp_path, label):
    first = await follow(label)
    await kubelet.print("loss=1\n")
    kubelet.rotate()
    await kubelet.print("loss=2\rhunt")
    await first.has_read(2)
    await first.leave()
    kubelet.append("er2 loss=3\n")
    second = await follow(label)
    assert await second.finish() == (
        f"{label}loss=1\n{label}loss=2\n*** loss=3\n",
        {"min": 1, "max": 3, "latest": 3},
    )
    assert second.meter.curve == [1, 2, 3]


@pytest.mark.parametrize(("later", "loss"), [("", None), ("loss=3\n", {"latest": 3})])
async def test_what_was_rotated_away_unread_is_a_gap(kubelet, follow, later, loss):
    first = await follow()
    await kubelet.print("loss=2\n")
    await first.has_read(2)
    await first.leave()
    await kubelet.print("loss=1\n")
    kubelet.rotate()
    await kubelet.print(*filter(None, [later]))
    second = await follow()
    kubelet.exit()
    assert await second.finish() == (f"loss=2\n{GAP}{later}", loss)


@pytest.mark.parametrize(
    ("after", "expected"),
    [
        (1, ("loss=1\n", {"min": 1, "max": 1, "latest": 1})),
        (9, (f"{GAP}loss=1\n", {"latest": 1})),
    ],
)
async def test_without_a_snapshot_only_an_early_line_shows_the_start(
    kubelet, follow, after, expected
):
    await (await follow()).follower.close()
    await kubelet.print("loss=1\n", after=after)
    assert await (await follow()).finish() == expected


async def test_a_pod_that_goes_before_its_end_is_read(kubelet, follow):
    executor = await follow()
    await kubelet.print("loss=2\n")
    await executor.has_read(2)
    kubelet.is_gone = True
    kubelet.streams[0].cut()
    assert await executor.finish() == (f"loss=2\n{GAP}", None)


async def test_a_container_that_went_between_two_executors(kubelet, follow):
    first = await follow("[a] ")
    await kubelet.print("loss=2\n")
    await first.has_read(2)
    await first.leave()
    second = await follow("[b] ", "other")
    await second.follower.finish(TIMEOUT)
    second.log.mark_unread_sources()
    assert second.path.read_text() == f"[a] loss=2\n[b] loss=2\n\n[a] {GAP}"
    assert second.meter.finish(Mask()).metrics == {}
