"""Shows a search's trials to Optuna's samplers. It is a module of its own, as it imports Optuna."""

from collections.abc import Container

from optuna.distributions import BaseDistribution
from optuna.storages import InMemoryStorage
from optuna.trial import FrozenTrial, TrialState


class History(InMemoryStorage):
    """A storage that has earlier trials from the start.

    The tuner keeps no state, and `Study.add_trial` copies and checks each trial. For every proposal
    that would take many times as long as the sampler itself.
    """

    def __init__(self, distributions: dict[str, BaseDistribution]) -> None:
        super().__init__()
        self._distributions, self._earlier = distributions, list[FrozenTrial]()

    def add(self, params: dict[str, float], losses: list[float] | None) -> None:
        """Without `losses`, the trial is still running."""
        number = len(self._earlier) + 1_000_000  # The storage numbers its own from 0.
        self._earlier.append(
            FrozenTrial(
                number=number,
                trial_id=number,
                state=TrialState.RUNNING if losses is None else TrialState.COMPLETE,
                value=None,
                values=losses,
                params=params,
                distributions=self._distributions,
                datetime_start=None,
                datetime_complete=None,
                user_attrs={},
                system_attrs={},
                intermediate_values={},
            )
        )

    def get_all_trials(
        self, study_id: int, deepcopy: bool = True, states: Container[TrialState] | None = None
    ) -> list[FrozenTrial]:
        earlier = [each for each in self._earlier if states is None or each.state in states]
        return earlier + super().get_all_trials(study_id, deepcopy, states)
