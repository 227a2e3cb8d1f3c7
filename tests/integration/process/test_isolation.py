"""Tasks that were written for a container, with a sandbox and on a machine that allows none."""

import secrets
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.support.pipelines import verdicts
from tests.support.processes import build_wheel, pod

pytestmark = pytest.mark.slow


def files_in(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


async def succeeds(runner, **tasks):
    run = await runner.run({"tasks": tasks})
    assert run.state == "succeeded", (
        run.problems,
        run.cause,
        await runner.log(run, run.cause.node_id),
    )
    return run


async def test_a_task_has_its_own_home_and_python(mode, user, venv, start, runner, tmp_path):
    (wheels := tmp_path / "wheels").mkdir()
    build_wheel(wheels, "greeting", "hello")
    build_wheel(wheels, "farewell", "goodbye")
    (user / ".config/pip").mkdir(parents=True)
    (user / ".config/pip/pip.conf").write_text(f"[global]\nno-index = 1\nfind-links = {wheels}")
    (next(venv.glob("lib/*/site-packages")) / "users.py").write_text("")
    before = files_in(user)
    await start()

    script = """
        test ! -e ~/.aws; mkdir "$HOME/.aws"; echo theirs > ~/.aws/credentials; touch "$TMPDIR/x"
        pip install -q greeting; python3 -m pip install -q --user farewell
        python -Bc 'import greeting, farewell, users; print(greeting.WORD, farewell.WORD)'
    """
    later = 'test ! -e ~/.aws -a ! -e "$TMPDIR/x"; ! python -c "import greeting"'
    run = await succeeds(runner, installs=pod(script), later=pod(later, after=["installs"]))

    assert "hello goodbye" in await runner.log(run, "installs")
    assert files_in(user) == before
    for name in ("attempts", "environments"):
        assert (tmp_path / "home" / name).stat().st_mode & 0o777 == 0o700


async def test_tasks_side_by_side_do_not_share_a_file_in_tmp(mode, start, runner, request):
    await start("compiler", "scheduler", "retry")
    for _ in range(2):
        await start("executor", slots=2)
    file = Path("/tmp", f"refloat-test-{secrets.token_hex(8)}")
    request.addfinalizer(lambda: file.unlink(missing_ok=True))
    script = f'echo $REFLOAT_NODE_ID > {file}; sleep 0.2; test "$(cat {file})" = $REFLOAT_NODE_ID'
    run = await succeeds(runner, each=pod(script, for_each=list(range(5))))

    waits = [e.facts.message for e in await runner.events(run.run_id) if e.type == "NodeWaiting"]
    assert file.exists() == bool(waits) == (mode == "no_sandbox")
    assert all("one at a time here, because bwrap: No permissions" in wait for wait in waits)


async def test_a_sandbox_reads_the_users_files_and_changes_none(
    user, venv, start, runner, tmp_path, monkeypatch
):
    (tmp_path / "home/secrets").mkdir(parents=True)
    (tmp_path / "home/secrets/key").write_text("hidden")
    (tmp_path / "open").mkdir()
    name, before = f"refloat-test-{secrets.token_hex(4)}", files_in(user)
    private = [f"{at}/{name}" for at in ("", "/tmp", "/var/tmp", "/dev/shm", "/mnt", "/work")]
    with tempfile.TemporaryDirectory(dir="/tmp") as code:
        Path(code, "helpers.py").write_text("")
        monkeypatch.setenv("PYTHONPATH", code)
        monkeypatch.setenv("REFLOAT_WRITABLE", str(tmp_path / "open"))
        await start()
        script = f"""
            python -c 'import helpers'; test "$(cat {user}/.aws/credentials)" = mine
            for folder in {" ".join(private)}; do mkdir -p $folder/out; touch $folder/out/x; done
            test "$(stat -fc %T /tmp)" = "$(stat -fc %T "$REFLOAT_OUTPUTS")"
            test ! -w /etc -a ! -w /usr -a ! -w "$PYTHONPATH"
            test ! -e {tmp_path}/home/secrets -a ! -e {tmp_path}/home/store
            echo theirs > {user}/.aws/credentials || true; rm -rf {venv} || true
            echo kept > {tmp_path}/open/result
        """
        await succeeds(runner, task=pod(script))

    assert files_in(user) == before
    assert not any(Path(path).exists() for path in private)
    assert (tmp_path / "open/result").read_text() == "kept\n"


async def test_a_sandbox_tells_how_its_task_ended(refloat):
    tasks = {
        "missing": pod("no-such-program", "now"),
        "unfound": pod("no-such-program"),
        "code": pod("exit 139"),
        "signal": pod("kill -SEGV $$$$"),
    }
    run = await refloat.run({"tasks": {k: v | {"allow_failure": True} for k, v in tasks.items()}})

    failures = {node.id: node.attempts[0].failure for node in run.nodes}
    assert verdicts(run.node("missing")) == [("fatal", "program-missing")]
    assert verdicts(run.node("unfound")) == [("fatal", "command-not-found")]
    assert "cannot start 'no-such-program'" in failures["missing"].message
    assert "exited with code 139" in failures["code"].message
    assert "killed by signal 11" in failures["signal"].message


async def test_a_stopped_task_has_its_grace_and_leaves_no_process(refloat):
    mark = f"600.{secrets.randbelow(10**9)}"
    script = f"""
        trap 'sleep 0.3; echo saved; exit' TERM
        setsid sh -c 'echo ready; exec sleep {mark}' & wait
    """
    run_id = await refloat.submit({"tasks": {"train": pod(script)}})
    await refloat.printed(run_id, "train", "ready")
    await refloat.client.cancel(run_id)

    assert "saved" in await refloat.log(await refloat.wait(run_id), "train")
    assert not [p for p in psutil.process_iter(["cmdline"]) if mark in (p.info["cmdline"] or ())]


async def test_trials_in_sandboxes_write_their_metrics_to_one_absolute_path(refloat):
    script = "cd /var/log; echo loss=${{ item.x }} >> katib/metrics.log"
    search = {
        "space": {"x": [3, 1, 2]},
        "minimize": "loss",
        "algorithm": "grid",
        "collect": {"file": "/var/log/katib/metrics.log"},
    }
    run = await succeeds(refloat, tune=pod(script, search=search, parallelism=3))
    trials = run.node("tune").outputs["trials"]
    assert [trial["metrics"]["loss"] for trial in trials] == [t["params"]["x"] for t in trials]


@pytest.mark.parametrize(
    ("mode", "phrase"),
    [("sandbox", "each run in a sandbox"), ("no_sandbox", "one at a time")],
    indirect=["mode"],
)
def test_the_doctor_tells_the_mode(mode, phrase, cli):
    assert phrase in " ".join(cli("doctor").out.split())
