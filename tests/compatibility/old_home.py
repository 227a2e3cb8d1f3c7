"""A home that a release has filled with runs of every kind.

Journals name the home's path, so it cannot be used from a copy. It is built once and backed up, and
each test in turn gets it restored to the same path.
"""

import hashlib
import json
import shutil
import signal
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.compatibility.batch import run_all
from tests.compatibility.releases import locked
from tests.support.cli import Cli
from tests.support.waiting import wait_until

STATES = {
    "succeeded": "succeeded",
    "failed": "failed",
    "revised": "failed",
    "rejected": "rejected",
    "search": "succeeded",
    "lender": "failed",
    "borrower": "failed",  # Its cached result comes from `lender`.
    "orphan": "failed",  # Its cached result comes from a run that has been deleted.
    "kfp": "succeeded",
    "kfp-failed": "failed",
    "argo": "failed",
    "katib": "succeeded",
    "katib-failed": "failed",
    "submitted": "running",
    "cancelled": "cancelled",
    "interrupted": "running",
    "killed": "running",
    "long-backoff": "running",
    "backoff": "running",
}
"""Each run in the home, with the state in which the release leaves it."""


@dataclass
class OldHome:
    """The home of a release, with what that release showed of the runs in it."""

    path: Path
    pipelines: Path
    """The folder from which the runs were submitted."""
    old_cli: Cli
    """Runs the release's command, as the `cli` fixture runs today's."""
    shown: dict
    """What the release showed of its runs, as `read_home` gives it."""

    def restore(self):
        """Put everything back as the release left it. No command may be running."""
        shutil.rmtree(self.path.parent)
        shutil.copytree(self.path.parent.with_name("backup"), self.path.parent, symlinks=True)

    def differences(self, cli, runs=STATES):
        """Where what `cli` shows of these runs departs from what the release showed."""
        now = read_home(cli, runs)
        return list(differences({run: self.shown[run] for run in runs}, now))


@contextmanager
def lock_and_restore_home(release, cli, monkeypatch):
    """Yields the home as the release left it, and keeps other tests out. The first use builds it."""
    live, record = release.folder / "live", release.folder / "shown.json"
    old_cli = Cli(cli.folder / "release")
    old_cli.folder.mkdir()
    old_cli.program = release.program
    home = OldHome(live / "home", live / "pipelines", old_cli, {})
    monkeypatch.setenv("REFLOAT_HOME", str(home.path))
    with locked(release.folder / "home.lock"):
        try:
            if record.exists():
                home.restore()
            else:
                shutil.rmtree(live, ignore_errors=True)
                shutil.copytree(release.source / "examples", home.pipelines)
                shutil.copytree(
                    Path(__file__).with_name("pipelines"), home.pipelines, dirs_exist_ok=True
                )
                _store_runs(home)
                shown = read_home(old_cli, STATES)
                assert {run: shown[run]["get"]["state"] for run in shown} == STATES
                shutil.copytree(live, live.with_name("backup"), symlinks=True)
                record.write_text(json.dumps(shown))
            home.shown = json.loads(record.read_text())
            yield home
        finally:  # The next test must find nothing running in the home.
            old_cli.close()
            cli.close()


def expect(cli, *steps):
    """Runs commands in one process, checks their exit codes, and returns what each printed.

    Each step is the expected exit code followed by the command's arguments.
    """
    results = run_all(cli.program, [words for _, *words in steps], cli.folder)
    for (wanted, *words), (code, out, err) in zip(steps, results, strict=True):
        assert (code, "Traceback" in err) == (wanted, False), f"{words}\n{out[-500:]}\n{err}"
    return [out for _, out, _ in results]


