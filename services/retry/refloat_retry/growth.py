"""More of what a container ran out of."""

import math
from decimal import Decimal

from refloat.common import limits
from refloat.common.quantities import parse_quantity
from refloat.plan.model import Growth
from refloat.protocol.events import Resources


def grown(had: Resources, resource: str, growth: Growth) -> Resources | None:
    """The request and the limit times the factor, up to the cap. None if they are there already."""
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
                growth.max if mebibytes * limits.MIB >= cap else _spell(mebibytes)
            )
    return Resources(**sides)


def _spell(mebibytes: int) -> str:
    return f"{mebibytes}Mi" if mebibytes % 1024 else f"{mebibytes // 1024}Gi"
