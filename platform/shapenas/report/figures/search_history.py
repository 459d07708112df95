"""Draws one trial's search: the curves of α and the loss weights, or the tree of candidates."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from shapenas.config.nested_dicts import unflatten_dict
from shapenas.config.study_config import resolve_config
from shapenas.report.figures.search_tree import draw_search_tree
from shapenas.report.figures.style import (
    MUTED_COLOR,
    escape_label,
    get_line_style,
    render_svg,
    style_axes,
)
from shapenas.study.manifest import Manifest
from shapenas.study.trial_results import TrialResult
from shapenas_trainables.methods.registry import METHODS
from shapenas_trainables.trial.history import StepRecord

_MAX_NODE_COUNT = 400
_MAX_PANEL_COUNT = 5
_LOSS_WEIGHT_PREFIX = "loss_weight_"


def draw_search_history(
    manifest: Manifest, trial_result: TrialResult, step_records: Sequence[StepRecord]
) -> str | None:
    """Return an SVG of the search of `trial_result`, or None if there is nothing to draw.

    A search with candidates is drawn as their tree, and any other as the curves in `step_records`.
    `manifest` supplies the settings with which a search is replayed to find its backtracks.
    """
    if len(candidates := trial_result.candidates) > _MAX_NODE_COUNT:
        return None
    if candidates:
        backtracks = _compute_backtracks(manifest, trial_result)
        return draw_search_tree(candidates, backtracks, trial_result.selected_candidate)
    curves = pd.DataFrame([record["metrics"] for record in step_records if record["stage"] == "search"])
    panels = _group_curves(curves)
    return _draw_curves(panels) if panels and not trial_result.identity.control_of else None


def _compute_backtracks(manifest: Manifest, trial_result: TrialResult) -> list[tuple[str, str]]:
    method = METHODS.get(trial_result.identity.base_method)  # A report does not import a study's plugins.
    if method is None or method.compute_backtracks is None or len(trial_result.candidates) == 1:
        return []
    table = unflatten_dict(manifest.get_trial_settings(trial_result))[method.name]
    settings = resolve_config({method.name: table}).get_method_settings(method.name)
    return method.compute_backtracks(settings, trial_result.to_candidate_rows())


def _group_curves(curves: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Return a panel for each metric path, as in `path/name`, or else one for the validation accuracy."""
    panels: dict[str, dict[str, pd.Series]] = defaultdict(dict)
    for name, curve in curves.items():
        path, _, label = name.rpartition("/")
        if path:
            panels[path][label] = curve
    for name, curve in curves.items():
        if name.startswith(_LOSS_WEIGHT_PREFIX):
            panels["Loss weights"][name.removeprefix(_LOSS_WEIGHT_PREFIX)] = curve
    if not panels and "val_accuracy" in curves:
        panels["Validation accuracy"]["val_accuracy"] = curves["val_accuracy"]
    return {title: pd.DataFrame(panel) for title, panel in list(panels.items())[:_MAX_PANEL_COUNT]}


def _draw_curves(panels: Mapping[str, pd.DataFrame]) -> str:
    figure = Figure(figsize=(min(12.5, 2.5 + 3 * len(panels)), 3.2), layout="constrained")
    all_axes = figure.subplots(1, len(panels), squeeze=False)[0]
    for axes, (title, curves) in zip(all_axes, panels.items(), strict=True):
        for index, (label, curve) in enumerate(curves.items()):
            axes.plot(curve.index + 1, curve, get_line_style(index), marker=".", label=escape_label(label))
        if np.allclose(curves.sum(axis=1), 1, atol=1e-3):
            axes.axhline(1 / curves.shape[1], color=MUTED_COLOR, ls=":", zorder=0)
        axes.set_title(escape_label(title), fontsize=10)
        axes.set_xlabel("Search step")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
        style_axes(axes)
    labels = [list(curves) for curves in panels.values()]
    for axes, (current, following) in zip(all_axes, pairwise([*labels, []]), strict=True):
        if current != following:  # Consecutive panels with the same labels share one legend.
            axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=8)
    return render_svg(figure)
