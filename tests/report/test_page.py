"""The files that `write_report` writes, for stored and simulated studies."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest

import shapenas
from shapenas.cli.main import main
from shapenas.report.figures.predictions import compute_coverage_curve
from shapenas.report.figures.scores import find_pareto_front
from shapenas.report.figures.search_history import draw_search_history
from shapenas.report.summary import format_results
from shapenas.report.warnings import list_warnings
from shapenas.study.results import Results
from shapenas.study.trial_results import CandidateResult
from tests.report.test_formats import SPECIAL_NAMES
from tests.support.browser import open_chromium_page
from tests.support.commands import STORED_DIRECTORY


@pytest.fixture(scope="module")
def study_directory(tmp_path_factory):
    directory = shutil.copytree(STORED_DIRECTORY / "format-5", tmp_path_factory.mktemp("report") / "study")
    fields = json.loads((directory / "study.json").read_text())
    fields["classes"][: len(SPECIAL_NAMES)] = SPECIAL_NAMES
    (directory / "study.json").write_text(json.dumps(fields))
    return shapenas.write_report(directory).folder


def read_text(path):
    return path.read_text(encoding="utf-8")


def test_pareto_front_contains_undominated_rows(rng):
    cost, score = (pd.Series(rng.random(60)) for _ in range(2))
    expected = [index for index in cost.index if not ((cost < cost[index]) & (score > score[index])).any()]
    assert sorted(find_pareto_front(cost, score)) == expected


def test_coverage_curve_accepts_equal_uncertainties_together():
    curve = compute_coverage_curve([0.9, 0.1, 0.5, 0.5], [False, True, True, False])
    assert curve["coverage"].tolist() == [0.25, 0.75, 1]
    assert curve["accuracy"].tolist() == pytest.approx([1, 2 / 3, 0.5])


def test_warnings_accompany_scores_in_every_output(study_directory, capsys):
    assert main(["report", str(study_directory)]) == 0
    paths = (study_directory / name for name in ("report.html", "report/summary.tex", "report/summary.md"))
    for text in (capsys.readouterr().out, *map(read_text, paths)):
        assert "The smoke preset only checks" in text and "only 10 validation shapes" in text
        assert "guessing" not in text and "have not ended" not in text and "also in training" not in text
    results = Results.load(study_directory)
    results.trials["test_accuracy"] = 0.15
    results.manifest.trials.append("beam-seed1-c4")
    warnings = " ".join(list_warnings(replace(results)))
    assert "than guessing among 10 classes" in warnings and "1 of the 3 trials have not ended" in warnings


def test_report_writes_tables_and_figures(study_directory):
    names = {path.name for path in (study_directory / "report").iterdir()}
    tables = ("summary", "seeds", "classes")
    assert {f"{table}.{suffix}" for table in tables for suffix in ("csv", "md", "tex")} < names
    figures = (
        "seeds pareto confusion coverage precision-recall search-beam search-supernet architecture-supernet"
    )
    assert {f"{figure}.svg" for figure in figures.split()} < names
    page = read_text(study_directory / "report.html")
    assert "too few seeds" in page and "<b>" not in page and "shapenas run DATA" in page


def test_summary_compares_macs_of_whole_shapes(study_directory):
    results = Results.load(study_directory)
    macs = results.trials.set_index("method")["macs"] / 1e6
    summary = pd.read_csv(study_directory / "report/summary.csv", index_col="Method")
    rotations = results.manifest.settings["voxels.rotations"]

    assert rotations > 1
    assert summary["MMACs"].to_dict() == pytest.approx(
        {"beam": rotations * macs["beam"], "supernet": macs["supernet"]}
    )


def test_report_shows_leaks_rotations_and_missing_trials(study):
    unleaked = {"test_unleaked_accuracy": 0.812, "test_unleaked_class_accuracy": 0.803}
    name = study.add_trial("my-method", 0, 0.93, template="beam", metrics=unleaked)
    deleted_name = study.add_trial("beam", 1, 0.99, metrics=unleaked)
    rotated = {"test_rotated_accuracy": 0.774, "test_unrotated_accuracy": 0.9, "test_rotated_shape_count": 20}
    directory = study.save(leaks=["a.stl", "b.stl"])
    robustness = {
        "metrics": rotated,
        "novelty": [0.5, 2],
        "is_correct": [True, False],
    }
    (directory / "trials" / name / "robustness.json").write_text(json.dumps(robustness))
    shutil.rmtree(directory / "trials" / deleted_name)

    results = shapenas.write_report(directory)

    assert results.trials["trial"].tolist() == [name]
    assert pd.read_csv(directory / "results.csv")["test_rotated_accuracy"].tolist() == [0.774]
    assert pd.read_csv(directory / "report/summary.csv")["Test per class, no leaks"].tolist() == [80.3]
    assert "the model's threshold" in read_text(directory / "report/coverage.svg")
    for text in read_text(directory / "report.html"), format_results(results):
        assert "it scores 81.2%, and 80.3% per class" in text
        assert "77.4% on 20 randomly rotated test shapes, and 90.0%" in text
        assert f"files are missing: {deleted_name}" in text and "have not ended" not in text
    for path in (directory / "report").glob("*.tex"):
        assert '2 held-out shapes are also in training (leaks = "keep")' in read_text(path)


def test_report_is_written_without_complete_trials(study):
    study.add_trial("beam", 0, 0.9, status="failed", error="<i>NaN</i> loss")
    page = read_text(shapenas.write_report(study.save()).folder / "report.html")
    assert "No trial is complete" in page and "&lt;i&gt;NaN" in page


def test_search_history_draws_searches_of_unregistered_methods(study):
    name = study.add_trial("my-method", 0, 0.9, template="supernet")
    result = study.results[name]
    records = [{"stage": "search", "metrics": {"val_accuracy": score}} for score in (0.5, 0.7)]
    candidates = tuple(
        CandidateResult(name=f"$net{i}", parent=None, metrics={"parameters": 9e3}) for i in range(2)
    )

    assert "Validation accuracy" in draw_search_history(study.manifest, result, records)
    assert "$net1, 9k" in draw_search_history(study.manifest, replace(result, candidates=candidates), [])
    assert draw_search_history(study.manifest, result, []) is None


@pytest.mark.slow
def test_report_renders_offline_in_browser(study_directory, tmp_path):
    page_path = Path(shutil.copy(study_directory / "report.html", tmp_path))
    with open_chromium_page() as (page, requests):
        page.goto(page_path.as_uri())
        widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
        assert len(widths) > 50 and all(widths)
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        assert (
            page.locator("#classes td:first-child").all_inner_texts()[: len(SPECIAL_NAMES)] == SPECIAL_NAMES
        )
        assert [url for url in requests if not url.startswith("data:")] == [page_path.as_uri()]