def _store_runs(home):
    cli, folder = home.old_cli, home.pipelines

    def run(run_id, name, *params):
        return ("run", folder / name, "--id", run_id, *(f"-p{each}" for each in params))

    table, revision = f"table={folder / 'table.csv'}", folder / "revision.yaml"
    revision.write_text((folder / "everything.yaml").read_text().replace("first draft", "revision"))
    expect(
        cli,
        (0, *run("succeeded", "everything.yaml", table, "failures=0")),
        (1, *run("failed", "everything.yaml", table)),
        (1, *run("revised", "everything.yaml", table)),
        (1, "retry", "revised", "--file", revision, "-p", "failures=9"),
        (2, *run("rejected", "everything.yaml", table, "failures=many")),
        (0, *run("search", "search.yaml")),
        (1, *run("lender", "cached.yaml", "key=1")),
        (1, *run("borrower", "cached.yaml", "key=1")),
        (1, *run("deleted", "cached.yaml", "key=2")),
        (1, *run("orphan", "cached.yaml", "key=2")),
        (0, "delete", "deleted"),
        (0, *run("kfp", "kfp_training.py")),
        (1, *run("kfp-failed", "kfp_failing.py")),
        (1, *run("argo", "workflow.yaml")),
        (0, *run("katib", "katib_argo.yaml")),
        (1, *run("katib-failed", "experiment.yaml")),
        (0, "submit", *run("submitted", "everything.yaml", table, "failures=0")[1:]),
    )

    def started(words, has_got_there):
        command = cli.start(*words)
        wait_until(lambda: has_got_there(command) or command.process.poll() is not None)
        assert command.process.poll() is None, command.out + command.err
        return command

    def training(run_id):
        saves = f"store/{run_id}-*/train*/checkpoints/*/*.saved"
        return started(run(run_id, "training.yaml"), lambda _: any(home.path.glob(saves)))

    command = training("cancelled")
    cli("cancel", "cancelled")
    command.finish(1)
    training("interrupted").signal(signal.SIGINT).finish(130)
    training("killed").kill()
    # The short wait comes last, so that its timer is still in the stream when the release stops.
    for run_id, wait in (("long-backoff", "1d"), ("backoff", "20s")):
        words = run(run_id, "backoff.yaml", f"wait={wait}")
        started(words, lambda c: "retry" in c.out.lower()).signal(signal.SIGINT).finish(130)


def read_home(cli, runs):
    """For each run, all that the commands show of it. An artifact is the digests of its files."""
    listing, *documents = map(
        json.loads,
        expect(cli, (0, "list", "--json"), *((0, "get", run, "--json") for run in runs)),
    )
    listed = {each["run_id"]: each for each in listing["runs"]}
    for each in listed.values():
        # The entry of an unfinished run lags behind its journal, until it is given today's fields.
        each["seq"] = each["finished_at"] and each["seq"]
    shown = {
        run: {"list": listed.get(run), "get": document}
        for run, document in zip(runs, documents, strict=True)
    }
    downloads = cli.folder / "downloads"
    shutil.rmtree(downloads, ignore_errors=True)
    downloads.mkdir()
    questions = []
    for run in runs:
        questions += [(run, "get", "--source"), (run, "logs"), (run, "why")]
        for node in shown[run]["get"]["nodes"]:
            if node["objective"]:
                questions.append((run, "trials", node["id"]))
            for name, value in node["outputs"].items():
                if '"uri": "file:' in json.dumps(value):
                    questions.append((run, "download", node["id"], name))
    steps = [
        (0, verb, run, *rest, "--json", *(["-o", downloads / str(n)] if verb == "download" else []))
        for n, (run, verb, *rest) in enumerate(questions)
    ]
    for (run, *words), answer in zip(questions, map(json.loads, expect(cli, *steps)), strict=True):
        is_file = words[0] == "download"
        shown[run][" ".join(words)] = _contents(Path(answer["path"])) if is_file else answer
        if words == ["download", "make", "parts"]:
            # As the changelog says, the entries of a `[path]` output now keep their own names.
            shown[run]["download make parts"] = [
                line.partition(": ")[2] for line in shown[run]["download make parts"]
            ]
    return shown


def _contents(root):
    def describe(path):
        if path.is_dir():
            return "folder"
        kind = "program" if path.stat().st_mode & 0o100 else "file"
        return f"{kind} {hashlib.sha256(path.read_bytes()).hexdigest()}"

    return [f"{p.relative_to(root)}: {describe(p)}" for p in [root, *sorted(root.rglob("*"))]]


def differences(old, new, where=""):
    """Yields each place where `new` differs from `old`. Fields that `new` adds are allowed."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key, value in old.items():
            if key in new:
                yield from differences(value, new[key], f"{where}/{key}")
            else:
                yield f"{where}/{key} is gone"
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from differences(*pair, f"{where}/{index}")
    elif (type(old), old) != (type(new), new):
        yield f"{where} was {old!r:.300}, and is {new!r:.300}"
