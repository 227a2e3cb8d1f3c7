"""Writes the part of a module that defines some of `__main__`'s names as they are now.

A notebook has no file that a step could import, and its cells may have run in any order. So each
function and class is written as its source, each module as an import, and any other variable as its
present value. The result is ordinary code, whose reach is found like that of any other module.
"""

from __future__ import annotations

import ast
import builtins
import copy
import inspect
import io
import linecache
import re
import symtable
import sys
from collections.abc import Iterable
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any

from refloat.steps import pickles
from refloat.steps.changes import ANY, Change, changes_in
from refloat.steps.decorators import definition_of
from refloat.steps.errors import Mistake
from refloat.steps.plain import is_path, is_plain

NOTEBOOK = "__notebook__"
"""The name of the module that is made from a notebook."""
_TIMED = re.compile(r"get_ipython\(\)\.run_cell_magic\('time', '[^']*', (.*)\)")
_COMPREHENSIONS = ("listcomp", "setcomp", "dictcomp", "genexpr")
_VARIABLE_BYTES = 4 * 1024 * 1024


class Definitions:
    def __init__(self, variables: dict[str, Any], defined: set[str]) -> None:
        """`defined` are the names that the module has already."""
        self._variables, self._seen = variables, set(defined)
        self.statements: list[str] = []

    def add(self, name: str) -> None:
        """Define a name, after all that it needs."""
        if name in self._seen or name not in self._variables or name.startswith("__"):
            return
        self._seen.add(name)
        if (value := self._variables[name]) is getattr(builtins, name, self):
            return
        if isinstance(value, ModuleType):
            self.statements.append(f"import {value.__name__} as {name}")
        elif tree := self._source_of(name, value):
            self._add_definition(name, value, tree)
        else:
            self.statements.append(f"{name} = {self._expression(value, name)}")

    def add_class_changes(self, changes: Iterable[Change]) -> None:
        """Assign again what was assigned to a class after it was defined."""
        for name, attribute in sorted({(each.name, each.attribute) for each in changes}):
            value = self._variables.get(name)
            if name in self._seen and isinstance(value, type) and value.__module__ == "__main__":
                data = (
                    n
                    for n, each in vars(value).items()
                    if n[0] != "_" and not hasattr(each, "__get__")
                )
                for each in list(data) if attribute == ANY else vars(value).keys() & {attribute}:
                    expression = self._expression(vars(value)[each], f"{name}.{each}")
                    self.statements.append(f"setattr({name}, {each!r}, {expression})")

    def _add_definition(self, name: str, value: Any, tree: ast.stmt) -> None:
        if len(getattr(value, "registry", ()) if type(value) is FunctionType else ()) > 1:
            fix = "Define it in a module, with all that it registers."
            raise Mistake(f"a step needs {name}, which cells have registered functions with", fix)
        self._freeze(tree, value)
        text = ast.unparse(tree)
        # What is evaluated with the definition must stand before it, and the rest may follow.
        at_once, later = global_names(text)
        for needed in at_once:
            self.add(needed)
        self.statements.append(text)
        for needed in later:
            self.add(needed)
        for node in ast.walk(tree):  # `import a.b` in a cell binds only `a`.
            if isinstance(node, ast.Attribute):
                root, _, rest = ast.unparse(node).partition(".")
                module = self._variables.get(root)
                if isinstance(module, ModuleType) and f"{module.__name__}.{rest}" in sys.modules:
                    self._import(f"{module.__name__}.{rest}")

    def _source_of(self, name: str, value: Any) -> ast.stmt | None:
        """The statement that defined a function or a class of `__main__`."""
        definition = definition_of(value)
        inner = definition.function if definition else value
        inner = inspect.unwrap(inner) if callable(inner) and not isinstance(inner, type) else inner
        if not isinstance(inner, FunctionType | type) or inner.__module__ != "__main__":
            return None
        if isinstance(inner, type):
            members = (getattr(each, "__func__", each) for each in vars(inner).values())
            codes = [each.__code__ for each in members if isinstance(each, FunctionType)]
            cells = [_text(code.co_filename) for code in codes]
            cells += [*reversed(cells_of(self._variables)), _text(self._variables.get("__file__"))]
        elif inner.__code__.co_filename == "<timed exec>":
            cells = cells_of(self._variables)[::-1]
        else:
            cells = [_text(inner.__code__.co_filename)]
        for node in (node for cell in cells for node in _statements(cell)):
            if _defines(node, inner, name):
                return node
        if self._variables.get(inner.__name__) is value and inner.__name__ != name:
            return None  # It is another name for it, which a pickle keeps.
        if definition and definition.function is self._variables.get(inner.__name__):
            return None
        fix = "Define it with `def` or `class` at the top of a cell or a module."
        if inner.__name__ not in (name, "<lambda>"):
            fix = (
                f"It was defined as {inner.__name__}, which is now something else. Define it anew."
            )
        raise Mistake(f"a step needs {name}, whose source cannot be found", fix)

    def _freeze(self, tree: ast.stmt, value: Any) -> None:
        """Write defaults and class attributes as they were, since variables may have changed."""

        def frozen(written: ast.expr, actual: Any) -> ast.expr:
            names = [each.id for each in ast.walk(written) if isinstance(each, ast.Name)]
            is_data = any(not callable(self._variables.get(each, len)) for each in names)
            if not is_data or hasattr(type(actual), "__get__"):
                return written
            return ast.parse(self._expression(actual, ast.unparse(written)), mode="eval").body

        if isinstance(tree, ast.FunctionDef | ast.AsyncFunctionDef):
            function, arguments = inspect.unwrap(getattr(value, "__func__", value)), tree.args
            if isinstance(function, FunctionType):
                actual = function.__defaults__ or ()
                arguments.defaults = list(map(frozen, arguments.defaults, actual))
                arguments.kw_defaults = [
                    written and frozen(written, (function.__kwdefaults__ or {})[argument.arg])
                    for argument, written in zip(
                        arguments.kwonlyargs, arguments.kw_defaults, strict=True
                    )
                ]
        for member in tree.body if isinstance(tree, ast.ClassDef) else ():
            match member:
                case ast.FunctionDef(name=name) if name in vars(value):
                    self._freeze(member, vars(value)[name])
                case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(ast.Name(id=name)):
                    if member.value and is_plain(actual := vars(value).get(name, self)):
                        member.value = frozen(member.value, actual)

    def _expression(self, value: Any, name: str) -> str:
        if is_plain(value) and len(text := repr(value)) < 10_000:
            return text
        if is_path(value):
            return f"{self._import('pathlib')}.Path({str(value)!r})"
        if (definition := definition_of(value)) and definition.module == "__main__":
            for other, each in self._variables.items():
                if each is definition.function and other.strip("_0123456789"):
                    self.add(other)
                    kind = "pipeline" if definition.is_pipeline else "task"
                    options = self._expression(definition.options, name)
                    return f"{self._import('refloat')}.{kind}({other}, **{options})"
        module, own_name = getattr(value, "__module__", ""), getattr(value, "__name__", "")
        if isinstance(module, str) and module != "__main__":
            for attribute in (own_name, name):
                if (
                    isinstance(attribute, str)
                    and getattr(sys.modules.get(module), attribute, self) is value
                ):
                    return f"{self._import(module)}.{attribute}"
        return self._pickled(value, name)

    def _pickled(self, value: Any, name: str) -> str:
        try:
            names = pickles.dump(value, stream := io.BytesIO(), lambda _: None)
        except pickles.Unpicklable as error:
            fix = "Make it inside the task."
            raise Mistake(f"a step uses the variable {name}, which is {error}", fix) from None
        if len(data := stream.getvalue()) > _VARIABLE_BYTES:
            message = f"a step uses the variable {name}, which takes {len(data) >> 20} MiB"
            raise Mistake(message, "Pass it as an argument, which may be of any size.")
        needs = [repr(pickles.words_in(data))] if len(data) < 100_000 else []
        for module, _, needed in (each.partition(":") for each in sorted(names)):
            if module == "__main__":
                self.add(needed)
            needs.append(needed if module == "__main__" else f"{self._import(module)}.{needed}")
        restore = f"{self._import(pickles.__name__)}.restore"
        return f"{restore}({pickles.to_text(data)!r}, __name__, {', '.join(needs)})"

    def _import(self, module: str) -> str:
        """Import a module under a name that none of the user's can hide, and return that."""
        alias = f"_module_{module.replace('.', '_')}"
        if alias not in self._seen:
            self._seen.add(alias)
            self.statements.append(f"import {module} as {alias}")
        return alias


