"""Parses a module into its top-level statements, each with the names that it binds and uses.

Names are resolved by Python's rules of scope, so a local variable does not reach a function of the
same name. A statement's digest is that of its syntax tree, which has no comments and no layout.
"""

import ast
import hashlib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Final, NamedTuple, TypeAlias

from refloat.common.python_syntax import parse_python
from refloat.common.values import valid_unicode

_Function: TypeAlias = ast.FunctionDef | ast.AsyncFunctionDef
_Comprehension: TypeAlias = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
_NAMED: Final = (
    ast.FunctionDef,
    ast.AsyncFunctionDef,
    ast.ClassDef,
    ast.ExceptHandler,
    ast.MatchAs,
    ast.MatchStar,
)
_CONTAINERS: Final = (ast.List, ast.Dict, ast.Set, _Comprehension)
_IMMUTABLE_RESULTS: Final = {
    "Path", "compile", "frozenset", "tuple", "int", "float", "str", "bool", "len", "range",
    "resolve", "join", "dirname", "abspath", "getenv", "getLogger", "TypeVar", "timedelta", "min",
    "max",
}  # fmt: skip
_LISTING: Final = ("listdir", "scandir")
_FILLING: Final = ("append", "extend", "insert", "add", "update", "setdefault")


class Reference(NamedTuple):
    """A name with the attributes that follow it, such as `model.fit`."""

    parts: tuple[str, ...]
    level: int | None = None
    """None if it starts at a global name. Otherwise it is imported, with this many dots."""
    modules: int = 0
    """How many of the first parts are the path of a module, and so are not read as attributes."""

    def plus(self, parts: Iterable[str]) -> "Reference":
        return Reference((*self.parts, *parts), self.level, self.modules)


@dataclass
class Uses:
    """What some code does."""

    names: set[Reference] = field(default_factory=set)
    called: set[Reference] = field(default_factory=set)
    passed: set[Reference] = field(default_factory=set)
    """The names that are used other than by calling them."""
    discarded: set[Reference] = field(default_factory=set)
    """The names that are called for what they do, as their result is not used."""
    methods: set[str] = field(default_factory=set)
    """The methods that are called on something other than a global name."""
    imports: list[Reference] = field(default_factory=list)
    writes: bool = False
    """Whether it assigns to something that may belong to others."""


@dataclass(eq=False)
class Statement:
    node: ast.stmt
    digest: str = ""
    digest_with_docs: str = ""
    binds: set[str] = field(default_factory=set)
    aliases: dict[str, list[Reference]] = field(default_factory=dict)
    """What the names that it imports stand for. `*` stands for a module's names."""
    at_import: Uses = field(default_factory=Uses)
    in_functions: Uses = field(default_factory=Uses)
    strings: set[str] = field(default_factory=set)
    attributes: set[str] = field(default_factory=set)
    is_mutable: bool = False
    """Whether it makes something that can be changed in place."""
    fills: Reference | None = None
    """The container, if the statement is like `table[key] = value` or `table.append(value)`."""
    given_to_decorators: set[Reference] = field(default_factory=set)
    is_main_guard: bool = False
    is_pipeline: bool = False
    lists_here: bool = False
    """Whether it lists the working folder in so many words."""

    @property
    def is_definition(self) -> bool:
        return isinstance(self.node, _Function | ast.ClassDef)

    @property
    def is_import(self) -> bool:
        return isinstance(self.node, ast.Import | ast.ImportFrom)


@lru_cache(512)
def parse(source: bytes, keeps_options: bool) -> list[Statement]:
    """Raises SyntaxError. Refloat's own decorators are left out, unless it `keeps_options`."""
    try:
        body = parse_python(source).body
        own = {} if keeps_options else _own_decorators(body)
        return [_read(each, own, n == 0) for n, node in enumerate(body) for each in _split(node)]
    except (RecursionError, ValueError, MemoryError) as error:
        raise SyntaxError(str(error)) from None


def _own_decorators(body: list[ast.stmt]) -> dict[str, str]:
    """`task` or `pipeline`, by each name that the module has for those."""
    found: dict[str, str] = {}
    for node in body:
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            name = alias.asname or alias.name
            if isinstance(node, ast.Import) and alias.name == "refloat":
                found |= {f"{name}.{kind}": kind for kind in ("task", "pipeline")}
            elif getattr(node, "module", "") == "refloat" and alias.name in ("task", "pipeline"):
                found[name] = alias.name
    return found


