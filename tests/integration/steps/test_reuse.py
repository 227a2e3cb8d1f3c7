"""An edit reruns the steps that it reaches and no others, in the cache and in a resume."""

import json
import random
import subprocess

import pytest

from refloat import Refused
from tests.support import generated_codebases as generated
from tests.support.pipelines import stored_files
from tests.support.steps import ran
from tests.support.waiting import eventually

TRAIN = """
    import model

    @refloat.task
    def load(name):
        return Path(name).read_text()

    @refloat.task
    def fit(data):
        return model.fit(data)

    @refloat.task
    def passed_on(fitted):
        return fitted

    @refloat.task
    def predict(fitted):
        return fitted.predict()

    @refloat.pipeline(cache=True)
    def train(name="a.txt"):
        return predict(passed_on(fit(load(name))))
"""
MODEL = """
    class Model:
        def predict(self):
            return self.size + 1

    def fit(data):
        fitted = Model()
        fitted.size = len(data)
        return fitted
"""


@pytest.mark.slow
async def test_the_cache_follows_code_data_and_the_classes_in_pickles(refloat, codebase):
    file = codebase.write(TRAIN, model=MODEL)
    for name in ("a.txt", "b.txt", "README.md"):
        codebase.put(name, "abc")

    async def outcome():
        run = await refloat.run(file)
        return run.outputs.get("result"), ran(run)

    assert await outcome() == (4, {"load", "fit", "passed_on", "predict"})
    codebase.edit("train.py", "@refloat.task\ndef fit", "# Fits.\n@refloat.task(retry=3)\ndef fit")
    codebase.put("README.md", "new")
    codebase.put("b.txt", "new")
    assert await outcome() == (4, set())
    # The pickle's bytes stay the same, and neither of the last two steps names the class.
    codebase.edit("model.py", "+ 1", "+ 2")
    assert await outcome() == (5, {"fit", "passed_on", "predict"})
    codebase.put("a.txt", "abcd")
    assert await outcome() == (6, {"load", "fit", "passed_on", "predict"})


@pytest.mark.slow
async def test_a_constant_follows_its_class_and_a_dict_its_order(refloat, codebase):
    file = codebase.write("""
        class Scale:
            def by(self):
                return 2

        @refloat.task(cache=True)
        def apply(scale, table):
            return [scale.by(), *table]

        @refloat.pipeline
        def train():
            return apply(Scale(), {"a": 1, "b": 1})
    """)
    assert (await refloat.run(file)).outputs == {"result": [2, "a", "b"]}
    codebase.edit("train.py", "return 2", "return 3")
    assert (await refloat.run(file)).outputs == {"result": [3, "a", "b"]}
    codebase.edit("train.py", '"a": 1, "b": 1', '"b": 1, "a": 1')
    assert (await refloat.run(file)).outputs == {"result": [3, "b", "a"]}


async def test_a_retry_takes_the_new_code_and_the_forecast_names_the_function(refloat, codebase):
    file = codebase.write(TRAIN.replace("(cache=True)", ""), model=MODEL.replace("len(", "length("))
    codebase.put("a.txt", "abc")
    run_id = (await refloat.run(file)).run_id
    codebase.edit("model.py", "length(", "len(")
    forecast = {
        each.node_id: (each.action, each.reason) for each in await refloat.client.forecast(run_id)
    }
    assert forecast["load"] == ("keep", "it is unchanged")
    assert forecast["fit"] == ("run", "it failed, and its code has changed: fit in model.py")
    await refloat.client.retry(run_id, as_submitted=True)
    assert (await refloat.wait(run_id)).state == "failed"
    await refloat.client.retry(run_id)
    run = await refloat.wait(run_id)
    assert (run.outputs, ran(run)) == ({"result": 4}, {"fit", "passed_on", "predict"})


@pytest.mark.slow
async def test_a_retry_follows_a_path_that_the_code_names(refloat, codebase):
    file = codebase.write("""
        @refloat.task
        def read(*paths):
            return [path.read_text() for path in paths]

        @refloat.pipeline
        def train(first=Path("a.txt")):
            return read(first, Path("b.txt"))
    """)
    for name in "abcd":
        codebase.put(f"{name}.txt", name)
    run = await refloat.run(file)
    assert run.outputs == {"result": ["a", "b"]}
    codebase.edit("train.py", "a.txt", "c.txt")
    codebase.edit("train.py", "b.txt", "d.txt")
    await refloat.client.retry(run.run_id)
    assert (await refloat.wait(run.run_id)).outputs == {"result": ["c", "d"]}


