"""The base class of everything that is stored or sent as JSON."""

from datetime import UTC, datetime
from typing import Any, TypeAlias

from pydantic import BaseModel, ConfigDict

Json: TypeAlias = Any
"""Any value that JSON can hold. The alias only informs the reader, and mypy checks nothing."""


class Model(BaseModel):
    # Schemas are built on first use, because most commands touch few of them.
    model_config = ConfigDict(defer_build=True, json_schema_serialization_defaults_required=True)


def utc_now() -> datetime:
    return datetime.now(UTC)
