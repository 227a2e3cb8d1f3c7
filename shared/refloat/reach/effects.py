"""Tells whether a top-level statement can matter to a step that does not name what it binds.

Importing a module executes all of it. `random.seed(0)`, `settings.RATE = 2` and a decorator that
fills a registry each change a step's result, although the step names none of them. Such a statement
has an *effect*, and counts for every step that imports its module. A statement has none only if all
that it can execute is known to leave everything else as it was.
"""

import ast
import re
from typing import Final

from refloat.reach.modules import Module, Modules
from refloat.reach.statements import Reference, Statement, Uses

_HARMLESS: Final = re.compile(
    r"""(
        builtins\.(?!(setattr|delattr|exec|eval|input|next|globals|vars|locals|__import__)\b)
        | (abc|collections|contextlib|copy|dataclasses|datetime|enum|fractions|functools
           |hashlib|itertools|json|math|pathlib|re|refloat|statistics|string|textwrap|time|tomllib
           |typing|typing_extensions|types|attrs?|pydantic)\.
        | os\.(path\.|getenv$|getcwd$|cpu_count$|environ\.get$) | logging\.getLogger$
        | yaml\.safe_load$ | pandas\.read_ | torch\.(device|tensor|no_grad|cuda\.is_available)$
        | numpy\.(array|arange|linspace|logspace|zeros|ones|eye|log|exp|sqrt|random\.default_rng)$
        | click\.(command|group|option|argument)$ | (numba|jax)\.n?jit$ | hydra\.main$ | pytest\.
        | torch\.(compile|inference_mode|jit\.script)$
        | (?!.*ShellTask$)[\w.]+\.[A-Z]\w*$  # Making an object. That one reads its script's file.
    )""",
    re.VERBOSE,
)
_DESCRIBES_TASKS: Final = re.compile(
    r"""refloat\.(task|pipeline)$
    | flytekit\.(task|workflow|dynamic|map_task|kwtypes|LaunchPlan\.(get_or_)?create|CronSchedule
                |FixedRate|Resources|ImageSpec|PodTemplate|Secret|Cache)$""",
    re.VERBOSE,
)
"""These call no function that they are given, and nothing changes the objects that they make."""
_LOGGING: Final = ("debug", "info", "warning", "error", "exception")
_READING: Final = {
    "get", "keys", "values", "items", "copy", "format", "join", "split", "splitlines", "strip",
    "lower", "upper", "replace", "encode", "decode", "startswith", "endswith", "resolve",
    "absolute", "expanduser", "joinpath", "with_name", "with_suffix", "read", "read_text",
    "read_bytes", "exists", "index", "count", "tolist", "options", "setter", "command", "callback",
    *_LOGGING,
}  # fmt: skip
"""The methods that change nothing, of the types that constants usually have."""
_CLASS_HOOKS: Final = {"__init_subclass__", "metaclass", "__set_name__", "__class_getitem__"}


