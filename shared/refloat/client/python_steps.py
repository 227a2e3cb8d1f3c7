"""Loads a pipeline that is written with Refloat's decorators, from a function or from a file.

refloat/steps/describing.py does the work. For a file it runs in another process, so that the file's
imports and side effects stay there.
"""

import inspect
import json
import os
import re
import subprocess
import sys
import threading
from collections.abc import Mapping
from pathlib import Path
from types import FrameType

import refloat.steps
from refloat.common.errors import Refused
from refloat.common.model import Json
from refloat.common.problems import Problem
from refloat.config.step_python import step_python
from refloat.steps import describing
from refloat.steps.decorators import Definition, definition_of
from refloat.steps.errors import is_users


def may_use_steps(text: bytes) -> bool:
    """Whether a file may be Refloat's own, and not KFP's or Hera's, by the look of it."""
    decorates = re.search(
        rb"refloat\.(task|pipeline)\b|from refloat import .*\b(task|pipeline)\b|flytekit", text
    )
    return bool(decorates or not re.search(rb"(?m)^\s*(from|import) (kfp|hera)\b", text))


def describe_file(path: Path, name: str, root: Path, scratch: Path) -> Json:
    """The description of a file's pipeline, or None if it has none. Raises Refused."""
    request, answer = scratch / "request.json", scratch / "answer.json"
    roots = [str(each) for each in (root, root / "src") if each.is_dir()]
    asked = {"file": path, "name": name, "roots": roots, "scratch": scratch, "answer": answer}
    request.write_text(json.dumps(asked, default=os.fspath))
    answer.unlink(missing_ok=True)
    python, start = step_python(os.environ), Path(refloat.steps.__file__).with_name("start.py")
    # What the file prints goes to standard error, to keep it out of a command's own output.
    argv = [python, str(start), "describe", str(request)]
    code = subprocess.call(argv, stdin=subprocess.DEVNULL, stdout=2, cwd=root)
    if not answer.exists():
        raise Refused("invalid", f"{path}: {python} ended with code {code} while reading it")
    described = json.loads(answer.read_bytes())
    if described and "problem" in described:
        raise _refusal(described["problem"], path)
    return described


def version() -> str:
    """That of the Python that runs steps here, such as 3.12."""
    if (python := step_python(os.environ)) == sys.executable:
        return "{}.{}".format(*sys.version_info)
    script = "import sys; print('%d.%d' % sys.version_info[:2])"
    return subprocess.run(
        [python, "-S", "-c", script], capture_output=True, text=True, check=False
    ).stdout.strip()


def file_of(definition: Definition) -> Path | None:
    """The user's file that defines a function, or else the running script. A notebook has none."""
    module = sys.modules.get(definition.module)
    file = getattr(module, "__file__", None) if definition.module != "__main__" else None
    file = file if file and is_users(file) else describing.main_file()
    return Path(file).absolute() if file else None


def name_in_file(pipeline: object, definition: Definition) -> str | None:
    variables = getattr(sys.modules.get(definition.module), "__dict__", {})
    return next((name for name, value in variables.items() if value is pipeline), None)


def describe_function(
    pipeline: object, params: Mapping[str, object], folder: Path, scratch: Path
) -> Json:
    definition = definition_of(pipeline)
    assert definition is not None
    try:
        return describing.describe(
            definition, dict(params), str(folder), str(scratch), _main_frame(), keeps_text=True
        )
    except Exception as error:
        raise _refusal(describing.problem_of(error), None) from None


def _main_frame() -> FrameType | None:
    """The innermost frame of the main thread. A blocking client calls from another one."""
    is_main = threading.current_thread() is threading.main_thread()
    return (
        inspect.currentframe()
        if is_main
        else sys._current_frames().get(threading.main_thread().ident or 0)
    )


def _refusal(found: Json, main: Path | None) -> Refused:
    file, line = found["file"] or str(main or ""), found["line"] or None
    is_file = Path(file).is_file()
    shown = os.path.relpath(file) if is_file else "notebook" if file else ""
    relative = os.path.relpath(file, main.parent) if main and is_file else shown
    problem = Problem(
        path="", line=line, file=relative or None, message=found["message"], fix=found["fix"]
    )
    place = ":".join(map(str, filter(None, (shown, line))))
    return Refused(
        "invalid",
        f"{place}: {problem.message.removesuffix('.')}. {problem.fix}".strip(": "),
        [problem],
    )
