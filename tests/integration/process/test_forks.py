"""`reuse` for processes: attempts are forks of one Python, and nothing else may change."""

import json
import sys
import textwrap

import pytest

from tests.support.pipelines import is_alive, verdicts
from tests.support.steps import Codebase
from tests.support.waiting import eventually

LIBRARY = """
import os, random, numpy
LOADED_BY, THREADS = os.getpid(), os.environ.get("THREADS")
own, seeded, of_numpy = random.Random(), random.Random(1), numpy.random.default_rng()
seen, NOTES = [], os.path.abspath("notes")
os.mkdir(MADE := "made")
print("a warning")
"""


@pytest.fixture(autouse=True)
def library(tmp_path, monkeypatch):
    """An installed package, which tells whether it was imported ahead of the attempt."""
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "heavy.py").write_text(LIBRARY)
    monkeypatch.setenv("PYTHONPATH", str(folder))


def python(code, **fields):
    return {"command": [sys.executable, "-c", textwrap.dedent(code)], "reuse": True, **fields}


async def test_attempts_share_their_imports_and_nothing_else(refloat, tmp_path):
    file = Codebase(tmp_path).write("""
        import heavy, numpy, random, time

        @refloat.task(reuse={"idle": "1s"})
        def look(n):
            found = [heavy.LOADED_BY, len(heavy.seen), os.environ.get("LEFT"), os.path.exists(heavy.NOTES)]
            assert heavy.NOTES == os.path.abspath("notes") and os.path.isdir(heavy.MADE)
            heavy.seen.append(n)
            os.environ["LEFT"] = "1"
            open(heavy.NOTES, "w")
            drawn = [each.random() for each in (random, numpy.random, heavy.own, heavy.of_numpy)]
            return [*found, heavy.seeded.random()], drawn, os.environ["REFLOAT_NODE_ID"]

        @refloat.pipeline
        def train():
            return look.map([0, 1, 2])
    """)
    run = await refloat.run(file)
    assert run.state == "succeeded", run.cause
    values = await refloat.client.load(run.run_id, None)
    same, drawn, names = zip(*values, strict=True)
    assert [each[1:] for each in same] == [[0, None, False, 0.13436424411240122]] * 3
    assert len({each[0] for each in same}) == 1
    assert len({number for each in drawn for number in each}) == 12
    assert names == ("look[0]", "look[1]", "look[2]")
    assert await refloat.log(run, "look[2]") == "a warning\n"
    await eventually(lambda: not is_alive(same[0][0]))


async def test_what_could_change_an_import_keeps_it_from_being_made_ahead(refloat):
    tell = "import os; print(heavy.THREADS, heavy.LOADED_BY == os.getpid())"
    tasks = {
        "ahead": python(f"import heavy; {tell}", env={"THREADS": "1"}),
        "other": python(f"import heavy; {tell}", env={"THREADS": "2"}),
        "sets": python(f"import os; os.environ['THREADS'] = '3'; import heavy; {tell}"),
        "refuses": python(f"import heavy; {tell}", reuse=False),
    }
    run = await refloat.run({"tasks": tasks}, reuse=True)
    logs = [(await refloat.log(run, name)).splitlines()[1] for name in tasks]
    assert logs == ["1 False", "2 False", "3 True", "None True"]


async def test_a_librarys_seed_and_its_view_of_the_attempt_are_kept(refloat, tmp_path):
    libraries = {
        "seeds": "import random; random.seed(0); tell = random.random",
        "asks": "import os; tell = os.getenv('REFLOAT_NODE_ID').upper",
        "hides": "import os; kept = [os.path.abspath('n')]; tell = lambda: open(kept[0], 'x').mode",
    }
    for name, text in libraries.items():
        (tmp_path / f"site-packages/{name}.py").write_text(text)
    tasks = {n: python(f"import {n}; print({n}.tell())", for_each=[1, 2]) for n in libraries}
    run = await refloat.run({"tasks": tasks})
    logs = [await refloat.log(run, f"{name}[{n}]") for name in tasks for n in (0, 1)]
    assert "".join(logs).split() == [*["0.8444218515250481"] * 2, "ASKS[0]", "ASKS[1]", "x", "x"]
    assert [each.message.rpartition(", as ")[2] for each in run.notes] == [
        "an import reads REFLOAT_NODE_ID"
    ]


