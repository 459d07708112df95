"""Plots of scores over the axes of a grid, as SVG."""

from collections import defaultdict
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from shapenas.config.nested_dicts import format_value
from shapenas.report.figures.style import (
    escape_label,
    format_percent_tick,
    get_line_style,
    render_svg,
    style_axes,
)
from shapenas.study.results import Results, format_group_name

_PANEL_TITLES = {
    "train_accuracy": "Training accuracy, last epoch",
    "test_class_accuracy": "Test accuracy per class",
    "test_map": "Test retrieval mAP",
    "search_seconds": "Search time, seconds",
}
_MAX_HORIZONTAL_LABEL_LENGTH = 24  # Of all tick labels together.
_ROTATED_LABEL_STYLE: dict[str, Any] = {
    "rotation": 40,
    "ha": "right",
    "rotation_mode": "anchor",
    "fontsize": 8,
}


def draw_grids(results: Results) -> list[str]:
    """Draw each method in `results` against its last grid axis, with a line per value of other settings."""
    return [_draw_grid(trials, axis) for (_, axis), trials in collect_grid_trials(results).items()]


def collect_grid_trials(results: Results) -> dict[tuple[str, str], pd.DataFrame]:
    """Return the trials of `results` that lie on a grid, by method and last grid axis.

    Each table has the further columns `value`, the value of the axis, and `line`, a legend label that is
    equal for trials that differ only in that value and in their seeds.
    """
    rows_by_grid = defaultdict(list)
    for row in results.non_control_trials.to_dict("records"):
        result = results.trial_results[row["trial"]]
        if result.parameters and result.identity.point is None:
            axis = list(result.parameters)[-1]
            settings = results.get_trial_settings(result.name) | dict(result.parameters)
            rows_by_grid[row["method"], axis].append(
                row | {"value": settings.pop(axis), "settings": settings}
            )
    return {grid: _add_line_labels(pd.DataFrame(rows, dtype=object)) for grid, rows in rows_by_grid.items()}


def _add_line_labels(trials: pd.DataFrame) -> pd.DataFrame:
    settings = pd.DataFrame(list(trials["settings"]), dtype=object).map(format_value)
    varying_names = settings.columns[settings.nunique() > 1]
    labels = [
        format_group_name(method, ", ".join(f"{name}={row[name]}" for name in varying_names), channels)
        for method, channels, row in zip(
            trials["method"], trials["channels"], settings.to_dict("records"), strict=True
        )
    ]
    return trials.assign(line=labels)


def _draw_grid(trials: pd.DataFrame, axis: str) -> str:
    figure = Figure(figsize=(12.5, 3.8), layout="constrained")
    ticks = trials["value"].map(format_value)
    tick_labels = list(ticks.unique())
    is_numeric = all(type(value) in (int, float) for value in trials["value"])
    lines = list(trials.groupby("line", sort=False))
    offsets = np.linspace(-0.12, 0.12, len(lines) + 2)[1:-1]  # Separates equal scores.
    tick_style = _ROTATED_LABEL_STYLE if len("".join(tick_labels)) > _MAX_HORIZONTAL_LABEL_LENGTH else {}
    panels = figure.subplots(1, len(_PANEL_TITLES))
    for axes, (column, title) in zip(panels, _PANEL_TITLES.items(), strict=True):
        for index, (label, seeds) in enumerate(lines):
            positions = ticks[seeds.index].map(tick_labels.index) + offsets[index]
            scores = seeds.reindex(columns=[column])[column].astype(float)
            (line,) = axes.plot(
                scores.groupby(positions).mean(),
                linestyle=get_line_style(index) if is_numeric else "",
                marker="_",
                markersize=14,
                label=escape_label(label),
            )
            axes.plot(positions, scores, "o", color=line.get_color(), alpha=0.5, markersize=4)
        axes.set_xticks(range(len(tick_labels)), list(map(escape_label, tick_labels)), **tick_style)
        axes.set(xlabel=escape_label(axis), xlim=(-0.5, len(tick_labels) - 0.5))
        axes.set_title(title, fontsize=10)
        if column != "search_seconds":
            axes.yaxis.set_major_formatter(format_percent_tick)
        style_axes(axes)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    return render_svg(figure)
