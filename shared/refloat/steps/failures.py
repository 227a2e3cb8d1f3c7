"""Describes the exception that ended a step, in its log and in the file $REFLOAT_FAILURE."""

from __future__ import annotations

import json
import os
import sys
import traceback
from types import TracebackType

from refloat.steps.errors import Fatal, Mistake, is_users, summary, users_frames

_FRAMES = 8
_BYTES = 4000
"""Kubernetes keeps only 4 KiB of the file."""
_NO_MODULE = (
    "Name its package under `packages`, or use an image that has it. A module of your own must be "
    "in the codebase's folder"
)
_NO_FILE = (
    "A step gets a file of the codebase only if its code or an argument names it, and git does not "
    "ignore it. Pass the file as a Path, or list it under `files`"
)


def declare(error: BaseException, codebase: str, *, is_fatal: bool) -> None:
    inside = os.path.join(codebase, "")
    text = "".join(traceback.format_exception(type(error), error, _from_users_code(error)))
    print(text.replace(inside, ""), end="", file=sys.stderr or sys.__stderr__, flush=True)
    frames = [
        f'File "{each.filename}", line {each.lineno}, in {each.name}\n  {(each.line or "")[:200]}'
        for each in users_frames(error)[-_FRAMES:]
    ]
    if isinstance(error, SyntaxError):
        frames.append(
            f'File "{error.filename}", line {error.lineno}\n  {(error.text or "").strip()}'
        )
    frames = [each.replace(inside, "") for each in frames]
    message = _message(error, inside).replace(inside, "")
    is_fatal |= isinstance(error, Fatal | Mistake | SyntaxError | ModuleNotFoundError)
    # Whole lines are dropped, because a secret that was cut in two could not be masked.
    lines = message.splitlines()
    while True:
        declared = {"fatal": is_fatal, "message": "\n".join(lines), "traceback": "\n".join(frames)}
        data = json.dumps(declared, ensure_ascii=False).encode(errors="replace")
        if len(data) <= _BYTES:
            break
        if len(lines) > 1 and sum(map(len, lines)) > _BYTES // 4:
            lines = lines[: len(lines) // 2]
        elif frames and len(lines[0]) < _BYTES // 4:
            del frames[0]
        else:
            lines = [f"{type(error).__name__}, whose long message is in the log"]
    with open(os.environ["REFLOAT_FAILURE"], "wb") as stream:
        stream.write(data)


def _message(error: BaseException, codebase: str) -> str:
    if isinstance(error, SystemExit):
        return f"the step called sys.exit({error.code!r}), where it should return or raise"
    if isinstance(error, Mistake):
        return f"{error.place[0]}:{error.place[1]}: {error}" if error.place else str(error)
    if isinstance(error, ModuleNotFoundError):
        return f"{summary(error)}. {_NO_MODULE}"
    name = error.filename if isinstance(error, FileNotFoundError) else None
    if isinstance(name, str) and os.path.abspath(name).startswith(codebase):
        return f"{summary(error)}. {_NO_FILE}"
    return summary(error)


def _from_users_code(error: BaseException) -> TracebackType | None:
    """The traceback from its first frame in the user's code, or all of it if there is none."""
    frames = error.__traceback__
    while frames and not is_users(frames.tb_frame.f_code.co_filename):
        frames = frames.tb_next
    return frames or (None if isinstance(error, Fatal | SyntaxError) else error.__traceback__)


def post_mortem(error: BaseException) -> None:
    """Start the debugger in the innermost frame of the user's own code."""
    import bdb
    import pdb

    if isinstance(error, bdb.BdbQuit) or not (frames := _from_users_code(error)):
        return
    debugger = pdb.Pdb()
    in_libraries = 0
    for frame, _ in traceback.walk_tb(frames):
        in_libraries = 0 if is_users(frame.f_code.co_filename) else in_libraries + 1
    debugger.rcLines += [f"up {in_libraries}"] if in_libraries else []
    debugger.reset()
    debugger.interaction(None, frames)
