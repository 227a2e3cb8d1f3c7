"""A mistake in a Python pipeline is reported at its line, and the decorators change nothing else."""

import ast
import subprocess
import sys

import pytest

import refloat
from refloat.client.loading import load
from refloat_compiler.compile import compile_source
from tests.support.cli import REPOSITORY
from tests.support.steps import Codebase

TASKS = """
SEEN = {}

@refloat.task
def either(*rest, **named): ...

@refloat.task
def fit(depth, data=None):
    return depth

@refloat.pipeline
def train(rows: int = 1):
    x = fit(1)
    LINE
"""


def problems_of(file):
    try:
        loaded = load(file)
    except refloat.Refused as refusal:
        return refusal.problems
    codebase = loaded.codebase.codebase
    return compile_source(
        loaded.source, files=loaded.files, codebase=codebase, backend=None
    ).problems


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("fit(dept=1)", "fit has no parameter 'dept' Did you mean 'depth'?"),
        ("fit()", "missing a required argument: 'depth'"),
        ("fit.options(resources={'memory': '4GB'})(1)", "Did you mean 4G (powers of 1000) or 4Gi"),
        ("fit.options(retrys=1)(1)", "Did you mean 'retry'?"),
        ("fit.options(timeout='soon')(1)", "'soon'"),
        ("fit.options(packages=['a b'])(1)", "'a b' is not a requirement"),
        ("fit.options(packages='absent.txt')(1)", "no file 'absent.txt'"),
        ("fit.options(packages='x @ https://me:pw@host/x.whl')(1)", "holds a password"),
        ("fit.options(after='fit')(1)", "`after` takes the results of tasks"),
        (
            "fit.options(search={'space': {'dept': [1]}, 'minimize': 'x'})()",
            "Did you mean 'depth'?",
        ),
        ("if x: fit(2)", "the result of fit is not there yet, so `if` cannot use it"),
        ("if rows > 1: fit(2)", "the parameter rows is not there yet, so a comparison"),
        ("if rows is None: fit(2)", "so `is` cannot use it"),
        ("if isinstance(x, int): fit(2)", "so isinstance() cannot use it"),
        ("[fit(each) for each in x]", "To loop over it, call a task's `.map`"),
        ("a, b = x", "annotate the task's result"),
        ("fit(f'{x}')", "so text cannot use it"),
        ("fit(x + 1)", "so arithmetic cannot use it"),
        ("fit(x.mean())", "the result of fit.mean is not there yet, so a call"),
        ("fit(slice(x))", "an object other than a list or a dict"),
        ("fit({1: 2}.get(rows))", "so a set or a dict's key cannot use it"),
        ("x.depth = 2", "so an assignment cannot use it"),
        ("fit(f'{rows!r}')", "is text that shows a value which is not there yet"),
        ("SEEN['rows'] = 2", "the pipeline changes SEEN, and its steps would not see that"),
        ("either(1, rest=2)", "either is given rest by name, and also takes it by position"),
        ("fit(lambda: 1)", "the argument depth of fit is a function, which cannot be pickled"),
        ("fit(Path('absent'))", "where there is nothing"),
        ("fit.map([1, 2], [1])", "the lists of fit.map have 1 and 2 items"),
        ("fit.map('abc')", "is given a str to loop over"),
        ("refloat.task(lambda: 1)()", "has no name by which a step could import it"),
        ("train(rows)", "use @refloat.pipeline(dynamic=True)"),
        ("fit(refloat.approval(inputs={'title': str}).titel)", "Did you mean 'title'?"),
        ("refloat.approval(inputs={'file': Path})", "input cannot be Path"),
        ("refloat.approval(inputs={'n': {'default': x}})", "an approval's `inputs` cannot use it"),
        ("refloat.approval(timeout='soon')", "'soon'"),
        ("if refloat.approval(): fit(2)", "the answer to approval is not there yet"),
        ("refloat.sleep('a bit')", "is not a duration"),
        ("fit.options(pool='gpu')(1)", "there is no pool 'gpu'"),
        ("fit.options(triggers=[])(1)", "Give it to the pipeline"),
        ("1 / 0", "ZeroDivisionError"),
        ("def", "SyntaxError"),
    ],
)
def test_a_mistake_is_reported_at_its_line(tmp_path, line, said):
    codebase = Codebase(tmp_path)
    [problem] = problems_of(codebase.write(TASKS.replace("LINE", line)))
    assert said in f"{problem.message} {problem.fix}"
    assert (problem.file, problem.line) == ("train.py", len(codebase.file.read_text().splitlines()))


