"""How well a search works: its best score over time, and whether its ranking survives retraining."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from shapenas.report.formats import Number
from shapenas.report.statistics import SIGNIFICANCE_LEVEL, compute_expected_maxima, compute_rank_correlation
from shapenas.report.tables import make_group_columns, make_table
from shapenas.study.results import GROUP_COLUMNS, Results, compute_unshared_seconds
from shapenas_trainables.storage.checkpoints import load_checkpoint
from shapenas_trainables.storage.files import CHECKPOINT_FILENAME, get_trial_directory
from shapenas_trainables.trial.history import StepRecord

MIN_RANKED_COUNT = 5  # With fewer, even identical rankings have a p-value above 0.05.


def load_step_records(study_directory: Path, trial: str) -> list[StepRecord]:
    """Return the metric history of `trial` in `study_directory`, or [] if its checkpoint is unreadable.

    The scores are stored elsewhere, so a lost checkpoint only removes the curves.
    """
    try:
        checkpoint = load_checkpoint(get_trial_directory(study_directory, trial) / CHECKPOINT_FILENAME)
    except ValueError:
        return []
    return list((checkpoint or {}).get("journal", []))


def compute_progress_curves(results: Results) -> dict[str, dict[str, pd.Series]]:
    """Return, by method and legend label, the best validation score so far, indexed by minutes of work.

    A method with ranges is compared with random search, and any other with its control. Methods without
    a search, or with one trial and nothing to compare it with, are left out.
    """
    panels = {}
    for method, trials in results.trials[results.trials["control_of"].isna()].groupby("method"):
        if not (sampled := trials.dropna(subset="point").sort_values("point")).empty:
            curves = {
                method: _compute_running_best(sampled, results.tuning_score),
                "random search, estimated": _estimate_random_search(results, sampled),
            }
        elif trials["search_id"].isna().all():
            continue
        else:
            controls = results.trials[results.trials["control_of"] == method]
            curves = {
                name: _compute_running_best(rows.sort_values("seed", kind="stable"), "val_accuracy")
                for name, rows in [(method, trials), *controls.groupby("method")]
            }
        curves = {label: curve for label, curve in curves.items() if not curve.empty}
        if sum(map(len, curves.values())) > 1:
            panels[method] = curves
    return panels


def make_ranking_table(results: Results) -> pd.DataFrame:
    """Return Kendall's τ between the scores that each search in `results` ranks by and the final scores."""
    rankings = [*_iterate_search_rankings(results), *_iterate_pruning_rankings(results)]
    correlations = [
        (columns, len(scores), correlation)
        for columns, scores in rankings
        if (correlation := compute_rank_correlation(scores["early"], scores["final"]))
    ]
    family_size = sum(count >= MIN_RANKED_COUNT for _, count, _ in correlations) or 1
    rows = []
    for columns, count, (tau, p_value) in correlations:
        p_value = min(1, p_value * family_size)
        if count < MIN_RANKED_COUNT:
            verdict = "Too few to tell"
        elif p_value > SIGNIFICANCE_LEVEL:
            verdict = "No clear relation"
        else:
            verdict = "Predictive" if tau > 0 else "Misleading"
        numbers = {"Count": count, "τ": Number(tau, "+z.2f"), "p": Number(p_value, ".3f")}
        rows.append(columns | numbers | {"Verdict": verdict})
    return make_table(rows)


def _compute_running_best(trials: pd.DataFrame, score: str) -> pd.Series:
    """Pruned and failed trials add their time but no score."""
    scores = trials.reindex(columns=[score])[score].where(trials["status"] == "complete").astype(float)
    minutes = compute_unshared_seconds(trials).cumsum() / 60
    return pd.Series(scores.cummax().ffill().to_numpy(), minutes.to_numpy()).dropna()


def _estimate_random_search(results: Results, sampled: pd.DataFrame) -> pd.Series:
    """Resample the first points, which the sampler draws uniformly, for as long as the search ran."""
    random_trials = sampled[sampled["point"] < results.manifest.settings["tuning.random_trials"]]
    complete = random_trials[random_trials["status"] == "complete"]
    seconds = compute_unshared_seconds(sampled)
    if len(complete) < 2 or len(random_trials) == len(sampled):
        return pd.Series()
    seconds_per_score = seconds[random_trials.index].sum() / len(complete)
    draw_counts = np.arange(1, math.ceil(seconds.sum() / seconds_per_score) + 1)
    maxima = compute_expected_maxima(complete[results.tuning_score], draw_counts)
    return pd.Series(maxima, draw_counts * seconds_per_score / 60)


def _iterate_search_rankings(results: Results) -> Iterator[tuple[dict[str, Any], pd.DataFrame]]:
    """Rank each group's seeds by the search's validation accuracy and by retrained test accuracy."""
    trials = results.non_control_trials.dropna(subset="search_id")
    for _, group in trials.groupby(GROUP_COLUMNS, sort=False):
        seeds = group.groupby("seed").agg(trial=("trial", "first"), final=("test_accuracy", "mean"))
        if len(seeds) > 1:
            seeds["early"] = [_get_search_accuracy(results, name) for name in seeds["trial"]]
            labels = {"Ranked by": "search's validation accuracy", "Against": "retrained test accuracy"}
            yield make_group_columns(group.iloc[0]) | labels, seeds.dropna()


def _iterate_pruning_rankings(results: Results) -> Iterator[tuple[dict[str, Any], pd.DataFrame]]:
    """Rank each method's complete points by their score when pruning starts and by their final score."""
    for method, points in results.complete.dropna(subset="point").groupby("method"):
        score, grace = results.tuning_score, results.manifest.settings["tuning.grace"]
        rows = []
        for name, final_score in zip(points["trial"], points[score], strict=True):
            epochs = [step for step in load_step_records(results.folder, name) if step["stage"] == "retrain"]
            if (index := math.ceil(grace * len(epochs)) - 1) < len(epochs) - 1 and epochs:
                rows.append((epochs[index]["metrics"].get(score), final_score))
        columns = make_group_columns({"method": method, "variant": "ranges", "channels": 0})
        labels = {"Ranked by": f"{score} at {grace:.0%} of retraining", "Against": f"final {score}"}
        yield columns | labels, pd.DataFrame(rows, columns=["early", "final"]).dropna()


def _get_search_accuracy(results: Results, trial: str) -> float:
    """Return the validation accuracy of the selected candidate, or else that of the last search step."""
    for candidate in results.find_search_result(trial).candidates:
        if candidate.name == results.trial_results[trial].selected_candidate:
            return candidate.metrics.get("val_accuracy", math.nan)
    steps = [step for step in load_step_records(results.folder, trial) if step["stage"] == "search"]
    return steps[-1]["metrics"].get("val_accuracy", math.nan) if steps else math.nan
