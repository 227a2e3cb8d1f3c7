"""Evaluates and checks what a task needs from a cluster: its image, its requests and its limits.

The compiler checks the values that are known at submission, and the executor checks the rest. Both
use this module, so a bad value gets the same message whenever it is found.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from functools import partial

from refloat.common.model import Json
from refloat.common.problems import Invalid, Problem, quote
from refloat.common.quantities import check_quantity
from refloat.common.values import to_text
from refloat.plan.model import Origin, Task
from refloat.plan.terms import ABSENT, Term, addresses, evaluate

# An image reference is [registry/]repository[:tag][@digest].
_LABEL = r"[a-zA-Z0-9](?:[a-zA-Z0-9-]*[a-zA-Z0-9])?"
_REGISTRY = rf"(?:{_LABEL}(?:\.{_LABEL})+|localhost|{_LABEL}(?=:)|\[[0-9a-fA-F:]+\])(?::[0-9]+)?/"
_PART = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_IMAGE = re.compile(
    rf"(?:{_REGISTRY})?{_PART}(?:/{_PART})*(?::\w[\w.-]{{0,127}})?(?:@[a-z0-9]+:[0-9a-f]{{32,}})?",
    re.ASCII,
)


@dataclass
class Requirements:
    """The values that are known and valid, and a problem for each that is invalid."""

    image: str | None = None
    requests: dict[str, str] = field(default_factory=dict)
    limits: dict[str, str] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)


def resolve_requirements(task: Task, inputs: Mapping[str, Json]) -> Requirements:
    """Evaluate and check a task's image, requests and limits. Absent values are left out."""
    found = Requirements()
    limit_amounts: dict[str, Decimal] = {}

    def resolve(name: str, term: Term, check: Callable[[str], object]) -> str | None:
        if any(address[-1] not in inputs for address in addresses(term)):
            return None  # The term reads an input that is not known yet.
        try:
            if (value := evaluate(term, {"inputs": inputs})) is not ABSENT:
                check(to_text(value))
                return to_text(value)
        except Invalid as error:
            origin = task.origins.get(name) or Origin(path=name)
            problem = Problem(**origin.model_dump(), message=error.message, fix=error.fix)
            if problem not in found.problems:  # One field may set both a request and a limit.
                found.problems.append(problem)
        return None

    def check_limit(resource: str, text: str) -> None:
        limit_amounts[resource] = check_quantity(resource, text)

    def check_request(resource: str, text: str) -> None:
        amount = check_quantity(resource, text)
        if amount > limit_amounts.get(resource, amount):
            message = f"the {resource} request {text} is above its limit {found.limits[resource]}"
            raise Invalid(message, "Lower the request or raise the limit.")

    if task.image is not None:
        found.image = resolve("image", task.image, check_image)
    for resource, term in task.limits.items():
        if text := resolve(f"limits.{resource}", term, partial(check_limit, resource)):
            found.limits[resource] = text
    for resource, term in task.requests.items():
        if text := resolve(f"requests.{resource}", term, partial(check_request, resource)):
            found.requests[resource] = text
    return found


def check_image(name: str) -> None:
    """Raise Invalid unless `name` has the syntax of an image reference."""
    if len(name) > 500 or not _IMAGE.fullmatch(name):
        tidied = name.strip().lower().split("://")[-1]
        close = len(name) <= 500 and _IMAGE.fullmatch(tidied)
        fix = (
            f"Did you mean {tidied!r}?" if close else "Write [registry/]name[:tag], in lower case."
        )
        raise Invalid(f"{quote(name)} is not an image name", fix)
