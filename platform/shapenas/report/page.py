"""Writes a study's result files and its self-contained HTML report."""

from pathlib import Path
from typing import Any

import pandas as pd

from shapenas.data.split_config import SplitConfig
from shapenas.report import (
    agreement,
    comparisons,
    error_analysis,
    importance,
    search_quality,
    summary,
    tables,
)
from shapenas.report.captions import make_caption
from shapenas.report.figures.architectures import draw_architecture
from shapenas.report.figures.grids import draw_grids
from shapenas.report.figures.predictions import draw_confusion, draw_coverage
from shapenas.report.figures.scores import draw_pareto, draw_precision_recall, draw_progress, draw_seeds
from shapenas.report.figures.search_history import draw_search_history
from shapenas.report.formats import format_csv, serialize_table
from shapenas.report.templates import get_template
from shapenas.report.warnings import list_warnings
from shapenas.study.directory import (
    CANDIDATES_FILENAME,
    REPORT_DIRECTORY_NAME,
    REPORT_FILENAME,
    RESULTS_FILENAME,
)
from shapenas.study.results import (
    GROUP_COLUMNS,
    SCORE_LABELS,
    Results,
    format_group_name,
    read_robustness,
    select_best_trial,
)
from shapenas.study.samples import load_samples
from shapenas_trainables.evaluation.predictions import TestPredictions
from shapenas_trainables.storage.files import (
    PRECISION_RECALL_FILENAME,
    get_trial_directory,
    write_bytes,
    write_text,
)


def write_report(study_directory: Path) -> Results:
    """Write the CSV files, tables, figures and report.html into `study_directory`; return the results."""
    results = Results.load(study_directory)
    write_text(results.folder / RESULTS_FILENAME, format_csv(results.trials))
    write_text(results.folder / CANDIDATES_FILENAME, format_csv(results.candidates))
    page, output_directory = _Page(results), results.folder / REPORT_DIRECTORY_NAME
    for name, files in page.files.items():
        for suffix, content in files.items():
            write_bytes(output_directory / f"{name}.{suffix}", content)
    for name, figure in page.figures.items():
        write_text(output_directory / f"{name}.svg", figure)
    write_text(results.folder / REPORT_FILENAME, page.render())
    return results


