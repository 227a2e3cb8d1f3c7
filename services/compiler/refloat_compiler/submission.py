"""What a front end is given besides the document, and what it leaves besides the plan."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from refloat.bundles import Files
from refloat.model import Json
from refloat.plan import Backend


@dataclass
class Submission:
    given: Mapping[str, Json]
    files: Files
    backend: Backend | None
    is_json: bool

    params: dict[str, Json] = field(default_factory=dict)
    """The value of each parameter, once the front end has bound them."""
    bundles: dict[str, bytes] = field(default_factory=dict)
    """By digest."""
