"""Plots of scores, as SVG."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from shapenas.report.figures.style import (
    ACCENT_COLOR,
    TEXT_COLOR,
    escape_label,
    format_percent_tick,
    get_line_style,
    render_svg,
    style_axes,
)
from shapenas.report.statistics import compute_mean_interval
from shapenas.study.results import GROUP_COLUMNS, average_by_seed, format_group_name


def draw_seeds(trials: pd.DataFrame, scores: dict[str, str]) -> str:
    """Draw each seed of `trials`, their mean and its interval, in one panel per entry of `scores`."""
    groups = list(average_by_seed(trials, scores).groupby(GROUP_COLUMNS, sort=False))
    figure = Figure(figsize=(11, 1 + 0.45 * len(groups)), layout="constrained")
    panels = figure.subplots(1, len(scores), sharey=True, squeeze=False)[0]
    for axes, (column, title) in zip(panels, scores.items(), strict=True):
        for row, (_, group) in enumerate(groups):
            offsets = np.linspace(-0.25, 0.25, len(group) + 2)[1:-1]  # Separates equal scores.
            axes.plot(group[column], row + offsets, "o", color=ACCENT_COLOR, alpha=0.75)
            axes.vlines(group[column].mean(), row - 0.3, row + 0.3, color=TEXT_COLOR)
            if interval := compute_mean_interval(group[column]):
                axes.fill_betweenx(
                    [row - 0.3, row + 0.3], *np.clip(interval, 0, 1), color=TEXT_COLOR, alpha=0.1, lw=0
                )
        axes.set_title(title, fontsize=10)
        axes.xaxis.set_major_formatter(format_percent_tick)
        axes.locator_params(axis="x", nbins=4)
        axes.grid(axis="x", alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(groups)), [escape_label(format_group_name(*group)) for group, _ in groups])
    panels[0].invert_yaxis()
    return render_svg(figure)


def draw_progress(panels: Mapping[str, Mapping[str, pd.Series]]) -> str:
    """Draw the best score so far against minutes. `panels` has the curves by title and legend label."""
    column_count = min(len(panels), 3)
    row_count = -(-len(panels) // column_count)
    figure = Figure(figsize=(1.5 + 4 * column_count, 3.4 * row_count), layout="constrained")
    for index, (title, curves) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(row_count, column_count, index)
        for label, curve in curves.items():
            style = ".-" if label == title else ".--"
            axes.plot(curve, style, drawstyle="steps-post", label=escape_label(label))
        axes.set(xlabel="Minutes of work", ylabel="Best validation score", xlim=(0, None))
        axes.set_title(escape_label(title), fontsize=10)
        axes.yaxis.set_major_formatter(format_percent_tick)
        axes.legend(frameon=False, fontsize=9)
        style_axes(axes)
    return render_svg(figure)


def draw_precision_recall(curves: Mapping[str, pd.DataFrame]) -> str:
    """Draw the precision-recall `curves`, which are keyed by their legend labels."""
    figure = Figure(figsize=(9, max(4, 0.22 * len(curves))), layout="constrained")
    axes = figure.subplots()
    for index, (name, curve) in enumerate(curves.items()):
        axes.plot(curve["recall"], curve["precision"], get_line_style(index), label=escape_label(name))
    axes.set(xlabel="Recall", ylabel="Precision", xlim=(0, 1), ylim=(0, 1.02))
    style_axes(axes)
    figure.legend(loc="outside right upper", frameon=False, fontsize=9)
    return render_svg(figure)


def draw_pareto(trials: pd.DataFrame) -> str:
    """Draw the accuracy of `trials` against cost. The validation Pareto front is circled in both rows."""
    costs = {
        "Parameters": trials["parameters"].astype(float),
        "MMACs per shape": trials["shape_macs"].astype(float) / 1e6,
        "Latency per shape, ms": 1000 * trials["latency_seconds"].astype(float),
    }
    costs = {name: values for name, values in costs.items() if values.notna().any()}
    figure = Figure(figsize=(11, 6), layout="constrained")
    panels = figure.subplots(2, len(costs), sharex="col", sharey="row", squeeze=False)
    for (upper, lower), (name, cost) in zip(panels.T, costs.items(), strict=True):
        front = find_pareto_front(cost[trials["control_of"].isna()], trials["val_accuracy"])
        upper.step(cost[front], trials["val_accuracy"][front], where="post", color=TEXT_COLOR, lw=1)
        for axes, score in ((upper, "val_accuracy"), (lower, "test_accuracy")):
            for method, rows in trials.groupby("method"):
                marker = "x" if rows["control_of"].notna().any() else "o"
                axes.plot(
                    cost[rows.index],
                    rows[score],
                    marker,
                    alpha=0.75,
                    markersize=5,
                    label=escape_label(method),
                )
            axes.plot(
                cost[front],
                trials[score][front],
                "o",
                ms=11,
                mfc="none",
                color=TEXT_COLOR,
                label="best for its cost",
            )
            axes.yaxis.set_major_formatter(format_percent_tick)
            style_axes(axes)
        lower.set(xlabel=name, xscale="log" if cost.max() > 10 * cost.min() else "linear")
        lower.xaxis.set_major_formatter(EngFormatter(sep="") if name == "Parameters" else "{x:g}")
    panels[0, 0].set_ylabel("Validation accuracy")
    panels[1, 0].set_ylabel("Test accuracy")
    figure.legend(
        *panels[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False
    )
    return render_svg(figure)


def find_pareto_front(cost: pd.Series, score: pd.Series) -> pd.Index:
    """Return the index of the rows whose `score` exceeds that of every row of lower `cost`, by cost."""
    table = pd.DataFrame({"cost": cost, "score": score}).dropna()
    ordered = table.sort_values(["cost", "score"], ascending=[True, False])["score"]
    return ordered.index[ordered > ordered.cummax().shift(fill_value=-np.inf)]
