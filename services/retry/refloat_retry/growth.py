"""Works out how much memory or disk the next attempt gets, after a container has run out."""

import math
from decimal import Decimal

from refloat.common import limits
from refloat.common.quantities import parse_quantity
from refloat.plan.model import Growth
from refloat.protocol.events import Resources


def grow(had: Resources, resource: str, growth: Growth) -> Resources | None:
    """Multiply the request and the limit by the factor, up to the cap.

    Return None if the container is at the cap already, or states no amount to multiply.
    """
    cap = parse_quantity(growth.max) or 0
    size = parse_quantity(had.limits.get(resource) or had.requests.get(resource, ""))
    if size is None or size >= cap:
        return None
    sides: dict[str, dict[str, str]] = {}
    for side, amounts in (("requests", had.requests), ("limits", had.limits)):
        sides[side] = dict(amounts)
        if amount := parse_quantity(amounts.get(resource, "")):
            mebibytes = math.ceil(amount * Decimal(str(growth.factor)) / limits.MIB)
            sides[side][resource] = (
                growth.max if mebibytes * limits.MIB >= cap else _format_mebibytes(mebibytes)
            )
    return Resources(**sides)


def _format_mebibytes(mebibytes: int) -> str:
    return f"{mebibytes}Mi" if mebibytes % 1024 else f"{mebibytes // 1024}Gi"
