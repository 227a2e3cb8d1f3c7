"""Which verdict each failure of a process gets, and how rules and declarations change it."""

from datetime import timedelta

from tests.support.pipelines import verdicts


async def test_rules_and_a_tasks_own_declaration_decide_its_verdict(refloat):
    refloat.configure(
        rules=[{"name": "bad-gpu", "log": "ECC error", "verdict": "system", "advice": "Drain it."}]
    )
    run = await refloat.run("""
        defaults: {retry: {limit: 1, system_limit: 1, backoff: 0}}
        tasks:
          code: {script: exit 42, retry: {rules: [{exit_codes: [41, 42], verdict: fatal, name: no-data}]}}
          early: {script: echo KeyError; seq 5000; exit 1, retry: {rules: [{log: ^KeyError$, verdict: fatal}]}}
          passed-up: {script: exit 127, retry: {rules: [{exit_codes: 127, verdict: user}]}}
          operators: {script: echo uncorrectable ECC error; exit 1}
          fatal:
            script: |
              echo '{"fatal": true, "message": "no rows"}' > "$REFLOAT_FAILURE"; exit 1
          delay:
            script: |
              echo '{"retry_after": "300ms"}' > "$REFLOAT_FAILURE"; exit 1
          words: {script: echo the table is locked > "$REFLOAT_FAILURE"; exit 2}
        """)
    assert {node.id: verdicts(node) for node in run.nodes} == {
        "code": [("fatal", "no-data")],
        "early": [("fatal", "task-rule-1")],
        "passed-up": [("user", "task-rule-1")] * 2,
        "operators": [("system", "bad-gpu")] * 2,
        "fatal": [("fatal", "declared-fatal")],
        "delay": [("user", "declared-delay")] * 2,
        "words": [("user", "exit-code")] * 2,
    }
    assert run.node("words").reason == "exited with code 2: the table is locked"
    assert run.node("operators").attempts[0].failure.advice == "Drain it."
    failure = await refloat.until(run.run_id, "NodeFailed", node_id="delay")
    judged = await refloat.until(run.run_id, "FailureJudged", node_id="delay")
    assert judged.retry_at - failure.time == timedelta(milliseconds=300)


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
