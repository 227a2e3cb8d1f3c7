"""With no option set, a KFP run gets no stale result and loses no work."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.support.kfp import compile_to, run_kfp
from tests.support.pipelines import verdicts


async def test_the_cache_misses_after_a_secret_or_a_module_changes(
    start, runner, tmp_path, monkeypatch
):
    secret, module = tmp_path / "home/secrets/login/word", tmp_path / "modules/own_module.py"
    secret.parent.mkdir(parents=True)
    module.parent.mkdir()
    monkeypatch.setenv("PYTHONPATH", str(module.parent))
    await start()
    for word, is_cached in (("first", False), ("first", True), ("the second", False)):
        if not is_cached:
            secret.write_text(word)
            module.write_text(f"WORD = {word[::-1]!r}")
        run = await run_kfp(runner, "keeping:environment")
        assert run.node("from-module").outputs == {"Output": word[::-1]}
        assert run.node("shell").outputs == {"said": str(len(word))}
        assert [bool(node.cached_from) for node in run.nodes] == [is_cached] * 2


@pytest.mark.slow
def test_the_cache_misses_in_another_virtual_environment(cli, tmp_path):
    source = compile_to(tmp_path, "keeping:from_module")
    for word in ("one", "two"):
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / word], check=True)
        [packages] = (tmp_path / word).glob("lib/*/site-packages")
        (packages / "own_module.py").write_text(f"WORD = {word!r}")
        for installed in Path(sysconfig.get_path("purelib")).iterdir():  # It needs kfp.
            (packages / installed.name).symlink_to(installed)
        path = f"{tmp_path / word}/bin{os.pathsep}{os.environ['PATH']}"
        assert cli("run", source, "--json", PATH=path).json["outputs"] == {"Output": word}


async def test_an_import_that_cannot_be_fetched_fails_its_reader(refloat, tmp_path, monkeypatch):
    for name in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("fsspec.filesystem", lambda *_, **__: pytest.fail("a bucket was asked"))
    for uri, phrase in (
        (f"{tmp_path}/data", "no such file"),
        ("minio://bucket/data", "no MinIO server"),
    ):
        run = await run_kfp(refloat, "keeping:counts", {"uri": uri}, "failed")
        assert phrase in run.cause.message


async def test_an_image_whose_name_is_computed_fails_its_reader(refloat):
    run = await run_kfp(refloat, "imports:computed", {"uri": "oci://registry.invalid/m"}, "failed")
    assert "cannot unpack an image" in run.cause.message
    assert verdicts(run.node("read")) == [("fatal", "input-unavailable")]


async def test_files_beside_an_output_and_its_returned_uri_outlive_the_task(refloat):
    run = await run_kfp(refloat, "keeping:beside")
    assert run.outputs["loaded"] == ["pickled", "pickled", "words"]
    later = await run_kfp(refloat, "keeping:imports", {"uri": run.outputs["uri"]})
    await refloat.client.delete(run.run_id)
    assert later.outputs == {"Output": "weights"}
    again = await run_kfp(refloat, "keeping:imports", {"uri": run.outputs["uri"]}, cache=False)
    assert again.outputs == {"Output": "weights"}


async def test_a_missing_value_does_not_lose_the_model(refloat):
    run = await run_kfp(refloat, "keeping:forgets", state="failed")
    assert "score" in run.cause.message
    saved = await refloat.client.download(run.run_id, "forgets", "model", refloat.folder / "model")
    assert saved.read_text() == "weights"