class _Page:
    """The tables, figures and texts of one report. Tables and figures are keyed by their file names."""

    def __init__(self, results: Results) -> None:
        self.results, self.chosen = results, results.chosen
        self.tables: dict[str, pd.DataFrame] = {}
        self.files: dict[str, dict[str, bytes]] = {}
        self.figures: dict[str, str] = {}
        self.texts: dict[str, Any] = {}
        if self.chosen is not None:
            self.texts["chosen_trial"] = summary.describe_chosen_trial(results, self.chosen)
            self.texts["best_group"] = summary.describe_best_group(results, self.chosen)
            self._add_scores()
            self._add_comparisons()
            self._add_agreement()
            self._add_searches()
            self._add_ranges()
            self._add_error_analysis(self.chosen["trial"])

    def render(self) -> str:
        """Return the page as HTML."""
        results = self.results
        return get_template("report.html.jinja").render(
            results=results,
            manifest=results.manifest,
            chosen=self.chosen,
            tables=self.tables,
            files=self.files,
            figures=self.figures,
            texts=self.texts,
            warnings=list_warnings(results),
            protocols=results.compared_trials["protocol"].dropna().unique(),
            hardware=results.trials.reindex(columns=["hardware"])["hardware"].value_counts().to_dict(),
            min_point_count=importance.MIN_POINT_COUNT,
            min_ranked_count=search_quality.MIN_RANKED_COUNT,
        )

    def _add_table(self, kind: str, table: pd.DataFrame, method: str | None = None) -> None:
        if not table.empty:
            name = f"{kind}-{method}" if method else kind
            self.tables[name] = table
            self.files[name] = serialize_table(table, make_caption(kind, self.results))

    def _add_scores(self) -> None:
        results = self.results
        self._add_table("summary", tables.make_summary_table(results))
        self._add_table("intervals", tables.make_interval_table(results))
        self._add_table("seeds", tables.make_seed_table(results))
        self._add_table("shrec", tables.make_shrec_table(results))
        titles = {score: SCORE_LABELS[score] for score in tables.TEST_SCORES}
        self.figures["seeds"] = draw_seeds(results.compared_trials, titles)
        self.figures["pareto"] = draw_pareto(results.complete)
        grids = {f"grid-{number}": figure for number, figure in enumerate(draw_grids(results), 1)}
        self.figures |= grids
        self.texts["grids"] = list(grids)
        if curves := _load_mean_curves(results):
            self.figures["precision-recall"] = draw_precision_recall(curves)

    def _add_comparisons(self) -> None:
        results = self.results
        self._add_table("controls", comparisons.make_control_table(results))
        self._add_table("comparisons", comparisons.make_comparison_table(results))
        self._add_table("variation", comparisons.make_variance_table(results))
        self.texts["verdicts"] = comparisons.describe_control_comparisons(results)
        self.texts["leader"] = format_group_name(*comparisons.select_best_group(results))

    def _add_agreement(self) -> None:
        searches = agreement.collect_searched_cells(self.results)
        agreements = agreement.measure_agreements(self.results, searches)
        self._add_table("agreement", agreement.make_agreement_table(agreements))
        self._add_table("cells", agreement.make_cell_table(searches))
        self._add_table("winners", agreement.make_winner_table(self.results))
        self.texts["agreements"] = agreement.describe_agreements(agreements)
        self.texts["skips"] = agreement.describe_skip_collapse(searches)

    def _add_searches(self) -> None:
        results = self.results
        self._add_table("ranking", search_quality.make_ranking_table(results))
        if panels := search_quality.compute_progress_curves(results):
            self.figures["progress"] = draw_progress(panels)
        self.texts["best"] = {}
        for method, trials in results.non_control_trials.groupby("method"):
            self.texts["best"][method] = trial = select_best_trial(trials)["trial"]
            self.figures[f"architecture-{method}"] = draw_architecture(results.load_architecture(trial))
            step_records = search_quality.load_step_records(results.folder, trial)
            if figure := draw_search_history(
                results.manifest, results.find_search_result(trial), step_records
            ):
                self.figures[f"search-{method}"] = figure

    def _add_ranges(self) -> None:
        self.texts["points"] = {}
        for method, points in self.results.sampled_trials.groupby("method"):
            self.texts["points"][method] = points["status"].value_counts().to_dict()
            self._add_table("points", importance.make_point_table(self.results, method), method)
            self._add_table("importance", importance.make_importance_table(self.results, method), method)

    def _add_error_analysis(self, trial: str) -> None:
        results, classes = self.results, self.results.manifest.classes
        if (predictions := TestPredictions.load(get_trial_directory(results.folder, trial))) is None:
            return
        self._add_table("classes", error_analysis.make_class_table(predictions, classes))
        self.figures["confusion"] = draw_confusion(predictions, classes)
        self.figures["coverage"] = draw_coverage(predictions, read_robustness(results.folder, trial))
        split_config = SplitConfig.from_settings(results.get_trial_settings(trial))
        if samples := load_samples(results.folder, split_config):
            self.texts["mistakes"] = error_analysis.list_confident_errors(predictions, samples, classes)
            self.texts["neighbours"] = error_analysis.list_neighbors(predictions, samples, classes)


def _load_mean_curves(results: Results) -> dict[str, pd.DataFrame]:
    curves = {}
    for group, trials in results.compared_trials.groupby(GROUP_COLUMNS, sort=False)["trial"]:
        paths = [get_trial_directory(results.folder, name) / PRECISION_RECALL_FILENAME for name in trials]
        if all(path.exists() for path in paths):
            points = pd.concat(map(pd.read_csv, paths))
            curves[format_group_name(*group)] = points.groupby("recall", as_index=False).mean()
    return curves
