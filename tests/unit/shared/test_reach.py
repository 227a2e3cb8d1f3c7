"""A step's code changes whenever its result can, and for plain code at no other time."""

import hashlib
import random
import tempfile
import textwrap
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from refloat.plan.codebase import Codebase, CodebaseFile, FileIndex
from refloat.reach.walk import Code
from tests.support import examples
from tests.support import generated_codebases as codebases
from tests.support.generated_codebases import SHAPES, STEPS, Part, edited, files_of


def code_of(files):
    listed = {
        name: CodebaseFile(
            digest=hashlib.sha256(text.encode()).hexdigest(),
            mentions=text.split('"')[3:4] if name.endswith(".json") else [],
        )
        for name, text in files.items()
    }
    return Code(Codebase(files=listed), lambda name: files[name].encode())


def digests(files):
    code = code_of(files)
    return {step: code.reach([f"main:{step}"]).digest for step in STEPS}


def results(files):
    with tempfile.TemporaryDirectory() as folder:
        return codebases.true_results(codebases.save(files, Path(folder)))


def assert_nothing_is_stale(before, after):
    """Returns the steps whose results differ."""
    old, new = results(before), results(after)
    changed = [
        step for step in STEPS if None not in (old[step], new[step]) and old[step] != new[step]
    ]
    old, new = digests(before), digests(after)
    same = [step for step in changed if old[step] == new[step]]
    assert not same, "\n".join(f"--- {name}\n{text}" for name, text in after.items())
    return changed


@pytest.mark.parametrize("shape", SHAPES)
def test_an_edit_to_each_shape_is_seen_through_each_import(shape):
    ways = list(codebases.IMPORTS)
    chosen = ways if examples.SCALE == 1 else random.Random(shape).sample(ways, 3)
    for start in range(0, len(chosen), len(STEPS)):
        some = (chosen * 2)[start : start + len(STEPS)]
        steps = [
            Part(s, "main", "function", 1, ((0, w),)) for s, w in zip(STEPS, some, strict=True)
        ]
        parts = [Part("p0", "pkg.inner", shape, 5, ()), *steps]
        assert assert_nothing_is_stale(files_of(parts), files_of(edited(parts, 0))) == list(STEPS)


@pytest.mark.slow
@examples.examples(40)
@given(st.integers(0, 2**32))
def test_no_edit_leaves_a_result_stale(seed):
    draws = random.Random(seed)
    parts = codebases.generate(draws)
    before = files_of(parts)
    assert None not in results(before).values()
    assert_nothing_is_stale(before, files_of(edited(parts, draws.randrange(len(parts)))))
    assert_nothing_is_stale(before, codebases.with_lines_swapped(before, draws))


@examples.examples(300)
@given(st.integers(0, 2**32))
def test_an_edit_to_plain_code_reruns_exactly_the_steps_that_use_it(seed):
    draws = random.Random(seed)
    parts = codebases.generate(draws, plain=True)
    before, index = digests(files_of(parts)), draws.randrange(len(parts))
    after = digests(files_of(edited(parts, index)))
    users = [
        p.name
        for n, p in enumerate(parts)
        if p.name in STEPS and index in codebases.used_by(parts, n)
    ]
    assert [step for step in STEPS if before[step] != after[step]] == users
    assert digests(files_of(parts, commented=True)) == before


def reruns(main, old, new, **others):
    """Whether replacing `old` by `new`, wherever it is, changes the code of `main:step`."""
    files = {"main.py": main} | {
        name.replace("__", "/") + ".py": text for name, text in others.items()
    }
    files = {name: textwrap.dedent(text) for name, text in files.items()}
    after = {name: text.replace(old, new) for name, text in files.items()}
    assert after != files
    return code_of(files).reach(["main:step"]).digest != code_of(after).reach(["main:step"]).digest


STEP = "\ndef step():\n    return 0\n"


