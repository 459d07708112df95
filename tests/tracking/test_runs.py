"""What a study's runs contain, in a real SQLite store."""

import json
import shlex
import shutil
from dataclasses import replace

import pytest

from shapenas.study.backends import BackendConfig
from shapenas.tracking.tracker import Tracker
from tests.support.commands import read_mlflow_runs, wait_until
from tests.support.simulated_studies import SimulatedStudy
from tests.tracking.helpers import log_study, read_runs_by_name

POOLING_CELL = [[["avg_pool", 0], ["avg_pool", 1]]] * 4
POOLING_CELLS = dict.fromkeys(("normal", "reduction", "fusion"), POOLING_CELL)


@pytest.fixture(scope="module")
def logged_study(tmp_path_factory):
    study = SimulatedStudy(tmp_path_factory.mktemp("logged") / "my study")
    study.add_trial("supernet", 0, 0.9, metrics={"top@5": 0.99})
    study.add_trial("supernet", 1, 0.8, fields=POOLING_CELLS)
    study.add_trial("beam", 0, 0.7)
    study.add_trial("beam", 1, 0.0, status="failed", error="![a](b) NaN")
    log_study(study.save())
    return study


def test_trial_run_has_description_source_and_best_tag(logged_study):
    best_name, *_, failed_name = logged_study.results
    runs = read_runs_by_name(logged_study.directory)
    description = runs[best_name].data.tags["mlflow.note.content"]

    assert {name: run.data.tags["best"] for name, run in runs.items() if "best" in run.data.tags} == {
        best_name: "true"
    }
    assert "**90.0%**" in description
    assert shlex.split(description.splitlines()[-1])[1:5] == [
        "export",
        str(logged_study.directory),
        "--trial",
        best_name,
    ]
    assert runs[failed_name].data.tags["mlflow.note.content"].endswith("\n\n    ![a](b) NaN")
    assert all(run.data.tags["mlflow.source.name"].startswith("shapenas") for run in runs.values())
    assert runs[best_name].data.metrics["top_5"] == 0.99


def test_filters_find_architectures_by_operation(logged_study):
    client, runs = read_mlflow_runs(logged_study.directory)
    stored_name, pooling_name, beam_name, _ = logged_study.results

    def search(query):
        return [run.info.run_name for run in client.search_runs([runs[0].info.experiment_id], query)]

    assert search("params.genotype LIKE '%sep_%'") == [stored_name]
    assert search("tags.`operation.avg_pool` = '24'") == [pooling_name]
    by_name = read_runs_by_name(logged_study.directory)
    assert by_name[pooling_name].data.params["architecture.normal"].startswith("avg_pool(0)+avg_pool(1), ")
    for name in beam_name, f"{beam_name}/root":
        assert by_name[name].data.params["genotype"].startswith("30³ voxels → ")
        assert "filters" in by_name[name].data.params["architecture.stage_01"]


def test_study_run_has_dataset_picture(logged_study):
    client, _ = read_mlflow_runs(logged_study.directory)
    run_id = read_runs_by_name(logged_study.directory)["study"].info.run_id
    assert "dataset.png" in {artifact.path for artifact in client.list_artifacts(run_id)}


def test_best_tag_moves_to_better_trial_without_duplicating_runs(study):
    first_name = study.add_trial("supernet", 0, 0.8)
    log_study(study.save())
    second_name = study.add_trial("supernet", 1, 0.9)
    robustness = {"metrics": {"test_rotated_accuracy": 0.75}}
    (study.directory / "trials" / second_name / "robustness.json").write_text(json.dumps(robustness))

    log_study(study.save())

    runs = read_runs_by_name(study.directory)
    assert len(read_mlflow_runs(study.directory)[1]) == 3
    assert "best" not in runs[first_name].data.tags
    assert runs[second_name].data.tags["best"] == "true"
    assert runs[second_name].data.metrics["test_rotated_accuracy"] == 0.75


def test_retrained_trial_gets_new_run_with_its_own_genotype(study):
    name = study.add_trial("supernet", 0, 0.8)
    log_study(study.save())
    old_run_id = read_runs_by_name(study.directory)[name].info.run_id
    shutil.rmtree(study.directory / "trials" / name)
    study.results.clear()
    study.add_trial("supernet", 0, 0.7, fields=POOLING_CELLS, metrics={"seconds": 123})

    log_study(study.save())

    client, runs = read_mlflow_runs(study.directory)
    run = read_runs_by_name(study.directory)[name]
    assert len(runs) == 2
    assert client.get_run(old_run_id).info.lifecycle_stage == "deleted"
    assert "sep_" not in run.data.params["genotype"]
    assert run.data.metrics["val_accuracy"] == 0.7


def test_retry_of_failed_trial_clears_its_error(study):
    name = study.add_trial("supernet", 0, 0.8, status="failed", error="NaN")
    log_study(study.save())
    study.results[name] = replace(study.results[name], status="complete", error=None)

    log_study(study.save())

    run = read_runs_by_name(study.directory)[name]
    assert run.info.status == "FINISHED"
    assert "error" not in run.data.tags and "NaN" not in run.data.tags["mlflow.note.content"]


def test_run_of_earlier_release_gets_genotype_and_keeps_notes_and_end_time(study):
    log_study(study.save())
    name = study.add_trial("supernet", 0, 0.8)
    client, (study_run,) = read_mlflow_runs(study.directory)
    tags = {"shapenas.key": name, "state": "complete", "mlflow.note.content": "My notes"}
    run_id = client.create_run(study_run.info.experiment_id, 1000, tags).info.run_id
    client.log_param(run_id, "pose", "formatted differently")
    client.set_terminated(run_id, "FINISHED", 2000)

    log_study(study.save())

    run = client.get_run(run_id)
    assert "genotype" in run.data.params
    assert (run.info.status, run.info.end_time) == ("FINISHED", 2000)
    assert run.data.tags["mlflow.note.content"] == "My notes"


def test_study_run_gets_system_metrics(study, monkeypatch):
    monkeypatch.setenv("MLFLOW_SYSTEM_METRICS_SAMPLING_INTERVAL", "0.01")
    with Tracker(study.save(), study.manifest, BackendConfig()) as tracker:
        tracker.flush()
        metrics = wait_until(lambda: read_runs_by_name(study.directory)["study"].data.metrics)
    assert metrics["system/system_memory_usage_megabytes"] > 0
