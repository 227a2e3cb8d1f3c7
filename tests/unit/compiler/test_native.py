"""The native format: what it compiles to, and the place and the fix of each problem."""

import pytest

from refloat.common import limits
from tests.support.compiling import compile_text, launch_of, node_of


def test_every_problem_is_reported_at_once_with_its_place_and_fix():
    problems = compile_text(
        """
        params: {epochs: 3, data: {type: str}}
        tasks:
          prepare:
            comand: [echo]
            after: [fit]
            outputs: {rows: integer}
          fit:
            command: [echo, "${{ params.epoch }}", "${{ tasks.prepare.outputs.rows }}"]
            resources: {memory: 4GB}
            timeout: 2 fortnights
            timeout: 1h
            retry: {limit: many}
            after: [prepar]
        """,
        {"epochs": "three", "rate": 1},
    ).problems
    expected = [
        ("params.rate", None, "epochs"),
        ("params.epochs", 1, "whole number"),
        ("params.data", 1, "-p data="),
        ("tasks.prepare", 3, "Remove one of these"),
        ("tasks.prepare.comand", 4, "Did you mean 'command'?"),
        ("tasks.prepare.outputs.rows", 6, "int"),
        ("tasks.fit.command[1]", 8, "Did you mean 'epochs'?"),
        ("tasks.fit.resources.memory", 9, "4Gi"),
        ("tasks.fit.timeout", 10, "1h30m"),
        ("tasks.fit.timeout", 11, "Remove"),
        ("tasks.fit.retry.limit", 12, "whole number"),
        ("tasks.fit.after[0]", 13, "Did you mean 'prepare'?"),
    ]
    assert [(p.path, p.line) for p in problems] == [row[:2] for row in expected]
    assert [fix in p.fix for p, (*_, fix) in zip(problems, expected, strict=True)] == [True] * 12


@pytest.mark.parametrize(
    ("task", "path", "expected_text"),
    [
        ("{}", "", "nothing to run"),
        ("{command: python fit.py}", ".command", "[python, fit.py]"),
        ("{command: []}", ".command", "empty"),
        ("{command: [a], script: b}", ".script", "not both"),
        ("{command: [[a]]}", ".command[0]", "single value"),
        ('{command: ["a\\0"]}', ".command[0]", "NUL"),
        ("{script: 'echo ${{ params.n }}'}", ".script", "env"),
        ("{command: ['${{ params.n']}", ".command[0]", "not closed"),
        ("{command: ['${{ }}']}", ".command[0]", "empty"),
        ("{command: ['${{ n }}']}", ".command[0]", "Did you mean params.n?"),
        ("{command: ['${{ 1 + }}']}", ".command[0]", "not a CEL expression"),
        ("{command: ['${{ sise([1]) }}']}", ".command[0]", "Did you mean 'size'?"),
        ("{command: ['${{ params.n / 0 }}']}", ".command[0]", "division by zero"),
        ("{command: ['${{ params.n.x }}']}", ".command[0]", "no key 'x'"),
        ("{command: ['${{ range(10000000) }}']}", ".command[0]", "at most"),
        ("{command: ['${{ tasks[params.n] }}']}", ".command[0]", "task's name"),
        ("{command: ['${{ tasks.t.state }}']}", "", "t waits for t"),
        ("{command: [a], image: Python}", ".image", "Did you mean 'python'?"),
        ("{command: [a], resources: {memory: '${{ params.n }}GB'}}", ".resources.memory", "1Gi"),
        ("{command: [a], resources: {limits: {}}}", ".resources.limits", "sets both"),
        ("{command: [a], retry: {factor: 0.5}}", ".retry.factor", "from 1"),
        ("{command: [a], retry: {limit: -1}}", ".retry.limit", "from 0"),
        ("{command: [a], timeout: 0}", ".timeout", "leave it out"),
        ("{command: [a], timeout: '${{ run.id }}'}", ".timeout", "only `params`"),
        ("{command: [a], env: {A B: c}}", ".env.A B", "variable name"),
        ("{command: [a], env: {REFLOAT_OUTPUTS: c}}", ".env.REFLOAT_OUTPUTS", "set by Refloat"),
        ("{command: [a], env: {A: {secret: s}}}", ".env.A", "key"),
        ("{command: [a], env: {A: {secret: ../s, key: k}}}", ".env.A.secret", "secret's name"),
        ("{command: [a], env: {A: {secret: s, key: ..}}}", ".env.A.key", "secret's key"),
        ("{command: [a], outputs: {../x: path}}", ".outputs.../x", "valid name"),
        ("{command: [a], when: '${{ params.n }}'}", ".when", "not true or false"),
        ("{command: [a], when: '${{ params.n }} > 0'}", ".when", "inside one"),
        ("{command: [a], for_each: 4}", ".for_each", "range(4)"),
        ("{command: ['${{ item }}']}", ".command[0]", "`for_each`"),
        ("{command: ['${{ run.state }}']}", ".command[0]", "`finally`"),
        ("{command: [a], parallelism: 2}", ".parallelism", "side by side"),
        ("{command: [a], for_each: [1], parallelism: 0}", ".parallelism", "1 or more"),
        (
            "{command: [a], for_each: [1Gi, 4GB], resources: {memory: '${{ item }}'}}",
            ".resources.memory",
            "4Gi",
        ),
        ("{command: [a], outputs: {n: [int]}}", ".outputs.n", "`list`"),
        ("{tasks: {}}", ".tasks", "no tasks"),
        ("{tasks: {u: {command: [a], after: t}}}", "", "t waits for t"),
        ("{tasks: {u: {command: [a]}}, finally: {u: {command: [a]}}}", ".finally.u", "already"),
        ("{pipeline: other.yaml}", ".pipeline", "no pipeline 'other.yaml'"),
        ("{command: [a], depends_on: [b]}", ".depends_on", "after"),
    ],
)
def test_a_bad_task(task, path, expected_text):
    [problem] = compile_text(f"params: {{n: 1}}\ntasks:\n  t: {task}").problems
    assert (problem.path, problem.line) == (f"tasks.t{path}", 3)
    assert expected_text in f"{problem.message} {problem.fix}"