def test_a_test_for_none_is_refused_in_a_helper_too(tmp_path):
    codebase = Codebase(tmp_path)
    helper = "def given(value):\n    return value is not None\n"
    [problem] = problems_of(codebase.write(helper + TASKS.replace("LINE", "fit(given(rows))")))
    assert (problem.line, "`is`" in problem.message) == (codebase.line_of("is not None"), True)


def test_a_credential_is_not_written_into_a_pipeline(tmp_path, monkeypatch):
    monkeypatch.setenv("API_TOKEN", "a-long-and-secret-value")
    for argument in ("os.environ['API_TOKEN']", "(1, os.environ['API_TOKEN'])"):
        with pytest.raises(refloat.Refused, match="holds the value of API_TOKEN"):
            load(Codebase(tmp_path).write(TASKS.replace("LINE", f"fit({argument})")))


def test_an_option_is_reported_in_the_module_that_gives_it(tmp_path):
    steps = "import refloat\n\n@refloat.task(resources={'memory': '4GB'})\ndef fit(): ..."
    file = Codebase(tmp_path).write(
        "from lib import steps\n@refloat.pipeline\ndef train(): steps.fit()", lib__steps=steps
    )
    assert [(each.file, each.line) for each in problems_of(file)] == [("lib/steps.py", 3)]


@pytest.mark.parametrize(
    ("task", "said"),
    [
        ("{call: 'modle:fit'}", "Did you mean 'model'?"),
        ("{call: 'model:fitt'}", "Did you mean 'fit'?"),
        ("{call: 'model.fit'}", "does not name a function"),
        ("{call: 'model:fit', with: {dept: 1}}", "Did you mean 'depth'?"),
        ("{call: 'model:fit'}", "needs the argument 'depth'"),
        ("{call: 'broken:fit'}", "broken.py:1: SyntaxError"),
        ("{call: 'model:fit', with: {depth: 1}, outputs: {a: int}}", "Its one output is `result`"),
        ("{call: 'model:fit', with: {depth: 1}, for_each: {zip: [[1], []]}}", "0 and 1 items"),
    ],
)
def test_a_call_in_yaml_is_checked_against_the_source(tmp_path, task, said):
    codebase = Codebase(tmp_path)
    codebase.write(model="def fit(depth, data=None): ...", broken="def fit(:")
    [problem] = problems_of(codebase.put("p.yaml", f"tasks:\n  t: {task}"))
    assert said in f"{problem.message} {problem.fix}"
    assert problem.line == 2


def test_a_file_with_several_pipelines_must_be_given_a_name(tmp_path):
    file = Codebase(tmp_path).write(
        TASKS.replace("LINE", "") + "@refloat.pipeline\ndef other(): fit(1)"
    )
    assert problems_of(file)[0].fix == "Choose one, as train.py:other"
    assert problems_of(f"{file}:train") == []


def test_outside_refloat_they_are_ordinary_functions(capsys):
    @refloat.task(retry=2)
    def fit(depth, by=0):
        """Fits."""
        refloat.report(loss=abs(depth - 3))
        return depth + by

    @refloat.pipeline
    def train():
        tuned = fit.options(search={"space": {"depth": {"min": 1, "max": 5}}, "minimize": "loss"})()
        return fit.map([1, 2], by=10), tuned.best.params.depth, fit.options(when=False)(1)

    assert train() == ([11, 12], 3, None)
    assert (fit.__name__, fit.__doc__) == ("fit", "Fits.")
    with pytest.raises(TypeError, match="the metric loss is a list"):
        refloat.report(loss=[1])


