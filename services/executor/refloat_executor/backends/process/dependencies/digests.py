"""Finds the programs, modules and variables that a process depends on, and their digests.

A pod's result depends on its image. A process has no image, so its dependencies are found from the
words in its command, its script, its variables and its `files`. A word is a dependency if it is the
name of an inherited variable, of a program on PATH or of one of the user's own Python modules. The
words of such a script or module are then searched too.

This is a heuristic. A word that is such a name only by chance costs a needless rerun at worst.
"""

import asyncio
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache, lru_cache, partial
from pathlib import Path
from string import Template
from typing import Final

from refloat.config.step_python import step_python
from refloat.plan.codebase import READS_VARIABLES, strings_in
from refloat.plan.identity import digest
from refloat.plan.model import Secret
from refloat.protocol.events import UNSET, Dependency
from refloat_executor.attempts.context import AttemptContext, ExecutorContext
from refloat_executor.backends.process.dependencies import pythons
from refloat_executor.backends.process.dependencies.memo import ExpiringMemo
from refloat_executor.backends.process.dependencies.words import (
    Words,
    file_digest,
    file_words,
    named_variables,
    words_of,
)
from refloat_executor.backends.process.secrets import read_secret
from refloat_executor.failures import Failed
from refloat_executor.render import Launch, expand

_PER_ATTEMPT: Final = ("REFLOAT_", "TRACEPARENT")
_SYSTEM: Final = "of the system"
"""The name of the one dependency that stands for all the programs in `_SYSTEM_FOLDERS`."""
_SYSTEM_FOLDERS: Final = ("/bin", "/sbin", "/usr/bin", "/usr/sbin")
_CODE: Final = (".py", ".sh", ".R", ".r", ".jl", ".js", ".pl", ".rb", ".sql", ".ipynb", ".jar")
"""A file with one of these suffixes counts as a program even if it is not executable."""


class Dependencies:
    """Records the dependencies of attempts, and computes their digests again later."""

    def __init__(self, executor: ExecutorContext, inherited: Mapping[str, str]) -> None:
        self._executor, self._inherited = executor, inherited
        self._memo: ExpiringMemo[list[Dependency]] = ExpiringMemo()

    async def record(self, attempt: AttemptContext, launch: Launch) -> None:
        """Add all that the task depends on to `attempt.dependencies`, with the present digests."""
        task, lookup_scope = attempt.task, attempt.lookup_scope
        own = {name: expand(value, "${}".format) for name, value in launch.env.items()}
        texts = [expand(word, "${}".format) for word in (*launch.command, *launch.args)]
        texts += [
            launch.script_text,
            *(v for n, v in own.items() if not n.startswith(_PER_ATTEMPT)),
        ]
        # An SDK's own Python may run the task, whatever the command says.
        texts += [sys.executable] if task.setup and task.setup.sdk else []
        in_codebase = frozenset[str]()
        if step := task.step:
            python = step_python(self._variables(lookup_scope))
            texts = [python, *step.outside, *step.strings, *texts[len(launch.command) :]]
            if READS_VARIABLES in step.outside:
                given_texts = strings_in(launch.arguments)
                texts += (f'getenv("{each}")' for each in given_texts if each.isupper())
            codebase, _ = await self._executor.codebase(attempt.request.run_id, step.codebase)
            # The codebase's own modules count by their reach, even if they are also installed.
            in_codebase = frozenset(codebase.top_names)
        # A path with spaces is recognised only in quotes.
        texts += [f'"{text}"' for text in texts if text.startswith("/") and " " in text]
        words = words_of(" ".join(texts).replace(str(attempt.folder), " "))
        bundle = task.files and await self._executor.bundle(attempt.request.run_id, task.files)
        given = frozenset([*own, *launch.secrets])
        places = {n: v for n, v in own.items() if "/" in v and str(attempt.folder) not in v}

        def find() -> list[Dependency]:
            files = (
                each if isinstance(each, str) else each.base64 for each in (bundle or {}).values()
            )
            finder = _DependencyFinder(
                self, self._variables(lookup_scope), lookup_scope, places, in_codebase
            )
            return finder.run([words, *map(words_of, files)], given)

        # Other runs will rely on a cached result, so its dependencies are never taken from the
        # memo, which may be a second old or more.
        if attempt.request.cache_key:
            attempt.dependencies += await asyncio.to_thread(find)
        else:
            attempt.dependencies += await self._memo.get(
                (lookup_scope, words, task.files, given, tuple(places.items())), find
            )
        for variable, name in launch.secrets.items():
            secret = Dependency(kind="secret", name=f"{name}/{task.secrets[variable].key}")
            attempt.dependencies.append(self.with_digest(secret, lookup_scope))

    async def digest_of(self, dependency: Dependency, lookup_scope: str) -> str | None:
        return (await asyncio.to_thread(self.with_digest, dependency, lookup_scope)).digest

    def with_digest(self, dependency: Dependency, lookup_scope: str) -> Dependency:
        """`dependency` with its present digest, or with None if unknown. It does blocking I/O."""
        try:
            found = self._digest(dependency, lookup_scope)
        except (OSError, Failed):
            found = None
        return dependency.model_copy(update={"digest": found})

    def _variables(self, lookup_scope: str) -> Mapping[str, str]:
        return {**self._inherited, **self._executor.variables.get(lookup_scope, {})}

    def _digest(self, dependency: Dependency, lookup_scope: str) -> str | None:
        name, variables = dependency.name, self._variables(lookup_scope)
        path = variables.get("PATH", os.defpath)
        match dependency.kind:
            case "variable" if name.endswith("*"):
                matching = sorted(v for v in variables.items() if v[0].startswith(name[:-1]))
                return self._keyed(repr(matching))
            case "variable":
                return self._keyed(variables.get(name))
            case "secret":
                secret, _, key = name.rpartition("/")
                wanted = Secret(name=secret, key=key, optional=True)
                return self._keyed(read_secret(self._executor.settings.home, secret, wanted))
            case "program":
                programs = (_which(each, path) for each in dependency.where.split() or [name])
                return digest([each and file_digest(each) for each in programs])
            case "Python environment":
                python = _which(name, path)
                paths = python and pythons.paths_of(python, variables, lookup_scope)
                return pythons.environment_digest(paths) if paths else UNSET
            case "module":
                return pythons.module_digest(Path(dependency.where))
        return None

    def _keyed(self, value: str | None) -> str:
        """Hash a value that may be a secret, so that the journal does not reveal it."""
        return UNSET if value is None else self._executor.keyed_hash(os.fsencode(value))