def global_names(source: str) -> tuple[list[str], list[str]]:
    """The module's names that `source` reads as it is executed, and those that its functions do."""
    at_once, later = list[str](), list[str]()
    pending = [(symtable.symtable(source, "<source>", "exec"), at_once)]
    for table, names in pending:
        is_top = table.get_type() == "module"
        for symbol in table.get_symbols():
            if symbol.is_referenced() and (
                is_top or symbol.is_global() or table.get_type() == "class"
            ):
                names.append(symbol.get_name())
        for child in table.get_children():
            is_def = child.get_type() == "function" and child.get_name() not in _COMPREHENSIONS
            pending.append((child, later if is_def else names))
    return sorted(set(at_once)), sorted(set(later))


def cells_of(variables: dict[str, Any]) -> list[str]:
    """The cells that have run, as Python. IPython keeps one under `%%time` as a call's argument."""
    timed = (_TIMED.fullmatch(cell.strip()) or cell for cell in variables.get("_ih", ()))
    return [each if isinstance(each, str) else ast.literal_eval(each[1]) for each in timed]


def changes_by_cells(variables: dict[str, Any]) -> list[Change]:
    trees = []
    for cell in cells_of(variables):
        with suppress(SyntaxError):
            trees.append(ast.parse(cell))
    return changes_in(trees, variables)


def _text(file: str | None) -> str:
    return "".join(linecache.getlines(file)) if file else ""


def _statements(cell: str) -> list[ast.stmt]:
    """A cell's statements, the last first, with those inside `if`, `with` and `try`."""
    try:
        pending: list[ast.AST] = list(ast.parse(cell).body)
    except SyntaxError:
        return []
    for node in pending:
        if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.expr):
            pending += ast.iter_child_nodes(node)
    found = [copy.deepcopy(node) for node in pending if isinstance(node, ast.stmt)]
    return sorted(found, key=lambda node: -node.lineno)


def _defines(node: ast.stmt, value: FunctionType | type, name: str) -> bool:
    if isinstance(value, type):
        return isinstance(node, ast.ClassDef) and node.name == value.__name__ == name
    first = value.__code__.co_firstlineno
    match node:
        case ast.FunctionDef() | ast.AsyncFunctionDef():
            return node.name == name and first in [e.lineno for e in (node, *node.decorator_list)]
        case ast.Assign(targets=[ast.Name(id=target)], value=ast.Lambda(lineno=line)):
            return (target, line) == (name, first)
    return False
