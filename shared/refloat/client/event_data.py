"""Checks an event for triggers before it is sent, so that both transports give the same errors."""

import re

from pydantic_core import to_json

from refloat.common import limits
from refloat.common.errors import Refused
from refloat.common.model import Json
from refloat.common.problems import Invalid, quote
from refloat.common.values import check_json
from refloat.plan.triggers import EVENT_NAME_PATTERN
from refloat.protocol.pipelines import EVENT_BYTES


def encode_event(name: str, data: Json, *ids: str | None) -> bytes:
    """The event's data as JSON. Raises Refused."""
    if not re.fullmatch(EVENT_NAME_PATTERN, name):
        fix = "Use words of letters, digits, _ and -, with dots between them."
        raise Refused("invalid", f"{quote(name)} is not an event's name. {fix}")
    for each in filter(None, ids):
        if not re.fullmatch(r"[!-~]{1,200}", each):
            fix = "Use up to 200 ASCII characters, without spaces."
            raise Refused("invalid", f"{quote(each)} is not an id. {fix}")
    try:
        payload = to_json(check_json({} if data is None else data))
    except Invalid as error:
        raise Refused("invalid", f"data: {error.message}. {error.fix}") from None
    if len(payload) > EVENT_BYTES:
        fix = "Send the URI of large data."
        raise Refused("invalid", f"an event may have {EVENT_BYTES // limits.KIB} KiB. {fix}")
    return payload
