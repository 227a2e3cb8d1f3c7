"""`refloat.run` and `refloat debug`, from real scripts, a real kernel and a real terminal."""

import json
import os
import signal
import subprocess
import sys

import pexpect
import pytest
from jupyter_client.manager import start_new_kernel

from tests.support.pipelines import lines
from tests.support.waiting import TIMEOUT, wait_until

pytestmark = pytest.mark.slow


def run_script(codebase, *arguments):
    argv = [sys.executable, codebase.file, *arguments]
    done = subprocess.run(argv, capture_output=True, text=True, timeout=TIMEOUT)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_a_script_is_imported_without_what_drives_it(cli, codebase):
    codebase.write("""
        import argparse
        from dataclasses import dataclass

        parser = argparse.ArgumentParser()
        parser.add_argument("scale", type=int)
        args = parser.parse_args()
        SETTINGS = {"add": 0}

        @dataclass
        class Model:
            size: int

        @refloat.task(cache=True)
        def fit(start, text):
            return Model(start.size * args.scale + SETTINGS["add"]), text

        first = refloat.run(fit, {"start": Model(2), "text": "1"})
        if __name__ == "__main__":
            SETTINGS["add"] = 100
            second = refloat.run(fit, {"start": Model(2), "text": b"x" * 100_000})
            with refloat.BlockingClient() as client:
                print(client.load(first.run_id, "fit") == (Model(6), "1"))
                print(client.load(second.run_id, "fit") == (Model(106), b"x" * 100_000))
                print(client.wait(client.submit("tasks: {t: {script: exit}}")).state, len(client.list()))
    """)
    assert run_script(codebase, "3") == ["True", "True", "succeeded 3"]
    assert cli.survivors() == []


CHANGING = """
    import config
    from config import settings

    class Own:
        rate = 1

    class Counter:
        count = 0
        def set(self, count):
            self.count = count

    counter, DEPTH = Counter(), 1

    @refloat.task
    def fit(depth):
        return [Own.rate, counter.count, depth, config.RATE, settings.size, config.TABLE]

    @refloat.pipeline
    def train():
        return fit(DEPTH)

    def main():
        import config as again
        IN_MAIN
        try:
            print(refloat.run(train, run_id="r").outputs["result"])
        except refloat.Refused as refusal:
            print(refusal)

    if __name__ == "__main__":
        IN_GUARD
        main()
"""
CONFIG = """
    import types
    RATE = 1
    UNUSED = 1
    TABLE = {}
    settings = types.SimpleNamespace(size=1)
    def set_rate(rate):
        global RATE
        RATE = rate
"""


def run_changing(codebase, in_guard="pass", in_main="pass"):
    main = CHANGING.replace("IN_GUARD", in_guard).replace("IN_MAIN", in_main)
    codebase.write(main, config=CONFIG)
    return run_script(codebase)[0]


def test_what_a_script_changes_of_its_own_travels_and_is_not_lost_in_a_resume(cli, codebase):
    changes = "Own.rate = 5; counter.set(6); DEPTH = 7; config.UNUSED = 8"
    assert run_changing(codebase, changes) == "[5, 6, 7, 1, 1, {}]"
    codebase.edit("train.py", "config.TABLE]", "0]")
    assert "resume='r'" in cli("retry", "r", code=2).err


@pytest.mark.parametrize(
    ("in_guard", "in_main", "changed"),
    [
        ("config.RATE = 2", "pass", "RATE in config.py"),
        ("config.set_rate(2)", "pass", "RATE in config.py"),
        ("settings.size = 2", "pass", "settings in config.py"),
        ("setattr(config, 'RATE', 2)", "pass", "the variables of config.py"),
        ("pass", "again.TABLE.update(a=1)", "TABLE in config.py"),
    ],
)
def test_a_change_that_a_step_would_not_see_is_refused(cli, codebase, in_guard, in_main, changed):
    assert f"this program has changed {changed}," in run_changing(codebase, in_guard, in_main)


def test_a_program_with_a_forked_worker_ends_with_its_host(cli, codebase):
    codebase.write("""
        import sys, time

        @refloat.task
        def fit(): ...

        refloat.run(fit)
        if (worker := os.fork()) == 0:
            os.closerange(1, 3)
            time.sleep(600)
        print(worker)
    """)
    [worker] = map(int, run_script(codebase))
    try:
        assert [each.pid for each in cli.survivors()] == [worker]
    finally:
        os.kill(worker, signal.SIGKILL)


