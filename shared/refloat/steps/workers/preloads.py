"""Finds the libraries that a program imports before it does anything else.

Only those may be imported ahead of it. A statement such as `os.environ["OMP_NUM_THREADS"] = "1"`
changes what a later import does, so the search ends at the first one that could have an effect.
"""

from __future__ import annotations

import ast
import functools
import os

_INERT = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Pass)
_MAY_BE_INERT = (ast.Assign, ast.AnnAssign, ast.Expr)


def find_preloads(source: bytes, function: str, roots: list[str], package: str = "") -> list[str]:
    """Modules under `roots` are the user's own. They are looked into, and never preloaded.

    If `function` will be called, the imports with which that begins count too.
    """
    search = _Search(roots)
    search.module(source, function, package)
    return list(search.found)


def own_file(module: str, roots: list[str]) -> str | None:
    for root in roots:
        stem = os.path.join(root, *module.split("."))
        for path in (os.path.join(stem, "__init__.py"), f"{stem}.py"):
            if os.path.isfile(path):
                return path
    return None


def read(path: str) -> bytes:
    with open(path, "rb") as stream:
        return stream.read()


class _Search:
    """Each method returns whether the search may go on."""

    def __init__(self, roots: list[str]) -> None:
        self.found: dict[str, None] = {}
        """Each is `module` or, for `from module import name`, `module:name`."""
        self._roots = roots
        self._seen: set[str] = set()

    def module(self, source: bytes, function: str, package: str) -> bool:
        imports, is_whole = _leading_imports(source, function)
        for level, module, names in imports:
            base = package.split(".")[: package.count(".") + 2 - level] if level else []
            if not self._import(".".join(filter(None, [*base, module])), names):
                return False
        return is_whole

    def _import(self, module: str, names: tuple[str, ...]) -> bool:
        top = module.partition(".")[0]
        places = (os.path.join(root, top) for root in self._roots)
        if not any(os.path.isdir(each) or os.path.isfile(f"{each}.py") for each in places):
            self.found.update(dict.fromkeys([module, *(f"{module}:{name}" for name in names)]))
            return True
        parts = module.split(".")
        parents = (".".join(parts[: n + 1]) for n in range(len(parts)))
        return all(map(self._own, [*parents, *(f"{module}.{name}" for name in names)]))

    def _own(self, module: str) -> bool:
        if module in self._seen or (path := own_file(module, self._roots)) is None:
            return True
        self._seen.add(module)
        package = module if path.endswith("__init__.py") else module.rpartition(".")[0]
        return self.module(read(path), "", package)


@functools.lru_cache(maxsize=256)
def _leading_imports(
    source: bytes, function: str
) -> tuple[list[tuple[int, str, tuple[str, ...]]], bool]:
    """Also returns whether the module has nothing but imports, definitions and constants."""
    try:
        body = ast.parse(source).body
    except (SyntaxError, ValueError, SystemError, RecursionError):  # The attempt will report it.
        return [], False
    called = [each for each in body if isinstance(each, ast.FunctionDef) and each.name == function]
    imports: list[tuple[int, str, tuple[str, ...]]] = []
    for statement in [*body, *(called[-1].body if called else ())]:
        if isinstance(statement, ast.Import):
            imports += ((0, each.name, ()) for each in statement.names)
        elif isinstance(statement, ast.ImportFrom):
            names = tuple(each.name for each in statement.names if each.name != "*")
            imports.append((statement.level, statement.module or "", names))
        elif not _is_inert(statement):
            return imports, False
    return imports, True


def _is_inert(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.ClassDef):
        return all(map(_is_inert, statement.body))
    if isinstance(statement, _INERT):
        return True
    return isinstance(statement, _MAY_BE_INERT) and not any(
        isinstance(each, ast.Call)
        or (isinstance(getattr(each, "ctx", None), ast.Store) and not isinstance(each, ast.Name))
        for each in ast.walk(statement)
    )
