"""Compares two studies that were scored on the same data and split."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from shapenas.config.nested_dicts import format_value
from shapenas.data.split_config import SplitConfig
from shapenas.errors import StudyError
from shapenas.report.captions import PAIRING_NOTE
from shapenas.report.comparisons import (
    RANKING_VERDICTS,
    Group,
    compute_differences,
    format_signed_interval,
    get_scores_by_group,
    make_difference_columns,
    select_best_group,
)
from shapenas.report.formats import Number, format_percent, serialize_table, unwrap_numbers
from shapenas.report.statistics import compute_paired_accuracy_interval
from shapenas.report.warnings import list_warnings
from shapenas.study.manifest import Manifest
from shapenas.study.results import GROUP_COLUMNS, Results, format_group_name
from shapenas_trainables.evaluation.predictions import TestPredictions
from shapenas_trainables.storage.files import get_trial_directory, write_bytes

# These two change how files are read, not which split they are in.
_SPLIT_SETTINGS = [name for name in SplitConfig._fields if name not in ("up", "encoding")]
_CAPTION = f"Test accuracy per class in B minus that in A, {PAIRING_NOTE}"


@dataclass(frozen=True, eq=False)
class StudyComparison:
    """The paired differences between two studies, A and B. `str` formats them for a terminal.

    Attributes:
        names: The names of A and B.
        rows: One row for the two best groups, and one for each group that both studies have.
        chosen_verdict: The comparison of the two chosen trials, shape by shape, if both stored predictions.
        changed_settings: The values in A and B of each setting that differs.
        warnings: The warnings of both studies.
    """

    names: tuple[str, str]
    rows: pd.DataFrame
    chosen_verdict: str | None
    changed_settings: dict[str, tuple[Any, Any]]
    warnings: list[str]

    @property
    def table(self) -> pd.DataFrame:
        """The rows with plain numbers, in percent."""
        return unwrap_numbers(self.rows)

    def __str__(self) -> str:
        lines = [f"A is {self.names[0]}, and B is {self.names[1]}."]
        lines += [
            f"  {name}: {format_value(first)} in A, {format_value(second)} in B"
            for name, (first, second) in self.changed_settings.items()
        ]
        if self.rows.empty:
            lines += ["", "The studies have no seed in common, so their groups cannot be paired."]
        else:
            lines += ["", self.rows.to_string(index=False), _CAPTION]
        return "\n".join([*lines, *filter(None, [self.chosen_verdict]), *self.warnings])

    def to_json(self) -> str:
        """Return the table as a JSON list with one object per row."""
        return str(self.table.to_json(orient="records"))

    def save(self, output_directory: Path) -> None:
        """Write the table into `output_directory` as comparison.csv, .md and .tex."""
        caption = " ".join([_CAPTION, f"A is {self.names[0]}, and B is {self.names[1]}.", *self.warnings])
        for suffix, content in serialize_table(self.rows, caption).items():
            write_bytes(output_directory / f"comparison.{suffix}", content)


def compare_studies(first_directory: Path, second_directory: Path) -> StudyComparison:
    """Compare the study in `second_directory` (B) with the one in `first_directory` (A).

    Raises:
        StudyError: If their data or splits differ, or if one has no complete trial.
    """
    first, second = Results.load(first_directory), Results.load(second_directory)
    _check_same_split(first, second)
    first_trial, second_trial = _get_chosen_name(first), _get_chosen_name(second)
    first_settings, second_settings = first.manifest.settings, second.manifest.settings
    return StudyComparison(
        names=(first_directory.resolve().name, second_directory.resolve().name),
        rows=_make_rows(first, second),
        chosen_verdict=_compare_trials(first, first_trial, second, second_trial),
        changed_settings={
            name: (value, second_settings[name])
            for name, value in first_settings.items()
            if second_settings.get(name, value) != value
        },
        warnings=[
            f"{label}: {line}"
            for label, study in (("A", first), ("B", second))
            for line in list_warnings(study)
        ],
    )


def _describe_split(manifest: Manifest, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return all that determines which shapes are in each split. The fingerprint covers only the files."""
    return {"fingerprint": manifest.data_fingerprint} | {name: settings[name] for name in _SPLIT_SETTINGS}