def _split(node: ast.stmt) -> list[ast.stmt]:
    """Give each imported name a statement of its own, so that adding one changes no other."""
    match node:
        case ast.Import():
            return [ast.Import([alias]) for alias in node.names]
        case ast.ImportFrom():
            return [ast.ImportFrom(node.module, [alias], node.level) for alias in node.names]
        case ast.If(orelse=[_, *_]) if _is_main_test(node.test):
            return [ast.If(node.test, node.body, []), *(s for n in node.orelse for s in _split(n))]
    return [node]


def _is_main_test(test: ast.expr) -> bool:
    return ast.unparse(test) in ("__name__ == '__main__'", "'__main__' == __name__")


def _read(node: ast.stmt, own_decorators: dict[str, str], is_first: bool) -> Statement:
    statement = Statement(node)
    statement.is_main_guard = isinstance(node, ast.If) and _is_main_test(node.test)
    if isinstance(node, _Function):
        kinds = [
            own_decorators.get(ast.unparse(each.func if isinstance(each, ast.Call) else each))
            for each in node.decorator_list
        ]
        statement.is_pipeline = "pipeline" in kinds
        node.decorator_list = [d for d, k in zip(node.decorator_list, kinds, strict=True) if not k]
    statement.digest_with_docs = _digest(node)
    for each in ast.walk(node):
        # A decorator or a base class may read the docstring, as a schema's or a tool's does.
        if isinstance(each, _Function | ast.ClassDef) and ast.get_docstring(each) is not None:
            if not each.decorator_list and not getattr(each, "bases", ()):
                each.body = each.body[1:] or [ast.Pass()]
            else:
                each.body[0] = ast.Expr(ast.Constant(ast.get_docstring(each, clean=False).encode()))  # type: ignore[union-attr]
    statement.digest = _digest(node)
    match node:
        case ast.Expr(ast.Constant()):
            statement.binds = {"__doc__"} if is_first else set()
            return statement
        case ast.Assign([ast.Subscript(target, key)], value) if chain := _chain(target):
            statement.fills, parts = Reference(chain), [key, value]
        case ast.Expr(ast.Call(ast.Attribute(target, method), args, keywords)) if (
            method in _FILLING and (chain := _chain(target))
        ):
            statement.fills, parts = Reference(chain), [*args, *(each.value for each in keywords)]
        case _:
            _Reader(statement).visit(node)
            return statement
    statement.at_import.names.add(statement.fills)
    _Reader(statement).visit_all(parts)
    return statement


def _digest(node: ast.AST) -> str:
    return hashlib.sha256(ast.dump(node).encode(errors="backslashreplace")).hexdigest()[:16]


def _chain(node: ast.expr) -> tuple[str, ...]:
    """The parts of `a.b.c`, or nothing if it does not start at a name."""
    if isinstance(node, ast.Attribute):
        return (*start, node.attr) if (start := _chain(node.value)) else ()
    return (node.id,) if isinstance(node, ast.Name) else ()


def _imported(node: ast.Import | ast.ImportFrom) -> Iterator[tuple[str, Reference, Reference]]:
    """For each name that is imported: the name, what it stands for, and what is loaded for it."""
    for alias in node.names:
        parts = tuple(alias.name.split("."))
        if isinstance(node, ast.ImportFrom):
            path = tuple(filter(None, (node.module or "").split(".")))
            module = Reference(path, node.level, len(path))
            target = module if alias.name == "*" else module.plus(parts)
            yield alias.asname or alias.name, target, target
        else:
            path = parts if alias.asname else parts[:1]
            target = Reference(path, 0, len(path))
            yield alias.asname or parts[0], target, Reference(parts, 0)


