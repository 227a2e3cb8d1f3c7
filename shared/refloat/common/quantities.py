"""Parses Kubernetes quantities, such as `500m` and `4Gi`.

Checking them here finds a mistake at submission, before a cluster refuses the pod, and allows a
better message than the cluster's.
"""

import re
from decimal import Decimal

from refloat.common.problems import Invalid, quote

_SUFFIXES = {
    "": Decimal(1),
    **{unit: Decimal(1000) ** -power for power, unit in enumerate("mun", 1)},
    **{unit: Decimal(1000) ** power for power, unit in enumerate("kMGTPE", 1)},
    **{f"{unit}i": Decimal(1024) ** power for power, unit in enumerate("KMGTPE", 1)},
}
_NUMBER = r"[-+]?(?:[0-9]{1,30}(?:\.[0-9]{0,30})?|\.[0-9]{1,30})"
_QUANTITY = re.compile(rf"({_NUMBER}[eE][-+]?[0-9]{{1,2}})|({_NUMBER})([a-zA-Z]{{0,2}})")
_MISSPELLED_BYTES = re.compile(
    rf"\s*({_NUMBER})\s*([kmgtp])(i?)(?:b|o|igs?|egs?)?\s*", re.IGNORECASE
)
"""A size whose intent is clear although Kubernetes reads it otherwise or not at all: `4GB`, `4
gigs`.
"""
_MEASURED_IN_BYTES = ("memory", "ephemeral-storage", "storage")


def parse_quantity(text: str) -> Decimal | None:
    """Return the amount, or None if Kubernetes would not accept `text` as a quantity."""
    match = _QUANTITY.fullmatch(text)
    if match is None:
        return None
    if match[1]:
        return Decimal(match[1])
    return Decimal(match[2]) * _SUFFIXES[match[3]] if match[3] in _SUFFIXES else None


def check_quantity(resource: str, text: str) -> Decimal:
    """Return the amount of `resource`, or raise Invalid if no container could run with it."""
    amount = parse_quantity(text)
    if amount is None:
        raise Invalid(f"{quote(text)} is not a Kubernetes quantity", _suggest_fix(resource, text))
    if amount < 0:
        raise Invalid(f"{quote(text)} is negative", "Ask for zero or more.")
    # Kubernetes accepts `512m` (half a byte) and `512` (512 bytes), but both are typos for 512Mi.
    if resource == "memory" and 0 < amount < 1_000_000:
        message = f"{quote(text)} is only {amount.normalize():f} bytes of memory"
        if text[-1].isdigit():
            raise Invalid(message, f"Add a unit: {text}Mi or {text}Gi.")
        raise Invalid(message, _suggest_fix(resource, text if text.endswith("m") else ""))
    # A name with a slash is an extended resource, such as a GPU, which cannot be divided.
    if "/" in resource and amount != amount.to_integral_value():
        raise Invalid(f"{quote(text)} is not a whole number of {resource}", "Ask for 1, 2, …")
    return amount


def _suggest_fix(resource: str, text: str) -> str:
    if resource == "cpu":
        return "Write a number of cores, such as 2, 0.5 or 500m."
    if resource not in _MEASURED_IN_BYTES and not resource.startswith("hugepages-"):
        return "Write a whole number, such as 1."
    near = _MISSPELLED_BYTES.fullmatch(text)
    if near is None:
        return "Write a number and a unit, such as 512Mi or 4Gi."
    number, unit = near[1], near[2].upper()
    if near[3]:
        return f"Did you mean {number}{unit}i?"
    decimal = unit.replace("K", "k")
    return f"Did you mean {number}{decimal} (powers of 1000) or {number}{unit}i (powers of 1024)?"
