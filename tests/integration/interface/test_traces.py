"""A caller's trace goes on through a run, as a collector on loopback receives it over OTLP."""

import asyncio
import json
import sys

import pytest
from aiohttp import web
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import TracerProvider

from refloat import BlockingClient
from tests.support.nats import free_port
from tests.support.waiting import eventually

TRACE, CALLER = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
OWN_SPAN = """
import os
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.propagate import extract
from opentelemetry.sdk.trace import TracerProvider, export
(provider := TracerProvider()).add_span_processor(export.SimpleSpanProcessor(OTLPSpanExporter()))
provider.get_tracer("task").start_span("own", extract({"traceparent": os.environ["TRACEPARENT"]})).end()
"""
PRINT = "tasks: {t: {script: 'echo ${TRACEPARENT:-none}'}}"


@pytest.fixture
async def spans(monkeypatch):
    received = []

    async def collect(request):
        for resource in ExportTraceServiceRequest.FromString(await request.read()).resource_spans:
            received.extend(span for scope in resource.scope_spans for span in scope.spans)
        return web.Response()

    (app := web.Application()).router.add_post("/v1/traces", collect)
    await (server := web.AppRunner(app)).setup()
    await web.TCPSite(server, "127.0.0.1", port := free_port()).start()
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{port}")
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "50")
    yield received
    await server.cleanup()


def lineage(spans, span):
    parent = next((each for each in spans if each.span_id == span.parent_span_id), None)
    return [span.name, *(lineage(spans, parent) if parent else [span.parent_span_id.hex()])]


async def test_a_trace_goes_from_a_header_to_a_tasks_own_span(spans, start, runner):
    await start()
    tasks = {
        "loop": {"for_each": [1], "command": [sys.executable, "-c", OWN_SPAN]},
        "flaky": {"script": "test $REFLOAT_ATTEMPT = 2", "retry": {"limit": 1, "backoff": 0}},
    }
    command = {"type": "RunSubmitted", "run_id": "r", "labels": {"team": "a"}}
    command["source"] = json.dumps({"name": "demo", "tasks": tasks})
    await runner.client._bus.js.publish(
        "refloat.commands.RunSubmitted",
        json.dumps(command).encode(),
        headers={"Traceparent": f"00-{TRACE}-{CALLER}-01"},
    )
    [run] = await eventually(lambda: [each for each in spans if each.name == "run demo"])
    assert {each.trace_id.hex() for each in spans} == {TRACE}
    [own] = (each for each in spans if each.name == "own")
    assert lineage(spans, own) == [
        "own",
        "attempt loop",
        "node loop",
        "node loop",
        "run demo",
        CALLER,
    ]
    assert [each.status.code for each in spans if each.name == "attempt flaky"] == [2, 0]
    assert run.start_time_unix_nano < own.start_time_unix_nano < run.end_time_unix_nano
    assert {each.key: each.value.string_value for each in run.attributes}[
        "refloat.label.team"
    ] == "a"


async def test_the_client_sends_its_span_and_a_run_without_one_has_its_own_trace(
    spans, start, runner, nats
):
    await start()

    def submit_in_a_span():
        with (
            TracerProvider().get_tracer("").start_as_current_span("caller") as span,
            BlockingClient(nats.url) as client,
        ):
            client.submit("name: called\ntasks: {t: {script: sleep 600}}", run_id="r")
        return f"{span.get_span_context().span_id:016x}"

    caller = await asyncio.to_thread(submit_in_a_span)
    await runner.until("r", "NodeStarted")
    await runner.client.cancel("r", force=True)
    await runner.run(f"name: alone\n{PRINT}")
    await eventually(lambda: "run alone" in [each.name for each in spans])
    parents = {
        each.name: each.parent_span_id.hex() for each in spans if each.name.startswith("run")
    }
    assert parents == {"run called": caller, "run alone": ""}


async def test_without_a_collector_a_task_gets_the_callers_span(refloat, monkeypatch):
    assert await refloat.log(await refloat.run(PRINT), "t") == "none\n"
    monkeypatch.setenv("TRACEPARENT", given := f"00-{TRACE}-{CALLER}-00")
    assert await refloat.log(await refloat.run(PRINT), "t") == f"{given}\n"


@pytest.mark.slow
def test_tracing_that_is_off_is_not_imported_and_a_dead_collector_stops_nothing(cli, tmp_path):
    (file := tmp_path / "p.yaml").write_text(PRINT)
    assert "opentelemetry.sdk" not in cli("run", file, PYTHONPROFILEIMPORTTIME="1").err
    nowhere = f"http://127.0.0.1:{free_port()}"
    assert (
        cli("run", file, "--json", OTEL_EXPORTER_OTLP_ENDPOINT=nowhere).json["state"] == "succeeded"
    )
