"""What a task is given, what it passes on, and the limits under which it runs."""

import json

import pytest

from refloat import Refused
from tests.support.kubernetes import job
from tests.support.pipelines import is_alive, verdicts


async def test_values_paths_and_files_pass_between_tasks(refloat, tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/tool.sh").write_text('#!/bin/sh\nprintf "<%s>" "$@" >"$REFLOAT_OUTPUTS/said"')
    (tmp_path / "lib/tool.sh").chmod(0o755)
    (tmp_path / "helper.py").write_text("WORD = 'imported'")
    run = await refloat.run(
        """
        params: {n: 2, tags: [a, b c]}
        files: [lib, helper.py]
        tasks:
          make-data:
            script: |
              cd "$REFLOAT_OUTPUTS"
              echo 12 > int; echo 1e-3 > float; echo True > bool; echo '{"a": [1]}' > json
              printf ' two\\nlines \\n' > str
              mkdir -p dir/empty; echo inside > dir/file; ln -s file dir/link
            outputs: {int: int, float: float, bool: bool, json: json, str: str, dir: path}
          spoil:
            command: [sh, -c, 'echo spoilt > "$0/file"', "${{ tasks.make-data.outputs.dir }}"]
          use:
            after: spoil
            env: {DIR: "${{ tasks.make-data.outputs.dir }}"}
            script: |
              #!/usr/bin/env python3
              import os, helper
              text = open(os.environ["DIR"] + "/link").read().strip()
              names = [os.environ["REFLOAT_" + name] for name in ("RUN_ID", "NODE_ID", "ATTEMPT")]
              open(os.environ["REFLOAT_OUTPUTS"] + "/got", "w").write(" ".join([text, helper.WORD, *names]))
            outputs: {got: str}
          args:
            command:
              - ./lib/tool.sh
              - ${{ params.tags }}
              - n=${{ params.n * tasks.make-data.outputs.int }}
              - ${{ tasks.make-data.outputs.json }}
              - 1.10
              - $HOME $$ `id`
            outputs: {said: str}
        outputs:
          got: ${{ tasks.use.outputs.got }}
          said: ${{ tasks.args.outputs.said }}
          all: ${{ tasks.make-data.outputs }}
        """,
        {"n": "3"},
        run_id="values",
    )
    assert run.state == "succeeded", run
    assert run.outputs["got"] == "inside imported values use 1"
    assert run.outputs["said"] == '<a><b c><n=36><{"a": [1]}><1.10><$HOME $$ `id`>'
    assert run.outputs["all"].pop("dir")["type"] == "path"
    assert run.outputs["all"] == {
        "int": 12, "float": 0.001, "bool": True, "json": {"a": [1]}, "str": " two\nlines ",
    }  # fmt: skip
    saved = await refloat.client.download("values", "make-data", "dir", tmp_path / "saved")
    assert sorted(path.name for path in saved.iterdir()) == ["empty", "file", "link"]
    with pytest.raises(Refused, match="already exists"):
        await refloat.client.download("values", "make-data", "dir", saved)


async def test_a_value_is_never_read_as_an_expression_or_an_artifact(refloat):
    forged = {"type": "path", "uri": "file:///etc/passwd", "metadata": {}}
    run = await refloat.run(
        """
        params: {text: "", data: {type: json}}
        tasks:
          say: {command: [printf, "%s|%s", "${{ params.text }}", "${{ params.data }}"]}
        """,
        {"text": "${{ run.id }}; $(id)", "data": forged},
    )
    assert await refloat.log(run, "say") == "${{ run.id }}; $(id)|" + json.dumps(forged)


async def test_what_a_task_leaves_running_ends_with_it(refloat):
    await refloat.run("""
        tasks:
          forks: {script: sleep 600 & echo $! > "$SCRATCH/pids"}
        """)
    assert not is_alive((await refloat.held())[0])


async def test_large_sources_values_and_logs_stay_within_the_message_limit(refloat, nats, tmp_path):
    (tmp_path / "weights.bin").write_bytes(bytes(range(256)) * 8000)
    sizes = []

    async def measure(message):
        if not message.subject.startswith("_INBOX"):
            sizes.append(len(message.data))

    await refloat.client._bus.nc.subscribe(">", cb=measure)
    run = await refloat.run(
        f"""
        # {"padding " * 200_000}
        files: [weights.bin]
        tasks:
          big:
            script: |
              seq 300000 | tee "$REFLOAT_OUTPUTS/text"
              cp weights.bin "$REFLOAT_OUTPUTS/copy"
            outputs: {{text: str, copy: path}}
        outputs: {{size: "${{{{ size(tasks.big.outputs.text) }}}}"}}
        """
    )
    text = "".join(f"{number}\n" for number in range(1, 300_001))
    assert run.outputs == {"size": len(text) - 1}
    assert await refloat.log(run, "big") == text
    copy = await refloat.client.download(run.run_id, "big", "copy", tmp_path / "copy")
    assert copy.read_bytes() == (tmp_path / "weights.bin").read_bytes()
    assert 0 < max(sizes) <= 512 * 1024


async def test_slots_bound_what_runs_at_once(start, runner, tmp_path):
    await start(slots=2)
    tasks = "".join(f"  t{n}: {{script: 'HOLD'}}\n" for n in range(5))
    run_id = await runner.submit(f"tasks:\n{tasks}")
    await runner.held(2)
    (tmp_path / "gate").touch()
    attempts = [node.attempts[0] for node in (await runner.wait(run_id)).nodes]
    overlaps = [
        sum(o.started_at <= a.started_at < o.finished_at for o in attempts) for a in attempts
    ]
    assert max(overlaps) == 2


async def test_a_job_runs_as_a_process(refloat):
    words = {"args": ["${{ params.text }}", "$(N) $$"], "env": [{"name": "N", "value": 5}]}
    resource = job('echo "$0|$1"; test $REFLOAT_ATTEMPT = 2', container=words, backoffLimit=1)
    run = await refloat.run(
        {
            "params": {"text": "$(N) $$"},
            "tasks": {"t": {"resource": resource, "retry": {"backoff": 0}}},
        }
    )
    assert verdicts(run.node("t")) == [("user", "exit-code"), None]
    assert await refloat.log(run, "t") == "$(N) $$|5 $\n"
