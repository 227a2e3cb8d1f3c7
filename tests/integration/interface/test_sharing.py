"""Refloat on a server that it shares: narrow permissions, limits, and other applications' streams."""

import asyncio
import os
from contextlib import asynccontextmanager

import nats as nats_py
import pytest

from refloat import Client, Refused, Unreachable
from refloat.bus.permissions import ROLES
from refloat.client.asynchronous import transport_of
from refloat_cli.services import ServiceName
from tests.support.cli import REPOSITORY
from tests.support.nats import Nats
from tests.support.pipelines import Runner, write
from tests.support.waiting import eventually

PERMISSIONS = (REPOSITORY / "docs/permissions.conf").read_text()
USERS = ", ".join(f"{{user: {r}, password: x, permissions: $REFLOAT_{r.upper()}}}" for r in ROLES)
EXIT = "tasks: {t: {script: exit}}"


def configuration(role="", without=""):
    head, name, rest = PERMISSIONS.partition(f"REFLOAT_{role.upper()} ")
    assert not without or f'"{without}"' in rest
    # The server reloads only a configuration that names the same folder.
    storage = f'jetstream {{ store_dir: "{os.environ["SCRATCH"]}/shared" }}'
    rest = rest.replace(f'"{without}"', '"nothing"', 1)
    return f"{head}{name}{rest}\n{storage}\naccounts {{ ML {{ jetstream: enabled, users: [{USERS}] }} }}"


def url(server, role):
    return f"nats://{role}:x@127.0.0.1:{server.port}"


@asynccontextmanager
async def installed(start, tmp_path, config, **settings):
    with Nats(tmp_path / "shared", config) as server:
        try:
            for name in sorted(ServiceName, key="scheduler".__ne__):
                await start(name, nats_url=url(server, name), http_port=0, **settings)
            yield server
        finally:
            await start.stop()


async def faults(client):
    diagnosis = await transport_of(client).diagnose()
    return [each.message for each in diagnosis.findings if not each.ok]


async def test_a_pipeline_runs_with_exactly_the_documented_permissions(start, tmp_path):
    source = write(
        tmp_path,
        """
        params: {data: {type: path}, text: ""}
        tasks:
          flaky: {script: test $REFLOAT_ATTEMPT = 3, retry: {limit: 1, backoff: 0.1}}
          tune:
            search: {space: {x: [1, 2]}, minimize: loss, trials: 2}
            script: echo loss=1
          copy:
            env: {DATA: "${{ params.data }}"}
            script: echo copying; cp "$DATA" "$REFLOAT_OUTPUTS/out"
            outputs: {out: path}
        """,
    )
    async with (
        installed(start, tmp_path, configuration()) as server,
        Client(url(server, "submitter")) as submitter,
        Client(url(server, "observer")) as observer,
    ):
        runner = Runner(observer, tmp_path)
        await submitter.submit(source, {"data": source, "text": "x" * 300_000}, run_id="r")
        assert (await runner.wait("r")).state == "failed"
        await submitter.retry("r")
        assert (await runner.wait("r")).state == "succeeded"
        assert await runner.log("r", "copy") == "copying\n"
        saved = await observer.download("r", "copy", "out", tmp_path / "out")
        assert saved.read_text() == source.read_text()
        await submitter.delete("r")
        assert (await observer.list(), await faults(observer)) == ([], [])
        assert "Violation" not in (server.folder / "log").read_text()


@pytest.mark.slow
async def test_a_missing_permission_is_named_by_doctor_why_and_the_client(start, tmp_path):
    async with (
        installed(start, tmp_path, configuration("tuner", "refloat.dead")) as server,
        Client(url(server, "submitter")) as submitter,
        Client(url(server, "observer")) as observer,
    ):
        assert await faults(observer) == [
            "NATS does not permit the tuner to publish to refloat.dead"
        ]
        server.reload(configuration("executor", "refloat.reports.*.*"))
        withdrawn = ["NATS does not permit the executor to publish to refloat.reports.*.*"]

        async def doctor_says(expected):
            return await faults(observer) == expected

        await eventually(lambda: doctor_says(withdrawn))
        await submitter.submit(EXIT, run_id="r")

        async def why_says_so():
            return withdrawn[0] in [
                f.message for f in (await observer._reader.explain("r")).findings
            ]

        await eventually(why_says_so)
        server.reload(configuration())
        assert (await Runner(observer, tmp_path).wait("r")).state == "succeeded"
        assert await faults(observer) == []
        with pytest.raises(
            Unreachable, match=r"does not permit this user to .*refloat\.(commands|replies)"
        ):
            await observer.submit(EXIT)
        assert "as an observer" in (await faults(submitter))[0]


