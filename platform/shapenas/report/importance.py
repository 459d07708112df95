"""The results of a hyperparameter search: its best points and the importance of each setting."""

import warnings
from collections.abc import Mapping
from typing import Any

import optuna
import pandas as pd
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution

from shapenas.config.nested_dicts import format_value
from shapenas.report.formats import Number
from shapenas.study.results import Results

MIN_POINT_COUNT = 8

_TOP_QUANTILE = 0.25
_MAX_LISTED_POINTS = 10


def make_point_table(results: Results, method: str) -> pd.DataFrame:
    """Return the best points of `method` on validation. Test scores are omitted: they must not select one."""
    points = results.sampled_trials.query("method == @method and status == 'complete'")
    if points.empty:
        return pd.DataFrame()
    return pd.DataFrame(
        {"Point": row["point"]}
        | {name: _make_setting_cell(results, row["trial"], name) for name in _get_ranges(results, method)}
        | {
            "Validation": Number.from_fraction(row[results.tuning_score]),
            "Parameters": Number(row["parameters"], ",.0f"),
        }
        for row in points.nlargest(_MAX_LISTED_POINTS, results.tuning_score).to_dict("records")
    )


def make_importance_table(results: Results, method: str) -> pd.DataFrame:
    """Return the PED-ANOVA importance of each range of `method`, or an empty table with too few points."""
    ranges, points = (
        _get_ranges(results, method),
        results.sampled_trials.query("method == @method and status != 'failed'"),
    )
    points = points.dropna(subset=list(points.columns.intersection(list(ranges))))
    score = results.tuning_score
    if (
        len(points) < MIN_POINT_COUNT
        or len(ranges) < 2
        or points[points["status"] == "complete"].shape[0] < 2
    ):
        return pd.DataFrame()
    distributions = {name: _make_distribution(values, points[name]) for name, values in ranges.items()}
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(direction="maximize")
    study.add_trials(
        optuna.create_trial(
            params={
                name: format_value(row[name]) if isinstance(ranges[name], list) else row[name]
                for name in ranges
            },
            distributions=distributions,
            value=(row[score] if pd.notna(row[score]) else 0)
            - (row["status"] == "pruned"),  # Ranks below every complete trial.
        )
        for row in points.to_dict("records")
    )
    with warnings.catch_warnings(action="ignore"):
        evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=_TOP_QUANTILE)
        importances = optuna.importance.get_param_importances(study, evaluator=evaluator)
    optuna.logging.set_verbosity(verbosity)
    return pd.DataFrame(
        {"Setting": name, "Importance": Number.from_fraction(importance)}
        for name, importance in importances.items()
    )


def _get_ranges(results: Results, method: str) -> dict[str, Any]:
    """Return the ranges of `method`, without the fixed seed and width that are stored beside them."""
    recorded = results.manifest.settings[f"ranges.{method}"]
    return {name: values for name, values in recorded.items() if isinstance(values, list | Mapping)}


def _make_distribution(values: Any, sampled_values: pd.Series) -> BaseDistribution:
    if isinstance(values, list):
        return CategoricalDistribution(list(dict.fromkeys(map(format_value, sampled_values.tolist()))))
    return FloatDistribution(values["low"], values["high"], log=values["log"])


def _make_setting_cell(results: Results, trial: str, name: str) -> Number | str:
    result = results.trial_results[trial]
    value = (result.identity.columns | dict(result.parameters))[name]
    if isinstance(value, bool) or not isinstance(value, int | float):
        return format_value(value)
    return Number(value, ".3g" if value % 1 else ".0f")
