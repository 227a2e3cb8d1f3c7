"""Gives a node's output back as the Python value that its step returned."""

import asyncio
import atexit
import json
import shutil
import tempfile
from pathlib import Path

from refloat.client import downloads
from refloat.client.transport import Transport
from refloat.common.errors import Refused
from refloat.common.model import Json
from refloat.common.values import artifacts_in
from refloat.runs.models import Run
from refloat.steps import describing, values
from refloat.steps.errors import summary


async def load_value(transport: Transport, run: Run, value: Json, main: str, what: str) -> object:
    """`main` is the name that `__main__` had in the run's steps. Raises Refused."""
    stored = {each["uri"]: each for each in artifacts_in(value) if each["uri"]}
    folder, paths = Path(tempfile.mkdtemp(prefix="refloat-")), dict[str, Path]()
    try:
        for number, (uri, artifact) in enumerate(stored.items()):
            paths[uri] = folder / str(number) / Path(uri).name
            await downloads.save_output(transport, run, artifact, paths[uri])
        # The classes of a script or a notebook are this process's own, if this is that program.
        modules = {main: "__main__"} if describing.main_name() == main else {"__main__": main}
        return await asyncio.to_thread(_decode, value, modules, paths, what)
    finally:
        # A Path that is returned must stay, and so must a pickle's folder, which holds such paths.
        if any("python" not in stored[u]["metadata"] or path.is_dir() for u, path in paths.items()):
            atexit.register(shutil.rmtree, folder, ignore_errors=True)
        else:
            shutil.rmtree(folder)


def _decode(value: Json, modules: dict[str, str], paths: dict[str, Path], what: str) -> object:
    if isinstance(value, dict) and downloads.file_behind(value) and "$stored" in value:
        return json.loads(paths[value["$stored"]["uri"]].read_bytes())
    try:
        return values.decode(value, modules, lambda artifact: str(paths[artifact["uri"]]))
    except Exception as error:  # Unpickling runs the user's code.
        fix = "Load it in a Python that can import the step's packages and the codebase's modules."
        raise Refused(
            "invalid", f"{what} cannot be unpickled here: {summary(error)}. {fix}"
        ) from None
