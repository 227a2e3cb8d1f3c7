"""Looking up an image's entry point, in a registry that asks for a token as Docker Hub does."""

import base64
import json
from types import SimpleNamespace

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from refloat.config.operator_file import OperatorConfig
from refloat_executor.backends.kubernetes.client.registry import split_name
from refloat_executor.backends.kubernetes.tasks.entrypoints import Entrypoints
from refloat_executor.failures import Failed
from tests.support.argo import workflow
from tests.support.compiling import compile_text

DOCUMENTS = {
    "manifests/1": {"manifests": [{"digest": "other", "platform": {"os": "unknown"}}, {"digest": "own", "platform": {"os": "linux", "architecture": "amd64"}}]},
    "manifests/own": {"config": {"digest": "config"}},
    "blobs/config": {"config": {"Entrypoint": ["tool", "$A"], "Cmd": ["--help"]}},
}  # fmt: skip


async def registry(request):
    proof = request.headers.get("Authorization")
    if request.path == "/token":
        return web.json_response({"token": "t"}, status=200 if proof == "Basic YTpi" else 401)
    if proof != "Bearer t":
        challenge = f'Bearer realm="http://{request.host}/token",scope="repository:tool:pull"'
        return web.Response(status=401, headers={"WWW-Authenticate": challenge})
    return web.json_response(DOCUMENTS[request.path.removeprefix("/v2/tool/")])


async def test_the_images_own_command_follows_the_wrapper():
    source = workflow(
        "templates: [{name: main, container: {image: a}, outputs: {artifacts: [{name: a, path: a}]}}]"
    )
    task = compile_text(source, backend="kubernetes").plan.graphs["main"].nodes["main"].body
    app = web.Application()
    app.router.add_get("/{path:.*}", registry)
    async with TestServer(app, host="127.0.0.1") as server:
        host = f"127.0.0.1:{server.port}"
        logins = json.dumps({"auths": {f"https://{host}": {"username": "a", "password": "b"}}})

        async def get(path):
            return {"data": {".dockerconfigjson": base64.b64encode(logins.encode())}}

        config = SimpleNamespace(current=OperatorConfig(allowed_hosts=["127.0.0.1"]))
        executor = SimpleNamespace(lends_its_machine=False)
        cluster = SimpleNamespace(config=config, get=get, core_collection=lambda plural, _: plural)

        async def completed(secrets, **fields):
            main = {"name": "main", "image": f"{host}/tool:1", "command": ["wrapper"], **fields}
            pod = {"spec": {"containers": [main], "imagePullSecrets": secrets}}
            attempt = SimpleNamespace(task=task, lookup_scope="", executor=executor)
            await Entrypoints(cluster).complete(pod, attempt)
            return main["command"]

        assert await completed([{"name": "s"}]) == ["wrapper", "tool", "$$A", "--help"]
        assert await completed([{"name": "s"}], args=["go"]) == ["wrapper", "tool", "$$A"]
        with pytest.raises(Failed, match=r"cannot learn the entry point .* answered 401"):
            await completed([])

        config.current = OperatorConfig()
        with pytest.raises(Failed, match=r"may not have the executor reach 127\.0\.0\.1"):
            await completed([{"name": "s"}])
        executor.lends_its_machine = True
        assert await completed([{"name": "s"}]) == ["wrapper", "tool", "$$A", "--help"]


@pytest.mark.parametrize(
    ("image", "parts"),
    [
        ("busybox", ("registry-1.docker.io", "library/busybox", "latest")),
        ("docker.io/a/b:1", ("registry-1.docker.io", "a/b", "1")),
        ("localhost:5000/a:1@sha256:0", ("localhost:5000", "a", "sha256:0")),
    ],
)
def test_the_parts_of_an_images_name(image, parts):
    assert split_name(image) == parts
