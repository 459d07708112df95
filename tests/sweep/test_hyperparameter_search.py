"""Ranges on real Optuna: with simulated scores, and with real trials."""

import math
import tomllib
from functools import partial

import optuna
import pandas as pd
import pytest

import shapenas
from shapenas.config.plan import load_plan
from shapenas.study.backends import make_sqlite_url
from shapenas.study.datasets import StudyDatasets
from shapenas.study.optuna_store import OptunaTrialStore
from shapenas.study.trial_results import TrialResult
from shapenas.sweep.hyperparameter_search import HyperparameterSearch
from shapenas.sweep.trial_specs import make_trial_identity, make_variant_specs
from tests.support.commands import read_mlflow_runs
from tests.support.tiny_settings import STUDY

TINY = tomllib.loads(STUDY)
RATE = {"beam.retrain.learning_rate": {"low": 1e-5, "high": 1, "log": True}}


@pytest.fixture
def open_search(parts, tmp_path):
    def open_for_ranges(ranges=RATE, methods="beam", **tuning):
        plan = load_plan(
            None, TINY | {"methods": methods, "seeds": [3, 4], "ranges": ranges, "tuning": tuning}
        )
        store = OptunaTrialStore(tmp_path)
        store.open_for_writing([])
        return HyperparameterSearch(
            plan, store, partial(make_variant_specs, datasets=StudyDatasets(plan, parts))
        ), store

    return open_for_ranges


def suggest_all(search):
    return iter(lambda: search.suggest_trial(()), None)


def simulate_trial(search, spec):
    """The best learning rate is 0.001."""
    score = 1 / (1 + math.log10(spec.settings.retrain.learning_rate / 1e-3) ** 2)
    is_pruned = any(
        search.get_pruning_reason(spec, progress, {"val_accuracy": progress * score})
        for progress in (0.3, 0.5)
    )
    result = TrialResult(
        identity=make_trial_identity(spec),
        status="pruned" if is_pruned else "complete",
        metrics={"val_accuracy": score, "parameters": spec.settings.hidden},
    )
    search.finish_trial(result)
    return result


def test_search_converges_prunes_and_reruns_best_trial(open_search):
    search, store = open_search(trials=40)
    results = [simulate_trial(search, spec) for spec in suggest_all(search)]

    scores = [result.metrics["val_accuracy"] for result in results]
    assert len(results) == 40 and sum(scores[-20:]) / 20 > sum(scores[:10]) / 10 + 0.2
    study = optuna.load_study(study_name="shapenas/beam", storage=store.storage)
    states = [trial.state.name for trial in study.trials]
    assert states == [result.status.upper() for result in results] and 10 < states.count("PRUNED") < 38
    best_name = results[scores.index(max(scores))].name
    assert [spec.name for spec in search.get_best_trial_reruns()] == [
        best_name,
        best_name.replace("seed3", "seed4"),
    ]


def test_resumed_search_repeats_interrupted_trial_before_sampling(open_search):
    search, _ = open_search(trials=4)
    finished, interrupted = search.suggest_trial(()), search.suggest_trial(())
    simulate_trial(search, finished)

    repeated, *new = suggest_all(open_search(trials=4)[0])
    assert (repeated.name, repeated.settings) == (interrupted.name, interrupted.settings)
    assert len({spec.settings for spec in (finished, repeated, *new)}) == 4


def test_multiple_objectives_disable_pruning_and_time_limit_spans_runs(open_search):
    ranges = RATE | {"beam.hidden": {"low": 4, "high": 64}}
    search, store = open_search(ranges, minutes=10, objectives=["val_accuracy", "parameters"])
    assert {simulate_trial(search, search.suggest_trial(())).status for _ in range(12)} == {"complete"}
    study = optuna.load_study(study_name="shapenas/beam", storage=store.storage)
    assert [direction.name for direction in study.directions] == [
        "MAXIMIZE",
        "MINIMIZE",
    ] and study.best_trials

    search.suggest_trial(())
    store.grid_study.set_user_attr("tuning_seconds", 601)
    expired, _ = open_search(ranges, minutes=10, objectives=["val_accuracy", "parameters"])
    assert "time limit" in expired.get_pruning_reason(expired.suggest_trial(()), 0, None)
    assert expired.suggest_trial(()) is None


def test_invalid_sample_is_pruned_and_lists_are_valid_choices(open_search):
    ranges = {"supernet.search_channels": [8, 9], "supernet.loss_weights": [[1, 0, 0], "learned"]}
    search, store = open_search(ranges, "supernet", trials=10)
    specs = list(suggest_all(search))

    rejected = list(store.read_trial_results().values())
    assert rejected and len(specs) + len(rejected) == 10 and "multiple" in rejected[0].error
    assert {spec.settings.loss_weights for spec in specs} == {(1, 0, 0), "learned"}


@pytest.mark.slow
def test_range_study_is_recorded_in_every_store(parts, tmp_path):
    settings = TINY | {"methods": "beam", "seeds": [0, 1], "channels": 4, "cpus_per_trial": 0.9}
    settings |= {"ranges": RATE | {"voxels.rotations": [1, 2]}, "tuning": {"trials": 8}}
    del settings["voxels"]  # it would override its range
    settings["beam"] = TINY["beam"] | {"retrain": {"min_steps": 100, "max_steps": 100, "batch_size": 8}}
    results = shapenas.run(parts, out=tmp_path, storage=tmp_path / "shared", **settings)
    points, pruned = results.sampled_trials, results.trials.query("status == 'pruned'")
    assert (
        sorted(points.point) == list(range(8)) and 0 < len(pruned) < 8 and pruned.test_accuracy.isna().all()
    )
    study = optuna.load_study(study_name="shapenas/beam", storage=make_sqlite_url(tmp_path / "optuna.db"))
    assert [trial.state.name.lower() for trial in study.trials] == points.sort_values("point").status.tolist()
    assert results.summary.seeds.tolist() == [2] and results.summary.variant[0] == results.chosen.variant
    run = read_mlflow_runs(tmp_path)[0].get_run(pruned.mlflow_run_id.iloc[0])
    assert (run.info.status, run.data.tags["state"]) == ("KILLED", "pruned")
    assert (
        float(run.data.params["beam.retrain.learning_rate"]) == pruned["beam.retrain.learning_rate"].iloc[0]
    )
    shared = {path.name for path in (tmp_path / "shared").rglob("*.pt")}
    assert shared == {"weights.pt"} and not (tmp_path / "artifacts").exists()
    assert shapenas.evaluate(tmp_path, parts, reorient=False)["test_accuracy"] == results.chosen.test_accuracy
    assert shapenas.status(tmp_path).counts["pruned"] == len(pruned)
    importance = pd.read_csv(tmp_path / "report/importance-beam.csv").set_index("Setting").Importance
    assert set(importance.index) == set(settings["ranges"]) and importance.sum() == pytest.approx(
        100, abs=0.2
    )

    assert len(shapenas.run(parts, out=tmp_path, **settings).trials) == 9
    with pytest.raises(shapenas.StudyError, match=r"ranges\.beam was"):
        shapenas.run(parts, out=tmp_path, **settings | {"ranges": RATE})
