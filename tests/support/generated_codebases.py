"""Generates small Python codebases, edits them, and says what each of their steps truly returns.

A codebase is a list of parts. Each part has one of the shapes below, lives in one module, has a number
that can be edited, and may use earlier parts. In a shape, NAME is the part's own name, NUMBER is its
number, and USES is the sum of the parts that it uses. Its last line is the expression that gives its
value, in which NAME is written as the module that uses it must write it.
"""

import json
import subprocess
import sys
from dataclasses import dataclass, replace

# An edit to one of these must rerun only the steps that use it.
PLAIN = {
    "constant": "NAME = NUMBER\nNAME",
    "derived": "def NAME_of():\n    return NUMBER + USES\nNAME = lambda: NAME_of()\nNAME()",
    "function": "def NAME():\n    return NUMBER + USES\nNAME()",
    "default": "NAME_d = NUMBER\ndef NAME(x=NAME_d):\n    return x + USES\nNAME()",
    "method": "class NAME:\n    def get(self):\n        return NUMBER + USES\nNAME().get()",
    "inherited": "class NAME_b:\n    x = NUMBER\nclass NAME(NAME_b):\n    def get(self):\n        return self.x + USES\nNAME().get()",
    "closure": "def NAME():\n    def inner():\n        return NUMBER + USES\n    return inner\nNAME()()",
    "table": "NAME = {}\nNAME['k'] = NUMBER\nNAME['k']",
    "list": "NAME = [1]\nNAME.append(NUMBER)\nsum(NAME)",
    "rebound": "NAME = 1\nNAME = NUMBER\nNAME",
    "conditional": "if True:\n    NAME = NUMBER\nelse:\n    NAME = 0\nNAME",
    "comprehension": "def NAME():\n    return sum(NUMBER + x for x in [USES])\nNAME()",
    "dataclass": "import dataclasses\n@dataclasses.dataclass\nclass NAME:\n    x: int = NUMBER\nNAME().x",
    "file": "def NAME():\n    return int(open('data/NAME.txt').read()) + USES\nNAME()",
    "file by a configuration": "import json\ndef NAME():\n    return int(open(json.load(open('NAME.json'))['f']).read())\nNAME()",
}
# These can change a step that does not name them, or hide what they use.
HIDDEN = {
    "global": "NAME = 0\ndef NAME_set():\n    global NAME\n    NAME = NUMBER\nNAME_set()\nNAME",
    "global by an assignment": "NAME = 0\ndef NAME_set():\n    global NAME\n    NAME = NUMBER\nNAME_done = NAME_set()\nNAME",
    "registry": "NAME = []\ndef NAME_add(f):\n    NAME.append(f)\n    return f\n@NAME_add\ndef NAME_f():\n    return NUMBER + USES\nNAME[0]()",
    "subclass hook": "class NAME:\n    def __init_subclass__(cls):\n        NAME.last = cls\nclass NAME_s(NAME):\n    x = NUMBER\nNAME.last.x",
    "subclasses": "class NAME:\n    pass\nclass NAME_s(NAME):\n    x = NUMBER\nNAME.__subclasses__()[0].x",
    "patched": "class NAME:\n    x = 0\nNAME.x = NUMBER\nNAME.x",
    "patched by a call": "class NAME:\n    x = 0\ndef NAME_p(c):\n    c.x = NUMBER\nNAME_done = NAME_p(NAME)\nNAME.x",
    "alias": "NAME = [0]\nNAME_a = NAME\nNAME_a[0] = NUMBER\nNAME[0]",
    "alias added to": "NAME = [0]\nNAME_a = NAME\nNAME_a += [NUMBER]\nsum(NAME)",
    "nested alias": "NAME = [0]\nNAME_t = {'k': NAME}\nNAME_t['k'].append(NUMBER)\nsum(NAME)",
    "alias in a function": "NAME = [0]\ndef NAME_f(t):\n    t[0] = NUMBER\nNAME_done = NAME_f(NAME)\nNAME[0]",
    "popped": "NAME = [1, 2, 3, 4]\nNAME_x = NAME.pop(NUMBER % 4)\nsum(NAME)",
    "bound method": "NAME = []\nNAME_a = NAME.append\nNAME_x = NAME_a(NUMBER)\nsum(NAME)",
    "loop": "NAME = []\nfor NAME_i in [NUMBER]:\n    NAME.append(NAME_i)\nsum(NAME)",
    "mutable default": "def NAME(x=None, seen=[]):\n    seen += [x] if x else []\n    return sum(seen)\nNAME_x = NAME(NUMBER)\nNAME()",
    "seed": "import random\nrandom.seed(NUMBER)\ndef NAME():\n    return random.getstate()[1][1] % 1000\nNAME()",
    "variable": "import os\nos.environ['V_NAME'] = 'NUMBER'\ndef NAME():\n    return int(os.environ['V_NAME'])\nNAME()",
    "globals": "NAME_x = NUMBER\ndef NAME():\n    return globals()['NAME' + '_x']\nNAME()",
    "eval": "NAME_x = NUMBER\ndef NAME():\n    return eval('NAME' + '_x')\nNAME()",
    "dispatch": "import functools\n@functools.singledispatch\ndef NAME(x):\n    return 0\n@NAME.register\ndef NAME_i(x: int):\n    return NUMBER\nNAME(1)",
    "docstring": "def NAME_f():\n    'NUMBER'\ndef NAME():\n    return int(NAME_f.__doc__)\nNAME()",
    "pickled class": "import pickle\nclass NAME_c:\n    x = NUMBER\ndef NAME():\n    return pickle.loads(b'c' + __name__.encode() + b'\\nNAME_c\\n.').x\nNAME()",
    "listed files": "import glob\ndef NAME():\n    return sum(int(open(f).read()) for f in glob.glob('data/*.txt'))\nNAME()",
}  # fmt: skip
SHAPES = PLAIN | HIDDEN
MODULES = ("base", "pkg.inner", "pkg.other", "main")
"""A module imports only from those before it."""

