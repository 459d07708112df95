"""Paired comparisons over seeds, against controls and between groups, and variance components."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import pandas as pd

from shapenas.report.formats import Number
from shapenas.report.statistics import (
    MAX_ESTIMATED_SEED_COUNT,
    MIN_SEED_COUNT,
    Interval,
    compute_mean_interval,
    estimate_required_seed_count,
    estimate_variance_components,
)
from shapenas.report.tables import make_group_columns, make_table
from shapenas.study.results import (
    GROUP_COLUMNS,
    Results,
    average_by_seed,
    format_group_name,
    select_best_trial,
)

COMPARISON_METRIC = "test_class_accuracy"
RANKING_VERDICTS = {1: "Better", -1: "Worse", 0: "No clear difference"}

_CONTROL_VERDICTS = {1: "Searching helped", -1: "Searching did harm", 0: "No clear difference"}

type Group = tuple[str, str, int]  # The values of GROUP_COLUMNS.


class Difference(NamedTuple):
    """The paired difference of one group from its reference.

    Attributes:
        group: The group.
        seed_count: The number of pairs.
        mean: The mean difference, as a fraction.
        interval: Its confidence interval, or None with too few seeds or equal differences.
        family_size: The number of intervals in the Bonferroni correction.
        required_seed_count: If the interval contains zero, the seeds that a new study would need.
    """

    group: Group
    seed_count: int
    mean: float
    interval: Interval | None
    family_size: int
    required_seed_count: float | None


def compute_differences(paired_differences: Iterable[tuple[Any, pd.Series]]) -> list[Difference]:
    """Summarize `paired_differences`, pairs of a group and its difference in each seed, as one family."""
    groups = [(group, values.dropna()) for group, values in paired_differences if values.notna().any()]
    family_size = sum(len(values) >= MIN_SEED_COUNT for _, values in groups)
    differences = []
    for group, values in groups:
        interval = compute_mean_interval(values, family_size)
        is_unclear = interval is not None and interval.sign == 0
        required = estimate_required_seed_count(values, family_size) if is_unclear else None
        differences.append(Difference(group, len(values), values.mean(), interval, family_size, required))
    return differences


def make_difference_columns(difference: Difference, verdicts: Mapping[int, str]) -> dict[str, Any]:
    """Return the table cells of `difference`. `verdicts` gives the text for each sign of its interval."""
    interval, required = difference.interval, difference.required_seed_count
    low, high = interval or (math.nan, math.nan)
    verdict = verdicts[interval.sign] if interval else "These seeds cannot tell"
    if required == math.inf:
        verdict, required = f"{verdict}; too small for {MAX_ESTIMATED_SEED_COUNT:,} seeds", None
    return {
        "Seeds": difference.seed_count,
        "Difference": Number.from_fraction(difference.mean, signed=True),
        "Low": Number.from_fraction(low, signed=True),
        "High": Number.from_fraction(high, signed=True),
        "Verdict": verdict,
        "Seeds needed": Number(required or math.nan, ".0f"),
    }


def format_signed_interval(interval: Interval) -> str:
    """Format `interval`, a difference of fractions, in percentage points."""
    return " to ".join(str(Number.from_fraction(bound, signed=True)) for bound in interval)


def describe_control_comparisons(results: Results) -> list[str]:
    """Return one line for each group in `results` that has a control."""
    return [_describe_control_difference(difference) for difference in _compare_with_controls(results)]


def make_control_table(results: Results) -> pd.DataFrame:
    """Return the paired difference between each group in `results` and its control."""
    return _make_difference_table(_compare_with_controls(results), _CONTROL_VERDICTS)


def select_best_group(results: Results) -> Group:
    """Return the non-control group of `results` with the best mean validation accuracy."""
    seeds = average_by_seed(_get_compared_non_controls(results), ["val_accuracy", "parameters"])
    method, variant, channels = select_best_trial(seeds.groupby(GROUP_COLUMNS, sort=False).mean()).name
    return method, variant, int(channels)


def get_scores_by_group(trials: pd.DataFrame, score: str = COMPARISON_METRIC) -> dict[Group, pd.Series]:
    """Return `score` for each group of `trials`, indexed by seed."""
    scores = average_by_seed(trials, [score])[score]
    return {
        group: seeds.droplevel(GROUP_COLUMNS) for group, seeds in scores.groupby(GROUP_COLUMNS, sort=False)
    }


def make_comparison_table(results: Results) -> pd.DataFrame:
    """Return each other group of `results` minus the best group, paired by seed."""
    scores = get_scores_by_group(_get_compared_non_controls(results))
    best_scores = scores.pop(select_best_group(results))
    differences = compute_differences((group, seeds - best_scores) for group, seeds in scores.items())
    return _make_difference_table(differences, RANKING_VERDICTS)


def make_variance_table(results: Results) -> pd.DataFrame:
    """Return the variance components of each group in `results` with enough repeated retrainings."""
    rows = []
    for _, trials in results.compared_trials.groupby(GROUP_COLUMNS, sort=False):
        scores_by_seed = [scores.tolist() for _, scores in trials.groupby("seed")[COMPARISON_METRIC]]
        if components := estimate_variance_components(scores_by_seed):
            columns = {
                "Seeds": len(scores_by_seed),
                "Trainings": len(trials),
                "From the search": Number.from_fraction(components.search),
                "From retraining": Number.from_fraction(components.retraining),
                "p": Number(components.p_value, ".3f"),
            }
            rows.append(make_group_columns(trials.iloc[0]) | columns)
    return make_table(rows)


def _get_compared_non_controls(results: Results) -> pd.DataFrame:
    trials = results.compared_trials
    return trials[trials["control_of"].isna()]


def _compare_with_controls(results: Results) -> list[Difference]:
    return compute_differences(results.control_differences.groupby(GROUP_COLUMNS)[COMPARISON_METRIC])


def _describe_control_difference(difference: Difference) -> str:
    points = Number.from_fraction(difference.mean, signed=True)
    line = f"{format_group_name(*difference.group)}: {points} points per class against its control"
    if (interval := difference.interval) is None:
        return f"{line}. These seeds cannot tell whether searching helped."
    correction = f", widened for {difference.family_size} comparisons" if difference.family_size > 1 else ""
    line += (
        f" (95% interval {format_signed_interval(interval)}{correction}). {_CONTROL_VERDICTS[interval.sign]}."
    )
    if (required := difference.required_seed_count) is None:
        return line
    count = f"over {MAX_ESTIMATED_SEED_COUNT:,}" if required == math.inf else f"about {required:.0f}"
    return f"{line} To detect a difference of this size, a new study would need {count} seeds."


def _make_difference_table(differences: Iterable[Difference], verdicts: Mapping[int, str]) -> pd.DataFrame:
    return make_table(
        make_group_columns(dict(zip(GROUP_COLUMNS, difference.group, strict=True)))
        | make_difference_columns(difference, verdicts)
        for difference in differences
    )