async def test_a_service_waits_for_the_scheduler_and_does_not_start_unseen(start, tmp_path):
    with Nats(tmp_path / "shared", configuration("retry", "refloat.services.retry")) as server:
        with pytest.raises(Unreachable, match=r"subscribe to refloat\.services\.retry"):
            await start("retry", nats_url=url(server, "retry"))
        tuner, _ = await asyncio.gather(
            *(start(n, nats_url=url(server, n)) for n in ("tuner", "scheduler"))
        )
        assert tuner.is_ready
        await start.stop()


@pytest.mark.parametrize(
    ("name", "subject", "said"),
    [
        ("READS", "refloat.read.*", r"READS, with the subjects refloat\.read\.\*, takes"),
        ("REFLOAT_WORK", "jobs.>", r"REFLOAT_WORK, with the subjects jobs\.>, is not Refloat's"),
        ("KV_REFLOAT_RUNS", "$KV.REFLOAT_RUNS.>", "KV_REFLOAT_RUNS, with the subjects"),
        (
            "AUDIT",
            "refloat.work.x",
            r"AUDIT, with the subjects refloat\.work\.x, takes refloat\.work\.>",
        ),
    ],
)
async def test_another_applications_stream_is_named_and_left_alone(
    start, client, name, subject, said
):
    before = await client._bus.js.add_stream(name=name, subjects=[subject])
    with pytest.raises(Refused, match=said):
        await start("scheduler")
    assert (await client._bus.js.stream_info(name)).config == before.config


def account(limits):
    return f"accounts {{ A {{ jetstream {{ {limits} }}, users: [{{user: a, password: x}}] }} }}"


async def test_an_account_that_requires_sizes(start, tmp_path):
    limits = "max_bytes_required: true, max_file: 1Gi, max_mem: 0, max_ack_pending: 100, disk_max_stream_bytes: 100Mi"
    with Nats(tmp_path / "hosted", account(limits)) as server:
        nc = await nats_py.connect(url(server, "a"))
        await nc.jetstream().add_stream(name="OTHER", subjects=["other"], max_bytes=100 << 20)
        await start(nats_url=url(server, "a"))
        sizes = {
            each.config.name: each.config.max_bytes for each in await nc.jetstream().streams_info()
        }
        assert (sizes["REFLOAT_JOURNAL"], sum(sizes.values()) < 600 << 20) == (100 << 20, True)
        async with Client(url(server, "a")) as client:
            runner = Runner(client, tmp_path)
            run = await runner.run("tasks: {t: {for_each: '${{ range(20) }}', script: exit}}")
            assert (await client.get(run.run_id)).state == "succeeded"
            journal = await nc.jetstream().stream_info("REFLOAT_JOURNAL")
            journal.config.max_bytes = journal.state.bytes + 100
            await nc.jetstream().update_stream(journal.config)
            assert any(
                "stream REFLOAT_JOURNAL is too full" in each for each in await faults(client)
            )
            await client.delete(run.run_id)
        await start.stop()
        await nc.close()


@pytest.mark.parametrize(
    ("limits", "said"),
    [
        ("max_streams: 5", "Refloat needs 17"),
        ("max_bytes_required: true, max_file: 64Mi", "has 64 MiB left"),
    ],
)
async def test_an_account_that_is_too_small_is_named(start, tmp_path, limits, said):
    with Nats(tmp_path / "hosted", account(limits)) as server, pytest.raises(Refused, match=said):
        await start("scheduler", nats_url=url(server, "a"))
