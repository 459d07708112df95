"""Plots of one trial's predictions on the test split, as SVG."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from shapenas.report.figures.style import (
    TEXT_COLOR,
    escape_label,
    format_percent_tick,
    render_svg,
    style_axes,
)
from shapenas_trainables.evaluation.predictions import TestPredictions

_MAX_DRAWN_CLASSES = 55
_MAX_LABEL_LENGTH = 28


def draw_confusion(predictions: TestPredictions, classes: Sequence[str]) -> str:
    """Return the confusion matrix as SVG. With many `classes`, only those with the most errors are drawn."""
    is_wrong = predictions.labels != predictions.predicted
    error_counts = np.bincount(
        np.r_[predictions.labels[is_wrong], predictions.predicted[is_wrong]], minlength=len(classes)
    )
    class_indices = np.sort(np.argsort(-error_counts, kind="stable")[:_MAX_DRAWN_CLASSES])
    counts = (
        pd.crosstab(predictions.labels, predictions.predicted)
        .reindex(index=class_indices, columns=class_indices, fill_value=0)
        .to_numpy()
    )
    fractions = counts / np.bincount(predictions.labels, minlength=len(classes))[class_indices, None].clip(
        min=1
    )
    figure = Figure(figsize=(size := 2.6 + 0.26 * max(12, len(class_indices)), size), layout="constrained")
    axes = figure.subplots()
    axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1, interpolation="none")
    for row, column in np.argwhere(counts):
        color = "white" if fractions[row, column] > 0.5 else "black"
        axes.text(column, row, counts[row, column], ha="center", va="center", fontsize=8, color=color)
    names = [escape_label(classes[index][:_MAX_LABEL_LENGTH]) for index in class_indices]
    axes.set_xticks(
        range(len(class_indices)), names, rotation=45, ha="right", rotation_mode="anchor", fontsize=9
    )
    axes.set_yticks(range(len(class_indices)), names, fontsize=9)
    axes.set(xlabel="Predicted", ylabel="True")
    return render_svg(figure)


def compute_coverage_curve(uncertainty: ArrayLike, is_correct: ArrayLike) -> pd.DataFrame:
    """Return the coverage and accuracy of the accepted shapes, indexed by the threshold on `uncertainty`.

    A shape is accepted if its uncertainty is at most the threshold. `is_correct` is True for each shape
    that is classified correctly.
    """
    counts = (
        pd.Series(is_correct, dtype=float).groupby(np.asarray(uncertainty)).agg(["sum", "count"]).cumsum()
    )
    return pd.DataFrame(
        {"coverage": counts["count"] / counts["count"].max(), "accuracy": counts["sum"] / counts["count"]}
    )


def draw_coverage(predictions: TestPredictions, robustness: Mapping[str, Any]) -> str:
    """Draw accuracy against coverage.

    Args:
        predictions: The trial's predictions, whose confidence gives one curve.
        robustness: Its stored robustness evaluation, or {}. Its novelty scores give a second curve.
    """
    figure = Figure(figsize=(8, 3.8), layout="constrained")
    axes = figure.subplots()
    curve = compute_coverage_curve(-predictions.confidence, predictions.labels == predictions.predicted)
    axes.plot(curve["coverage"], curve["accuracy"], label="reject by low confidence")
    if robustness.get("novelty"):
        curve = compute_coverage_curve(robustness["novelty"], robustness["is_correct"])
        axes.plot(curve["coverage"], curve["accuracy"], label="reject by distance to training shapes")
        point = curve[curve.index <= 1].tail(1)  # Novelty is the distance divided by the threshold.
        axes.plot(point["coverage"], point["accuracy"], "o", color=TEXT_COLOR, label="the model's threshold")
    axes.set(xlabel="Coverage: test shapes that get a label", ylabel="Accuracy on those", xlim=(0, 1.02))
    axes.set_ylim(min(axes.get_ylim()[0], 0.95), None)
    axes.set_ylim(None, 1 + 0.04 * (1 - axes.get_ylim()[0]))
    axes.xaxis.set_major_formatter(format_percent_tick)
    axes.yaxis.set_major_formatter(format_percent_tick)
    axes.legend(loc="lower left", frameon=False, fontsize=9)
    style_axes(axes)
    return render_svg(figure)
