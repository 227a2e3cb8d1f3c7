"""The files that a run was sent with, each under the path that it had beside the others."""

import base64
import hashlib
import posixpath
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Final

from refloat.protocol.events import RunSubmitted

_WRITTEN_BY_HAND: Final = (".yaml", ".yml", ".json")
_COMPILED: Final = ".compiled.yaml"


@dataclass
class CodeFile:
    digest: str
    data: bytes | None
    """None for a file of a codebase that is in the content store, in `part`."""
    part: str = ""
    name_in_part: str = ""
    executable: bool = False


@dataclass
class Code:
    files: dict[str, CodeFile]
    main: str
    """The path of the pipeline's source."""
    is_traced: bool
    """Whether that was written from Python steps, and so only repeats what their files say."""


def code_of(submission: RunSubmitted) -> Code:
    codebase, file = submission.codebase, submission.local and submission.local.file
    path = PurePosixPath(file or "pipeline.yaml")
    is_traced = bool(codebase) and path.suffix not in _WRITTEN_BY_HAND
    is_traced |= bool(codebase) and not file and '"python":' in submission.source
    folder = codebase.folder if codebase and not is_traced else "."
    beside = {
        _with_suffix(name): _held(text.encode()) for name, text in submission.pipelines.items()
    }
    for name, sent in submission.files.items():
        beside[name] = _held(sent.encode() if isinstance(sent, str) else sent.base64)
        beside[name].executable = not isinstance(sent, str) and sent.executable
    main = _with_suffix(path.name if file or not is_traced else "pipeline.py")
    while main in beside and beside[main].data != submission.source.encode():
        main = f"_{main}"
    beside[main] = _held(submission.source.encode())
    files = {}
    for name, listed in codebase.files.items() if codebase else ():
        assert codebase is not None
        digest, executable, _ = listed.digest.partition("+x")
        source = codebase.sources.get(name)
        files[name] = (
            CodeFile(digest, None, listed.part, name)
            if source is None
            else _held(base64.b64decode(source))
        )
        files[name].executable = bool(executable)
    # A source that was edited in the browser is newer than the codebase's copy of its file.
    files |= {posixpath.normpath(f"{folder}/{name}"): each for name, each in beside.items()}
    # A pipeline may call one in a folder above its own, which must lie inside the result too.
    above = max(posixpath.normpath(name).split("/").count("..") for name in files)
    top = "/".join(["pipeline"] * above)

    def placed(name: str) -> str:
        return posixpath.normpath(f"./{top}/{name.lstrip('/')}")

    files = {placed(name): files[name] for name in sorted(files)}
    return Code(files, placed(posixpath.join(folder, main)), is_traced)


def _with_suffix(name: str) -> str:
    """What was sent in place of a Python file or a package is the YAML that it compiled to."""
    is_compiled = ".py:" in name or name.endswith((".py", ".zip", ".gz", ".tgz"))
    return name.replace(":", ".") + _COMPILED if is_compiled else name


def _held(data: bytes) -> CodeFile:
    return CodeFile(hashlib.sha256(data).hexdigest(), data)
