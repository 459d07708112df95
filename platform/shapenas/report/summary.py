"""The conclusions of a study in words, for the top of the report and for the terminal."""

import pandas as pd

from shapenas.report.comparisons import (
    COMPARISON_METRIC,
    describe_control_comparisons,
    get_scores_by_group,
    make_variance_table,
    select_best_group,
)
from shapenas.report.formats import Number, format_percent
from shapenas.report.statistics import MIN_SEED_COUNT, compute_mean_interval, compute_wilson_interval
from shapenas.report.tables import make_shrec_table, make_summary_table
from shapenas.report.warnings import list_warnings
from shapenas.study.results import GROUP_COLUMNS, Results, compute_unshared_seconds, format_group_name

_COLUMNS_OMITTED_IN_TERMINAL = ["Test AUC", "Test, no leaks", "MMACs", "Latency, ms"]


def describe_chosen_trial(results: Results, chosen: pd.Series) -> str:
    """Return the test scores and costs of `chosen`, a row of `results`, in a few sentences."""
    shape_count = results.get_test_shape_count(chosen["trial"])
    low, high = map(format_percent, compute_wilson_interval(chosen["test_accuracy"], shape_count))
    milliseconds = 1000 * chosen["latency_seconds"]
    latency = "" if pd.isna(milliseconds) else f", needs {milliseconds:.1f} ms a shape on one CPU thread,"
    sentences = [
        f"It classifies {format_percent(chosen['test_accuracy'])}% of the {shape_count:,} test shapes "
        f"correctly (95% interval {low} to {high}), and scores {format_percent(chosen[COMPARISON_METRIC])}% "
        "per class.",
        *_describe_further_scores(chosen),
        f"It has {chosen['parameters']:,} parameters{latency} and took {chosen['seconds'] / 60:.1f} minutes "
        "to find and train.",
    ]
    if len(results.trials) > 1:
        minutes = compute_unshared_seconds(results.trials).sum() / 60
        sentences.append(f"All {len(results.trials):,} trials took {minutes:,.1f} minutes of work.")
    return " ".join(sentences)


def describe_best_group(results: Results, chosen: pd.Series) -> str:
    """Return the result to quote from `results`: that of the best mean, which `chosen` need not be in."""
    group = select_best_group(results)
    name, scores = format_group_name(*group), get_scores_by_group(results.compared_trials)[group]
    if len(scores) < MIN_SEED_COUNT:
        return (
            f"That is one run, and there are too few seeds to say how much it varies: {len(scores)}, where "
            f"{MIN_SEED_COUNT} are needed. The same command with more --seeds adds them."
        )
    text = (
        f"That is one run. In a paper, quote the best mean on validation: over {len(scores)} seeds, {name} "
        f"scores {Number.from_fraction(scores.mean(), scores.std())}% per class"
    )
    if interval := compute_mean_interval(scores):
        low, high = format_percent(max(0, interval.low)), format_percent(min(1, interval.high))
        text += f" (95% interval of the mean {low} to {high})."
    else:
        text += ". The test set is too small to tell its seeds apart."
    if tuple(chosen[GROUP_COLUMNS]) != group:
        text += (
            " The chosen trial belongs to another group: the best single run is partly a matter of chance."
        )
    return text


def format_results(results: Results) -> str:
    """Return the scores, verdicts, warnings and failed trials of `results` as text for a terminal."""
    if (chosen := results.chosen) is None:
        lines = ["No trial is complete."]
    else:
        lines = [*_format_scores(results), "", f"Chosen on validation: {chosen['trial']}"]
        lines += _describe_further_scores(chosen)
    failures = (f"Failed: {row.trial}: {row.error}" for row in results.failed.itertuples())
    return "\n".join([*lines, *list_warnings(results), *failures])


def _describe_further_scores(chosen: pd.Series) -> list[str]:
    sentences = []
    if pd.notna(accuracy := chosen.get("test_unleaked_accuracy")):
        sentences.append(
            f"Without the test shapes that are also in training, it scores {format_percent(accuracy)}%, "
            f"and {format_percent(chosen['test_unleaked_class_accuracy'])}% per class."
        )
    if pd.notna(accuracy := chosen["test_rotated_accuracy"]):
        sentences.append(
            f"Its exported model scores {format_percent(accuracy)}% on "
            f"{chosen['test_rotated_shape_count']:,.0f} randomly rotated test shapes, and "
            f"{format_percent(chosen['test_unrotated_accuracy'])}% on the same shapes as given."
        )
    return sentences


def _format_scores(results: Results) -> list[str]:
    summary = make_summary_table(results).drop(columns=_COLUMNS_OMITTED_IN_TERMINAL, errors="ignore")
    tables = summary, make_shrec_table(results)
    lines = [f"\n{table.to_string(index=False)}" for table in tables if not table.empty]
    legend = ": mean ± standard deviation over seeds" if summary["Seeds"].max() > 1 else ""
    lines += [f"Scores are in percent{legend}.", *describe_control_comparisons(results)]
    if not (variances := make_variance_table(results)).empty:
        lines.append(f"\nStandard deviations of test accuracy per class:\n{variances.to_string(index=False)}")
    return lines
