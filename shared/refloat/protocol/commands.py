"""Validates commands and run ids.

The client checks a command here before it sends it, and the scheduler checks each one that arrives,
because anyone can publish to the bus. Both therefore give the same messages.
"""

import re
import secrets
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from typing import Any, Final, TypeVar

from pydantic import ValidationError
from pydantic_core import PydanticSerializationError, to_json

from refloat.common import limits
from refloat.common.errors import Refused
from refloat.common.model import Json
from refloat.common.problems import Invalid, describe_errors, quote, suggest
from refloat.common.values import check_json
from refloat.protocol.events import (
    LABEL_PATTERN,
    RUN_ID_PATTERN,
    ApprovalAnswered,
    Command,
    RunCancelRequested,
    RunDeleteRequested,
    RunRetryRequested,
    RunSubmitted,
)

C = TypeVar("C", bound=Command)

PARAMS_BYTES: Final = limits.VALUE_BYTES
"""The size of all of a command's `params` as JSON. Several services keep copies of them."""
_MAX_ENTRIES: Final = limits.NODES
_MAX_FAULTS: Final = 20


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
    """Make an id from a name, the month and day, and a random part: `train-0314-a1b2c3d4e5f6`.

    The same submission under the same id starts nothing, so two ids that are alike would lose a run
    in silence. With half as many digits that happens about three times in 10,000 runs of a day.
    """
    return f"{run_id_stem(name)}-{now:%m%d}-{secrets.token_hex(6)}"


def run_id_stem(name: str) -> str:
    """The start of a generated id: as much of `name` as an id can hold."""
    return re.sub(r"[^A-Za-z0-9]+", "-", name)[:40].strip("-") or "run"


def build_command(kind: type[C], /, **fields: Any) -> C:
    """Build a command from `fields`. Raises Refused, naming the fields that are wrong."""
    check_run_id(fields.get("run_id"))
    check_entries(fields)
    check_params_size(fields.get("params"))
    check_labels(fields.get("labels"))
    unknown = [name for name in fields if name not in kind.model_fields]
    faults = [
        f"{name}: unknown field. {suggest(name, kind.model_fields, 'fields')}"
        for name in unknown[:_MAX_FAULTS]
    ]
    if kind is RunSubmitted and "source" not in fields and not fields.get("pipeline"):
        faults.append("source: Field required, unless `pipeline` names a stored one.")
    try:
        command = kind.model_validate(fields)
        if isinstance(command, RunSubmitted | RunRetryRequested | ApprovalAnswered):
            check_json(command.params)
        to_json(command)  # It fails on text that UTF-8 cannot encode.
    except ValidationError as error:
        faults.append(describe_errors(error))
    except Invalid as error:
        faults.append(f"params: {error.message}. {error.fix}")
    except PydanticSerializationError:
        faults.append("a value is not valid Unicode text.")
    if faults:
        raise Refused("invalid", " ".join(faults))
    return command


def check_labels(labels: Json) -> None:
    """Raise Refused for a name that is not valid. The model's own message would be a pattern."""
    for name in labels if isinstance(labels, dict) else ():
        if not (isinstance(name, str) and re.fullmatch(LABEL_PATTERN, name)):
            raise Refused(
                "invalid",
                f"labels: {quote(name)} is not a label's name. Use 1 to 63 letters, digits and "
                "any of _ . / -, starting with a letter or a digit.",
            )


def check_entries(fields: Mapping[str, Json]) -> None:
    """Raise Refused if there are very many fields, or if one of them has very many entries.

    Call it before validating, which describes each wrong entry in many times that entry's size.
    """
    if len(fields) > _MAX_ENTRIES:
        raise Refused("invalid", f"there are {len(fields):,} fields. Leave out the unknown ones.")
    for name, value in fields.items():
        if isinstance(value, list | dict) and len(value) > _MAX_ENTRIES:
            message = f"{name}: it has {len(value):,} entries. Give at most {_MAX_ENTRIES:,}."
            raise Refused("invalid", message)


def check_params_size(params: Json) -> None:
    """Raise Refused if `params` are too large. This is much quicker than checking each value."""
    with suppress(PydanticSerializationError):  # Checking each value gives the better message.
        if (size := len(to_json(params))) > PARAMS_BYTES:
            raise Refused(
                "invalid",
                f"params: they have {size:,} bytes as JSON, and may have "
                f"{PARAMS_BYTES // limits.MIB} MiB. Pass large data as a `path` parameter.",
            )


def is_urgent(command: Command) -> bool:
    """Whether a command must work even when the storage is full or its run cannot be loaded."""
    return isinstance(command, RunDeleteRequested) or (
        isinstance(command, RunCancelRequested) and command.force
    )


def no_such_run(run_id: str) -> Refused:
    return Refused("not_found", f"there is no run {run_id!r}. `refloat list` shows the runs.")
