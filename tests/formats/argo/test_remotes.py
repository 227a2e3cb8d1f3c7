"""Requests, and artifacts in buckets, at URLs and in git, against real servers on loopback."""

import asyncio
import io
import subprocess
import tarfile

import fsspec
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from refloat.common.problems import Invalid
from refloat.plan.remotes import Remote
from refloat_executor.storage.remotes.access import Access
from refloat_executor.storage.remotes.web import download
from tests.support import buckets
from tests.support.argo import ECHO, workflow

pytestmark = pytest.mark.slow


def secret(folder, name, **values):
    (folder / "home/secrets" / name).mkdir(parents=True)
    for key, value in values.items():
        (folder / "home/secrets" / name / key).write_text(value)


def through(place):
    """A workflow that exports a folder twice, and reads both back. `place` takes a key."""
    return workflow(f"""
        arguments: {{parameters: [{{name: key, value: packed.tgz}}]}}
        templates:
        - name: main
          steps:
          - - {{name: make, template: make}}
          - - {{name: idle, inline: {{container: {{command: ["true"]}}}}}}
            - {{name: use, template: use, arguments: {{artifacts: [{{name: packed, {place % "{{workflow.parameters.key}}"}}}]}}}}
          outputs: {{parameters: [{{name: read, valueFrom: {{parameter: "{{{{steps.use.outputs.result}}}}"}}}}]}}
        - name: make
          container: {{command: [sh, -c, "mkdir -p out/sub; echo A > out/sub/a; ln -s sub/a out/link"]}}
          outputs:
            artifacts:
            - {{name: packed, path: out, {place % "packed.tgz"}}}
            - {{name: plain, path: out, archive: {{none: {{}}}}, {place % "plain"}}}
            - {{name: zipped, path: out/sub/a, archive: {{zip: {{}}}}, {place % "a.zip"}}}
        - name: use
          inputs:
            artifacts:
            - {{name: packed, path: packed}}
            - {{name: plain, path: plain, {place % "plain/"}}}
            - {{name: zipped, path: zipped, archive: {{zip: {{}}}}, {place % "a.zip"}}}
            - {{name: maybe, path: maybe, optional: true, {place % "nothing"}}}
          container: {{command: [sh, -c, "echo $(readlink packed/link; cat packed/link plain/sub/a zipped; ls)"]}}
    """)


READ = {"read": "sub/a A A A packed plain zipped"}


@pytest.mark.skipif(not buckets.WEED, reason="needs SeaweedFS, in REFLOAT_TEST_WEED")
async def test_s3_with_the_workflows_own_keys(refloat, tmp_path, tmp_path_factory, monkeypatch):
    with buckets.s3(monkeypatch, tmp_path_factory.mktemp("s3")) as (address, files):
        secret(tmp_path, "s3", **buckets.S3_KEYS)
        keys = "accessKeySecret: {name: s3, key: key}, secretKeySecret: {name: s3, key: secret}"
        source = through(
            f's3: {{endpoint: "{address}", insecure: true, bucket: runs, key: "%s", {keys}}}'
        )
        run = await refloat.run(source)
        assert run.outputs == READ, (run.problems, run.cause)
        assert files.find("runs/plain") == ["runs/plain/sub/a"]
        with tarfile.open(
            fileobj=io.BytesIO(files.cat_file("runs/packed.tgz")), mode="r:gz"
        ) as tar:
            assert tar.getnames() == ["out", "out/link", "out/sub", "out/sub/a"]

        async def would_run():
            return [
                each.node_id
                for each in await refloat.client.forecast(run.run_id, from_nodes=["idle"])
                if each.action == "run"
            ]

        assert await would_run() == ["idle"]
        files.pipe_file("runs/plain/sub/a", b"changed")
        assert await would_run() == ["idle", "use"]

        missing = await refloat.run(source, {"key": "absent"})
        assert missing.cause.message.endswith("s3://runs/absent: there is no such object")
        (tmp_path / "home/secrets/s3/secret").write_text("a wrong one")
        assert (await refloat.run(source)).cause.rule == "output-undeliverable"


async def test_gcs_and_keys_without_a_bucket(refloat, monkeypatch):
    run = await refloat.run(through('s3: {key: "%s"}'))
    assert run.outputs == READ, (run.problems, run.cause)
    with buckets.gcs(monkeypatch):
        refloat.configure(argo={"artifact_repository": {"gcs": {"bucket": "runs"}}})
        run = await refloat.run(through('s3: {key: "%s"}'))
        assert run.outputs == READ, (run.problems, run.cause)
        assert (
            await asyncio.to_thread(fsspec.filesystem("gs").cat_file, "runs/plain/sub/a") == b"A\n"
        )


