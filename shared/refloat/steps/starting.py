"""`refloat.run` as a script gets it, and what stands in for the rest of Refloat in an image.

The file that calls `refloat.run` is also imported by `refloat run FILE` and by each step. Neither
must start a run, and neither needs to have the client installed.
"""

from __future__ import annotations

import os
import sys

from refloat.steps.errors import Fatal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_IMPORTING = (("refloat.steps.runner", "find"), ("refloat.steps.pickles", "find_class"))
"""The functions that import the user's modules only for what those define."""


def run(pipeline: Any, params: Any = None, **options: Any) -> Any:
    """Run a pipeline, show its progress, and return the `Run` once it has ended.

    With no Refloat running, it starts one that lasts as long as this process. The options are
    `run_id`, `backend`, `cache`, `reuse`, `trials`, `labels`, `priority`, and `resume`, which is
    the id of a run to resume.
    """
    caller = sys._getframe(1)
    describing = sys.modules.get("refloat.steps.describing")
    if describing and describing.loading:
        variables = sys.modules[describing.module_name(describing.loading[0]["file"])[0]].__dict__
        raise describing.Described(describing.describe_loaded(variables, pipeline, caller))
    frame: Any = caller
    while frame:
        if (frame.f_globals.get("__name__"), frame.f_code.co_name) in _IMPORTING:
            fix = 'Put the call under `if __name__ == "__main__":`'
            raise Fatal(f"importing {caller.f_code.co_filename} calls refloat.run. {fix}")
        frame = frame.f_back
    try:
        client = __import__("refloat.client.running", fromlist=["run"])
    except ImportError as error:
        return absent("run", error)()
    return client.run(pipeline, params, **options)


def absent(name: str, error: ImportError) -> type:
    """A class that can be imported and used in annotations, and that raises if it is called."""
    if not {"refloat.steps.runner", "refloat.steps.describing"} & sys.modules.keys() and (
        "REFLOAT_NODE_ID" not in os.environ
    ):
        raise error

    def refuse(*_: object, **__: object) -> None:
        raise Fatal(f"refloat.{name} needs Refloat to be installed for {sys.executable}")

    return type(name, (Exception,), {"__init__": refuse})
