"""The requests with which a program that has only NATS reads a log or an output, in pieces."""

from pydantic import ConfigDict, NonNegativeInt, PositiveInt

from refloat.common.model import Model
from refloat.protocol.events import RunId


class _ReadRequest(Model):
    model_config = ConfigDict(extra="forbid")

    run_id: RunId
    attempt: PositiveInt | None = None
    offset: NonNegativeInt = 0
    """How many bytes have been received already."""


class LogRequest(_ReadRequest):
    """Asks for a piece of an attempt's log. Without `attempt`, it is the node's last."""

    node_id: str


class OutputRequest(_ReadRequest):
    """Asks for a piece of a node's output, or without `node_id` of one of the run's."""

    node_id: str | None = None
    output: str
    file: str = ""
    """If the output is a folder, a file in it. Without that, the answer lists its files."""
