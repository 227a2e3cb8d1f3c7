"""What a step returns is what the next step, and `client.load`, get."""

import math
from pathlib import Path

import pytest

from refloat import Refused
from refloat.steps import pickles
from tests.support.pipelines import verdicts

PLAIN = [None, True, 0, 1.0, "", "${{ run.id }}\n", "\0\u2028😀", {"b": [1], "a": {}}]
PICKLED = [
    (1, 2),
    {1: 2},
    {3},
    2**70,
    b"x",
    "\ud800",
    {"type": "path", "uri": "/etc", "metadata": {}},
]


@pytest.mark.slow
async def test_values_come_back_exactly_as_constants_and_as_results(refloat, codebase):
    file = codebase.write(f"""
        @refloat.task
        def same(value):
            return value

        @refloat.pipeline
        def train():
            return same.map(same.map({[*PLAIN, *PICKLED]!a} + [float("nan"), "x" * 2_000_000]))
    """)
    run = await refloat.run(file)
    assert run.state == "succeeded", run
    *values, nan, long = await refloat.client.load(run.run_id, None)
    assert repr(values) == repr([*PLAIN, *PICKLED])
    assert math.isnan(nan)
    assert long == "x" * 2_000_000
    assert run.outputs["result"][: len(PLAIN)] == PLAIN
    assert all(each["type"] == "path" for each in run.outputs["result"][len(PLAIN) :])


async def test_parts_are_selected_before_they_are_there(refloat, codebase):
    file = codebase.write("""
        from dataclasses import dataclass
        from typing import NamedTuple

        class Pair(NamedTuple):
            low: int
            rest: object

        @dataclass
        class Score:
            auc: float
            @property
            def error(self):
                return 1 - self.auc

        @refloat.task
        def make() -> Pair:
            return Pair(1, {"score": Score(0.75), "sets": [{1}, {2, 3}]})

        @refloat.task
        def size(items):
            return len(items)

        @refloat.task
        def show(a, /, *more, b=0, **named):
            return repr((a, more, b, named))

        @refloat.pipeline
        def train():
            low, rest = make()
            sizes = size.map(rest["sets"])
            shown = show(rest["score"].error, low, sizes[-1], c=rest["sets"][0])
            return {"low": low, "auc": rest["score"].auc, "sizes": sizes, "shown": shown}
    """)
    run = await refloat.run(file)
    assert run.outputs == {
        "low": 1,
        "auc": 0.75,
        "sizes": [1, 2],
        "shown": "(0.25, (1, 2), 0, {'c': {1}})",
    }


async def test_paths_travel_as_files_wherever_they_are_in_a_result(refloat, codebase, tmp_path):
    (tmp_path / "outside.txt").write_text("given")
    file = codebase.write(f"""
        @refloat.task
        def make(source: Path):
            Path("out/deep").mkdir(parents=True)
            Path("out/deep/a.txt").write_text(source.read_text())
            return {{"folder": Path("out"), "files": [Path("out/deep/a.txt")]}}

        @refloat.task
        def wrap(folder):
            return (folder / "deep/a.txt", 1)

        @refloat.task
        def read(path):
            return path.name + path.read_text()

        @refloat.pipeline
        def train():
            made = make(Path({str(tmp_path / "outside.txt")!r}))
            return [read.map(made["files"]), read(wrap(made["folder"])[0])]
    """)
    run = await refloat.run(file)
    assert run.outputs == {"result": [["a.txtgiven"], "a.txtgiven"]}, run
    made = await refloat.client.load(run.run_id, "make")
    assert (made["folder"] / "deep/a.txt").read_text() == "given"
    path, _ = await refloat.client.load(run.run_id, "wrap")
    assert isinstance(path, Path)
    assert path.read_text() == "given"


@pytest.mark.slow
async def test_pipelines_call_each_other_with_loops_searches_and_conditions(refloat, codebase):
    file = codebase.write("""
        @refloat.task
        def add(a, b=1):
            refloat.report(loss=abs(a + b - 7))
            print(f'baseline loss={a}', '\\ud83d'.isalpha())
            return a + b

        @refloat.task
        def is_large(n):
            return n > 100

        @refloat.pipeline
        def twice(n, by=1):
            first = add(n, by)
            return first, {"second": add(first, by)}

        @refloat.pipeline
        def train(start: int = 1, by=None):
            one = add(start)
            first, more = twice(one)
            tuned = add.options(search={"space": {"b": [1, 5, 9]}, "minimize": "loss"})(one)
            never = add.options(when=is_large(one), after=[first])(0)
            return {
                "second": more["second"], "each": twice.map([10, 20], by=one), "by": by,
                "b": tuned.best.params.b, "best": tuned.best.outputs.result, "never": never,
            }
    """)
    run = await refloat.run(file)
    expected = {"second": 4, "by": None, "b": 5, "best": 7, "never": None}
    assert run.outputs == expected | {"each": [[12, {"second": 14}], [22, {"second": 24}]]}, run
    assert [n.id for n in run.nodes if not n.parent] == [
        "add",
        "twice",
        "add-2",
        "is_large",
        "add-3",
        "twice-2",
    ]