# For each way to import: the line at the module's top, and how a name is then written.
PLAIN_IMPORTS = {
    "from": ("from MODULE import NAME", "NAME"),
    "renamed": ("from MODULE import NAME as NAME_r", "NAME_r"),
    "module": ("import MODULE", "MODULE.NAME"),
    "aliased": ("import MODULE as NAME_m", "NAME_m.NAME"),
    "late": ("def NAME_late():\n    from MODULE import NAME\n    return NAME", "NAME_late()"),
}
HIDDEN_IMPORTS = {
    "star": ("from MODULE import *", "NAME"),
    "getattr": ("import MODULE as NAME_m", "getattr(NAME_m, 'NAME')"),
    "importlib": ("import importlib", "importlib.import_module('MOD' 'ULE'.lower()).NAME"),
}
IMPORTS = PLAIN_IMPORTS | HIDDEN_IMPORTS
STEPS = ("step0", "step1", "step2")


@dataclass(frozen=True)
class Part:
    name: str
    module: str
    shape: str
    number: int
    uses: tuple
    """For each part that it uses, its index and the way in which it is imported."""


def generate(random, *, plain=False):
    """Returns a codebase's parts, of which the last are the steps."""
    shapes, imports = list(PLAIN if plain else SHAPES), list(PLAIN_IMPORTS if plain else IMPORTS)
    homes = sorted(random.choices(range(len(MODULES)), k=random.randint(2, 7)))
    named = [(f"p{n}", MODULES[home], random.choice(shapes)) for n, home in enumerate(homes)]
    parts = []
    for name, module, shape in [*named, *((step, "main", "function") for step in STEPS)]:
        earlier = range(min(len(parts), len(named)))
        count = (
            min(len(earlier), random.randint(name in STEPS, 2)) if "USES" in SHAPES[shape] else 0
        )
        uses = tuple((each, random.choice(imports)) for each in random.sample(earlier, count))
        parts.append(Part(name, module, shape, random.randint(1, 99), uses))
    return parts


def edited(parts, index):
    return [replace(p, number=p.number + 101) if n == index else p for n, p in enumerate(parts)]


def used_by(parts, index):
    """The indexes of the parts that a part's value depends on, with its own."""
    return {index}.union(*(used_by(parts, each) for each, _ in parts[index].uses))


def files_of(parts, *, commented=False):
    """Returns the text of each file. With `commented` it differs in comments and layout."""
    tops, bodies, files = (
        {m: [] for m in MODULES},
        {m: [] for m in MODULES},
        {"pkg/__init__.py": ""},
    )
    for part in parts:
        values = ["0"]
        for used, way in ((parts[index], way) for index, way in part.uses):
            line, written = IMPORTS[way] if used.module != part.module else ("", "NAME")
            written = written.replace("'MOD' 'ULE'", repr(used.module.upper()))
            value = SHAPES[used.shape].rpartition("\n")[2].replace("NAME", written)
            line, value = (
                t.replace("MODULE", used.module).replace("NAME", used.name) for t in (line, value)
            )
            tops[part.module].append(line)
            values.append(value)
        code = SHAPES[part.shape].rpartition("\n")[0].replace("NAME", part.name)
        bodies[part.module].append(
            code.replace("NUMBER", str(part.number)).replace("USES", " + ".join(values))
        )
        if "file" in part.shape:
            files[f"data/{part.name}.txt"] = str(part.number)
            files[f"{part.name}.json"] = json.dumps({"f": f"data/{part.name}.txt"})
    for module in MODULES:
        text = "\n".join([*dict.fromkeys(tops[module]), *bodies[module], ""])
        spaced = "# A comment.\n\n" + text.replace("\n", "  # Another.\n\n").replace(
            " + 0", "  +  0"
        )
        files[f"{module.replace('.', '/')}.py"] = spaced if commented else text
    return files | {"README.md": "new" if commented else "old"}


def with_lines_swapped(files, random):
    """Swaps two neighbouring top-level lines of one module, which may well break it."""
    name = f"{random.choice(MODULES).replace('.', '/')}.py"
    lines = files[name].splitlines()
    simple = [not (each.startswith((" ", "@", "else")) or each.endswith(":")) for each in lines]
    if places := [n for n in range(len(lines) - 1) if simple[n] and simple[n + 1]]:
        n = random.choice(places)
        lines[n : n + 2] = lines[n + 1], lines[n]
    return files | {name: "\n".join([*lines, ""])}


def save(files, folder):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


_CALL_EACH = """
import os, sys
for step in sys.argv[1:]:
    if not os.fork():
        try:
            print(getattr(__import__("main"), step)(), flush=True)
        except Exception:
            print("null", flush=True)
        os._exit(0)
    os.wait()
"""


def true_results(folder):
    """What each step returns in a plain Python that has all the files, or None if it raises."""
    argv = [sys.executable, "-SB", "-c", _CALL_EACH, *STEPS]
    printed = subprocess.check_output(argv, cwd=folder, text=True)
    return dict(zip(STEPS, map(json.loads, printed.split()), strict=True))