@pytest.mark.parametrize(
    "code",
    [
        "def other():\n    return 111",
        "def step2(step=1):\n    '111'",
        "import refloat\n@refloat.task(retry=111)\ndef other(): ...",
        "import refloat\n@refloat.pipeline\ndef train():\n    return step() + 111",
        "from pathlib import Path\nDATA = Path(__file__).parent / '111'",
        "import logging\nlog = logging.getLogger('111')",
        "import numpy as np\nGRID = np.linspace(0, 111)",
        "from sklearn.svm import SVC\nMODEL = SVC(C=111)",
        "import torch\nclass Net(torch.nn.Module):\n    def forward(self, x):\n        return torch.relu(x) * 111",
        "import functools\n@functools.cache\ndef other():\n    return 111",
        "def double(x):\n    return 2 * x\nSIZE = double(111)",
        "PARAMS = dict(depth=111)\nMORE = {**PARAMS, 'n': len(PARAMS)}",
        "print('loading 111')",
        "import click\n@click.command()\ndef main():\n    print(111)",
        "import typer\napp = typer.Typer()\n@app.command()\ndef main():\n    print(111)",
        "import numpy, refloat\ndef other():\n    numpy.mean(111)\nbig = refloat.task(other)",
        "import numpy, refloat\n@refloat.task\ndef other():\n    numpy.mean(111)\nbig = other.options()",
        "import logging\nlog = logging.getLogger()\ndef timed(f):\n    log.info('')\n@timed\ndef other():\n    return 111",
        "if __name__ == '__main__':\n    run(111)",
        "'''The module, version 111.'''",
    ],
)
def test_code_that_a_step_cannot_feel_reruns_nothing(code):
    assert not reruns(code + STEP, "111", "222")


@pytest.mark.parametrize(
    "code",
    [
        "import numpy as np\nnp.random.seed(111)",
        "import numpy as np\n_ = np.random.seed(111)",
        "import matplotlib as m\nm.rcParams['x'] = 111",
        "import os\nenv = os.environ\nenv['A'] = '111'",
        "import os\nOLD = os.environ.setdefault('A', '111')",
        "import helper\nhelper.SCALE = 111",
        "from sklearn.experimental import enable_111",
        "from lightning import seed_everything\nSEED = seed_everything(111)",
        "with open('x', 'w') as f:\n    f.write('111')",
    ],
)
def test_a_statement_with_an_effect_counts_for_every_step_of_its_module(code):
    assert reruns(code + STEP, "111", "222", helper="SCALE = 1")


def test_a_local_variable_does_not_reach_the_function_of_its_name():
    main = "def data():\n    return 111\ndef step(data):\n    return [data for data in data]"
    assert not reruns(main, "111", "222")


def test_options_count_only_for_a_step_that_plans():
    files = {"main.py": "import refloat\n@refloat.task(retry=1)\ndef fit(): ...\ndef step(): fit()"}
    after = {"main.py": files["main.py"].replace("retry=1", "retry=2")}
    for plans in (False, True):
        old, new = (
            code_of(each).reach(["main:step"], plans=plans).digest for each in (files, after)
        )
        assert (old != new) == plans


@pytest.mark.parametrize(
    "body",
    [
        "subprocess.run(['python', '-m', 'tools.prep'])",
        "subprocess.run('python tools/prep.py', shell=True)",
        "frame.query('x > @LIMIT')",
        "load('tools.prep:main')",
    ],
)
def test_code_that_is_named_in_a_string_is_reached(body):
    main = f"import subprocess\nfrom tools.util import LIMIT\ndef step(frame, load):\n    {body}"
    prep = "from tools.util import LIMIT\ndef main():\n    return LIMIT"
    assert reruns(main, "111", "222", tools__prep=prep, tools__util="LIMIT = 111")


@pytest.mark.parametrize(("newer", "other"), [("def f[T]]  # 111", ""), ("def f[T]]", "X = 111")])
def test_a_module_that_cannot_be_parsed_makes_everything_count(newer, other):
    assert reruns("import newer\ndef step(): ...", "111", "222", newer=newer, other=other)