def test_a_problem_in_another_pipeline_names_its_file():
    other = "params: {n: {type: int}, size: 1Gi}\ntasks:\n  u: {command: [a], resources: {memory: '${{ params.size }}'}}"
    source = "tasks:\n  t: {pipeline: lib/other.yaml, params: {size: 4GB, m: 1}, image: i}"
    problems = compile_text(source, pipelines={"lib/other.yaml": other}).problems
    assert {(p.file, p.line, p.path) for p in problems} == {
        (None, 2, "tasks.t"),
        (None, 2, "tasks.t.params.m"),
        (None, 2, "tasks.t.image"),
        ("lib/other.yaml", 3, "tasks.u.resources.memory"),
    }


def test_a_condition_guards_its_tasks_expressions():
    assert not compile_text(
        "params: {n: 0}\ntasks: {t: {when: params.n > 0, command: ['${{ 1 / params.n }}']}}"
    ).problems


def test_a_pod_needs_an_image_and_a_process_does_not():
    source = "tasks: {t: {command: [a]}}"
    assert not compile_text(source).problems
    assert "image" in compile_text(source, backend="kubernetes").problems[0].message


@pytest.mark.parametrize(
    ("listed", "sent", "expected_text"),
    [
        ("[a.py]", {}, "no file 'a.py'"),
        ("[../a.py]", {}, "not beside"),
        ("[]", {"a.py": ""}, "not listed"),
        ("[lib]", {"lib/a": "", "lib/../../b": ""}, "cannot be named"),
        ("[lib]", {"lib/a": "", "lib/a/b": ""}, "cannot be named"),
    ],
)
def test_bad_files(listed, sent, expected_text):
    [problem] = compile_text(
        f"files: {listed}\ntasks: {{t: {{command: [a]}}}}", files=sent
    ).problems
    assert expected_text in problem.message