@pytest.mark.parametrize(
    ("made", "obstacle"),
    [
        ("kept = TemporaryDirectory(); tell = lambda: os.listdir(kept.name)", "TemporaryDirectory"),
        ("kept = mkdtemp(); open(kept + '/a', 'w').close(); tell = lambda: os.remove(kept + '/a')", "file"),
    ],
)  # fmt: skip
async def test_attempts_do_not_share_a_librarys_temporary_files(refloat, tmp_path, made, obstacle):
    (tmp_path / "site-packages/makes.py").write_text(f"import os; from tempfile import *; {made}")
    task = python("import makes; makes.tell()", for_each=[1, 2], parallelism=1)
    run = await refloat.run({"tasks": {"t": task}})
    assert run.state == "succeeded", run.cause
    assert run.notes[0].message.endswith(obstacle)


@pytest.mark.parametrize(
    "code",
    [
        "import argparse; found = argparse.ArgumentParser().parse_known_args()[1]",
        "from sys import argv as found",
        "import os; found = os.path.exists('settings')",
        "import pathlib; found = [each.name for each in pathlib.Path.cwd().glob('set*')]",
        "import os; kept = dict(os.environ); found = kept.get('REFLOAT_NODE_ID')",
    ],
)
async def test_an_import_sees_what_it_would_in_a_new_python(refloat, tmp_path, code):
    (tmp_path / "site-packages/looks.py").write_text(code)
    (tmp_path / "settings").touch()
    task = python("import looks; print(looks.found)", files=["settings"])
    task["command"].append("--rate=1")
    runs = [await refloat.run({"tasks": {"t": task | {"reuse": e}}}) for e in (True, False)]
    warm, cold = [await refloat.log(run, "t") for run in runs]
    assert runs[1].state == "succeeded"
    assert warm == cold


async def test_a_library_that_has_changed_is_imported_again(refloat, tmp_path):
    (package := tmp_path / "site-packages/edited").mkdir()
    (package / "__init__.py").write_text("SIZE = 1")
    code = "import edited; print(edited.SIZE); open(edited.__file__, 'w').write('SIZE = 22')"
    run = await refloat.run({"tasks": {"t": python(code, for_each=[1, 2], parallelism=1)}})
    assert [await refloat.log(run, f"t[{n}]") for n in (0, 1)] == ["1\n", "22\n"]


async def test_a_stop_does_not_wait_for_an_import(refloat, tmp_path, monkeypatch):
    monkeypatch.setattr("refloat_executor.backends.process.groups.STOP_GRACE", 3600)
    (tmp_path / "site-packages/stuck.py").write_text("import time; time.sleep(3600)")
    run = await refloat.run({"tasks": {"t": python("import stuck", timeout="1s")}})
    assert verdicts(run.node("t")) == [("user", "timeout")]


async def test_a_users_module_hides_a_library_as_it_would(refloat, tmp_path):
    (tmp_path / "fit.py").write_text("import heavy")
    (tmp_path / "numpy.py").write_text("raise SystemExit('mine')")
    task = {"command": ["python3", "fit.py"], "files": ["fit.py", "numpy.py"], "reuse": True}
    assert await refloat.log(await refloat.run({"tasks": {"t": task}}), "t") == "mine\n"


