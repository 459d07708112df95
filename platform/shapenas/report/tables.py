"""Score tables for the terminal and the report. Scores are in percent."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from shapenas.report.formats import Number
from shapenas.report.statistics import compute_mean_interval
from shapenas.study.results import GROUP_COLUMNS, Results, average_by_seed
from shapenas_trainables.evaluation.shrec import SHREC_METRIC_NAMES

TEST_SCORES = ("test_accuracy", "test_class_accuracy", "test_map")

_SCORE_HEADINGS = {
    "val_accuracy": "Validation",
    "test_accuracy": "Test",
    "test_unleaked_accuracy": "Test, no leaks",
    "test_class_accuracy": "Test per class",
    "test_unleaked_class_accuracy": "Test per class, no leaks",
    "test_map": "Test mAP",
    "test_auc": "Test AUC",
}
_SHREC_TITLES = ("Precision", "Recall", "F1", "mAP 2016", "NDCG 2016", "mAP 2017", "NDCG 2017")
_SHREC_HEADINGS = dict(zip(SHREC_METRIC_NAMES, _SHREC_TITLES, strict=True))


def make_summary_table(results: Results) -> pd.DataFrame:
    """Return the mean scores and costs of each group in `results`."""
    return make_table(
        make_group_columns(row)
        | {"Seeds": row["seeds"]}
        | {
            heading: Number.from_fraction(row[f"{score}_mean"], row[f"{score}_std"])
            for score, heading in _get_score_headings(results).items()
        }
        | _make_cost_columns(row, "_mean")
        for row in results.summary.to_dict("records")
    )


def make_seed_table(results: Results) -> pd.DataFrame:
    """Return the scores and costs of each compared trial in `results`."""
    trials, headings = results.compared_trials, _get_score_headings(results)
    has_repeats = trials["repeat"].any()
    return make_table(
        make_group_columns(row)
        | {"Seed": row["seed"]}
        | ({"Retraining": row["repeat"]} if has_repeats else {})
        | {heading: Number.from_fraction(row[score]) for score, heading in headings.items()}
        | _make_cost_columns(row)
        for row in trials.to_dict("records")
    )


def make_shrec_table(results: Results) -> pd.DataFrame:
    """Return the SHREC retrieval scores in `results`, or an empty table if there are none."""
    if "test_shrec_micro_f1" not in results.complete:
        return pd.DataFrame()
    scored = results.compared_trials.dropna(subset="test_shrec_micro_f1")
    means = average_by_seed(scored, scored.filter(like="test_shrec_")).reset_index()
    return make_table(
        make_group_columns(seeds.iloc[0])
        | {"Mean": averaging}
        | {
            heading: Number.from_fraction(*seeds[f"test_shrec_{averaging}_{score}"].agg(["mean", "std"]))
            for score, heading in _SHREC_HEADINGS.items()
        }
        for _, seeds in means.groupby(GROUP_COLUMNS, sort=False)
        for averaging in ("micro", "macro")
    )


def make_interval_table(results: Results) -> pd.DataFrame:
    """Return the confidence interval of each group's mean test scores in `results`."""
    rows = []
    means = average_by_seed(results.compared_trials, TEST_SCORES).reset_index()
    for _, seeds in means.groupby(GROUP_COLUMNS, sort=False):
        for score in (score for score in TEST_SCORES if seeds[score].notna().all()):
            values = seeds[score]
            low, high = np.clip(compute_mean_interval(values) or (np.nan, np.nan), 0, 1)
            fractions = {"Mean": values.mean(), "Deviation": values.std(), "Low": low, "High": high}
            rows.append(
                make_group_columns(seeds.iloc[0])
                | {"Score": _SCORE_HEADINGS[score], "Seeds": len(values)}
                | {heading: Number.from_fraction(fraction) for heading, fraction in fractions.items()}
            )
    return make_table(rows)


def make_group_columns(row: Mapping[str, Any]) -> dict[str, Any]:
    """Return the columns that identify the group of `row`. A network of fixed width has no channels."""
    channels = Number(row["channels"] or math.nan, ".0f")
    return {"Method": row["method"], "Variant": row["variant"], "Channels": channels}


def make_table(rows: Iterable[dict[str, Any]]) -> pd.DataFrame:
    """Return a table of `rows`, without the Variant column if it is empty."""
    table = pd.DataFrame(rows)
    return table if table.empty or (table["Variant"] != "").any() else table.drop(columns="Variant")


def _get_score_headings(results: Results) -> dict[str, str]:
    return {score: heading for score, heading in _SCORE_HEADINGS.items() if score in results.trials}


def _make_cost_columns(row: Mapping[str, Any], suffix: str = "") -> dict[str, Number]:
    def get_cost(name: str) -> float:
        return math.nan if pd.isna(value := row[name + suffix]) else float(value)

    return {
        "Parameters": Number(get_cost("parameters"), ",.0f"),
        "MMACs": Number(get_cost("shape_macs") / 1e6, ",.1f"),
        "Latency, ms": Number(get_cost("latency_seconds") * 1000),
        "Minutes": Number(get_cost("seconds") / 60),
    }
