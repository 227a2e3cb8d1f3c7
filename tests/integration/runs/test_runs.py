"""What a pipeline's tasks are given, and what comes of them."""

import json

import pytest

from refloat import Refused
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


async def test_a_task_gets_its_secrets_but_not_the_bus(start, runner, nats, tmp_path, monkeypatch):
    monkeypatch.setenv("REFLOAT_NATS_URL", nats.url)
    monkeypatch.setenv("MY_OWN", "kept")
    (tmp_path / "home/secrets/db").mkdir(parents=True)
    (tmp_path / "home/secrets/db/dsn").write_text("hunter2\n")
    await start()
    run = await runner.run("""
        tasks:
          leak: {env: {DSN: {secret: db, key: dsn}}, script: env; exit 1}
          lack: {env: {DSN: {secret: db, key: other}}, command: ["true"], retry: 5}
        """)
    seen = await runner.log(run, "leak")
    assert {"DSN=***", "MY_OWN=kept"} <= set(seen.splitlines())
    assert nats.token not in seen
    assert verdicts(run.node("lack")) == [("fatal", "secret-file-missing")]
    assert not any("hunter2" in e.model_dump_json() for e in await runner.events(run.run_id))


async def test_4gb_is_rejected_before_any_attempt(refloat):
    run = await refloat.run("""
        tasks:
          first: {command: ["true"]}
          fit: {command: ["true"], resources: {memory: 4GB}, retry: {limit: 50}}
        """)
    [problem] = run.problems
    assert (run.state, problem.path, problem.line) == ("rejected", "tasks.fit.resources.memory", 4)
    assert "4G " in problem.fix
    assert "4Gi " in problem.fix
    assert [e.type for e in await refloat.events(run.run_id)] == ["RunSubmitted", "RunRejected"]


async def test_4gb_from_an_upstream_output_is_fatal_on_the_first_attempt(refloat):
    run = await refloat.run("""
        tasks:
          size: {script: echo 4GB > "$REFLOAT_OUTPUTS/memory", outputs: {memory: str}}
          fit:
            command: ["true"]
            resources: {memory: "${{ tasks.size.outputs.memory }}"}
            retry: {limit: 50}
        """)
    assert verdicts(run.node("fit")) == [("fatal", "invalid-spec")]
    assert run.node("fit").attempts[0].started_at is None
    assert "tasks.fit.resources.memory" in run.cause.message
    assert "4Gi" in run.cause.advice


async def test_each_failure_gets_its_verdict_and_other_branches_go_on(refloat):
    run = await refloat.run("""
        defaults: {retry: {limit: 1, backoff: 0}}
        tasks:
          exits: {script: echo last words; exit 3}
          no-program: {command: [no-such-program]}
          no-name: {command: [""]}
          no-command: {script: no-such-program}
          killed: {script: kill -9 $$}
          silent: {script: touch "$REFLOAT_OUTPUTS/los", outputs: {loss: float}}
          mistyped: {script: echo nan > "$REFLOAT_OUTPUTS/loss", outputs: {loss: float}}
          dangling: {script: ln -s gone "$REFLOAT_OUTPUTS/d", outputs: {d: path}}
          zero: {script: echo 0 > "$REFLOAT_OUTPUTS/n", outputs: {n: int}}
          divides: {command: [echo, "${{ 1 / tasks.zero.outputs.n }}"]}
          too-long: {command: [echo, "${{ range(50000 + tasks.zero.outputs.n) }}!"]}
          blocked: {command: ["true"], after: [exits, zero]}
        """)
    assert {node.id: verdicts(node) for node in run.nodes} == {
        "exits": [("user", "exit-code")] * 2,
        "no-program": [("fatal", "program-missing")],
        "no-name": [("fatal", "invalid-spec")],
        "no-command": [("fatal", "command-not-found")],
        "killed": [("user", "killed")] * 2,
        "silent": [("user", "bad-output")] * 2,
        "mistyped": [("user", "bad-output")] * 2,
        "dangling": [("user", "bad-output")] * 2,
        "zero": [None],
        "divides": [("fatal", "invalid-input")],
        "too-long": [("fatal", "arguments-too-long")],
        "blocked": [],
    }
    assert (run.node("blocked").state, run.node("blocked").reason) == ("skipped", "exits failed")
    assert run.node("exits").attempts[0].facts.log_tail == "last words"
    assert "wrote 'los'" in run.node("silent").attempts[0].failure.advice


async def test_a_timeout_ends_the_whole_group_before_the_next_attempt(refloat, tmp_path):
    run = await refloat.run("""
        tasks:
          slow:
            script: |
              if [ "$REFLOAT_ATTEMPT" = 1 ]; then sleep 600 & echo $! > "$SCRATCH/pids"; wait; fi
              ! grep -qs '^State:.[^Z]' "/proc/$(cat "$SCRATCH/pids")/status"
            timeout: 2
            retry: {limit: 1, backoff: 0}
        """)
    assert verdicts(run.node("slow")) == [("user", "timeout"), None]
    assert run.node("slow").attempts[0].failure.message == "timed out after 2s"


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


async def test_a_log_can_be_followed_while_it_is_written(refloat, tmp_path):
    run_id = await refloat.submit("tasks: {talk: {script: 'echo one; HOLD; echo two'}}")
    await refloat.until(run_id, "NodeStarted")
    heard = []
    async for chunk in refloat.client.logs(run_id, "talk", follow=True):
        heard.append(chunk)
        (tmp_path / "gate").touch()
    assert heard == [b"one\n", b"two\n"]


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


async def test_an_fsspec_store_keeps_files_and_folders(start, runner, tmp_path):
    await start(store=f"memory://{tmp_path.name}")
    run = await runner.run("""
        tasks:
          make:
            script: cd "$REFLOAT_OUTPUTS"; echo one > file; mkdir -p dir/sub; echo two > 'dir/sub/[*]'
            outputs: {file: path, dir: path}
          use:
            command: [cat, "${{ tasks.make.outputs.file }}", "${{ tasks.make.outputs.dir }}/sub/[*]"]
        """)
    assert await runner.log(run, "use") == "one\ntwo\n"
    assert run.node("make").outputs["file"]["uri"].startswith("memory://")
    saved = await runner.client.download(run.run_id, "make", "dir", tmp_path / "saved")
    assert (saved / "sub/[*]").read_text() == "two\n"
