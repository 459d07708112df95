"""Optuna's search over ranges: TPE samples each trial, and ASHA prunes the weak ones."""

import logging
import math
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import optuna
import pandas as pd
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.pruners import SuccessiveHalvingPruner
from optuna.samplers import TPESampler
from optuna.trial import TrialState

from shapenas.config.plan import MethodVariant, Plan
from shapenas.config.ranges import get_sampled_value, is_maximized, make_distribution
from shapenas.errors import DataError, SettingsError
from shapenas.study.optuna_store import OptunaTrialStore
from shapenas.study.results import select_best_trial
from shapenas.study.trial_results import TrialIdentity, TrialResult
from shapenas_trainables.seeding import derive_seed
from shapenas_trainables.trial.spec import TrialSpec

logger = logging.getLogger(__name__)

_MAX_CONSECUTIVE_INVALID_TRIALS = 50
_ELAPSED_TIME_SAVE_INTERVAL_SECONDS = 30
_ELAPSED_TIME_ATTRIBUTE = "tuning_seconds"


@dataclass
class _ActiveTrial:
    optuna_trial: optuna.Trial
    reported_percent: int


class HyperparameterSearch:
    """Samples trials from the ranges of `plan`, and records them in `trial_store`.

    Each method has its own Optuna study, because learning curves of different methods are not comparable.
    A sampled trial keeps its Optuna trial through retries and restarts, and so its number and checkpoints.

    Args:
        plan: The study's plan.
        trial_store: The open record of the study.
        make_specs: Returns the trials of a variant.
    """

    def __init__(
        self,
        plan: Plan,
        trial_store: OptunaTrialStore,
        make_specs: Callable[[MethodVariant], list[TrialSpec]],
    ) -> None:
        self._plan, self._tuning = plan, plan.config.tuning
        self._trial_store, self._make_specs = trial_store, make_specs
        self._studies = {method: self._open_study(method) for method in plan.ranges}
        self._sampled_counts = {
            method: len(study.get_trials(deepcopy=False)) for method, study in self._studies.items()
        }
        self._interrupted_trials = [
            (method, trial.number)
            for method, study in self._studies.items()
            for trial in study.get_trials(deepcopy=False, states=[TrialState.RUNNING])
        ]
        self._active_trials: dict[str, _ActiveTrial] = {}
        self._last_save_time = time.monotonic()
        elapsed_seconds = float(trial_store.grid_study.user_attrs.get(_ELAPSED_TIME_ATTRIBUTE, 0))
        self._start_time = self._last_save_time - elapsed_seconds
        self._invalid_trial_count = 0

    def __contains__(self, spec: TrialSpec) -> bool:
        """Return whether `spec` was sampled, and has not finished."""
        return spec.name in self._active_trials

    @property
    def remaining_trial_count(self) -> float:
        """The number of trials that `suggest_trial` may still return."""
        if self._is_time_limit_reached or not self._studies:
            return len(self._interrupted_trials)
        new_trial_count = (self._tuning.max_trials or math.inf) - sum(self._sampled_counts.values())
        return len(self._interrupted_trials) + max(0, new_trial_count)

    def suggest_trial(self, blocked_methods: Collection[str]) -> TrialSpec | None:
        """Return an interrupted trial, or else sample one for the method with the fewest.

        Returns None if that method is in `blocked_methods`, or if no trial remains.
        """
        while self.remaining_trial_count:
            if self._interrupted_trials:
                method, number = self._interrupted_trials.pop(0)
            elif (
                method := min(self._sampled_counts, key=self._sampled_counts.__getitem__)
            ) in blocked_methods:
                return None
            else:
                number = self._studies[method].ask().number
                self._sampled_counts[method] += 1
            if spec := self._start_trial(method, number):
                return spec
        return None

    def get_pruning_reason(
        self, spec: TrialSpec, progress: float, metrics: Mapping[str, float] | None
    ) -> str | None:
        """Report the `metrics` of `spec` at the retraining fraction `progress`, and return why to prune it.

        `metrics` is None before the first epoch. The result is None if the trial continues.
        """
        if self._is_time_limit_reached:
            return "the time limit was reached"
        trial, percent = self._active_trials[spec.name], int(100 * progress)
        score = (metrics or {}).get(self._tuning.objectives[0])
        if not self._tuning.is_pruning_enabled or score is None or percent <= trial.reported_percent:
            return None
        trial.optuna_trial.report(score, percent)
        trial.reported_percent = percent
        if trial.optuna_trial.should_prune():
            return f"it was behind other points at {percent}% of its retraining"
        return None

    def finish_trial(self, result: TrialResult) -> None:
        """Record the `result` of a sampled trial, with its objective values if it is complete."""
        del self._active_trials[result.name]
        values = None
        if result.status == "complete":
            if missing := [name for name in self._tuning.objectives if name not in result.metrics]:
                raise SettingsError(
                    f"tuning.objectives: {result.name} has no {missing[0]}; val_map needs two validation "
                    "shapes of one class, and latency_seconds a network that exports to ONNX"
                )
            values = [result.metrics[name] for name in self._tuning.objectives]
        self._trial_store.finish_trial(result, values)

    def save_elapsed_time(self, *, force: bool = False) -> None:
        """Store the time spent, which counts over all runs. Unless `force`, do so only at intervals."""
        now = time.monotonic()
        if self._studies and (force or now - self._last_save_time > _ELAPSED_TIME_SAVE_INTERVAL_SECONDS):
            self._last_save_time = now
            self._trial_store.grid_study.set_user_attr(_ELAPSED_TIME_ATTRIBUTE, now - self._start_time)

    def get_best_trial_reruns(self) -> list[TrialSpec]:
        """Return each method's best trial with every seed of the study, and any controls."""
        score_name = next(filter(is_maximized, self._tuning.objectives))
        specs = []
        for method, study in self._studies.items():
            if results := self._trial_store.get_sampled_results(study):
                metrics = pd.DataFrame([result.metrics for result in results.values()], index=list(results))
                number = int(select_best_trial(metrics, score_name).name)
                samples = study.get_trials(deepcopy=False)[number].params
                specs += self._make_sampled_specs(method, number, samples)
        return specs

    @property
    def _is_time_limit_reached(self) -> bool:
        return time.monotonic() - self._start_time > 60 * (self._tuning.minutes or math.inf)

    def _open_study(self, method: str) -> optuna.Study:
        tuning = self._tuning
        return optuna.create_study(
            storage=self._trial_store.storage,
            study_name=f"{self._trial_store.name}/{method}",
            directions=["maximize" if is_maximized(name) else "minimize" for name in tuning.objectives],
            pruner=SuccessiveHalvingPruner(round(100 * tuning.grace), tuning.reduction),
            load_if_exists=True,
        )

    def _start_trial(self, method: str, number: int) -> TrialSpec | None:
        study, storage = self._studies[method], self._trial_store.storage
        # Seeded from the trial number, because a resumed study would otherwise repeat its first samples.
        seed = derive_seed(self._plan.config.seeds[0], method, number) % 2**32
        study.sampler = TPESampler(seed=seed, n_startup_trials=self._tuning.random_trials)
        study_id = storage.get_study_id_from_name(study.study_name)
        trial_id = storage.get_trial_id_from_study_id_trial_number(study_id, number)
        trial = optuna.Trial(study, trial_id)  # An interrupted trial returns the samples that it already has.
        ranges = self._plan.ranges[method].items()
        samples = {name: _suggest_value(trial, name, make_distribution(values)) for name, values in ranges}
        try:
            spec = self._make_sampled_specs(method, number, samples)[0]
        except (SettingsError, DataError) as error:
            self._reject_trial(method, number, trial_id, str(error))
            return None
        self._invalid_trial_count = 0
        self._active_trials[spec.name] = _ActiveTrial(trial, storage.get_trial(trial_id).last_step or 0)
        self._trial_store.register_trial_id(spec.name, trial_id)
        return spec

    def _make_sampled_specs(self, method: str, number: int, samples: Mapping[str, Any]) -> list[TrialSpec]:
        """Return the sampled trial, followed by its reruns."""
        ranges = self._plan.ranges[method].items()
        values = {name: get_sampled_value(values, samples[name]) for name, values in ranges}
        spec, *reruns = self._make_specs(
            self._plan.resolve_sampled_variant(method, f"point-{number}", values)
        )
        return [replace(spec, variant=replace(spec.variant, point=number)), *reruns]

    def _reject_trial(self, method: str, number: int, trial_id: int, cause: str) -> None:
        """Record invalid settings as pruned. TPE learns to avoid pruned trials, but ignores failed ones."""
        identity = TrialIdentity(
            name=f"{method}.point-{number}",
            method=method,
            seed=self._plan.config.seeds[0],
            channels=0,
            variant=f"point-{number}",
            point=number,
        )
        self._trial_store.register_trial_id(identity.name, trial_id)
        self._trial_store.finish_trial(TrialResult(identity=identity, status="pruned", error=cause), None)
        logger.warning("%s cannot run: %s", identity.name, cause)
        self._invalid_trial_count += 1
        if self._invalid_trial_count >= _MAX_CONSECUTIVE_INVALID_TRIALS:
            raise SettingsError(
                f"ranges: {self._invalid_trial_count} points in a row cannot run; the last: {cause}"
            )


def _suggest_value(trial: optuna.Trial, name: str, distribution: BaseDistribution) -> Any:
    if isinstance(distribution, CategoricalDistribution):
        return trial.suggest_categorical(name, distribution.choices)
    suggest = trial.suggest_int if isinstance(distribution, IntDistribution) else trial.suggest_float
    return suggest(name, **vars(distribution))
