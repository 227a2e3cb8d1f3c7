"""Turns the lists under `files` into the bundle that each task gets in its working folder.

The compiler reads no disk. The patterns select among the files that were sent with the submission,
and tasks that select the same files share one bundle.
"""

import hashlib
import posixpath
from collections.abc import Sequence
from dataclasses import dataclass, field

from refloat.common import limits
from refloat.common.problems import quote
from refloat.documents import file_patterns
from refloat.documents.fields import Place
from refloat.protocol import bundles
from refloat.protocol.bundles import Files
from refloat_compiler.frontends.common.context import Source


@dataclass
class FileLists:
    """Resolves the `files` lists of one source.

    A task's lists are those of the pipeline, of its groups and its own, in that order.
    """

    source: Source
    _patterns: dict[int, list[str]] = field(default_factory=dict)
    _bundles: dict[tuple[str, ...], str | None] = field(default_factory=dict)

    def __post_init__(self) -> None:
        folder = posixpath.dirname(self.source.path or "")
        self._prefix = f"{folder}/" if folder else ""
        sent = self.source.context.files
        self._nearby = [n.removeprefix(self._prefix) for n in sent if n.startswith(self._prefix)]

    def check(self, listed: Place) -> list[str]:
        """Report what is wrong with one list, and return its valid patterns."""
        if id(listed.tree) in self._patterns:
            return self._patterns[id(listed.tree)]
        patterns = self._patterns[id(listed.tree)] = []
        context = self.source.context
        for place in listed.one_or_more():
            if (text := place.text()) is None:
                continue
            if not text.removeprefix("!") or bundles.inner_path(text.removeprefix("!")) is None:
                fix = "Name a file or a folder inside the one that holds the pipeline."
                place.problem(f"{quote(text)} is not beside the pipeline", fix)
                continue
            patterns.append(text)
            if text[0] != "!" and not any(file_patterns.matches(n, text) for n in self._nearby):
                fix = (
                    "Its path is relative to the pipeline file, and what git ignores must be named "
                    "itself. An event carries it in `files`."
                )
                place.problem(f"there is no file {quote(text)}", fix)
        for name in self._nearby:
            if any(text[0] != "!" and file_patterns.matches(name, text) for text in patterns):
                full_name = self._prefix + name
                context.listed_files.add(full_name)
                folders = (full_name[:index] for index, char in enumerate(full_name) if char == "/")
                if bundles.inner_path(name) != name or any(f in context.files for f in folders):
                    listed.problem(
                        f"a file cannot be named {quote(full_name)}", "Use a plain relative path."
                    )
        return patterns

    def select(self, lists: Sequence[Place]) -> Files:
        """The files that `lists` select, with the inherited ones that they do not exclude."""
        patterns = [text for listed in lists for text in self.check(listed)]
        inherited, sent = self.source.inherited.files, self.source.context.files
        files = {
            n: f for n, f in inherited.items() if file_patterns.is_selected(n, [".", *patterns])
        }
        own = (name for name in self._nearby if file_patterns.is_selected(name, patterns))
        files |= {name: sent[self._prefix + name] for name in own}
        if lists and len(files) > limits.FILES_COUNT:
            lists[-1].problem(
                f"there are more than {limits.FILES_COUNT:,} files", "List only code."
            )
        return files

    def bundle(self, lists: Sequence[Place]) -> str | None:
        """Pack the selected files and return the bundle's digest, or None if there are no files."""
        key = tuple(text for listed in lists for text in self.check(listed))
        if key not in self._bundles:
            self._bundles[key] = None
            if files := self.select(lists):
                context = self.source.context
                digest, data = bundles.pack(files)
                self._bundles[key] = digest
                context.bundles[digest] = data
                context.bundle_listings[digest] = {
                    name: hashlib.sha256(bundles.pack({"": file})[1]).hexdigest()[:12]
                    for name, file in files.items()
                }
        return self._bundles[key]