ENDINGS = {
    "raises": "import json; json.loads('{')",
    "exits": "import sys; sys.exit(3)",
    "killed": "import os; os.kill(os.getpid(), 9)",
    "missing": "import json, absent",
    "unparsed": "def",
    "unclosed": """
        import atexit, os, sys, threading, time
        kept = open(os.environ["REFLOAT_OUTPUTS"] + "/text", "w")
        kept.write("whole")
        atexit.register(print, "at exit")
        threading.Thread(target=lambda: (time.sleep(0.1), print("thread"))).start()
        print(__name__, sys.argv, repr(sys.path[0]), sys.stdin.read())
    """,
}


async def test_a_fork_ends_as_a_new_python_does(refloat):
    async def endings(reuse):
        tasks = {name: python(code, reuse=reuse) for name, code in ENDINGS.items()}
        tasks["unclosed"]["outputs"] = {"text": "str"}
        run = await refloat.run({"tasks": tasks})
        failures = [each.attempts[0].failure for each in run.nodes]
        logs = [await refloat.log(run, name) for name in tasks]
        return [each and each.message for each in failures], logs, run.node("unclosed").outputs

    warm = await endings(True)
    assert warm == await endings(False)
    assert warm[2] == {"text": "whole"}


async def test_a_stop_reaches_the_fork_and_what_it_has_started(refloat, tmp_path):
    code = """
        import os, signal, subprocess, sys, time
        signal.signal(signal.SIGTERM, lambda *_: sys.exit("asked to stop"))
        print(subprocess.Popen(["sleep", "600"]).pid, "holding")
        time.sleep(600)
    """
    run_id = await refloat.submit({"tasks": {"t": python(code)}})
    await refloat.printed(run_id, "t", "holding")
    await refloat.client.cancel(run_id)
    child, *words = (await refloat.log(await refloat.wait(run_id), "t")).split()
    assert words == ["holding", "asked", "to", "stop"]
    await eventually(lambda: not is_alive(int(child)))


async def test_a_server_that_dies_is_replaced(refloat):
    kills = "import heavy, os, time; os.kill(heavy.LOADED_BY, 9); time.sleep(600)"
    then = python("import heavy, os, time; assert heavy.LOADED_BY != os.getpid()", after="kills")
    run = await refloat.run({"tasks": {"kills": python(kills, allow_failure=True), "then": then}})
    assert [len(each.attempts) for each in run.nodes] == [1, 1]
    assert verdicts(run.node("then")) == [None]


@pytest.mark.slow
async def test_a_kfp_component_is_forked_into_its_sandbox(refloat, tmp_path):
    (file := tmp_path / "sandboxed.py").write_text(textwrap.dedent("""
        from kfp import dsl

        @dsl.component(base_image="python:3.11")
        def look(n: int, model: dsl.Output[dsl.Model]) -> str:
            import json, os, sys
            import heavy
            found = [os.path.exists(e) for e in ("/tmp/left", os.path.expanduser("~/left"))]
            for each in ("/tmp/left", os.path.expanduser("~/left")):
                open(each, "w")
            model.set_path("/tmp/left")
            status = dict(line.split(":") for line in open("/proc/self/status"))
            is_own = sys.prefix == os.environ["VIRTUAL_ENV"]
            confined = [os.access("/usr", os.W_OK), status["CapEff"], status["NoNewPrivs"], is_own]
            return json.dumps([heavy.LOADED_BY != os.getpid(), found, os.getpid() < 10, confined])

        @dsl.pipeline
        def both() -> str:
            return look(n=2).after(look(n=1)).outputs["Output"]
    """))  # fmt: skip
    runs = [await refloat.run(file, reuse=each, cache=False) for each in (True, False)]
    warm, cold = (json.loads(each.outputs["Output"]) for each in runs)
    assert (
        runs[0].node("look").outputs["model"]["uri"] == runs[1].node("look").outputs["model"]["uri"]
    )
    assert (warm[0], cold[0]) == (True, False)
    assert warm[1:] == cold[1:] == [[False, False], True, cold[3]]
