"""Reads the codebase that travels with Python steps. plan/codebase.py describes the result.

The modules that steps can reach travel in the submission, because the compiler reads them. All
other files go to the content store, in parts, so that a change to one file sends few others again.
"""

import base64
import glob
import hashlib
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import islice
from pathlib import Path
from typing import Final

from refloat.client.codebase_files import ALWAYS_IGNORED, CodebaseFiles
from refloat.common import limits
from refloat.common.errors import Refused
from refloat.common.values import valid_unicode
from refloat.documents.yaml_tree import Unreadable, decode
from refloat.plan.codebase import TOP, Codebase, CodebaseFile, FileIndex, words_in
from refloat.protocol.file_trees import Tree, content_digest
from refloat.protocol.internal import Member
from refloat.reach.walk import Code
from refloat.steps.changes import ANY

_MARKERS: Final = ("pyproject.toml", "setup.py", "setup.cfg", ".git")
_PATTERNS: Final = (".", "!.*", "!node_modules", "!*.egg-info", "!*.pyc")
"""Hidden files stay behind, because that is where credentials are kept."""
_MAY_MENTION: Final = (
    ".yaml",
    ".yml",
    ".json",
    ".toml",
    ".ini",
    ".cfg",
    ".sh",
    ".bash",
    ".sql",
    ".R",
)
_INCLUDE: Final = re.compile(r"(?m)^\s*(?:-r|--requirement)[ =]*(\S+)")
_REQUIREMENTS: Final = re.compile(r"(^|/)(requirements/[^/]*|[^/]*requirements[^/]*)\.(txt|in)$")
_SMALL: Final = 256 * limits.KIB
_OWN_PART: Final = limits.MIB
_LARGEST_SHOWN: Final = 5
_BEHIND: Final = 2000
_BEHIND_IN_FOLDER: Final = 200


def find_root(folder: Path) -> Path:
    """The nearest folder around that is marked as a codebase, or else the one above any package."""
    for each in (folder, *folder.parents):
        if each == Path.home() or each == each.parent:
            break
        if any((each / marker).exists() for marker in _MARKERS):
            return each
    while (folder / "__init__.py").is_file() and folder != folder.parent:
        folder = folder.parent
    return folder.parent if folder.name == "src" else folder


