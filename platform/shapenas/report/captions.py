"""Captions for the table files, which are read without the HTML page."""

from shapenas.report.comparisons import select_best_group
from shapenas.report.warnings import list_warnings
from shapenas.study.results import Results, format_group_name

PAIRING_NOTE = (
    "in points, paired by seed. Low and High bound 95% intervals, widened over the rows (Bonferroni). "
    "Seeds needed is the size of a new study with 80% power for a difference of the observed size."
)
_COST_NOTE = "MACs and latency are for one whole shape."
_CAPTIONS = {
    "summary": f"Percent, as the mean over seeds and their sample standard deviation. {_COST_NOTE}",
    "intervals": "Percent. Low and High bound Student's 95% interval of the mean over seeds.",
    "seeds": f"Percent. {_COST_NOTE}",
    "shrec": "SHREC's retrieval scores in percent, as the mean over seeds and their standard deviation.",
    "controls": f"Test accuracy per class minus that of the method's control, {PAIRING_NOTE}",
    "variation": "Standard deviations of test accuracy per class, in points, by analysis of variance.",
    "agreement": "Percent of edges, or of selected networks, that two seeds share, and the same by chance.",
    "cells": "Each operation's share of the edges, and the share in which two seeds differ, in percent.",
    "winners": "The network that each seed's search selected.",
    "ranking": "Kendall's τ between the ranking that a search sees and the ranking after retraining.",
    "classes": "The chosen trial's test accuracy, in percent.",
    "points": "The best points of the ranges on validation.",
    "importance": "Each range's importance by PED-ANOVA, in percent.",
}


def make_caption(table_kind: str, results: Results) -> str:
    """Return the caption of a table of `table_kind`, with the data set and the warnings of `results`."""
    if table_kind == "comparisons":
        best_group = format_group_name(*select_best_group(results))
        text = f"Test accuracy per class minus that of {best_group}, {PAIRING_NOTE}"
    else:
        text = _CAPTIONS[table_kind]
    manifest = results.manifest
    data = (
        f"{manifest.data_name}, {manifest.counts['test']} test shapes, preset {manifest.settings['preset']}."
    )
    return " ".join([text, data, *list_warnings(results)])
