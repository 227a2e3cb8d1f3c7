"""Lays out the working folder of a Python step. All I/O here is blocking.

- `work/codebase` has the codebase's sources, and those of its other files that the step names.
- `work/library` has the package `refloat.steps`. It is the executor's own, so the two always agree.
- `work/step.json` tells refloat/steps/runner.py what to call.
- `work/left-out.json` tells refloat/steps/guard.py which of the user's files the step does not get.
"""

import base64
import hashlib
import json
import shutil
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Final, Literal

import refloat
from refloat.common.model import Json
from refloat.common.values import artifacts_in
from refloat.documents.file_patterns import matches
from refloat.plan.codebase import TOP, Codebase, FileIndex, strings_in, words_in
from refloat.plan.model import Step
from refloat.protocol.bundles import inner_path
from refloat_executor.failures import Failed, facts
from refloat_executor.render import STEP_FILE
from refloat_executor.storage.content import ContentStore, Damaged

_PACKAGE: Final = Path(refloat.__file__).parent


@dataclass
class StepFiles:
    step: Step
    codebase: Codebase
    index: FileIndex
    arguments: dict[str, Json]
    folder: Path

    def write(self, content: ContentStore, *, place: Literal["process", "pod", "worker"]) -> Path:
        """Write everything, and return the folder in which the step will run.

        A worker has the library and the step's packages already.
        """
        working = self.write_code(installs=place == "pod")
        if place != "worker":
            self.write_library(copies=place == "pod")
        by_part = defaultdict(set)
        for name in self.data_files:
            by_part[self.codebase.files[name].part].add(f"{TOP}/{name}")
        try:
            for part, names in by_part.items():
                content.fetch(part, self.folder / "work", names)
        except Damaged as error:
            fix = "Retry the run with its file, which sends the codebase again."
            raise Failed(facts("prepare", "ArtifactMissing", str(error), fix=fix)) from None
        return working

    @cached_property
    def data_files(self) -> list[str]:
        """The files that the step gets besides the sources."""
        names = (
            self.codebase.files if self.step.has_all_files else self.index.named(self._strings())
        )
        return sorted(name for name in names if self.codebase.files[name].part)

    def write_code(self, *, installs: bool, debugger: str = "") -> Path:
        """Write all but the data and the library. With `installs`, it installs its packages."""
        codebase, top = self.codebase, self.folder / "work" / TOP
        # A step may write into a folder that it names, and whose files it does not get.
        pieces = {piece for word in words_in(self._strings()) for piece in word.split("/")}
        folders = [name for name in codebase.folders if name.rpartition("/")[2] in pieces]
        for name in (codebase.folder, *folders, *codebase.sources):
            if inner_path(name) is None:
                raise Failed(facts("prepare", "InvalidSpec", f"{name} is outside the codebase"))
        for name in {
            codebase.folder,
            *folders,
            *(each.rpartition("/")[0] for each in codebase.sources),
        }:
            (top / name).mkdir(parents=True, exist_ok=True)
        for name, text in codebase.sources.items():
            (top / name).write_bytes(base64.b64decode(text))
            if codebase.files[name].digest.endswith("+x"):
                (top / name).chmod(0o755)
        absent = codebase.files.keys() - codebase.sources.keys() - set(self.data_files)
        left_out = dict.fromkeys(absent, "unnamed") | dict.fromkeys(codebase.ignored, "ignored")
        for pattern in self.step.without:
            left_out = {
                n: why for n, why in left_out.items() if not matches(n.rstrip("/"), pattern)
            }
        (self.folder / "work/left-out.json").write_text(json.dumps(left_out))
        described = {
            "call": self.step.call,
            "arguments": self.arguments,
            "plans": self.step.plans,
            "flyte": self.step.flyte,
            "code": self._code(),
            "install": self.step.packages if installs else [],
            "named_folders": folders if left_out else None,
            "debugger": debugger,
            **codebase.model_dump(include={"roots", "folder", "main"}),
        }
        (self.folder / STEP_FILE).write_text(json.dumps(described))
        return top / codebase.folder

    def _strings(self) -> list[str]:
        return [*self.step.strings, *strings_in(self.arguments)]

    def _code(self) -> str:
        """The code behind its result. It may pass on objects whose classes it never names."""
        inherited = {str(each["metadata"].get("code", "")) for each in artifacts_in(self.arguments)}
        digests = sorted({self.step.code, *inherited} - {""})
        return hashlib.sha256("".join(digests).encode()).hexdigest()[:32]

    def write_library(self, *, copies: bool) -> None:
        package = self.folder / "work/library/refloat"
        package.parent.mkdir(exist_ok=True)
        if not copies:  # Through a link, Python also finds the compiled files.
            package.symlink_to(_PACKAGE)
            return
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(_PACKAGE / "steps", package / "steps", ignore=ignore, dirs_exist_ok=True)
        shutil.copy(_PACKAGE / "__init__.py", package)
