"""After any change, a cached or resumed run gives the same result as a fresh run.

The pipelines are generated, and run on real services. Each task hashes all that it can see, so a
stale node anywhere changes the run's outputs.
"""

import json
import os
import random
import shutil
from pathlib import Path

import pytest

from refloat import Refused
from tests.support import examples

pytestmark = pytest.mark.slow

SOURCES = {
    "word": 'echo "$WORD"',
    "data": 'cat "$DATA"',
    "folder": 'cat "$FOLDER"/*',
    "file": "cat code/lib.txt",
    "secret": 'echo "$LOGIN"',
    "variable": 'echo "$TABLE"',
    "program": "my-tool",
    "module": "python3 -S -c 'import my_module'",
}
CHANGES = [*SOURCES, "artifact damaged", "artifact gone"]


class Dependencies:
    """All that a task could read from outside the pipeline. `change` edits one part of it."""

    def __init__(self, folder, monkeypatch, start):
        self.folder, self._monkeypatch, self._start, self.word = folder, monkeypatch, start, ""
        for name in ("code", "bin", "modules", "folder", "home/secrets/db"):
            (folder / name).mkdir(parents=True)
        monkeypatch.setenv("PATH", f"{folder / 'bin'}:{os.environ['PATH']}")
        monkeypatch.setenv("PYTHONPATH", str(folder / "modules"))
        monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")

    async def change(self, what, version):
        text = f"{what} in version {version}"
        places = {
            "data": ("data.csv", text),
            "folder": (f"folder/part-{version}", text),
            "file": ("code/lib.txt", text),
            "secret": ("home/secrets/db/login", text),
            "program": ("bin/my-tool", f"#!/bin/sh\necho {text}"),
            "module": ("modules/my_module.py", f"print({text!r})"),
        }
        if what == "word":
            self.word = text
        elif what == "variable":
            self._monkeypatch.setenv("TABLE", text)
            await self._start.stop()
            await self._start()
        else:
            (path := self.folder / places[what][0]).write_text(places[what][1])
            path.chmod(0o755)

    @property
    def params(self):
        return {
            "word": self.word,
            "data": str(self.folder / "data.csv"),  # The executor reads it.
            "folder": self.folder / "folder",  # The client uploads it.
        }


def generate(rng):
    """Returns a random pipeline, and for each task the SOURCES that it reads, directly or not.

    Tasks depend on each other through values, artifacts and side effects.
    """
    tasks, reads = {}, {}
    for name in (f"t{number}" for number in range(6)):
        own = rng.sample(sorted(SOURCES), rng.randint(0, 3))
        task = {"cache": True, "env": {}, "outputs": {"value": "str", "made": "path"}}
        for source in set(own) & {"word", "data", "folder"}:
            task["env"][source.upper()] = f"${{{{ params.{source} }}}}"
        task |= {"files": ["code"]} if "file" in own else {}
        task["env"] |= {"LOGIN": {"secret": "db", "key": "login"}} if "secret" in own else {}
        lines, reads[name] = [f"echo {name}", *(SOURCES[source] for source in own)], set(own)
        for other in rng.sample(sorted(tasks), min(len(tasks), rng.randint(0, 2))):
            how = rng.choice(["value", "made", "after"])
            reads[name] |= reads[other]
            if how == "after":
                task.setdefault("after", []).append(other)
                lines.append(f'cat "$SCRATCH/tables/{other}"')
            else:
                task["env"][other.upper()] = f"${{{{ tasks.{other}.outputs.{how} }}}}"
                lines.append(
                    f'echo "${other.upper()}"' if how == "value" else f'cat "${other.upper()}"/*'
                )
        task["script"] = f"""
            cd "$REFLOAT_OUTPUTS"; mkdir -p made "$SCRATCH/tables"
            (cd "$OLDPWD"; {"; ".join(lines)}) > seen
            sha256sum < seen | tee value made/part > "$SCRATCH/tables/{name}"
        """
        tasks[name] = task
    tasks["gate"] = {
        "env": {name.upper(): f"${{{{ tasks.{name}.outputs.made }}}}" for name in tasks},
        "script": 'test -e "$SCRATCH/open"; cat "$T0"/* "$T1"/* "$T2"/* "$T3"/* "$T4"/* "$T5"/* > "$REFLOAT_OUTPUTS/all"',
        "outputs": {"all": "str"},
    }
    outputs = {name: f"${{{{ tasks.{name}.outputs.value }}}}" for name in reads}
    params = {"word": "", "data": {"type": "path"}, "folder": {"type": "path"}}
    return {
        "params": params,
        "tasks": tasks,
        "outputs": outputs | {"all": "${{ tasks.gate.outputs.all }}"},
    }, reads


def damage_artifact(run, rng, *, remove):
    """Removes a random artifact, or changes its bytes but not its size or its modification time."""
    folder = Path(run.node(f"t{rng.randrange(6)}").outputs["made"]["uri"].removeprefix("file://"))
    if remove:
        shutil.rmtree(folder)
        return
    before = (part := folder / "part").stat()
    part.chmod(0o644)
    part.write_bytes(b"x" * before.st_size)
    os.utime(part, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(("seed", "how"), [(1, "cache"), (2, "retry"), (3, "cache"), (4, "retry")])
async def test_after_any_change_the_result_is_a_fresh_runs(start, runner, monkeypatch, seed, how):
    rng, folder = random.Random(seed), runner.folder
    dependencies, (pipeline, reads) = Dependencies(folder, monkeypatch, start), generate(rng)
    (path := folder / "pipeline.json").write_text(json.dumps(pipeline))
    for source in SOURCES:
        await dependencies.change(source, 0)
    changes = rng.sample(CHANGES, len(CHANGES) if examples.SCALE == 1 else 4)
    for version, change in enumerate(changes, 1):
        (folder / "open").unlink(missing_ok=True)
        before = await runner.run(path, dependencies.params, cache=how == "cache")
        assert before.cause.node_id == "gate"
        if change in SOURCES:
            await dependencies.change(change, version)
        else:
            damage_artifact(before, rng, remove=change == "artifact gone")
        (folder / "open").touch()
        if how == "cache":
            after = await runner.run(path, dependencies.params)
        else:
            options = {"params": {"word": dependencies.word}} if change == "word" else {}
            try:
                await runner.client.retry(before.run_id, **options)
            except Refused as refusal:
                assert refusal.code == "changed"
                fix = {"file": {"pipeline": path}, "folder": {"params": dependencies.params}}[
                    change
                ]
                await runner.client.retry(before.run_id, **fix)
            after = await runner.wait(before.run_id)
        fresh = await runner.run(path, dependencies.params, cache=False)
        assert (after.state, after.outputs) == ("succeeded", fresh.outputs), change
        if change in SOURCES:
            # A node that the retry did not reopen has only its first attempt, as a kept one has.
            ran = {name for name in reads if len(after.node(name).attempts) > (how == "retry")}
            assert ran == {name for name in reads if change in reads[name]}, change
