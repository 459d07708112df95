"""Typed trial results in Optuna and in `trials.jsonl`."""

import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace

import pytest

from shapenas.study.optuna_store import OptunaTrialStore
from shapenas.study.trial_results import (
    CandidateResult,
    TrialIdentity,
    TrialResult,
    list_missing_trials,
    read_trial_results,
)
from tests.support.commands import STORED_DIRECTORY


def make_result(name, method="beam", **identity):
    return TrialResult(
        identity=TrialIdentity(name=name, method=method, seed=0, channels=4, **identity),
        status="complete",
        parameters={"beam.width": 2},
        metrics={"val_accuracy": 0.5},
        candidates=(CandidateResult(name="root", parent=None, metrics={"val_accuracy": 0.25}),),
        implementation={"backend": "torch"},
    )


def record_trial(store, study_directory, result):
    trial_directory = study_directory / "trials" / result.name
    trial_directory.mkdir(parents=True, exist_ok=True)
    for filename in ("architecture.json", "weights.pt"):
        (trial_directory / filename).touch()
    store.start_trial(result.identity)
    store.finish_trial(result, [result.metrics["val_accuracy"]])


@pytest.fixture
def store(tmp_path):
    with closing(OptunaTrialStore(tmp_path)) as store:
        store.open_for_writing([])
        yield store


def test_result_round_trips_through_optuna_and_copy(store, tmp_path):
    result = make_result("first", variant="wide", repeat=1, search_id="beam-seed0-c4")
    record_trial(store, tmp_path, result)
    assert store.read_trial_results() == {"first": result}
    assert read_trial_results(tmp_path) == {"first": result}

    (tmp_path / "trials.jsonl").unlink()
    assert read_trial_results(tmp_path) == {"first": result}


def test_store_ignores_attempt_interrupted_while_recording(store, tmp_path):
    record_trial(store, tmp_path, make_result("finished"))
    interrupted = replace(make_result("interrupted"), status="pruned")
    store.grid_study.ask().set_user_attr("result", interrupted.to_json())
    store.fail_unfinished_trials()
    assert store.read_trial_results().keys() == {"finished"}


def test_best_optuna_trial_is_never_control(store, tmp_path):
    record_trial(store, tmp_path, make_result("searched"))
    control = make_result("control", method="root", control_of="beam")
    record_trial(store, tmp_path, replace(control, metrics={"val_accuracy": 0.9}))
    assert store.grid_study.best_trial.user_attrs["trial"] == "searched"


@pytest.mark.parametrize("deleted_filename", ["architecture.json", "weights.pt"])
def test_trial_with_deleted_network_reads_as_not_run(deleted_filename, store, tmp_path):
    for name in ("kept", "deleted"):
        record_trial(store, tmp_path, make_result(name))
    (tmp_path / "trials/deleted" / deleted_filename).unlink()
    assert store.read_trial_results().keys() == {"kept"}
    assert read_trial_results(tmp_path).keys() == {"kept"}
    assert list_missing_trials(tmp_path) == ["deleted"]

    record_trial(store, tmp_path, make_result("deleted"))
    assert read_trial_results(tmp_path).keys() == {"kept", "deleted"}


def test_new_method_and_variant_leave_stored_optuna_rows_unchanged(tmp_path):
    study_directory = shutil.copytree(STORED_DIRECTORY / "format-3", tmp_path / "study")

    def read_parameter_rows():
        with closing(sqlite3.connect(study_directory / "optuna.db")) as database:
            return database.execute("SELECT * FROM trial_params ORDER BY param_id").fetchall()

    stored_rows = read_parameter_rows()
    with closing(OptunaTrialStore(study_directory)) as store:
        store.open_for_writing(store.read_trial_results().values())
        record_trial(store, study_directory, make_result("added", method="users_method", variant="new"))
        user_attributes = store.grid_study.trials[-1].user_attrs
    assert read_parameter_rows()[: len(stored_rows)] == stored_rows
    assert (user_attributes["method"], user_attributes["variant"]) == ("users_method", "new")
    assert len(read_trial_results(study_directory)) == 3


def test_reopening_fails_abandoned_attempt_and_drops_truncated_line(tmp_path):
    study_directory = tmp_path / "50% größe?#1"
    with closing(OptunaTrialStore(study_directory)) as store:
        store.open_for_writing([])
        record_trial(store, study_directory, make_result("finished"))
        store.start_trial(make_result("abandoned").identity)
    with (study_directory / "trials.jsonl").open("a") as lines:
        lines.write('{"identity": {"na')
    assert read_trial_results(study_directory).keys() == {"finished"}

    with closing(OptunaTrialStore(study_directory)) as store:
        store.open_for_writing(store.read_trial_results().values())
        record_trial(store, study_directory, make_result("abandoned"))
        assert [trial.state.name for trial in store.grid_study.trials] == ["COMPLETE", "FAIL", "COMPLETE"]
    assert read_trial_results(study_directory).keys() == {"finished", "abandoned"}
    assert (study_directory / "optuna.db").is_file()
