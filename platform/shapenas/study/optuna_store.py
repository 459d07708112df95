"""The authoritative record of finished trials: an Optuna study for the grid, and one per method's ranges."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.trial import TrialState

from shapenas.config.study_config import MAX_CHANNELS, MAX_RETRAININGS, MAX_SEED
from shapenas.study.migrations import RESULT_ATTRIBUTE, upgrade_trial_results
from shapenas.study.optuna_attempts import (
    LOCAL_STUDY_NAME,
    TRIAL_STATES,
    get_stored_result,
    iterate_stored_results,
    open_optuna_storage,
)
from shapenas.study.records import TRIALS_FILENAME, append_json_line
from shapenas.study.trial_results import (
    TrialIdentity,
    TrialResult,
    drop_missing_trials,
    parse_trial_results,
    write_trial_results,
)
from shapenas_trainables.methods.registry import METHODS


class OptunaTrialStore:
    """Records trials in Optuna, and copies their results to `trials.jsonl`.

    Each attempt of a grid trial is one Optuna trial, whose value is the validation accuracy.

    Args:
        study_directory: The directory of the study.
        url: The URL of a shared database, or None for the SQLite database in `study_directory`.
        name: The name of the study in a shared database.
    """

    def __init__(self, study_directory: Path, url: str | None = None, name: str = LOCAL_STUDY_NAME) -> None:
        self.name = name if url else LOCAL_STUDY_NAME
        self.storage = open_optuna_storage(study_directory, url)
        self._study_directory = study_directory
        self._running_trial_ids: dict[str, int] = {}

    def read_trial_results(self) -> dict[str, TrialResult]:
        """Return the last result of each trial by name, without trials whose network was deleted."""
        results = parse_trial_results(self._study_directory, iterate_stored_results(self.storage, self.name))
        return drop_missing_trials(self._study_directory, results)

    def get_sampled_results(self, study: optuna.Study) -> dict[int, TrialResult]:
        """Return the results of the complete trials of the range study `study`, by Optuna trial number."""
        attempts = study.get_trials(deepcopy=False, states=[TrialState.COMPLETE])
        records = {attempt.number: record for attempt in attempts if (record := get_stored_result(attempt))}
        results = map(TrialResult.from_json, upgrade_trial_results(records.values(), self._study_directory))
        return dict(zip(records, results, strict=True))

    def open_for_writing(self, results: Iterable[TrialResult]) -> None:
        """Open the grid study, and copy `results` to `trials.jsonl`. The caller holds the directory lock."""
        self.grid_study = optuna.create_study(
            storage=self.storage, study_name=self.name, direction="maximize", load_if_exists=True
        )
        self._study_id = self.storage.get_study_id_from_name(self.name)
        stored = (
            attempt.distributions.get("method") for attempt in self.grid_study.get_trials(deepcopy=False)
        )
        self._method_distribution = next(
            (distribution for distribution in stored if isinstance(distribution, CategoricalDistribution)),
            CategoricalDistribution(list(METHODS)),
        )
        write_trial_results(self._study_directory, results)
        self.fail_unfinished_trials()

    def fail_unfinished_trials(self) -> None:
        """Mark the unfinished attempts of the grid as failed. They have no result, so they run again."""
        unfinished_states = TrialState.WAITING, TrialState.RUNNING
        for attempt in self.storage.get_all_trials(self._study_id, deepcopy=False, states=unfinished_states):
            trial_id = self.storage.get_trial_id_from_study_id_trial_number(self._study_id, attempt.number)
            self.storage.set_trial_state_values(trial_id, TrialState.FAIL)
        self._running_trial_ids.clear()

    def start_trial(self, identity: TrialIdentity) -> None:
        """Record a new attempt of the grid trial `identity`."""
        is_control = identity.control_of is not None
        # The integer ranges are the widest allowed, because a later run may add seeds and widths.
        parameters: dict[str, tuple[Any, BaseDistribution]] = {
            "seed": (identity.seed, IntDistribution(0, MAX_SEED)),
            "channels": (identity.channels, IntDistribution(0, MAX_CHANNELS)),
            "control": (is_control, CategoricalDistribution([False, True])),
        }
        if identity.repeat:
            parameters["repeat"] = identity.repeat, IntDistribution(0, MAX_RETRAININGS)
        # Optuna fixes a parameter's choices at its first use. A later method is only a user attribute.
        if identity.base_method in self._method_distribution.choices:
            parameters["method"] = identity.base_method, self._method_distribution
        attempt = optuna.create_trial(
            state=TrialState.RUNNING,
            params={name: value for name, (value, _) in parameters.items()},
            distributions={name: distribution for name, (_, distribution) in parameters.items()},
            user_attrs={"trial": identity.name, "method": identity.method, "variant": identity.variant},
            constraints={"control": float(is_control)},  # `best_trial` is then never a control.
        )
        self.register_trial_id(identity.name, self.storage.create_new_trial(self._study_id, attempt))

    def register_trial_id(self, trial_name: str, trial_id: int) -> None:
        """Make the running Optuna trial `trial_id` the current attempt of `trial_name`."""
        self._running_trial_ids[trial_name] = trial_id

    def finish_trial(self, result: TrialResult, values: Sequence[float] | None) -> None:
        """Store `result` with the current attempt of its trial, and end it with the objective `values`."""
        trial_id, fields = self._running_trial_ids.pop(result.name), result.to_json()
        self.storage.set_trial_user_attr(trial_id, RESULT_ATTRIBUTE, fields)
        self.storage.set_trial_state_values(trial_id, TRIAL_STATES[result.status], values)
        append_json_line(self._study_directory / TRIALS_FILENAME, fields)

    def close(self) -> None:
        """Close the database connections."""
        self.storage.engine.dispose()