@pytest.mark.parametrize(
    ("written", "seconds"), [("10", 10), ('"10"', 10), ("10s", 10), ("500ms", 0.5)]
)
def test_backoff_spellings(written, seconds):
    assert (
        node_of(f"tasks: {{t: {{command: [a], retry: {{backoff: {written}}}}}}}").retry.backoff
        == seconds
    )


def test_max_backoff_is_no_timeout_and_its_default_shortens_nothing():
    assert node_of("tasks: {t: {command: [a], retry: {max_backoff: 1}}}").timeout is None
    assert node_of("tasks: {t: {command: [a], retry: {backoff: 2h}}}").retry.max_backoff == 7200


def test_defaults_are_merged_by_key():
    source = """
        params: {tries: 4}
        defaults: {image: a, env: {A: 1, B: 2}, resources: {cpu: 1}, retry: {backoff: 3}, timeout: 9}
        tasks:
          t: {command: [x], env: {B: 3}, resources: {memory: 1Gi, gpu: 2}, retry: "${{ params.tries }}"}
        """
    node, launch = node_of(source), launch_of(compile_text(source))
    assert (node.retry.limit, node.retry.backoff, node.timeout) == (4, 3, 9)
    assert (launch.env["A"], launch.env["B"], launch.requirements.image) == ("1", "3", "a")
    assert launch.requirements.requests == {"cpu": "1", "memory": "1Gi"}
    assert launch.requirements.limits == {"memory": "1Gi", "nvidia.com/gpu": "2"}


@pytest.mark.parametrize(
    ("argument", "words"),
    [
        ("${{ params.n-1 }}", ["2"]),
        ("${{ params.learning-rate }}", ["0.001"]),
        ("${{ params['learning-rate'] * 2.0 }}", ["0.002"]),
        ("${{ range(params.n).map(i, 's' + string(i)) }}", ["s0", "s1", "s2"]),
        ("-${{ range(2) }}", ["-[0, 1]"]),
        ("${{ [] }}", []),
        ("${{ max([1, sum([params.n, 1])]) }}${{ min(7, 8) }}", ["47"]),
        ("${{ {'b': {'c': '}}'}, 'a': true}}}", ['{"b": {"c": "}}"}, "a": true}']),
        ("${{ '${{' }} params.n }}", ["${{ params.n }}"]),
        ("${{ 'tasks.nobody' }}", ["tasks.nobody"]),
        ("${{ params.cfg.depth }}", ["5"]),
        ("${{ has(params.cfg.width) }}", ["false"]),
        ("", [""]),
    ],
)
def test_expressions(argument, words):
    source = f"""
        params: {{n: 3, learning-rate: 1e-3, cfg: {{depth: 5}}}}
        tasks: {{t: {{command: [x, "{argument}"]}}}}
        """
    assert launch_of(compile_text(source)).command == ["x", *words]


@pytest.mark.parametrize(
    ("declared", "given", "value"),
    [
        ("no", None, "no"),
        ("{type: bool, default: no}", None, False),
        ("1e-3", None, 0.001),
        ("007", None, "007"),
        ("2026-01-02", None, "2026-01-02"),
        ("12:30", None, "12:30"),
        ("{type: str, default: 3.10}", None, "3.10"),
        ("{default: {type: adam}}", None, {"type": "adam"}),
        ("0.5", "2", 2.0),
        ("1", 2.0, 2),
        ("x", "007", "007"),
        ("true", "no", False),
        ("[1]", "[2, 3]", [2, 3]),
        ("{type: json}", "word", "word"),
    ],
)
def test_parameters(declared, given, value):
    compiled = compile_text(
        f"params:\n  p: {declared}\ntasks: {{t: {{command: [a]}}}}", {"p": given}
    )
    assert repr(compiled.params) == repr({"p": value})


@pytest.mark.slow
def test_a_pipeline_may_have_many_tasks_but_not_too_many():
    def chain(size):
        return "tasks:\n" + "".join(
            f"  t{n}: {{command: [a], after: t{n + 1}}}\n" for n in range(size)
        )

    assert not compile_text(chain(10_000) + "  t10000: {command: [a]}").problems
    [problem] = compile_text(chain(limits.NODES + 1)).problems[:1]
    assert "20,000" in problem.message