def test_a_script_and_the_command_share_results(cli, codebase):
    codebase.write("""
        @refloat.task(cache=True)
        def fit():
            return 1

        print(refloat.run(fit, run_id="script").outputs)
    """)
    assert run_script(codebase) == ["{'result': 1}"]
    assert cli("run", codebase.file, "--json").json["nodes"][0]["cached_from"] == "script"


def test_a_variable_that_an_argument_names_counts(cli, codebase):
    file = codebase.write("@refloat.task(cache=True)\ndef read(name): return os.environ.get(name)")
    for rate in "12":
        run = cli("run", file, "-p", "name=APP_RATE", "--json", APP_RATE=rate).json
        assert run["outputs"] == {"result": rate}


def test_ctrl_c_cancels_a_scripts_run(cli, codebase, tmp_path):
    codebase.write("""
        import signal, time

        # A shell that runs the tests in the background has them ignore this signal.
        signal.signal(signal.SIGINT, signal.default_int_handler)

        @refloat.task
        def nap():
            Path(os.environ["SCRATCH"], "pids").write_text(str(os.getpid()))
            time.sleep(600)

        refloat.run(nap, run_id="nap")
    """)
    with subprocess.Popen(
        [sys.executable, codebase.file], stderr=subprocess.PIPE, text=True
    ) as script:
        wait_until(lambda: lines(tmp_path / "pids"))
        script.send_signal(signal.SIGINT)
        assert "resume='nap'" in script.communicate(timeout=TIMEOUT)[1]
    assert cli("get", "nap", "--json").json["state"] == "cancelled"
    assert cli.survivors() == []


@pytest.fixture
def notebook(cli, codebase):
    """Runs a cell in an IPython kernel, and returns what it printed and each table that it drew."""
    codebase.write(helper="def shift(x):\n    return x + 1")
    manager, client = start_new_kernel(cwd=str(codebase.folder), startup_timeout=TIMEOUT)

    def run(cell):
        seen = []
        reply = client.execute_interactive(
            cell, timeout=TIMEOUT, output_hook=lambda m: seen.append(m["content"])
        )
        assert reply["content"]["status"] == "ok", "\n".join(reply["content"]["traceback"])
        printed = "".join(each["text"] for each in seen if each.get("name") == "stdout")
        return printed.strip(), [
            each["data"]["text/html"] for each in seen if "text/html" in each.get("data", ())
        ]

    yield run
    client.stop_channels()
    manager.shutdown_kernel()
    manager.context.destroy()


def test_a_notebook_runs_fails_is_edited_and_resumes(notebook, cli):
    notebook(
        "import refloat, time\nimport numpy as np\nfrom helper import shift\nSCALE = np.array([1, 2])"
    )
    notebook("class Model:\n    def __init__(self, x):\n        self.x = shift(x)\nOFFSET = 10")
    notebook(
        "@refloat.task\ndef fit(x, offset=OFFSET):\n    time.sleep(0.3)\n    return Model(int((x * SCALE).sum()) + offset)"
    )
    notebook(
        "OFFSET = 'changed later'\n@refloat.task\ndef score(model):\n    return model.y, '<b>'"
    )
    notebook("@refloat.pipeline\ndef train(x=1):\n    return {'score': score(fit(x))[0]}")
    printed, tables = notebook("run = refloat.run(train)\nprint(run.state)")
    assert printed == "failed"
    assert any("running</span></td>" in table for table in tables)
    assert "AttributeError" in tables[-1]
    assert "return (model.y, &#x27;&lt;b&gt;&#x27;)" in tables[-1]
    notebook("@refloat.task\ndef score(model):\n    return model.x, '<b>'")
    printed, _ = notebook(
        "run = refloat.run(train, resume=run)\nprint(run.outputs, run.node('fit').kept)"
    )
    assert printed == "{'score': 14} True"
    printed, tables = notebook(
        "print(type(refloat.BlockingClient().load(run.run_id, 'fit')) is Model)\nrun"
    )
    assert (printed, len(tables)) == ("True", 1)
    printed, _ = notebook(
        "SCALE = SCALE * 2\nprint(refloat.run(train, resume=run).outputs, run.run_id)"
    )
    assert printed.startswith("{'score': 17}")
    assert "It returned <tuple>" in cli("debug", printed.split()[-1], "score").err


