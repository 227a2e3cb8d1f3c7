"""The body of a node that waits for a person or for a time, and what it asks of that person."""

from typing import Final, Literal

from pydantic import Field

from refloat.common.model import Json, Model
from refloat.common.problems import Invalid, quote, suggest
from refloat.common.values import ValueType, conform, from_text

BY: Final = "by"
"""The output of an approval that says who gave it."""


class Question(Model):
    """A value that whoever approves must give, unless it has a default."""

    type: ValueType = "str"
    required: bool = True
    default: Json = None
    choices: list[Json] = Field(default_factory=list)
    description: str = ""

    def read(self, name: str, given: Json) -> Json:
        """The answer as its type, or raise Invalid. Text is parsed, as for a parameter."""
        if given is None:
            if self.required:
                raise Invalid("the approval needs this value", f"Pass it: -p {name}=<{self.type}>")
            return self.default
        value = from_text(given, self.type) if isinstance(given, str) else conform(given, self.type)
        if self.choices and value not in self.choices:
            fix = suggest(str(value), [str(each) for each in self.choices], "allowed values")
            raise Invalid(f"{quote(value)} is not allowed", fix)
        return value


class Gate(Model):
    """A body that runs nothing, and waits for an approval or for a time.

    It reads two inputs, which may each be missing. `message` is shown to people. `duration` is a
    number of seconds or a duration's text, after which it succeeds by itself, with the defaults of
    its questions. It fails after the node's own `timeout`.
    """

    kind: Literal["gate"] = "gate"
    approval: bool = False
    """Whether a person can end the wait. The outputs are then the answers, and `by`."""
    questions: dict[str, Question] = Field(default_factory=dict)
    approvers: list[str] = Field(default_factory=list)
    """The principals who alone may answer, if there are any."""