def _in_scope(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """These nodes and all inside them that are in the same scope."""
    for node in nodes:
        yield node
        if isinstance(node, _Comprehension):
            yield from (n.target for n in ast.walk(node) if isinstance(n, ast.NamedExpr))
        elif not isinstance(node, _Function | ast.ClassDef | ast.Lambda):
            yield from _in_scope(ast.iter_child_nodes(node))


def _bound_in(nodes: Iterable[ast.AST]) -> dict[str, list[Reference]]:
    """The names that a scope binds, each with what it stands for if it is imported."""
    bound: dict[str, list[Reference]] = {}
    declared_global = set()
    for node in _in_scope(nodes):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for name, target, _ in _imported(node):
                bound.setdefault(name, []).append(target)
        elif isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            bound.setdefault(node.id, [])
        elif isinstance(node, ast.Global):
            declared_global.update(node.names)
        elif isinstance(node, ast.MatchMapping) and node.rest:
            bound.setdefault(node.rest, [])
        elif isinstance(node, _NAMED) and node.name:
            bound.setdefault(node.name, [])
    return bound | {name: [Reference((name,)), *bound.get(name, ())] for name in declared_global}


class _Reader(ast.NodeVisitor):
    """Fills in one statement."""

    def __init__(self, statement: Statement) -> None:
        self._statement, self._uses = statement, statement.at_import
        self._scopes: list[dict[str, list[Reference]]] = []
        self._in_class = False
        bound = _bound_in([statement.node])
        statement.binds = set(bound)
        statement.aliases = {name: targets for name, targets in bound.items() if targets}

    def visit_all(self, nodes: Iterable[ast.AST | None]) -> None:
        for node in filter(None, nodes):
            self.visit(node)

    def _references(self, chain: tuple[str, ...]) -> list[Reference]:
        for scope in reversed(self._scopes):
            if chain[0] in scope:
                return [target.plus(chain[1:]) for target in scope[chain[0]]]
        return [Reference(chain)]

    def _use(self, node: ast.expr, *, is_called: bool) -> None:
        chain = _chain(node)
        references = self._references(chain) if chain else []
        self._uses.names.update(references)
        (self._uses.called if is_called else self._uses.passed).update(references)
        self._statement.attributes.update(chain[1:])
        if is_called and not references and isinstance(node, ast.Attribute):
            self._uses.methods.add(node.attr)
        if not chain and isinstance(node, ast.Attribute):
            self._statement.attributes.add(node.attr)
            self.visit(node.value)
        elif not chain:
            self.visit(node)

    def visit_Name(self, node: ast.Name) -> None:
        if isinstance(node.ctx, ast.Load):
            self._use(node, is_called=False)

    def visit_Attribute(self, node: ast.Attribute) -> None:
        if not isinstance(node.ctx, ast.Load) and _chain(node)[:-1] != ("self",):
            self._uses.writes = True
        self._use(node, is_called=False)

    def visit_Subscript(self, node: ast.Subscript) -> None:
        # In a function, the container is its own or else one that the function names.
        is_local = self._scopes and not self._references(_chain(node.value) or ("",))
        if not isinstance(node.ctx, ast.Load) and not is_local:
            self._uses.writes = True
        self.generic_visit(node)

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        if isinstance(node.target, ast.Name):
            self._use(node.target, is_called=False)
            self._uses.writes |= not self._scopes
        self.generic_visit(node)

    def visit_Global(self, node: ast.Global) -> None:
        self._uses.writes = True
        # A module that is imported under a global name may be used anywhere, in any way.
        for name in node.names:
            self._uses.names.update(
                each for each in self._references((name,)) if each.level is not None
            )

    def visit_Call(self, node: ast.Call) -> None:
        name = getattr(node.func, "attr", None) or getattr(node.func, "id", "")
        self._note_mutable(name not in _IMMUTABLE_RESULTS)
        self._use(node.func, is_called=True)
        self.visit_all([*node.args, *node.keywords])
        first = ast.unparse(node.args[0]) if node.args and name in _LISTING else "'.'"
        self._statement.lists_here |= name in _LISTING and first in ("'.'", "'./'")
        self._statement.attributes.update(k.arg for k in node.keywords if k.arg == "allow_pickle")

    def visit_Expr(self, node: ast.Expr) -> None:
        if isinstance(node.value, ast.Call) and (chain := _chain(node.value.func)):
            self._uses.discarded.update(self._references(chain))
        self.generic_visit(node)

    def visit_Import(self, node: ast.Import | ast.ImportFrom) -> None:
        for _, target, loaded in _imported(node):
            self._uses.imports.append(loaded)
            if self._in_class and not self._scopes:  # It becomes an attribute of the class.
                self._uses.names.add(target)

    visit_ImportFrom = visit_Import  # noqa: N815

    def visit_Constant(self, node: ast.Constant) -> None:
        if isinstance(node.value, str):
            self._statement.strings.add(valid_unicode(node.value))
            # A query of pandas and a formula of statsmodels name variables inside their text.
            pattern = r"[A-Za-z_][\w.]*" if " ~ " in node.value else r"(?<!\w)@([A-Za-z_][\w.]*)"
            for name in re.findall(pattern, node.value):
                self._uses.names.update(self._references(tuple(name.split("."))))

    def visit_JoinedStr(self, node: ast.JoinedStr) -> None:
        pieces = (
            str(each.value) if isinstance(each, ast.Constant) else "*" for each in node.values
        )
        self.visit_Constant(ast.Constant("".join(pieces)))
        self.visit_all(each for each in node.values if not isinstance(each, ast.Constant))

    def visit_AnnAssign(self, node: ast.AnnAssign) -> None:
        self._annotations([node.annotation])
        if self._in_class and isinstance(node.target, ast.Name):
            self._statement.attributes.add(f"={node.target.id}")
        self.visit_all([node.target, node.value])

    def visit_FunctionDef(self, node: _Function | ast.Lambda) -> None:
        given = node.args
        arguments = [*given.posonlyargs, *given.args, *given.kwonlyargs, given.vararg, given.kwarg]
        self.visit_all([*given.defaults, *given.kw_defaults])
        self._annotations([each.annotation for each in arguments if each])
        self._annotations([getattr(node, "returns", None)])
        self._decorators(node)
        body: list[ast.AST] = [*node.body] if isinstance(node.body, list) else [node.body]
        outer, self._uses = self._uses, self._statement.in_functions
        self._scopes.append({each.arg: [] for each in arguments if each} | _bound_in(body))
        self.visit_all(body)
        self._scopes.pop()
        self._uses = outer

    visit_AsyncFunctionDef = visit_Lambda = visit_FunctionDef  # noqa: N815

    def visit_ClassDef(self, node: ast.ClassDef) -> None:
        # A class's own names hide no global one here, which can only reach more.
        self._decorators(node)
        outer, self._in_class = self._in_class, True
        self.visit_all([*node.bases, *node.keywords, *node.body])
        self._in_class = outer
        for each in node.body:
            self._statement.attributes.update([each.name] if isinstance(each, _Function) else [])
        self._statement.attributes.update(str(each.arg) for each in node.keywords)

    def generic_visit(self, node: ast.AST) -> None:
        self._note_mutable(isinstance(node, _CONTAINERS))
        if not isinstance(node, _Comprehension):
            super().generic_visit(node)
            return
        first, *others = node.generators
        self.visit(first.iter)
        self._scopes.append(_bound_in(each.target for each in node.generators))
        results = [node.key, node.value] if isinstance(node, ast.DictComp) else [node.elt]
        self.visit_all([*first.ifs, *others, *results])
        self._scopes.pop()

    def _note_mutable(self, is_mutable: bool) -> None:
        self._statement.is_mutable |= is_mutable and self._uses is self._statement.at_import

    def _decorators(self, node: ast.AST) -> None:
        self.visit_all(getattr(node, "type_params", ()))
        for each in getattr(node, "decorator_list", ()):
            self._use(each.func if isinstance(each, ast.Call) else each, is_called=True)
            given: list[ast.AST] = (
                [*each.args, *each.keywords] if isinstance(each, ast.Call) else []
            )
            self.visit_all(given)
            for part in (part for argument in given for part in ast.walk(argument)):
                if isinstance(part, ast.expr) and (chain := _chain(part)):
                    self._statement.given_to_decorators.update(self._references(chain))

    def _annotations(self, nodes: Iterable[ast.expr | None]) -> None:
        for node in filter(None, nodes):
            self.visit(node)
            texts = (each.value for each in ast.walk(node) if isinstance(each, ast.Constant))
            for name in re.findall(r"[A-Za-z_][\w.]*", " ".join(map(str, texts))):
                self._uses.names.update(self._references(tuple(name.split("."))))