class _DependencyFinder:
    """Finds all that one task's words name, directly or through scripts. It does blocking I/O.

    `variables` are those that the task inherits, and `own` those of its own that may hold paths.
    """

    def __init__(
        self,
        dependencies: Dependencies,
        variables: Mapping[str, str],
        lookup_scope: str,
        own: Mapping[str, str],
        in_codebase: frozenset[str],
    ) -> None:
        self._in_codebase = in_codebase
        self._with_digest = partial(dependencies.with_digest, lookup_scope=lookup_scope)
        self._variables, self._lookup_scope = variables, lookup_scope
        self._seen_by_task = {
            **variables,
            **{n: Template(v).safe_substitute(variables) for n, v in own.items()},
        }
        self._inherited_path = variables.get("PATH", os.defpath)
        self._path = self._seen_by_task.get("PATH", os.defpath)
        self._folders = dict.fromkeys(
            self._folders_in("$PYTHONPATH" if "PYTHONPATH" in own else "")
        )
        """The folders in which relative paths and the user's modules are looked for."""
        self._found: dict[Dependency, None] = {}
        self._system: set[str] = set()
        # A codebase's many files name the same programs and folders, so each is examined once.
        self._programs_seen: set[str] = set()
        self._entries_by_stem = cache(pythons.entries_by_stem)
        self._on_path = [_entries(folder) for folder in self._path.split(os.pathsep)]

    def run(self, texts: list[Words], given: frozenset[str]) -> list[Dependency]:
        """The dependencies of `texts`, without the variables in `given`, which the task sets."""
        # Repeat until nothing new is found, because a new folder or Python may give a meaning to
        # words that were read before.
        known = None
        while known != (len(self._found), len(self._folders)):
            known = (len(self._found), len(self._folders))
            for words in texts:  # The list grows as scripts and modules are found.
                texts += self._follow(words)
        prefixes = {f"{prefix}*" for words in texts for prefix in words.prefixes}
        for name in sorted((named_variables(texts, self._variables) - given) | prefixes):
            if not name.startswith(("REFLOAT_*", "NATS_*")):
                self._add(Dependency(kind="variable", name=name))
        if self._system:
            where = " ".join(sorted(self._system))
            self._add(Dependency(kind="program", name=_SYSTEM, where=where))
        return [self._with_digest(each) for each in self._found]

    def _follow(self, words: Words) -> list[Words]:
        """Add the programs and modules that `words` name, and return the words of the new ones."""
        for written in sorted(words.folders):
            self._folders |= dict.fromkeys(self._folders_in(written.strip("\"'")))
        new_words = [
            each for name in list(self._programs(words)) for each in self._add_program(name)
        ]
        if any(each.kind == "Python environment" for each in self._found):
            for module in pythons.modules_named(
                words, [*map(self._entries_by_stem, self._folders)]
            ):
                dependency = Dependency(kind="module", name=module.stem, where=str(module))
                if module.stem not in self._in_codebase and self._add(dependency):
                    files = pythons.module_files(module) or ()
                    new_words += (file_words(path) for path in files if path.suffix == ".py")
        return new_words

    def _expanded(self, written: str) -> str:
        return Template(written.replace("~/", "$HOME/", 1)).safe_substitute(self._seen_by_task)

    def _folders_in(self, written: str) -> list[Path]:
        folders = (
            Path(each) for each in self._expanded(written).split(os.pathsep) if each[:1] == "/"
        )
        return [folder for folder in folders if os.path.isdir(folder)]  # noqa: PTH112

    def _programs(self, words: Words) -> Iterator[str]:
        for entries in self._on_path:
            yield from sorted(words.commands & entries)
        paths = [self._expanded(each) for each in sorted(words.paths | words.quoted_paths)]
        relative = sorted(
            each for each in words.relative_paths if each.endswith(_CODE) or each[0] == "."
        )
        paths += (os.path.normpath(folder / each) for folder in self._folders for each in relative)
        files = filter(os.path.isfile, (path for path in paths if path.startswith("/")))
        yield from (path for path in files if path.endswith(_CODE) or os.access(path, os.X_OK))

    def _add_program(self, name: str) -> list[Words]:
        """Add a program. Returns its words if it is a script of the user's that is new here."""
        if name in self._programs_seen:
            return []
        self._programs_seen.add(name)
        if (program := _which(name, self._path)) is None:
            return []
        if program != _which(name, self._inherited_path):  # Only the task's own PATH finds it.
            name = str(program)
        if pythons.is_python(program):
            self._add_python(name, program)
            return []
        if str(program.parent) in _SYSTEM_FOLDERS:
            self._system.add(name)
            return []
        if not self._add(Dependency(kind="program", name=name)):
            return []
        # The program is in a Python environment, so a package installed it.
        if (python := program.with_name("python3")).exists():
            self._add_python("python3" if "/" not in name else str(python), python)
        elif program.suffix in _CODE:  # It may import or source the files beside it.
            self._folders[program.parent] = None
        return [file_words(program)]

    def _add_python(self, name: str, python: Path) -> None:
        paths = pythons.paths_of(python, self._variables, self._lookup_scope)
        if self._add(Dependency(kind="Python environment", name=name)) and paths:
            self._folders |= dict.fromkeys(pythons.own_folders(paths))

    def _add(self, dependency: Dependency) -> bool:
        is_new = dependency not in self._found
        self._found[dependency] = None
        return is_new


def _which(name: str, path: str) -> Path | None:
    if name.startswith("/"):
        return Path(name) if os.path.isfile(name) else None  # noqa: PTH113
    found = (Path(folder, name) for folder in path.split(os.pathsep) if name in _entries(folder))
    return next((each for each in found if os.access(each, os.X_OK) and each.is_file()), None)


def _entries(folder: str) -> frozenset[str]:
    """The names in a folder of PATH. They are cached until the folder's mtime changes."""
    with suppress(OSError):
        if folder.startswith("/"):
            return _listed(folder, Path(folder).stat().st_mtime_ns)
    return frozenset()


@lru_cache(256)
def _listed(folder: str, _modified: int) -> frozenset[str]:
    return frozenset(path.name for path in Path(folder).iterdir())