@pytest.mark.slow
def test_the_decorators_keep_their_types(tmp_path):
    (tmp_path / "typed.py").write_text("""import refloat
@refloat.task(retry=2)
def fit(depth: int) -> float: return 1.0
@refloat.pipeline
def train(rows: int = 1) -> list[float]: return fit.options(cache=True).map([rows])
best: float = fit.options(search={})().best.outputs.result
run: refloat.Run = refloat.run(train, {"rows": 1})
fit("deep")
text: str = fit(1)
fit.options(retrys=1)
refloat.tsak
""")
    # The decorators' types need no other library, and reading them all would take most of the time.
    (tmp_path / "mypy.ini").write_text(
        "[mypy]\nfollow_imports = skip\n[mypy-refloat.*,pydantic.*]\nfollow_imports = silent\n"
    )
    argv = [sys.executable, "-m", "mypy", "--strict", f"--cache-dir={tmp_path}", "typed.py"]
    printed = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True).stdout
    assert [int(line.split(":")[1]) for line in printed.splitlines() if ": error:" in line] == [
        8,
        9,
        10,
        11,
    ]


def test_what_travels_with_a_step_needs_only_the_standard_library_of_python_3_10():
    for file in (REPOSITORY / "shared/refloat/steps").glob("*.py"):
        for node in ast.walk(ast.parse(file.read_text(), feature_version=(3, 10))):
            names = [each.name for each in node.names] if isinstance(node, ast.Import) else []
            for name in [node.module] if isinstance(node, ast.ImportFrom) else names:
                assert (
                    name.startswith("refloat.steps")
                    or name.partition(".")[0] in sys.stdlib_module_names
                )


def test_a_step_starts_without_the_slow_modules():
    script = "import sys, refloat.steps.runner; print(*sys.modules)"
    argv = [sys.executable, "-S", "-c", script]
    loaded = subprocess.check_output(argv, cwd=REPOSITORY / "shared", text=True).split()
    assert not {"typing", "inspect", "pathlib", "pickle", "dataclasses"} & set(loaded)


def test_a_step_may_not_call_a_task_whose_decorator_decides_its_result(monkeypatch):
    skipped = refloat.task(when=False)(abs)
    monkeypatch.delitem(sys.modules, "refloat.steps.runner", raising=False)
    assert skipped(-1) is None
    monkeypatch.setitem(sys.modules, "refloat.steps.runner", sys)
    with pytest.raises(TypeError, match="whose decorator has `when` or `search`"):
        skipped(-1)
    assert refloat.task(abs).options(when=True)(-1) == 1


REVIEWED = """
@refloat.task
def fit(): ...

@refloat.pipeline(triggers=[{"every": "1h"}])
def review():
    refloat.approval()

@refloat.pipeline(OPTIONS)
def train():
    LINE
"""


def reviewed(folder, line, options=""):
    return Codebase(folder).write(REVIEWED.replace("LINE", line).replace("OPTIONS", options))


@pytest.mark.parametrize("option", ["allow_failure=True", "when=fit()"])
def test_no_step_may_follow_an_approval_that_can_be_left_out(tmp_path, option):
    [problem] = problems_of(reviewed(tmp_path, f"review.options({option})(); fit()"))
    assert "could get round its approval" in problem.message
    assert problems_of(reviewed(tmp_path, f"review.options({option})()")) == []


def test_triggers_and_notify_are_the_whole_pipelines(tmp_path):
    options = "triggers=[{'cron': '0 2 * * *'}], notify=[{'webhook': 'http://127.0.0.1:1/'}]"
    loaded = load(reviewed(tmp_path, "review()", options))
    plan = compile_source(loaded.source, codebase=loaded.codebase.codebase).plan
    assert ([each.cron for each in plan.triggers], len(plan.notify)) == ([["0 2 * * *"]], 1)
    [note] = (each for each in plan.notes if "is called" in each.message)
    assert (note.file, note.line) == ("train.py", Codebase(tmp_path).line_of('"1h"'))
    [problem] = problems_of(reviewed(tmp_path, "review()", options.replace("0 2", "0 25")))
    assert (problem.line, "bad hour" in problem.message) == (Codebase(tmp_path).line_of("25"), True)


def test_a_plain_call_does_not_sleep_and_is_never_approved():
    @refloat.pipeline
    def release():
        refloat.sleep("1d")
        refloat.approval("Publish?")

    with pytest.raises(refloat.Fatal, match="nobody can approve a plain call"):
        release()
