"""What a pipeline's `previous` asks for: the latest of its own earlier runs with some labels."""

from datetime import datetime

from pydantic import Field

from refloat.common.model import Json, Model
from refloat.common.values import artifacts_in


class Previous(Model):
    labels: dict[str, str] = Field(default_factory=dict)
    by_labels_alone: bool = False
    """Whether the pipeline works one of those labels out from its tasks.

    The label then says what has happened, so a run that published a model and failed afterwards
    still counts. Otherwise only a run that succeeded does.
    """
    is_champion: bool = False
    """Whether one of those labels depends on the run that is found, so that runs compete for it."""
    found: Json = None
    """That run's `run_id` and `outputs`, or None. The compiler's service looks it up."""
    found_since: datetime | None = None
    """When that run got the labels."""

    @property
    def artifact_uris(self) -> list[str]:
        return [each["uri"] for each in artifacts_in(self.found) if each["uri"]]


def found_runs(previous: dict[str, Previous]) -> dict[str, Json]:
    """What expressions see as `previous`."""
    return {name: each.found for name, each in previous.items()}


def champions(previous: dict[str, Previous]) -> list[Previous]:
    return [each for each in previous.values() if each.is_champion]