MISSED = {
    "list(Path('data').glob('*'))": "data/a.csv",
    "glob.glob('kept/*.csv')": "kept/b.csv",
    "glob.glob('kept/**/*.txt', recursive=True)": "kept/raw/c.txt",
    "os.listdir('kept')": "kept/b.csv",
    "os.path.exists('.env')": ".env",
    "Path('data/a.csv').is_file()": "data/a.csv",
    "os.path.exists('many/7')": "many/",
    "configparser.ConfigParser().read('kept/raw/c.txt')": "kept/raw/c.txt",
    "os.path.exists('not' + 'ed'.upper())": "notED",
    "caught(lambda: __import__('local'))": "local.py",
}
FOUND = ("glob.glob('kept/*.md')", "os.makedirs('data/new/er')", "os.path.exists('data/other')")


@pytest.mark.slow
async def test_a_step_that_looks_for_what_stayed_behind_fails(refloat, codebase, tmp_path):
    steps = "".join(
        f"@refloat.task\ndef step{n}():\n    return {code}\n"
        for n, code in enumerate([*MISSED, *FOUND])
    )
    calls = ", ".join(f"step{n}()" for n in range(len(MISSED) + len(FOUND)))
    file = codebase.write(
        "import configparser, glob\n"
        "def caught(call):\n    try: call()\n    except Exception: pass\n"
        f"{steps}@refloat.pipeline\ndef train():\n    {calls}, step4.options(files=['!.env'])()"
    )
    many = (f"many/{n}" for n in range(201))
    for name in (".env", "data/a.csv", "kept/b.csv", "kept/raw/c.txt", "local.py", *many):
        codebase.put(name, "private")
    for name in ("kept/read.md", "notED", "venv/pyvenv.cfg"):
        codebase.put(name, "")
    codebase.put(".gitignore", "data/\n*.csv\nraw/\nlocal.py\nmany/\n")
    subprocess.run(["git", "init", "--quiet", codebase.folder], check=True)
    run = await refloat.run(file)
    reasons = {node.id: node.reason for node in run.nodes if node.state != "succeeded"}
    assert reasons.keys() == {f"step{n}" for n in range(len(MISSED))}
    for n, name in enumerate(MISSED.values()):
        assert f"the step looks for {name}, which it did not get" in reasons[f"step{n}"]
    stored = (path for path in (tmp_path / "home/store").rglob("*") if path.is_file())
    assert not [path for path in stored if path.read_bytes() == b"private"]


async def test_a_codebase_that_is_too_large_is_refused_with_its_largest_files(refloat, codebase):
    file = codebase.write("@refloat.task\ndef step(): ...")
    for name, size in (("small.bin", 60), ("data/large.bin", 150)):
        with codebase.put(name, "").open("wb") as stream:
            stream.truncate(size << 20)
    with pytest.raises(Refused, match=r"largest files are data/large.bin \(150.0 MiB\), small.bin"):
        await refloat.submit(file)


@pytest.mark.slow
async def test_a_codebase_of_200_mb_is_stored_once_and_removed_with_its_runs(
    refloat, codebase, tmp_path
):
    file = codebase.write(
        "@refloat.task\ndef step():\n    return Path('big.bin').stat().st_size + 0"
    )
    (codebase.folder / "big.bin").write_bytes(random.Random(0).randbytes(200_000_000))
    first = await refloat.run(file)
    codebase.edit("train.py", "+ 0", "+ 1")
    second = await refloat.run(file)
    assert [first.outputs, second.outputs] == [{"result": 200_000_000}, {"result": 200_000_001}]
    store = tmp_path / "home/store"
    assert len(list(store.rglob("big.bin"))) == 1
    for run in (first, second):
        await refloat.client.delete(run.run_id)
    await eventually(lambda: "big.bin" not in [each.name for each in stored_files(tmp_path)])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
async def test_every_cached_result_of_a_generated_codebase_is_the_fresh_one(
    refloat, codebase, seed
):
    draws = random.Random(seed)
    parts = generated.generate(draws)
    tasks = {step: {"call": f"main:{step}", "cache": True} for step in generated.STEPS}
    file = codebase.put("pipeline.json", json.dumps({"tasks": tasks}))
    for round in range(5):
        is_comment = round == 2
        parts = parts if is_comment else generated.edited(parts, draws.randrange(len(parts)))
        generated.save(generated.files_of(parts, commented=round >= 2), codebase.folder)
        run = await refloat.run(file)
        results = {node.id: node.outputs.get("result") for node in run.nodes}
        assert results == generated.true_results(codebase.folder), run
        assert not (is_comment and ran(run))
