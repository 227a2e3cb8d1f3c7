"""What the compiler makes of `labels` and `previous`, and what it refuses."""

import pytest

from tests.support.compiling import compile_text

REST = "\nparams: {kind: small}\ntasks: {t: {command: [x], outputs: {o: str}}}"
PUBLISHED = "labels: {published: \"${{ tasks.t.state == 'succeeded' }}\", kind: x}\n"


@pytest.mark.parametrize(
    ("wanted", "labels", "by_labels_alone"),
    [
        ("{}", {}, False),
        ("{labels: {published: True}}", {"published": "true"}, True),
        ("{labels: {kind: '${{ params.kind }}'}}", {"kind": "small"}, False),
        ("{labels: {kind: 1.10}}", {"kind": "1.10"}, False),
    ],
)
def test_only_a_label_that_reads_tasks_vouches_for_a_failed_run(wanted, labels, by_labels_alone):
    compiled = compile_text(f"name: n\n{PUBLISHED}previous: {{p: {wanted}}}{REST}")
    found = compiled.plan.previous["p"]
    assert (found.labels, found.by_labels_alone) == (labels, by_labels_alone)


@pytest.mark.parametrize(
    ("source", "path", "words"),
    [
        ("previous: {p: {}}", "previous", "found by the pipeline's name"),
        ("labels: {'a b': x}", "labels.a b", "not a label's name"),
        ("labels: {a: " + "x" * 257 + "}", "labels.a", "256 characters"),
        ("labels: {a: [1]}", "labels.a", "list"),
        ("labels: {a: }", "labels.a", "no value"),
        ("labels: {a: '${{ tasks.u.state }}'}", "labels.a", "tasks"),
        ("labels: {a: '${{ previous.p.run_id }}'}", "labels.a", "previous"),
        ("labels: {" + ", ".join(f"l{n}: x" for n in range(33)) + "}", "labels", "32 labels"),
        ("name: n\nprevious: {p: {label: {}}}", "previous.p.label", "label"),
        (
            "name: n\nprevious: {p: {labels: {a: '${{ tasks.t.outputs.o }}'}}}",
            "previous.p.labels.a",
            "tasks",
        ),
    ],
)
def test_a_mistake_is_refused_at_its_place(source, path, words):
    [problem] = compile_text(source + REST).problems
    assert problem.path == path and words in problem.message, problem


def test_a_called_pipeline_has_no_earlier_runs():
    called = {"inner.yaml": f"name: n\nprevious: {{p: {{}}}}{REST}"}
    [problem] = compile_text("tasks: {a: {pipeline: inner.yaml}}", pipelines=called).problems
    assert (problem.file, problem.path) == ("inner.yaml", "previous")


READS = "when: '${{ previous.p == null }}'"
OF_B = "tasks.b.state"


@pytest.mark.parametrize(
    ("a", "b", "label", "challengers"),
    [
        ("command: [x]", f"command: [x], {READS}", OF_B, ["b"]),
        (f"command: [x], {READS}", "command: [x], after: [a]", OF_B, ["b"]),
        ("command: [x]", f"tasks: {{t: {{command: [x]}}}}, {READS}", OF_B, ["b"]),
        (f"command: [x], {READS}", "command: [x]", f"previous.p == null ? {OF_B} : 'no'", ["a"]),
        ("command: [x]", f"command: [x], {READS}", f"tasks.a.state + {OF_B}", ["b"]),
        ("command: [x]", "command: [x]", f"previous.p == null ? {OF_B} : 'no'", ["b"]),
        (f"command: [x], {READS}", "command: [x]", OF_B, []),
        (f"command: [x], {READS}", "command: [x], after: [a]", "params.kind", []),
    ],
)
def test_runs_compete_only_for_a_label_that_depends_on_what_it_finds(a, b, label, challengers):
    plan = compile_text(f"""
        name: n
        params: {{kind: small}}
        previous: {{p: {{labels: {{won: succeeded}}}}}}
        labels: {{won: "${{{{ {label} }}}}"}}
        tasks: {{a: {{{a}}}, b: {{{b}}}}}
    """).plan
    assert [
        name for name, each in plan.graphs["main"].nodes.items() if each.challenges
    ] == challengers
    assert plan.previous["p"].is_champion == bool(challengers)


@pytest.mark.parametrize(
    "task",
    [f"for_each: [eu, us], command: [x], {READS}", f"tasks: {{t: {{command: [x], {READS}}}}}"],
)
def test_a_champions_label_cannot_read_the_state_of_what_succeeds_in_any_case(task):
    [problem] = compile_text(f"""
        name: n
        previous: {{p: {{labels: {{won: succeeded}}}}}}
        labels: {{won: "${{{{ {OF_B} }}}}"}}
        tasks: {{b: {{{task}}}}}
    """).problems
    assert (problem.path, problem.fix[:16]) == ("labels.won", "Put b in a group")
