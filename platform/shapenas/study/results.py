"""A study's results as pandas tables."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import pandas as pd

from shapenas.config.slugs import make_variant_key, slugify
from shapenas.study.directory import ROBUSTNESS_FILENAME
from shapenas.study.manifest import Manifest
from shapenas.study.records import read_run_ids
from shapenas.study.trial_results import TrialResult, list_missing_trials, read_trial_results
from shapenas_trainables.storage.files import ARCHITECTURE_FILENAME, get_trial_directory

if TYPE_CHECKING:
    from shapenas_spaces import Architecture

SCORE_LABELS = {
    "val_accuracy": "Validation accuracy",
    "test_accuracy": "Test accuracy per shape",
    "test_class_accuracy": "Test accuracy per class",
    "test_map": "Test retrieval mAP",
    "test_auc": "Test retrieval AUC",
}
# Scores without the test shapes that are also in training. They exist only if there are such shapes.
UNLEAKED_SCORES = ("test_unleaked_accuracy", "test_unleaked_class_accuracy")
GROUP_COLUMNS = ["method", "variant", "channels"]  # The trials of a group differ only in their seeds.

_COST_COLUMNS = ("parameters", "macs", "shape_macs", "latency_seconds", "seconds")
_IDENTITY_COLUMNS = ["method", "seed", "channels"]
_TRIAL_COLUMNS = [
    *_IDENTITY_COLUMNS,
    "status",
    "val_accuracy",
    "test_accuracy",
    "test_class_accuracy",
    "test_map",
    "parameters",
    "macs",
    "seconds",
    "ray_node_id",
    "mlflow_run_id",
    "trial",
    "error",
    "control_of",
    "variant",
    "protocol",
    "test_auc",
    "latency_seconds",
    "point",
    "repeat",
    "shape_macs",
    "search_id",
    "search_seconds",
    "test_rotated_accuracy",
]
_CANDIDATE_COLUMNS = [
    *_IDENTITY_COLUMNS,
    "candidate",
    "parent",
    "val_accuracy",
    "parameters",
    "macs",
    "mlflow_run_id",
    "trial",
    "variant",
]
_INTEGER_COLUMNS = ["parameters", "macs", "shape_macs", "point"]


@dataclass(frozen=True, eq=False)
class Results:
    """The results of one study.

    Attributes:
        folder: The study directory.
        manifest: The study's settings and data set.
        trials: One row per finished trial, as in results.csv.
        candidates: One row per candidate of a search, as in candidates.csv.
        trial_results: The stored result of each finished trial, by name.
        missing_trials: The names of complete trials whose files were deleted. They are in no table.
    """

    folder: Path
    manifest: Manifest
    trials: pd.DataFrame
    candidates: pd.DataFrame
    trial_results: dict[str, TrialResult] = field(repr=False)
    missing_trials: Sequence[str] = ()

    @classmethod
    def load(cls, folder: str | Path) -> Self:
        """Read the study in the directory `folder`."""
        folder = Path(folder)
        manifest = Manifest.load(folder)
        trial_results, run_ids = read_trial_results(folder), read_run_ids(folder)
        ordered_results = _sort_results(trial_results.values(), manifest)
        trials = [
            result.to_row()
            | read_robustness(folder, result.name).get("metrics", {})
            | {"mlflow_run_id": run_ids.get(result.name)}
            for result in ordered_results
        ]
        candidates = [
            row | {"mlflow_run_id": run_ids.get(f"{result.name}/{row['candidate']}")}
            for result in ordered_results
            for row in result.to_candidate_rows()
        ]
        return cls(
            folder,
            manifest,
            _make_table(trials, _TRIAL_COLUMNS),
            _make_table(candidates, _CANDIDATE_COLUMNS),
            trial_results,
            list_missing_trials(folder),
        )

    def get_trial_settings(self, trial: str) -> dict[str, Any]:
        """Return the settings that determined the scores of `trial`, by dotted name."""
        return self.manifest.get_trial_settings(self.trial_results[trial])

    def get_test_shape_count(self, trial: str) -> int:
        """Return the number of test shapes on which `trial` was scored."""
        return int(self.trial_results[trial].metrics["shapes_tested"])

    def find_search_result(self, trial: str) -> TrialResult:
        """Return the result that lists the candidates of the search of `trial`, or else its own."""
        result = self.trial_results[trial]
        if result.candidates or (search_id := result.identity.search_id) is None:
            return result
        others = (other for other in self.trial_results.values() if other.identity.search_id == search_id)
        return next((other for other in others if other.candidates), result)

    def load_architecture(self, trial: str) -> Architecture:
        """Read the architecture of `trial`."""
        from shapenas_spaces import load_architecture  # Imports torch, which the tables do not need.

        path = get_trial_directory(self.folder, trial) / ARCHITECTURE_FILENAME
        return load_architecture(path.read_text(encoding="utf-8"))

    @property
    def complete(self) -> pd.DataFrame:
        """The trials that completed."""
        return self.trials[self.trials["status"] == "complete"]

    @property
    def failed(self) -> pd.DataFrame:
        """The trials that failed."""
        return self.trials[self.trials["status"] == "failed"]

    @property
    def non_control_trials(self) -> pd.DataFrame:
        """The complete trials that are not controls."""
        return self.complete[self.complete["control_of"].isna()]

    @property
    def sampled_trials(self) -> pd.DataFrame:
        """The trials that Optuna sampled from ranges, including pruned and failed ones."""
        return self.trials.dropna(subset="point")

    @property
    def tuning_score(self) -> str:
        """The validation score by which the trials sampled from ranges are ranked."""
        objectives = self.manifest.settings.get("tuning.objectives", ["val_accuracy"])
        return str(next(name for name in objectives if name.startswith("val_")))

    @property
    def compared_trials(self) -> pd.DataFrame:
        """The complete trials. Of sampled ones, only each method's best and those with further seeds."""
        complete = self.complete
        sampled, others = complete.dropna(subset="point"), complete[complete["point"].isna()]
        other_groups = list(others[GROUP_COLUMNS].itertuples(index=False))
        is_repeated = pd.MultiIndex.from_frame(complete[GROUP_COLUMNS]).isin(other_groups)
        best = [select_best_trial(rows, self.tuning_score)["trial"] for _, rows in sampled.groupby("method")]
        return complete[is_repeated | complete["trial"].isin(best)]

    @property
    def chosen(self) -> pd.Series | None:
        """The best non-control trial on validation, or None if none is complete."""
        return None if self.non_control_trials.empty else select_best_trial(self.non_control_trials)

    @property
    def control_differences(self) -> pd.DataFrame:
        """The scores of each seed that has a control, minus the control's."""
        controls = self.complete.dropna(subset="control_of").drop(columns="method")
        controls = controls.rename(columns={"control_of": "method"})
        scores = average_by_seed(self.non_control_trials, SCORE_LABELS)
        return (scores - average_by_seed(controls, SCORE_LABELS)).dropna(how="all").reset_index()

    @property
    def summary(self) -> pd.DataFrame:
        """The seed count, each score's mean and sample standard deviation, and the mean costs, by group."""
        scores = [*SCORE_LABELS, *(score for score in UNLEAKED_SCORES if score in self.trials)]
        columns = {f"{score}_{name}": (score, name) for score in scores for name in ("mean", "std")}
        columns |= {f"{cost}_mean": (cost, "mean") for cost in _COST_COLUMNS}
        seeds = average_by_seed(self.compared_trials, [*scores, *_COST_COLUMNS]).reset_index()
        return seeds.groupby(GROUP_COLUMNS, as_index=False, sort=False).agg(
            seeds=("seed", "count"), **columns
        )

    @property
    def summary_metrics(self) -> dict[str, float]:
        """The values of `summary`, by MLflow metric name."""
        values = self.summary.set_index(GROUP_COLUMNS).astype(float).stack().dropna()
        return {
            "/".join(filter(None, [method, slugify(variant), f"c{channels}", name])): value
            for (method, variant, channels, name), value in values.items()
        }