def _check_same_split(first: Results, second: Results) -> None:
    manifests = first.manifest, second.manifest
    first_values, second_values = (_describe_split(manifest, manifest.settings) for manifest in manifests)
    if first_values == second_values:
        return
    for values, manifest in zip((first_values, second_values), manifests, strict=True):
        values |= {"data": manifest.data_name, "classes": len(manifest.classes)}
        values |= {f"{split} shapes": count for split, count in manifest.counts.items()}
    differences = "".join(
        f"\n  {name}: {format_value(value)} and {format_value(second_values[name])}"
        for name, value in first_values.items()
        if value != second_values[name]
    )
    raise StudyError(
        f"{first.folder} and {second.folder} must have the same data and split to be compared; "
        f"they differ in{differences}"
    )


def _get_chosen_name(results: Results) -> str:
    if (chosen := results.chosen) is None:
        raise StudyError(f"{results.folder} has no complete trial to compare")
    return str(chosen["trial"])


def _describe_trial_split(results: Results, trial: str) -> dict[str, Any]:
    """A variant may split the data in its own way."""
    return _describe_split(results.manifest, results.get_trial_settings(trial))


def _describe_group_splits(results: Results) -> dict[Group, dict[str, Any]]:
    first_trials = results.compared_trials.groupby(GROUP_COLUMNS)["trial"].first()
    return {group: _describe_trial_split(results, trial) for group, trial in first_trials.items()}


def _make_rows(first: Results, second: Results) -> pd.DataFrame:
    first_scores, second_scores = (get_scores_by_group(study.compared_trials) for study in (first, second))
    first_splits, second_splits = _describe_group_splits(first), _describe_group_splits(second)
    best_groups = select_best_group(first), select_best_group(second)
    pairs = dict.fromkeys(
        [best_groups, *((group, group) for group in first_scores if group in second_scores)]
    )
    paired_scores = {
        (first_group, second_group): first_scores[first_group].align(second_scores[second_group], "inner")
        for first_group, second_group in pairs
        if first_splits[first_group] == second_splits[second_group]
    }
    differences = compute_differences((pair, b - a) for pair, (a, b) in paired_scores.items())
    rows = []
    for difference in differences:
        pair: Any = difference.group
        a_scores, b_scores = paired_scores[pair]
        rows.append(
            {"Group in A": format_group_name(*pair[0]), "Group in B": format_group_name(*pair[1])}
            | {"A": Number.from_fraction(a_scores.mean()), "B": Number.from_fraction(b_scores.mean())}
            | make_difference_columns(difference, RANKING_VERDICTS)
        )
    return pd.DataFrame(rows)


def _compare_trials(first: Results, first_trial: str, second: Results, second_trial: str) -> str | None:
    if _describe_trial_split(first, first_trial) != _describe_trial_split(second, second_trial):
        return None
    a = TestPredictions.load(get_trial_directory(first.folder, first_trial))
    b = TestPredictions.load(get_trial_directory(second.folder, second_trial))
    if a is None or b is None or not np.array_equal(a.labels, b.labels):
        return None
    a_correct, b_correct = a.predicted == a.labels, b.predicted == b.labels
    interval = compute_paired_accuracy_interval(a_correct, b_correct)
    return (
        f"Chosen trials: {second_trial} in B classifies {format_percent(b_correct.mean())}% of the "
        f"{len(b_correct):,} test shapes correctly, and {first_trial} in A "
        f"{format_percent(a_correct.mean())}% "
        f"(95% interval of the difference, paired by shape: {format_signed_interval(interval)}). "
        f"{RANKING_VERDICTS[interval.sign]}."
    )
