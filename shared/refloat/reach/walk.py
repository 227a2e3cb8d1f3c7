"""Walks from a step's function to all that it can reach.

It reaches a statement by naming what the statement binds, or by importing the module of a statement
that has an effect. Where names cannot be followed it takes in more: a whole module if the module is
used as an object, and all modules if code is imported or evaluated by name.
"""

import ast
import re
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Final

from refloat.plan.codebase import LONGEST_WORD, READS_VARIABLES, Codebase, FileIndex, words_in
from refloat.plan.identity import digest
from refloat.reach.effects import Effects
from refloat.reach.modules import Found, Module, Modules
from refloat.reach.statements import Reference, Statement

ORDER: Final = "the order of top-level statements"
_LOADS_BY_NAME: Final = re.compile(
    r"builtins\.(eval|exec|__import__|__builtins__)\b|sys\.(modules|_getframe)\b"
    r"|importlib(?!\.(resources|metadata))\b|(runpy|pkgutil|pydoc|imp|zipimport|__main__)\b"
    r"|timeit(?!\.default_timer)\b|inspect\.(stack|currentframe|getmodule)$|.*\.(instantiate|import_string|import_module)$"
)
_INTROSPECTING: Final = {"__subclasses__", "__globals__", "f_globals"}
_REGISTRIES: Final = ("metadata", "registry")
_UNPICKLES: Final = re.compile(
    r"(pickle|cloudpickle|dill|joblib|torch|shelve|skops|mlflow|keras|tensorflow)\b.*"
    r"\.(loads?|Unpickler|load_model)$|shelve\.|.*\.read_pickle$|yaml\.(unsafe_|full_)?load$"
)
_LAUNCHES: Final = re.compile(r"subprocess\b|os\.(system|popen|exec|spawn)|.*\.create_subprocess_")
_READS_DOCS: Final = re.compile(r"inspect\.getdoc|builtins\.help$")
_READS_SOURCE: Final = re.compile(r"inspect\.getsource")
_READS: Final = re.compile(r"open|read(_\w+)?|load(txt|_\w+)?|genfromtxt|from_\w*file")
_LISTING: Final = {"listdir", "scandir", "walk", "iterdir", "glob", "rglob", "iglob", "copytree"}
_HERE: Final = re.compile(r"builtins\.__file__|os\.(getcwd|curdir)|.*\.cwd$|importlib\.resources")
_CALL: Final = re.compile(r"([\w.]+):(\w+|\*)[\w.]*")
_VARIABLE: Final = re.compile(r"[A-Za-z_]\w*")


@dataclass
class Reach:
    listing: dict[str, str]
    """A digest of each thing that is reached, by a name for people such as `fit in model.py`."""
    strings: list[str]
    """The words in its strings, which may name files and programs."""
    outside: list[str]
    """The libraries that it imports and the environment variables that it reads, as Python."""
    has_all_files: bool

    @cached_property
    def digest(self) -> str:
        return digest(self.listing)


class Code:
    """The code of one codebase. Modules are parsed once, and only if a step can touch them."""

    def __init__(self, codebase: Codebase, read: Callable[[str], bytes | None]) -> None:
        self.codebase, self.index = codebase, FileIndex(codebase.files)
        views = (
            Modules(codebase.files, read, codebase.roots, keeps_options=k) for k in (False, True)
        )
        self._views = [(each, Effects(each)) for each in views]
        self.modules = self._views[0][0]
        self._known: dict[object, Reach] = {}

    def reach(
        self, calls: Iterable[str], *, plans: bool = False, given: Iterable[str] = ()
    ) -> Reach:
        """What the functions `module:name` reach.

        A step that `plans` also depends on the options of tasks. `given` are strings among its
        arguments, which count if it starts programs.
        """
        key = (tuple(calls), plans)
        if key not in self._known:
            self._known[key] = self._walk(key[0], plans, ())
        reach = self._known[key]
        if given and "import subprocess" in reach.outside:
            return self._walk(key[0], plans, given)
        return reach

    def _walk(self, calls: Iterable[str], plans: bool, given: Iterable[str]) -> Reach:
        walk = _Walk(*self._views[plans], self.index, set(given))
        for call in calls:
            module, _, name = call.partition(":")
            walk.start(self.codebase.main if module == "__main__" else module, name)
        walk.finish()
        reach = walk.result()
        if any(not name.endswith(".py") and " " not in name for name in reach.listing):
            reach.listing["the working folder"] = self.codebase.folder
        return reach


