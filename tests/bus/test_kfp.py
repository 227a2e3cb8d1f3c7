"""Pipelines compiled by the real SDK, run as processes."""

import importlib.util
import zipfile

from tests.support.kfp import check_training, check_values, compile_to, compile_training
from tests.support.pipelines import verdicts


async def test_prepare_train_evaluate(refloat, tmp_path):
    await check_training(refloat, await refloat.run(compile_training(tmp_path), {"rows": 50}))


async def test_values_arrive_as_the_component_typed_them(refloat, tmp_path):
    check_values(await refloat.run(compile_to(tmp_path, "flat:values"), {"whole": "5"}))


async def test_a_memory_limit_from_an_upstream_output_is_fatal(refloat, tmp_path):
    run = await refloat.run(compile_to(tmp_path, "flat:sized"))
    assert verdicts(run.node("with-default-2")) == [("fatal", "invalid-spec")]
    assert "resourceMemoryLimit" in run.cause.message


def build_wheel(folder, name, word):
    with zipfile.ZipFile(folder / f"{name}-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name}.py", f"WORD = {word!r}")
        info = f"{name}-1.dist-info"
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{info}/RECORD", "")


async def test_packages_go_into_one_cached_environment(start, runner, tmp_path, monkeypatch):
    build_wheel(tmp_path, "greeting", "hello")
    build_wheel(tmp_path, "farewell", "goodbye")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    await start()
    pipeline = compile_to(tmp_path, "flat:packages")

    run = await runner.run(pipeline)
    hello, first = run.node("first").outputs["Output"].split()
    goodbye, second = run.node("second").outputs["Output"].split()
    assert (hello, goodbye) == ("hello", "goodbye")
    assert first == second
    assert first.startswith(str(tmp_path / "home"))
    importlib.invalidate_caches()
    assert importlib.util.find_spec("greeting") is None
    assert verdicts(run.node("hopeless")) == [("fatal", "package-install-failed")]
    assert "no-such-package" in run.cause.message

    for wheel in tmp_path.glob("*.whl"):
        wheel.unlink()
    assert (await runner.run(pipeline)).node("first").outputs == run.node("first").outputs