def test_what_cells_change_travels_or_is_refused(notebook):
    notebook("import refloat, helper\nclass Config:\n    rate = 1\n    def size(self): return 1")
    notebook(
        "%%time\n@refloat.task\ndef fit():\n    return [Config.rate, Config().size(), helper.shift(0)]"
    )
    notebook("def larger(self): return 3\nConfig.rate = 2\nConfig.size = larger")
    assert notebook("print(refloat.run(fit).outputs)")[0] == "{'result': [2, 3, 1]}"
    notebook("helper.shift = abs")
    printed, _ = notebook("try: refloat.run(fit)\nexcept refloat.Refused as e: print(e)")
    assert "this program has changed shift in helper.py" in printed


FAILING = """
    import json

    @refloat.task
    def load():
        return {1, 2}

    @refloat.task(env={"WHO": "step"})
    def fit(data, depth):
        size = len(data) * depth
        return json.loads("{")

    @refloat.pipeline
    def train():
        return fit(load(), 21)
"""


def test_debug_gives_a_debugger_a_shell_and_the_present_code(cli, codebase):
    failed = cli("run", codebase.write(FAILING), "--id", "r", code=1).out
    assert "`refloat debug r fit --pdb`" in failed
    assert "decoder.py" not in failed
    before = cli("get", "r", "--json").json
    with pexpect.spawn(
        str(cli.program), ["debug", "r", "fit", "--pdb"], timeout=TIMEOUT
    ) as terminal:
        terminal.expect_exact("(Pdb)")
        terminal.sendline("p size, data")
        terminal.expect_exact("(42, {1, 2})")
        terminal.sendline("quit")
        terminal.expect(pexpect.EOF)
    script = 'echo $WHO; cat "$REFLOAT_INPUTS/depth.json"; python3 -m pickle "$REFLOAT_INPUTS/data.pickle"'
    assert cli("debug", "r", "fit", "--", "sh", "-c", script).out == "step\n21{1, 2}\n"
    codebase.edit("train.py", 'json.loads("{")', "size")
    assert "It returned 42. Nothing was recorded." in cli("debug", "r", "fit").err
    assert cli("get", "r", "--json").json == before
    assert "Did you mean 'fit'?" in cli("debug", "r", "fitt", code=2).err
    assert cli("retry", "r", "--json").json["outputs"] == {"result": 42}


def test_debug_runs_a_command_on_its_inputs(cli, codebase):
    tasks = {
        "a": {"script": 'echo data > "$REFLOAT_OUTPUTS/f"', "outputs": {"f": "path"}},
        "b": {"env": {"F": "${{ tasks.a.outputs.f }}"}, "script": 'cat "$F"; exit 3'},
        "c": {"after": ["b"], "script": "exit"},
    }
    cli("run", codebase.put("p.json", json.dumps({"tasks": tasks})), "--id", "r", code=1)
    assert cli("debug", "r", "b", code=3).out == "data\n"
    assert "never given its inputs" in cli("debug", "r", "c", code=2).err


def test_steps_run_in_a_python_without_refloat_and_get_their_packages(cli, codebase, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    wheels = codebase.put_wheel("wheels")
    codebase.put("base.txt", "tiny==1  # pinned\n")
    (codebase.folder / "requirements.txt").write_text("-r base.txt\r\n-e .\r\n", encoding="utf-16")
    file = codebase.write("""
        import importlib.util, multiprocessing
        from refloat import BlockingClient

        def square(x):
            return x * x

        @refloat.task(packages="requirements.txt")
        def step():
            import tiny
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                return pool.map(square, [tiny.SIZE]) + [importlib.util.find_spec("pydantic")]
    """)
    variables = {
        "PATH": f"{tmp_path}/bare/bin:{os.environ['PATH']}",
        "PIP_NO_INDEX": "1",
        "PIP_FIND_LINKS": str(wheels),
    }
    assert cli("run", file, "--json", **variables).json["outputs"] == {"result": [49, None]}
