"""Finds a codebase's modules as Python would, and follows a name to the statements that bind it."""

import posixpath
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field

from refloat.reach.statements import Reference, Statement, parse


@dataclass(eq=False)
class Module:
    path: str
    """Its file, or for a folder without `__init__.py` the path that this would have."""
    statements: list[Statement] = field(default_factory=list)
    binders: dict[str, list[Statement]] = field(default_factory=dict)
    error: SyntaxError | None = None
    is_opaque: bool = False
    """Whether its source is not at hand, or cannot be parsed."""

    @property
    def folder(self) -> str | None:
        """The folder of its submodules, if it is a package."""
        folder, name = posixpath.split(self.path)
        return folder if name == "__init__.py" else None


@dataclass
class Found:
    """What a reference may stand for."""

    statements: list[tuple[Module, Statement, tuple[str, ...]]] = field(default_factory=list)
    """Each comes with the attributes that are read from what it binds."""
    whole: list[Module] = field(default_factory=list)
    """The modules that are used as objects, so that any of their names may be."""
    outside: list[str] = field(default_factory=list)
    """The dotted names of what is not the codebase's, such as `numpy.zeros` or `builtins.len`."""


class Modules:
    def __init__(
        self,
        names: Collection[str],
        read: Callable[[str], bytes | None],
        roots: Sequence[str],
        *,
        keeps_options: bool,
    ) -> None:
        """`names` are the codebase's files. `read` gives one's content, if that is at hand."""
        self.files = {name for name in names if name.endswith(".py")}
        self._read, self._keeps_options = read, keeps_options
        self._roots = ["" if root == "." else root for root in roots]
        self._folders = {name[:n] for name in self.files for n, c in enumerate(name) if c == "/"}
        self._modules: dict[str, Module] = {}
        self._found: dict[tuple[Module, Reference], Found] = {}

    def at(self, path: str) -> Module:
        if path not in self._modules:
            module = self._modules[path] = Module(path)
            source = self._read(path) if path in self.files else b""
            try:
                module.statements = parse(source or b"", self._keeps_options)
            except SyntaxError as error:
                module.error = error
            module.is_opaque = source is None or module.error is not None
            for statement in module.statements:
                for name in statement.binds if not statement.is_main_guard else ():
                    module.binders.setdefault(name, []).append(statement)
        return self._modules[path]

    def loaded_by(self, importer: Module, reference: Reference) -> list[Module]:
        """The modules that an import executes, the outermost first."""
        loaded, pending = [], self._start(importer, reference)
        for module, parts in pending:
            loaded.append(module)
            if parts and (inner := self._inside(module.folder, parts[0])):
                pending.append((inner, parts[1:]))
        return loaded

    def named(self, dotted: str) -> Module | None:
        """The module that has exactly this name."""
        parts = dotted.split(".")
        module = next(iter(self._top(parts[0])), None)
        for part in parts[1:]:
            module = module and self._inside(module.folder, part)
        return module

    def submodules(self, module: Module) -> Iterator[Module]:
        prefix = f"{module.folder}/".lstrip("/")
        inside = (name for name in sorted(self.files) if name.startswith(prefix))
        return map(self.at, inside if module.folder is not None else ())

    def resolve(self, module: Module, reference: Reference) -> Found:
        if (module, reference) not in self._found:
            found = self._found[module, reference] = Found()
            self._follow(module, reference, found, set())
        return self._found[module, reference]

    def _follow(
        self, module: Module, reference: Reference, found: Found, seen: set[object]
    ) -> None:
        if reference.level is None:
            if not self._look_in(module, reference.parts, found, seen):
                found.outside.append(".".join(("builtins", *reference.parts)))
            return
        starts = self._start(module, reference)
        for start, parts in starts:
            # In `from .fit import fit`, the first is the module, whatever else has that name.
            attributes, owner = len(reference.parts) - reference.modules, start
            while len(parts) > attributes and (inner := self._inside(owner.folder, parts[0])):
                owner, parts = inner, parts[1:]
            if len(parts) <= attributes:
                self._attribute(owner, parts, found, seen)
        # A folder without `__init__.py` loses against an installed package of its name.
        if not any(start.path in self.files or reference.level for start, _ in starts):
            found.outside.append(".".join(reference.parts))

    def _attribute(
        self, module: Module, parts: tuple[str, ...], found: Found, seen: set[object]
    ) -> None:
        if not parts or parts[0] in ("__dict__", "__getattribute__") or module.is_opaque:
            found.whole.append(module)
            return
        self._look_in(module, parts, found, seen)
        found.statements += ((module, each, ()) for each in module.binders.get("__getattr__", ()))

    def _look_in(
        self, module: Module, parts: tuple[str, ...], found: Found, seen: set[object]
    ) -> bool:
        """Add what the module's name `parts[0]` stands for. Returns whether the module binds it."""
        name, rest = parts[0], parts[1:]
        if (module, parts) in seen:  # Modules may import each other's names.
            return name in module.binders
        seen.add((module, parts))
        for statement in module.binders.get(name, ()):
            found.statements.append((module, statement, rest))
            for target in statement.aliases.get(name, ()):
                self._follow(module, target.plus(rest), found, seen)
        for statement in module.binders.get("*", ()):
            found.statements.append((module, statement, ()))
            for target in statement.aliases["*"]:
                self._follow(module, target.plus(parts), found, seen)
                self._follow(module, target.plus(["__all__"]), found, seen)
        if inner := self._inside(module.folder, name):
            self._attribute(inner, rest, found, seen)
        return name in module.binders

    def _start(self, module: Module, reference: Reference) -> list[tuple[Module, tuple[str, ...]]]:
        """Where an import begins, each with the parts that are left."""
        if not reference.level:
            return [(top, reference.parts[1:]) for top in self._top(reference.parts[0])]
        folder = module.path
        for _ in range(reference.level):
            folder = posixpath.dirname(folder)
        return [(self.at(posixpath.join(folder, "__init__.py")), reference.parts)]

    def _top(self, name: str) -> list[Module]:
        """The module of this name, or all the folders that together are a namespace package."""
        if name == "refloat" or name in sys.builtin_module_names:
            return []
        options = [each for root in self._roots if (each := self._inside(root, name))]
        return [each for each in options if each.path in self.files][:1] or options

    def _inside(self, folder: str | None, name: str) -> Module | None:
        if folder is None or not name or "/" in name:
            return None
        path = posixpath.join(folder, name)
        for file in (f"{path}/__init__.py", f"{path}.py"):
            if file in self.files:
                return self.at(file)
        return self.at(f"{path}/__init__.py") if path in self._folders else None