@dataclass
class LocalCodebase:
    """A codebase on this machine."""

    root: Path
    codebase: Codebase = field(default_factory=Codebase)
    calls: list[str] = field(default_factory=list)
    modules: dict[str, str] = field(default_factory=dict)
    """The text that steps import in place of a file, by the file's name."""
    changed: list[tuple[str, str]] = field(default_factory=list)
    """The files and variables that the program which starts the run has changed in its memory."""
    requirements: set[str] = field(default_factory=set)
    parts: list[Tree] = field(default_factory=list)

    def name_of(self, path: str | Path) -> str | None:
        """A path relative to the codebase, or None if it is outside."""
        name = os.path.relpath(Path(path).parent.resolve() / Path(path).name, self.root.resolve())
        return None if name.split("/")[0] == ".." else name

    def add_roots(self, folders: Iterable[str]) -> None:
        """Put those folders of `sys.path` first that are in the codebase."""
        names = (self.name_of(Path(each).resolve()) for each in folders if "-packages" not in each)
        self.codebase.roots = list(dict.fromkeys([*filter(None, names), *self.codebase.roots]))

    def scan(self, skipped: Collection[Path]) -> None:
        """List and hash the files, without those in `skipped`. Raises Refused or OSError."""
        real = {each.resolve() for each in skipped}

        def skips(folder: Path) -> bool:
            is_environment = any((folder / each).exists() for each in ("pyvenv.cfg", "conda-meta"))
            return is_environment or folder.resolve() in real

        listed, sizes = CodebaseFiles(self.root, skips), dict[str, int]()
        for name in listed.select(_PATTERNS):
            if valid_unicode(name) == name:
                sizes[name] = (self.root / name).stat().st_size
            if len(sizes) > limits.CODEBASE_COUNT:
                break
        _check_size(self.root, sizes)
        self.codebase.files = {name: _describe(self.root / name) for name in sorted(sizes)}
        ignored = [n for n in sorted(listed.git_ignored) if (self.root / n).is_dir()]
        self.codebase.folders = [n for n in (*listed.folders, *ignored) if valid_unicode(n) == n]
        hidden = (each for n in ("", *listed.folders) for each in (self.root / n).glob(".*"))
        behind = [*(self.root / name for name in sorted(listed.git_ignored)), *sorted(hidden)]
        self.codebase.ignored = _names_left_behind(self.root, behind, skips)

    def complete(self) -> None:
        """Choose the sources, and group the other files into parts. Call it after `scan`."""
        codebase, room = self.codebase, limits.FILES_BYTES
        for name, text in self.modules.items():
            codebase.files.setdefault(name, CodebaseFile(digest=_hash(text.encode())))
        for module in (call.partition(":")[0].replace(".", "/") for call in self.calls):
            self._check_travels(module)
        self._find_mentions()

        def read(name: str) -> bytes | None:
            nonlocal room
            if name not in codebase.sources:
                data = _without_coding(self.modules[name]) if name in self.modules else None
                data = (self.root / name).read_bytes() if data is None else data
                is_full = len(data) > room or len(codebase.sources) == limits.FILES_COUNT
                if is_full and name not in self.modules:
                    return None
                room -= len(data)
                codebase.sources[name] = base64.b64encode(data).decode()
            return base64.b64decode(codebase.sources[name])

        for name in (*self.modules, *self._requirement_files()):
            read(name)
        self._check_unchanged(Code(codebase, read).reach(self.calls, plans=True).listing)
        grouped = defaultdict(list)
        for name in codebase.files.keys() - codebase.sources.keys():
            is_large = (self.root / name).stat().st_size > _OWN_PART
            grouped[name if is_large else name.partition("/")[0] * ("/" in name)].append(name)
        self.parts = [self._tree(names) for names in grouped.values()]
        for tree in self.parts:
            self.record(tree, content_digest([member for member, _ in tree]))

    def record(self, tree: Tree, part: str) -> None:
        """Note which content holds these files, and what they were when it was made."""
        for member in (member for member, _ in tree if member.is_file):
            file = self.codebase.files[member.name.removeprefix(f"{TOP}/")]
            file.part, file.digest = part, member.digest + "+x" * member.executable

    def _check_unchanged(self, reached: Collection[str]) -> None:
        for file, name in self.changed:
            if any(fnmatchcase(each, f"{name} in {glob.escape(file)}") for each in reached):
                what = f"{name} in {file}" if name != ANY else f"the variables of {file}"
                raise Refused(
                    "invalid",
                    f"this program has changed {what}, and a step would not see that, because it "
                    "imports the file afresh. Pass the value as a parameter, or change it in the "
                    "file. In a notebook, then restart the kernel.",
                )

    def _check_travels(self, module: str) -> None:
        for root in self.codebase.roots:
            name = posixpath.normpath(f"{root}/{module}.py")
            if name not in self.codebase.files and (self.root / name).is_file():
                message = f"{self.root / name} has a step, but is hidden or ignored by git"
                raise Refused(
                    "invalid", f"{message}, so it does not travel. Move it, or add it to git."
                )

    def _requirement_files(self) -> list[str]:
        """Those that are named, and those that they or a dynamic pipeline may name."""
        files, folder = self.codebase.files, self.codebase.folder
        names = [posixpath.normpath(f"{folder}/{name}") for name in sorted(self.requirements)]
        names += filter(_REQUIREMENTS.search, files)
        for name in (each for each in names if each in files):
            with suppress(Unreadable):  # The compiler reports that, if the file is used.
                for inner in _INCLUDE.findall(decode((self.root / name).read_bytes())):
                    path = posixpath.normpath(posixpath.join(posixpath.dirname(name), inner))
                    names += [path] if path not in names else []
        return [n for n in names if n in files and (self.root / n).stat().st_size < limits.MIB]

    def _find_mentions(self) -> None:
        index = FileIndex(self.codebase.files)
        for name, file in self.codebase.files.items():
            is_script = file.digest.endswith("+x") and not name.endswith(".py")
            is_text = is_script or name.endswith((*_MAY_MENTION, "Makefile"))
            if is_text and (self.root / name).stat().st_size <= _SMALL:
                words = words_in([(self.root / name).read_text(errors="replace")])
                file.mentions = sorted(word for word in words if index.named_by(word))[:1000]
                file.mentions += ["python"] * any(re.search(r"\bpython[\d.]*$", w) for w in words)

    def _tree(self, names: list[str]) -> Tree:
        folders = {name[:n] for name in names for n, char in enumerate(name) if char == "/"}
        tree = [
            (Member(name=f"{TOP}/{n}".rstrip("/"), size=None), self.root) for n in {"", *folders}
        ]
        for name in names:
            digest, executable, _ = self.codebase.files[name].digest.partition("+x")
            size = (self.root / name).stat().st_size
            member = Member(
                name=f"{TOP}/{name}", size=size, digest=digest, executable=bool(executable)
            )
            tree.append((member, self.root / name))
        return sorted(tree, key=lambda entry: entry[0].name)


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _describe(path: Path) -> CodebaseFile:
    with path.open("rb") as stream:
        digest = hashlib.file_digest(stream, "sha256").hexdigest()
    return CodebaseFile(digest=digest + "+x" * os.access(path, os.X_OK))