async def test_requests_urls_and_git(refloat, tmp_path):
    received = []

    async def answer(request):
        received.append(
            (request.method, request.path, request.headers.get("Token"), await request.text())
        )
        if request.path == "/moved":
            raise web.HTTPTemporaryRedirect("/there")
        return web.Response(
            text="body\n", status=404 if request.path == "/gone" else 200, headers={"x-id": "7"}
        )

    script = "git init -q; for n in 1 2; do echo $n > n; git add n; git -c user.name=a -c user.email=a@b commit -qm $n; git tag v$n; done"
    (repository := tmp_path / "repository").mkdir()
    await asyncio.to_thread(subprocess.run, script, shell=True, cwd=repository, check=True)
    secret(tmp_path, "api", token="a-long-token")
    app = web.Application()
    app.router.add_route("*", "/{path}", answer)
    async with TestServer(app, host="127.0.0.1") as server:
        url = f"http://127.0.0.1:{server.port}"
        source = workflow(f"""
            templates:
            - name: main
              steps:
              - - {{name: post, template: post}}
                - {{name: files, template: files}}
                - {{name: gone, continueOn: {{failed: true}}, inline: {{http: {{url: "{url}/gone"}}}}}}
                - {{name: wanted, inline: {{http: {{url: "{url}/gone", successCondition: "response.statusCode == 404 && response.headers['X-Id'][0] == '7'"}}}}}}
                - {{name: unmet, continueOn: {{failed: true}}, inline: {{http: {{url: "{url}/x", successCondition: "response.body contains 'soul'"}}}}}}
              outputs: {{parameters: [{{name: all, valueFrom: {{parameter: "{{{{steps.post.outputs.result}}}}{{{{steps.gone.status}}}} {{{{steps.unmet.status}}}}"}}}}]}}
            - name: post
              http: {{url: "{url}/moved", method: POST, body: "$(x) $$", headers: [{{name: Token, valueFrom: {{secretKeyRef: {{name: api, key: token}}}}}}]}}
            - name: files
              inputs: {{artifacts: [{{name: a, path: a, http: {{url: "{url}/file"}}}}, {{name: b, path: b, git: {{repo: "{repository}", revision: v1}}}}]}}
              container: {{command: [sh, -c, "cat a b/n > c"]}}
              outputs: {{artifacts: [{{name: c, path: c, archive: {{none: {{}}}}, http: {{url: "{url}/put"}}}}]}}
        """)
        run = await refloat.run(source)
    assert run.outputs == {"all": "body\nFailed Failed"}, (run.problems, run.cause)
    assert ("POST", "/there", "a-long-token", "$(x) $$") in received
    assert ("PUT", "/put", None, "body\n1\n") in received


@pytest.mark.parametrize(
    ("url", "is_allowed"),
    [
        ("https://s3.eu-west-1.amazonaws.com", True),
        ("http://minio.storage:9000", True),
        ("https://files.example.com/a", True),
        ("https://a.b.example.com/a", False),
        ("https://files.example.com@other.test/a", False),
        ("file:///data", False),
    ],
)
def test_a_deployed_executor_reaches_only_the_allowed_servers(url, is_allowed):
    access = Access(url, Remote(kind="http"), {}, None, ["minio.storage", "*.example.com"])
    if is_allowed:
        assert access.check_host(url) is None
    else:
        with pytest.raises(Invalid):
            access.check_host(url)


async def test_a_resume_reads_what_an_earlier_step_has_written_again(refloat):
    source = workflow("""
        arguments: {parameters: [{name: word, value: old}]}
        templates:
        - name: main
          steps:
          - - {name: put, template: put}
          - - {name: pass, template: echo, arguments: {parameters: [{name: text, value: "{{steps.put.outputs.result}}"}]}}
          - - {name: get, template: get, arguments: {parameters: [{name: key, value: "{{steps.pass.outputs.result}}"}]}}
          outputs: {parameters: [{name: read, valueFrom: {parameter: "{{steps.get.outputs.result}}"}}]}
        - name: put
          container: {command: [sh, -c, "echo {{workflow.parameters.word}} > out; echo key"]}
          outputs: {artifacts: [{name: out, path: out, s3: {key: key}}]}
        - name: get
          inputs: {parameters: [{name: key}], artifacts: [{name: a, path: a, s3: {key: "{{inputs.parameters.key}}"}}]}
          container: {command: [cat, a]}
    """, ECHO)  # fmt: skip
    run = await refloat.run(source)
    assert run.outputs == {"read": "old"}, (run.problems, run.cause)
    await refloat.client.retry(run.run_id, params={"word": "new"})
    assert (await refloat.wait(run.run_id)).outputs == {"read": "new"}


def test_debug_fetches_remote_inputs_and_exports_nothing(cli, tmp_path):
    (tmp_path / "w.yaml").write_text(through('s3: {key: "%s"}'))
    cli("run", tmp_path / "w.yaml", "--id", "r")
    assert cli("debug", "r", "use").out == f"{READ['read']}\n"
    next(tmp_path.rglob("keyed/a.zip")).unlink()
    cli("debug", "r", "make")
    assert "cannot fetch store://keyed/a.zip" in cli("debug", "r", "use", code=2).err


async def test_a_login_in_an_artifacts_url_is_sent_as_a_header(tmp_path):
    async def answer(request):
        return web.Response(text=request.headers["Authorization"])

    app = web.Application()
    app.router.add_get("/a", answer)
    async with TestServer(app, host="127.0.0.1") as server:
        url = f"http://a:b@127.0.0.1:{server.port}/a"
        access = Access(url, Remote(kind="http"), {}, None, ["127.0.0.1"])
        await asyncio.to_thread(download, access, tmp_path / "a")
    assert (tmp_path / "a").read_text() == "Basic YTpi"
