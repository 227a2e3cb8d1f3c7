"""Trouble between the executor and the API server fails no task, and makes no second pod."""

from urllib.parse import urlsplit

import pytest

from tests.support.pipelines import verdicts
from tests.support.proxies import ApiProxy, TcpProxy
from tests.support.waiting import eventually

pytestmark = pytest.mark.cluster

SOURCE = """
defaults: {image: "python:3.11"}
tasks:
  first:
    script: echo before; until [ -e /tmp/gate ]; do sleep 0.1; done; echo after; echo 7 > "$REFLOAT_OUTPUTS/n"
    outputs: {n: int}
"""


def server_of(cluster):
    return cluster.kubectl(
        "config", "view", "--minify", "-o", "jsonpath={.clusters[0].cluster.server}"
    )


@pytest.mark.own_pod
async def test_a_cut_connection(start, runner, cluster, tmp_path, monkeypatch):
    server = urlsplit(server_of(cluster))
    async with TcpProxy(server.hostname, server.port) as proxy:
        monkeypatch.setenv(
            "KUBECONFIG", cluster.kubeconfig_via(tmp_path, f"https://127.0.0.1:{proxy.port}")
        )
        await start()
        running = await runner.submit(SOURCE)
        await runner.printed(running, "first", "before")
        proxy.cut()
        pod = await cluster.pod_of("first")
        await cluster.do("exec", pod, "--", "touch", "/tmp/gate")
        new = await runner.submit('tasks: {t: {image: "python:3.11", command: ["true"]}}')
        await runner.until(new, "FailureJudged", verdict="wait", rule="api-unreachable")
        await cluster.do(
            "wait", "--for=jsonpath={.status.containerStatuses[0].state.terminated}", f"pod/{pod}"
        )
        proxy.is_cut = False
        run = await runner.wait(running)
        assert (verdicts(run.node("first")), run.node("first").outputs) == ([None], {"n": 7})
        assert await runner.log(run, "first") == "before\nafter\n"
        assert verdicts((await runner.wait(new)).node("t")) == [None]
        await cluster.wait_until_empty()
        await start.stop()


@pytest.mark.own_pod
async def test_throttling_expiry_and_a_lost_reply(start, runner, cluster, tmp_path, monkeypatch):
    # With this quota, a second create is refused for the quota and not for its name.
    await cluster.quota(pods="1")
    token = await cluster.account_token({"apiGroups": [""], "resources": ["*"], "verbs": ["*"]})
    api_proxy = ApiProxy()
    async with api_proxy.serving(server_of(cluster), token) as url:
        monkeypatch.setenv("KUBECONFIG", cluster.kubeconfig_via(tmp_path, url, "first"))
        await start()
        api_proxy.token, api_proxy.faults = "second", [429, 503, "lost reply"]
        run_id = await runner.submit('tasks: {t: {image: "python:3.11", command: [echo, once]}}')
        await runner.until(run_id, "FailureJudged", rule="credential-expired")
        cluster.kubeconfig_via(tmp_path, url, "second")
        run = await runner.wait(run_id)
        waits = {
            event.rule for event in await runner.events(run_id) if event.type == "FailureJudged"
        }
        assert waits == {"credential-expired", "throttled", "api-unavailable", "api-unreachable"}
        assert (verdicts(run.node("t")), len(api_proxy.created)) == ([None], 1)
        assert await runner.log(run, "t") == "once\n"
        await eventually(lambda: api_proxy.expired_watches == 2)
        await start.stop()