def _names_left_behind(root: Path, paths: list[Path], skips: Callable[[Path], bool]) -> list[str]:
    """The files among and inside `paths`. Past a limit, a folder stands for all that it holds."""
    names = []
    for path in paths:  # The list grows as folders are opened.
        name = str(path.relative_to(root))
        if path.name in ALWAYS_IGNORED or valid_unicode(name) != name:
            continue
        if not path.is_dir():
            names.append(name)
        elif not skips(path):
            opens = path.name[0] != "." and not path.is_symlink() and os.access(path, os.R_OK)
            inside = list(islice(path.iterdir(), _BEHIND_IN_FOLDER + 1)) if opens else []
            if opens and len(inside) <= _BEHIND_IN_FOLDER and len(paths) < _BEHIND:
                paths += sorted(inside)
            else:
                names.append(f"{name}/")
    return names[: limits.CODEBASE_COUNT]


def _without_coding(text: str) -> bytes:
    """A module's text as UTF-8, without a comment that says that it is anything else."""
    return re.sub(r"\A((?:.*\n)?)[ \t]*#.*coding[:=].*", r"\1", text).encode()


def _check_size(root: Path, sizes: Mapping[str, int]) -> None:
    if len(sizes) > limits.CODEBASE_COUNT:
        counts = defaultdict[str, int](int)
        for name in sizes:
            counts[name.partition("/")[0]] += 1
        largest = sorted(counts, key=counts.__getitem__, reverse=True)[:_LARGEST_SHOWN]
        what = f"over {limits.CODEBASE_COUNT:,} files. Most are in {', '.join(largest)}"
    elif (total := sum(sizes.values())) > limits.CODEBASE_BYTES:
        largest = sorted(sizes, key=sizes.__getitem__, reverse=True)[:_LARGEST_SHOWN]
        listed = ", ".join(f"{name} ({sizes[name] / limits.MIB:.1f} MiB)" for name in largest)
        most = limits.CODEBASE_BYTES // limits.MIB
        what = f"{total / limits.MIB:.1f} MiB, and may have {most}. Its largest files are {listed}"
    else:
        return
    fix = "List them in .gitignore, and pass data to its step as a Path, which may be of any size."
    raise Refused("invalid", f"the codebase in {root} has {what}. {fix}")