def test_star_imports_and_names_that_hide_their_modules_are_followed():
    package = "from .a import *\nfrom .b import *\nfrom .c import c\nfrom .c import c"
    others = {"a": "def f(): return 111", "b": "def g(): return 333", "c": "def c(): return 555"}
    files = {f"p/{name}.py": text for name, text in others.items()} | {"p/__init__.py": package}
    files["main.py"] = "import p\ndef step(): return p.f() + p.c()"
    listing = code_of(files).reach(["main:step"]).listing
    assert {"f in p/a.py", "c in p/c.py"} <= listing.keys()
    assert "g in p/b.py" not in listing


INDIRECT = {
    "a table that a decorator is given": """
        TABLE = {}
        def register(table):
            return lambda f: table.setdefault(f.__name__, f)
        @register(TABLE)
        def other(): return 111
        def step(): return TABLE
    """,
    "a call under a condition": """
        import configparser, os
        CONFIG = configparser.ConfigParser()
        if os.path.exists("a"):
            CONFIG.read("111.ini")
        def step(): return CONFIG
    """,
    "a base that knows its subclasses": """
        from sqlalchemy.orm import DeclarativeBase
        class Base(DeclarativeBase): ...
        class Row(Base): __tablename__ = "111"
        def step(): return Base.metadata
    """,
    "an object that a library is handed": """
        from sqlalchemy import MetaData, Table
        META = MetaData()
        rows = Table("111", META)
        def step(): return META
    """,
    "a route of an application": """
        from fastapi import FastAPI
        app = FastAPI()
        @app.get("/")
        def index(): return 111
        def step(): return app
    """,
    "the result of a cached function": """
        import functools
        @functools.cache
        def settings(): return {}
        def override(rate):
            own = settings()
            own["rate"] = rate
        DONE = override(111)
        def step(): return settings()
    """,
    "a comment in source that is read": """
        import inspect
        def step(): return inspect.getsource(step)  # 111
    """,
}


@pytest.mark.parametrize("way", INDIRECT)
def test_what_a_step_gets_without_naming_it_counts(way):
    assert reruns(INDIRECT[way], "111", "222")


@pytest.mark.parametrize(
    "body", ["print(f'main: {x}')", "timeit.default_timer()", "numpy.load(x)", "pickle.load(x)"]
)
def test_ordinary_calls_do_not_reach_the_other_steps(body):
    main = f"""
        import numpy, pickle, refloat, timeit
        def step(x): {body}
        def other(): return 111
        @refloat.pipeline
        def train(): other()
        def main(): refloat.run(train)
    """
    assert not reruns(main, "111", "222")


FILES = (
    "data/train.csv",
    "data/raw/a.csv",
    "conf/model.yaml",
    "notes.md",
    "churn/vocab.txt",
    "churn/cli.py",
)


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("data/train.csv", {"data/train.csv"}),
        ("./data/train.csv", {"data/train.csv"}),
        ("/home/me/codebase/data/train.csv", {"data/train.csv"}),
        ("train.csv", {"data/train.csv"}),
        ("data", {"data/train.csv", "data/raw/a.csv"}),
        ("data/raw/", {"data/raw/a.csv"}),
        ("data/raw/*.csv", {"data/raw/a.csv"}),
        ("data/raw/*", {"data/raw/a.csv"}),
        ("{}.yaml", {"conf/model.yaml"}),
        (".yaml", {"conf/model.yaml"}),
        ("fit --config=conf/model.yaml", {"conf/model.yaml"}),
        ("voc*", {"churn/vocab.txt"}),
        ("churn", {"churn/vocab.txt"}),
        ("data/new.csv", set()),
        ("train", set()),
        ("", set()),
    ],
)
def test_which_files_a_string_names(text, named):
    assert FileIndex({name: CodebaseFile(digest="") for name in FILES}).named([text]) == named
