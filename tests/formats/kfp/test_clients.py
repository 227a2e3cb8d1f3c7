"""The ways to submit a KFP pipeline: as a Python file, a function or an archive."""

import asyncio
import shutil

import pytest

from refloat import BlockingClient, Refused
from refloat.client.loading import load
from tests.support.kfp import compile_to, compiled, pipeline, shown
from tests.support.pipelines import write

SCRIPT = """\
    from kfp import dsl
    from beside import WORD

    @dsl.component(base_image="python:3.11")
    def say(text: str) -> str:
        return text

    @dsl.pipeline
    def inner(text: str = "inner") -> str:
        return say(text=text).output

    @dsl.pipeline
    def outer() -> str:
        return inner(text=WORD).output

    print("chatter")
    if __name__ == "__main__":
        raise SystemExit("not for an import")
    """


@pytest.fixture
def script(tmp_path):
    """A Python file with two pipelines, which imports a module beside it."""
    write(tmp_path, "WORD = 'beside'", "beside.py")
    return write(tmp_path, SCRIPT, "flow.py")


@pytest.mark.slow
def test_the_command_runs_the_outermost_pipeline_or_the_named_one(cli, script):
    assert cli("run", script, "--json").json["outputs"] == {"Output": "beside"}
    assert cli("run", f"{script}:inner", "--json").json["outputs"] == {"Output": "inner"}


@pytest.mark.parametrize(
    ("old", "new", "name", "phrase"),
    [
        ("=text)", "=text).set_retry(1, backoff_duration=10)", "", r"flow.py:10: .*backoff_duration='10s'"),
        ("inner(text=WORD)", "say(text=WORD)", "", "several: inner, outer"),
        ("", "", ":outre", "no pipeline 'outre'. It has: say, inner, outer"),
        ("WORD).output", "WORD.output", "", r"flow.py:14: '\(' was never closed"),
    ],
)  # fmt: skip
def test_a_mistake_in_the_file_is_told_with_its_place(script, old, new, name, phrase):
    script.write_text(script.read_text().replace(old, new))
    with pytest.raises(Refused, match=phrase):
        load(f"{script}{name}")


async def test_a_client_submits_a_pipeline_function(refloat):
    run_id = await refloat.client.submit(pipeline("loops:doubled"), {"numbers": [4]})
    assert (await refloat.wait(run_id)).outputs == {"Output": [8]}

    def undecorated():
        pipeline("common:show")().set_retry(1, "60")

    line = undecorated.__code__.co_firstlineno + 1
    with pytest.raises(Refused, match=rf"test_clients.py:{line}: .*backoff_duration='60s'"):
        await refloat.client.submit(undecorated)


async def test_the_blocking_client(refloat, nats, tmp_path):
    def use():
        with BlockingClient(nats.url) as client:
            run_id = client.submit(pipeline("failures:guarded"), {"script": "echo oops >&2; false"})
            assert client.wait(run_id).state == "failed"
            assert b"".join(client.logs(run_id, "exit-handler-1/shell")) == b"oops\n"
            client.retry(run_id, params={"script": "printf fine"})
            assert list(client.events(run_id))[-1].type == "RunSucceeded"
            assert shown(client.get(run_id)) == ["fine"]
            with pytest.raises(Refused, match="no run"):
                client.get("other")

    await asyncio.to_thread(use)


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_a_package_gives_its_one_pipeline(tmp_path, kind):
    (folder := tmp_path / "package").mkdir()
    compile_to(folder, "pods:slow")
    (folder / "._pods-slow.yaml").write_text("what macOS adds")
    archive = shutil.make_archive(tmp_path / "packed", kind, folder)
    assert load(archive).source == compiled("pods:slow")
    with open(archive, "r+b") as stream:  # noqa: PTH123
        stream.truncate(200)
    with pytest.raises(Refused, match="cannot be read"):
        load(archive)
    compile_to(folder, "pods:selected")
    with pytest.raises(Refused, match="holds 2"):
        load(shutil.make_archive(tmp_path / "packed", kind, folder))