def read_robustness(study_directory: Path, trial: str) -> dict[str, Any]:
    """Return the stored robustness evaluation of `trial` in `study_directory`, or {} if it has none."""
    path = get_trial_directory(study_directory, trial) / ROBUSTNESS_FILENAME
    try:
        return dict(json.loads(path.read_text(encoding="utf-8")))
    except FileNotFoundError, ValueError:  # It is derived from the trial, so losing it loses no result.
        return {}


def average_by_seed(trials: pd.DataFrame, columns: Iterable[str]) -> pd.DataFrame:
    """Average `columns` over each seed's `trials`: they share a search, so they are not independent."""
    numbers = trials.set_index([*GROUP_COLUMNS, "seed"])[list(columns)].astype(float)
    return numbers.groupby([*GROUP_COLUMNS, "seed"], sort=False).mean()


def select_best_trial(trials: pd.DataFrame, score: str = "val_accuracy") -> pd.Series:
    """Return the row of `trials` with the highest `score`. Ties go to the fewest parameters."""
    return trials.sort_values([score, "parameters"], ascending=[False, True]).iloc[0]


def compute_unshared_seconds(trials: pd.DataFrame) -> pd.Series:
    """Return the time of each of `trials`, charging a shared search only to the first trial that uses it."""
    search_seconds = trials["search_seconds"].astype(float).fillna(0)
    search_ids = trials["search_id"].where(search_seconds > 0)  # A control has the id but no search time.
    is_reused = search_ids.notna() & search_ids.duplicated()
    return trials["seconds"].astype(float).fillna(0) - search_seconds.where(is_reused, 0)


def format_group_name(method: str, variant: str, channels: int) -> str:
    """Return the display name of the group with this `method`, `variant` and `channels`."""
    return ", ".join(filter(None, [method, variant, f"{channels} channels" if channels else ""]))


def _sort_results(results: Iterable[TrialResult], manifest: Manifest) -> list[TrialResult]:
    """Sort by method, variant, channels and seed. Variants keep the order of the study file."""
    variant_indices = {key: index for index, key in enumerate(manifest.variants)}

    def get_sort_key(result: TrialResult) -> tuple[str, int, int, int, int]:
        identity = result.identity
        variant_index = variant_indices.get(make_variant_key(identity.base_method, identity.variant), -1)
        return identity.method, variant_index, identity.channels, identity.seed, identity.repeat

    return sorted(results, key=get_sort_key)


def _make_table(rows: list[dict[str, Any]], leading_columns: list[str]) -> pd.DataFrame:
    table = pd.DataFrame(rows)
    table = table.reindex(columns=leading_columns + sorted(set(table.columns) - set(leading_columns)))
    table = table.astype(dict.fromkeys(table.columns.intersection(_INTEGER_COLUMNS), "Int64"))
    if "repeat" in table:
        table["repeat"] = table["repeat"].fillna(0).astype(int)
    table["variant"] = table["variant"].astype(object).fillna("")
    return table
