"""Validates commands and run ids.

The client checks a command here before it sends it, and the scheduler checks each one that arrives,
because anyone can publish to the bus. Both therefore give the same messages.
"""

import re
import secrets
from datetime import datetime
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import PydanticSerializationError, to_json

from refloat.common.errors import Refused
from refloat.common.problems import Invalid, quote, suggest
from refloat.common.values import check_json
from refloat.protocol.events import RUN_ID_PATTERN, Command, RunRetryRequested, RunSubmitted

C = TypeVar("C", bound=Command)


def check_run_id(run_id: object) -> str:
    """Return `run_id` if it is a valid id, and raise Refused if not."""
    if not isinstance(run_id, str) or not re.fullmatch(RUN_ID_PATTERN, run_id):
        raise Refused(
            "invalid",
            f"run_id: {quote(run_id)} is not a run id. Use 1 to 63 letters, digits, _ and -, "
            "starting with a letter or a digit.",
        )
    return run_id


def new_run_id(name: str, now: datetime) -> str:
    """Make an id from a name, the month and day, and a random part: `train-0314-a1b2c3`."""
    stem = re.sub(r"[^A-Za-z0-9]+", "-", name)[:40].strip("-") or "run"
    return f"{stem}-{now:%m%d}-{secrets.token_hex(3)}"


def build_command(kind: type[C], /, **fields: Any) -> C:
    """Build a command from `fields`. Raises Refused, naming each field that is wrong."""
    check_run_id(fields.get("run_id"))
    faults = [
        f"{name}: unknown field. {suggest(name, kind.model_fields, 'fields')}"
        for name in fields
        if name not in kind.model_fields
    ]
    try:
        command = kind.model_validate(fields)
        if isinstance(command, RunSubmitted | RunRetryRequested):
            check_json(command.params)
        to_json(command)  # It fails on text that UTF-8 cannot encode.
    except ValidationError as error:
        faults += (f"{'.'.join(map(str, e['loc']))}: {e['msg']}." for e in error.errors())
    except Invalid as error:
        faults.append(f"params: {error.message}. {error.fix}")
    except PydanticSerializationError:
        faults.append("a value is not valid Unicode text.")
    if faults:
        raise Refused("invalid", " ".join(faults))
    return command


def no_such_run(run_id: str) -> Refused:
    return Refused("not_found", f"there is no run {run_id!r}. `refloat list` shows the runs.")