class Effects:
    def __init__(self, modules: Modules) -> None:
        self._modules = modules
        self._known: dict[tuple[Module, Statement], bool] = {}
        self._touched: dict[tuple[Module, Statement], list[tuple[Module, Statement]]] = {}
        self._used: dict[Module, set[str]] = {}

    def has_effect(self, module: Module, statement: Statement) -> bool:
        """For a statement that fills a container, it tells whether it does more than that."""
        if (module, statement) not in self._known:
            self._known[module, statement] = self._decide(module, statement)
        return self._known[module, statement]

    def _filled(self, module: Module, statement: Statement) -> list[tuple[Module, Statement]]:
        """The statements that make the container which this one fills, if it is a plain one."""
        if statement.fills is None:
            return []
        found = self._modules.resolve(module, statement.fills)
        makers = [(m, each, rest) for m, each, rest in found.statements if not each.is_import]
        is_plain = not (found.outside or found.whole) and all(
            isinstance(each.node, ast.Assign | ast.AnnAssign)
            and isinstance(each.node.value, ast.Dict | ast.List | ast.Set)
            and not rest
            for _, each, rest in makers
        )
        return [(owner, each) for owner, each, _ in makers] if is_plain else []

    def touched(self, module: Module, statement: Statement) -> list[tuple[Module, Statement]]:
        """The statements that make the objects which this one may change, though it has no effect.

        Those are the container that it fills, and any object that a library has made and that it
        hands to a library, as in `Table("runs", METADATA)` or `@app.command()`.
        """
        if (module, statement) not in self._touched:
            names = statement.at_import.names if statement.at_import.called else ()
            self._touched[module, statement] = self._filled(module, statement) + [
                (owner, each)
                for name in names
                for owner, each, _ in self._modules.resolve(module, name).statements
                if each.is_mutable and self._is_a_librarys_object(owner, each)
            ]
        return self._touched[module, statement]

    def _is_a_librarys_object(self, module: Module, statement: Statement) -> bool:
        if not isinstance(value := getattr(statement.node, "value", None), ast.Call):
            return False
        made_by = Reference(tuple(ast.unparse(value.func).split(".")))
        outside = self._modules.resolve(module, made_by).outside
        others = (each for each in outside if not _DESCRIBES_TASKS.match(each))
        return any(not each.startswith(("builtins.", "numpy.", "pandas.")) for each in others)

    def _decide(self, module: Module, statement: Statement) -> bool:
        uses = statement.at_import
        if statement.fills and not self._filled(module, statement):
            return True
        if uses.writes or uses.methods - _READING or self._imports_for_effect(module, statement):
            return True
        is_bare = isinstance(statement.node, ast.Expr) and not statement.fills
        for name in uses.called if is_bare else uses.discarded:
            if name.parts != ("print",) and name.parts[-1] not in _LOGGING:
                return True
        has_classes = any(isinstance(each, ast.ClassDef) for each in ast.walk(statement.node))
        if has_classes and self._reaches_class_hook(module, uses):
            return True
        if all(self._makes_a_step(module, name) for name in uses.called):
            return False
        if not self._calls_harmlessly(module, uses):
            return True
        # A library may call what it is passed, and so run the codebase's own code.
        is_lazy = statement.is_definition and not statement.is_mutable
        names = uses.names - self._bases(statement)
        names = uses.called | statement.given_to_decorators if is_lazy else names
        if not statement.is_definition:
            names = names | statement.in_functions.names
            if statement.in_functions.writes or statement.in_functions.methods - _READING:
                return True
            if not self._calls_harmlessly(module, statement.in_functions):
                return True
        runs_own_code = any(
            each.is_definition or each.in_functions.names
            for name in names
            for _, each, _ in self._modules.resolve(module, name).statements
        )
        return runs_own_code and not self._keeps_to_itself(module, names)

    def _makes_a_step(self, module: Module, called: Reference) -> bool:
        """`refloat.task(fit)` and `fit.options(…)` do not call `fit`."""
        found = self._modules.resolve(module, called)
        return any(map(_DESCRIBES_TASKS.match, found.outside)) or any(
            rest == ("options",) and isinstance(each.node, ast.FunctionDef)
            for _, each, rest in found.statements
        )

    def _bases(self, statement: Statement) -> set[Reference]:
        bases = statement.node.bases if isinstance(statement.node, ast.ClassDef) else ()
        return {Reference(tuple(ast.unparse(each).split("."))) for each in bases}

    def _calls_harmlessly(self, module: Module, uses: Uses) -> bool:
        for name in uses.called:
            found = self._modules.resolve(module, name)
            methods = [rest[-1] for _, each, rest in found.statements if rest and not each.aliases]
            outside = [each for each in found.outside if not each.endswith(".__all__")]
            outside = [each for each in outside if not _DESCRIBES_TASKS.match(each)]
            if found.whole or set(methods) - _READING or not all(map(_HARMLESS.match, outside)):
                return False
            # A variable that is called may hold anything, such as a method of a shared object.
            if any(
                not (each.is_definition or each.aliases or rest or each.in_functions.names)
                for _, each, rest in found.statements
            ):
                return False
        return True

    def _keeps_to_itself(self, module: Module, names: set[Reference]) -> bool:
        """Whether the codebase's code that `names` lead to can change only what it makes itself."""
        pending, seen = [(module, name) for name in names], set[Statement]()
        for owner, name in pending:
            found = self._modules.resolve(owner, name)
            if found.whole or any(re.match(r"(os\.environ|sys\.\w+)$", e) for e in found.outside):
                return False
            for inner, each, _ in found.statements:
                if each.is_import or each in seen:
                    continue
                seen.add(each)
                both = (each.at_import, each.in_functions)
                if (
                    each.is_mutable
                    or any("cache" in name.parts[-1] for name in each.at_import.called)
                    or each.in_functions.imports
                    or any(uses.writes for uses in both)
                ):
                    return False
                if not all(self._calls_harmlessly(inner, uses) for uses in both):
                    return False
                pending += ((inner, name) for uses in both for name in uses.names)
        return True

    def _reaches_class_hook(self, module: Module, uses: Uses) -> bool:
        """Whether defining a class with these bases runs code of the codebase's."""
        pending, seen = [(module, name) for name in uses.names], set[Statement]()
        for owner, name in pending:
            for inner, each, _ in self._modules.resolve(owner, name).statements:
                if each not in seen:
                    seen.add(each)
                    bases = {base.parts[-1] for base in self._bases(each)}
                    if each.attributes & _CLASS_HOOKS or bases & {"type", "ABCMeta"}:
                        return True
                    pending += ((inner, name) for name in each.at_import.names)
        return False

    def _imports_for_effect(self, module: Module, statement: Statement) -> bool:
        """Whether it imports a library that the module never uses, as one does for a patch."""
        if module not in self._used:
            every = (uses for s in module.statements for uses in (s.at_import, s.in_functions))
            self._used[module] = {
                name.parts[0] for uses in every for name in uses.names if name.parts
            }
        for name, targets in statement.aliases.items():
            for target in targets if name not in self._used[module] else ():
                is_library = not target.level and not self._modules.loaded_by(module, target)
                if is_library and not _HARMLESS.match(f"{target.parts[0]}."):
                    return target.parts[0] not in ("os", "sys", "random", "logging")
        return False