async def test_failures_are_exceptions_and_some_are_fatal(refloat, codebase):
    file = codebase.write(
        """
        import helper

        @refloat.task(retry={"limit": 1, "backoff": 0})
        def step(how):
            if how == "import":
                import no_such_module
            if how == "syntax":
                import broken
            if how == "fatal":
                raise refloat.Fatal("no rows")
            return (x for x in "a") if how == "pickle" else helper.parse(how)

        @refloat.pipeline
        def train():
            step.map(["import", "syntax", "fatal", "pickle", "{"])
        """,
        helper="import json\ndef parse(text):\n    return json.loads(text)",
        broken="def f(:",
    )
    run = await refloat.run(file)
    nodes = [run.node(f"step[{n}]") for n in range(5)]
    assert list(map(verdicts, nodes)) == [[("fatal", "declared-fatal")]] * 4 + [
        [("user", "exception")] * 2
    ]
    messages = [node.attempts[0].failure.message for node in nodes]
    assert "No module named 'no_such_module'" in messages[0]
    assert "SyntaxError" in messages[1]
    assert "no rows" in messages[2]
    assert "step returned a generator, which cannot be pickled" in messages[3]
    assert messages[4].startswith("JSONDecodeError: Expecting property name")
    assert nodes[4].attempts[0].facts.traceback.splitlines()[::2] == [
        f'File "train.py", line {codebase.line_of("helper.parse")}, in step',
        'File "helper.py", line 3, in parse',
    ]
    with pytest.raises(Refused, match="has no result; it is failed"):
        await refloat.client.load(run.run_id, "step[4]")


@pytest.mark.slow
async def test_a_secret_is_masked_in_a_failure_and_reaches_the_next_step_whole(
    refloat, codebase, tmp_path
):
    (tmp_path / "home/secrets/db").mkdir(parents=True)
    (tmp_path / "home/secrets/db/key").write_text("hunter2hunter2")
    file = codebase.write("""
        @refloat.task(env={"KEY": {"secret": "db", "key": "key"}})
        def read(fails):
            if fails:
                raise ValueError(os.environ["KEY"])
            return (os.environ["KEY"],)

        @refloat.task
        def length(text):
            return len(text)

        @refloat.pipeline
        def train():
            read(True)
            length(read(False)[0])
    """)
    run = await refloat.run(file)
    assert run.node("length").outputs == {"result": 14}
    assert "hunter2" not in "".join(e.model_dump_json() for e in await refloat.events(run.run_id))


async def test_yaml_calls_a_package_in_a_src_layout(refloat, codebase):
    codebase.write(src__churn__model="async def fit(depth, data):\n    return (depth, data)")
    codebase.put("src/churn/__init__.py", "")
    codebase.put("pyproject.toml", "")
    file = codebase.put(
        "pipelines/train.yaml",
        """
        tasks:
          load: {script: 'echo 3 > "$REFLOAT_OUTPUTS/n"', outputs: {n: int}}
          fit: {call: "churn.model:fit", with: {depth: 4, data: ["${{ tasks.load.outputs.n }}"]}}
        outputs: {data: "${{ tasks.fit.outputs.result.getitem(1) }}"}
        """,
    )
    assert (await refloat.run(file)).outputs == {"data": [3]}


@pytest.mark.slow
async def test_a_resume_keeps_a_pickled_parameter(refloat, codebase):
    file = codebase.write("""
        @refloat.task
        def fit(sizes):
            return len(sizes) / 0

        @refloat.pipeline
        def train(sizes: list):
            return fit(sizes)
    """)
    pickled = pickles.constant([(1, 2)], codebase.folder)
    run = await refloat.run(file, {"sizes": pickled})
    codebase.edit("train.py", "/ 0", "/ 1")
    await refloat.client.retry(run.run_id)
    assert (await refloat.wait(run.run_id)).outputs == {"result": 1}