class _Walk:
    def __init__(
        self, modules: Modules, effects: Effects, index: FileIndex, given: set[str]
    ) -> None:
        self._modules, self._effects, self._index, self._given = modules, effects, index, given
        self._reached: dict[tuple[Module, Statement], None] = {}
        self._pending: list[tuple[Module, Statement]] = []
        self._executed: list[tuple[Module, Statement]] = []
        """The statements of the imported modules, in the order in which Python runs them."""
        self._loaded: set[Module] = set()
        self._whole: set[tuple[Module, bool]] = set()
        self._with_effects: set[Statement] = set()
        self._asked_bases: set[Statement] = set()
        self._outside: set[str] = set()
        self._libraries: set[str] = set()
        self._strings: set[str] = set()
        self._attributes: set[str] = set()

    def start(self, module: str, name: str) -> None:
        anywhere, path = Module(""), module.split(".")
        reference = Reference((*path, name), 0, len(path))
        self._import(anywhere, reference)
        self._add(self._modules.resolve(anywhere, reference))

    def finish(self) -> None:
        size = None
        while size != (size := (len(self._reached), len(self._loaded))):
            while self._pending:
                self._visit(*self._pending.pop())
            for module, statement in list(self._executed):
                touched = self._effects.touched(module, statement)
                if any(each in self._reached for each in touched) or self._extends(
                    module, statement
                ):
                    self._with_effects.add(statement)
                    self._reach(module, statement)
            self._widen()

    def _extends(self, module: Module, statement: Statement) -> bool:
        """Whether it is a subclass that its base knows of, as in SQLAlchemy's `Base.metadata`."""
        if not (self._asked_bases and isinstance(statement.node, ast.ClassDef)):
            return False
        for base in statement.node.bases:
            found = self._modules.resolve(module, Reference(tuple(ast.unparse(base).split("."))))
            if any(each in self._asked_bases for _, each, _ in found.statements):
                self._asked_bases.add(statement)
        return statement in self._asked_bases and (module, statement) not in self._reached

    def _reach(self, module: Module, statement: Statement) -> None:
        if (module, statement) not in self._reached:
            self._reached[module, statement] = None
            self._pending.append((module, statement))

    def _add(self, found: Found) -> None:
        self._outside.update(found.outside)
        for module, statement, rest in found.statements:
            if rest and rest[0] in _REGISTRIES:
                self._asked_bases.add(statement)
            self._load(module)
            self._reach(module, statement)
        for module in found.whole:
            self._take_whole(module)

    def _visit(self, module: Module, statement: Statement) -> None:
        self._strings |= statement.strings
        self._attributes |= statement.attributes
        for reference in (*statement.at_import.imports, *statement.in_functions.imports):
            self._import(module, reference)
        for reference in sorted(statement.at_import.names | statement.in_functions.names, key=str):
            self._add(found := self._modules.resolve(module, reference))
            at_top = reference in statement.at_import.names
            if "builtins.globals" in found.outside or (
                at_top and {"builtins.vars", "builtins.locals"} & set(found.outside)
            ):
                self._take_whole(module)

    def _import(self, importer: Module, reference: Reference) -> None:
        loaded = self._modules.loaded_by(importer, reference)
        if not reference.level and not any(each.path in self._modules.files for each in loaded):
            self._libraries.add(reference.parts[0])
        self._strings.update(
            f"{part}.so" for part in reference.parts if self._index.named_by(f"{part}.so")
        )
        for module in loaded:
            self._load(module)

    def _load(self, module: Module) -> None:
        if module in self._loaded:
            return
        self._loaded.add(module)
        for statement in module.statements:
            if statement.is_main_guard:
                continue
            for reference in statement.at_import.imports:
                self._import(module, reference)
            self._executed.append((module, statement))
            if self._effects.has_effect(module, statement):
                self._with_effects.add(statement)
                self._reach(module, statement)
            elif _reads_at_import(statement):  # Every step that imports it needs that file.
                self._reach(module, statement)
            if "*" in statement.aliases:  # `__all__` may name submodules, which are then loaded.
                for target in statement.aliases["*"]:
                    for inner in self._modules.loaded_by(module, target)[-1:]:
                        for each in (
                            self._modules.submodules(inner) if "__all__" in inner.binders else ()
                        ):
                            self._load(each)

    def _take_whole(self, module: Module, *, as_script: bool = False) -> None:
        if (module, as_script) in self._whole:
            return
        self._whole.add((module, as_script))
        self._load(module)
        for statement in module.statements:
            if as_script or not statement.is_main_guard:
                self._reach(module, statement)
                # A script's names are used only by its own statements, which are all visited.
                targets = (t for each in statement.aliases.values() for t in each)
                for target in targets if statement.is_main_guard or not as_script else ():
                    self._add(self._modules.resolve(module, target))
        for inner in self._modules.submodules(module):
            self._take_whole(inner)

    def _uses(self, pattern: re.Pattern[str]) -> bool:
        return any(map(pattern.match, self._outside))

    def _widen(self) -> None:
        """Take in what the code that is reached so far may load without naming it."""
        modules, launches = self._modules, self._uses(_LAUNCHES)
        words = words_in(self._strings | (self._given if launches else set()))
        files = self._index.named(words)
        unknown = self._libraries - sys.stdlib_module_names
        stems = {piece.removesuffix(".py") for name in modules.files for piece in name.split("/")}
        is_open = (
            self._uses(_LOADS_BY_NAME)
            or self._attributes & _INTROSPECTING
            or any(module.is_opaque for module in self._loaded)
            or (self._uses(re.compile(r"sys\.path\b|site\.")) and (unknown - {"refloat"}) & stems)
            or (launches and any("python" in self._index.files[name].mentions for name in files))
        )
        for name in sorted(modules.files) if is_open else ():
            self._take_whole(modules.at(name), as_script=launches)
            self._take_whole(modules.at(name))
        for name in sorted(name for name in files if name.endswith(".py")):
            self._take_script(name)
        for module_name, name in (
            m.groups() for m in map(_CALL.fullmatch, sorted(self._strings)) if m
        ):
            if (module := modules.named(module_name)) and name == "*":
                self._take_whole(module)
            elif module:
                self.start(module_name, name)
        for word in sorted(words):
            # A framework loads `package.module.Class`, and `python -m` runs a module.
            parts = word.split(".")
            is_name = "." in word or launches
            for length in range(len(parts), 0, -1) if is_name and word[0] != "." else ():
                if module := modules.named(".".join(parts[:length])):
                    if launches:
                        self._take_whole(module, as_script=True)
                        if main := modules.named(f"{word}.__main__"):
                            self._take_whole(main, as_script=True)
                    elif length == len(parts):
                        self._take_whole(module)
                    elif parts[length] in module.binders:
                        self.start(".".join(parts[:length]), parts[length])
                    break
        if self._uses(_UNPICKLES) or "allow_pickle" in self._attributes:
            self._take_picklable()

    def _take_script(self, name: str) -> None:
        """A script imports the files beside it, which need not be under any root."""
        module = self._modules.at(name)
        self._take_whole(module, as_script=True)
        for statement in module.statements:
            for reference in (*statement.at_import.imports, *statement.in_functions.imports):
                beside = self._modules.loaded_by(module, reference._replace(level=1))
                if reference.level == 0 and not self._modules.loaded_by(module, reference):
                    for each in beside[1:]:
                        self._strings.add(each.path)

    def _take_picklable(self) -> None:
        """A pickle may name any class, and any function that is passed around as a value."""
        for module in map(self._modules.at, sorted(self._modules.files)):
            if module.is_opaque:
                self._load(module)
            if (
                re.search(r"(^|/)(tests?/|test_|conftest)", module.path)
                and module not in self._loaded
            ):
                continue
            for statement in module.statements:
                if any(isinstance(each, ast.ClassDef) for each in ast.walk(statement.node)):
                    self._add(Found([(module, statement, ())]))
                for reference in statement.at_import.passed | statement.in_functions.passed:
                    found = self._modules.resolve(module, reference).statements
                    if not statement.is_main_guard:
                        functions = [
                            e for e in found if e[1].is_definition and not e[1].is_pipeline
                        ]
                        self._add(Found(functions))

    def result(self) -> Reach:
        reads_docs = "__doc__" in self._attributes or self._uses(_READS_DOCS)
        digests: dict[str, list[str]] = {}
        for module in sorted(self._loaded, key=lambda each: each.path):
            for statement in (s for s in module.statements if (module, s) in self._reached):
                found = statement.digest_with_docs if reads_docs else statement.digest
                digests.setdefault(_label(module, statement), []).append(found)
        listing = {label: digest(each)[:12] for label, each in digests.items()}
        if order := self._order():
            listing[ORDER] = digest(order)[:12]
        strings = sorted(words_in(each for each in self._strings if len(each) <= LONGEST_WORD))
        strings += sorted(w for w in words_in(self._strings) - set(strings) if re.search("[./]", w))
        files = {name for name in self._index.named(strings) if not name.endswith(".py")}
        lists_here = self._uses(_HERE) or self._strings & {".", "./", "*", "**/*"}
        names = self._attributes | {each.rpartition(".")[2] for each in self._outside}
        has_all_files = (
            any(module.is_opaque for module in self._loaded)
            or any(statement.lists_here for _, statement in self._reached)
            or bool(names & _LISTING and lists_here and not any("/" in name for name in files))
        )
        if self._uses(_READS_SOURCE):
            paths = {module.path for module in self._loaded} & self._index.files.keys()
            listing |= {path: self._index.files[path].digest for path in sorted(paths)}
        for name in self._index.files if has_all_files else files:
            if (
                not name.endswith(".py")
                or self._modules.at(name) not in self._loaded
                or self._modules.at(name).is_opaque
            ):
                listing[name] = self._index.files[name].digest
        return Reach(listing, strings, self._outside_words(), has_all_files)

    def _order(self) -> list[str]:
        """The order of the statements, if some name is bound twice or changed in place."""

        def is_redone(module: Module, statement: Statement) -> bool:
            rebound = any(len(module.binders[name]) > 1 for name in statement.binds)
            return (rebound and not statement.is_import) or statement in self._with_effects

        executed = [each for each in self._executed if each in self._reached]
        rebinds = [
            e for e in executed if any(len(e[0].binders[n]) > 1 or n == "*" for n in e[1].binds)
        ]
        if not rebinds and not any(is_redone(*each) for each in executed):
            return []
        return [
            _label(module, statement)
            for module, statement in executed
            if (module, statement) in rebinds
            or statement in self._with_effects
            or "*" in module.binders
            or not (statement.is_definition or statement.is_import)
            or statement.at_import.called
            or _has_defaults(statement)
        ]

    def _outside_words(self) -> list[str]:
        found = {
            f"import {name}" for name in self._libraries - sys.stdlib_module_names - {"refloat"}
        }
        found |= {"import subprocess"} if self._uses(_LAUNCHES) else set()
        if self._uses(re.compile(r"os\.(environ|getenv|path\.expandvars)")):
            names = filter(_VARIABLE.fullmatch, self._strings)
            found |= {f'getenv("{name}")' for name in names if name.isupper()} | {READS_VARIABLES}
        if self._uses(re.compile(r".*\.BaseSettings$")):
            fields = (each[1:] for each in self._attributes if each.startswith("="))
            found |= {f'getenv("{name.upper()}")' for name in fields}
        return sorted(found)


def _reads_at_import(statement: Statement) -> bool:
    nodes = () if statement.is_definition else ast.walk(statement.node)
    called = (each.func for each in nodes if isinstance(each, ast.Call))
    return any(_READS.fullmatch(getattr(e, "attr", None) or getattr(e, "id", "")) for e in called)


def _has_defaults(statement: Statement) -> bool:
    """Whether a definition reads variables when it is executed, and not only when it is called."""
    node = statement.node
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        defaults = filter(None, (*node.args.defaults, *node.args.kw_defaults))
        return any(isinstance(n, ast.Name) for each in defaults for n in ast.walk(each))
    return isinstance(node, ast.ClassDef) and bool(statement.at_import.names)


def _label(module: Module, statement: Statement) -> str:
    name = min(statement.binds, default="the top level")
    name = f"the import of {name}" if statement.is_import else name
    return f"{name} in {'the notebook' if module.path.endswith('__notebook__.py') else module.path}"
