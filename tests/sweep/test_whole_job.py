"""The main job on real Ray, Optuna and MLflow."""

import json
import shutil
import socket
from collections import Counter
from pathlib import Path
from urllib.parse import unquote, urlparse
from wsgiref.util import setup_testing_defaults

import pandas as pd
import pytest
from filelock import FileLock

import shapenas
from shapenas.study.backends import make_sqlite_url
from shapenas.tracking.store import resolve_store_url
from shapenas_spaces import load_architecture
from shapenas_spaces.cost import measure_cost
from tests.support.commands import (
    read_mlflow_runs,
    read_optuna_trials,
    read_results,
    run_shapenas,
)
from tests.support.tiny_settings import STUDY


@pytest.fixture(scope="module")
def job(parts, tmp_path_factory):
    """Two methods, seeds and widths, on data with an awkward name and a bad file."""
    root = tmp_path_factory.mktemp("job")
    data, out, study = shutil.copytree(parts, root / "data"), root / "my runs 100%", root / "study.toml"
    (data / "nut").rename(data / "<b>M8 nut")
    (data / "gear/train/<i>broken.stl").write_text("")
    study.write_text(STUDY)
    arguments = ["run", data, "--study", study, "--channels", "4,6"]
    process = run_shapenas(*arguments, "--out", out, "--seeds", "0,1")
    return {"data": data, "out": out, "study": study, "arguments": arguments, "process": process}


def test_study_records_every_trial_in_csv_and_optuna(job):
    table = read_results(job["out"])
    expected = {
        (method, seed, width) for method in ("supernet", "beam") for seed in (0, 1) for width in (4, 6)
    }
    assert set(zip(table.method, table.seed, table.channels, strict=True)) == expected and len(table) == 8
    assert (table.status == "complete").all() and table.ray_node_id.notna().all()
    assert (table.latency_seconds > 0).all() and (table.shape_macs >= table.macs).all()
    scores = table[["val_accuracy", "test_accuracy", "test_class_accuracy", "test_map"]]
    assert ((scores >= 0) & (scores <= 1)).all(axis=None) and scores.test_accuracy.mean() > 0.2
    recorded = {
        tuple(item.params[name] for name in ("method", "seed", "channels")): item.value
        for item in read_optuna_trials(job["out"])
    }
    assert recorded == pytest.approx(table.set_index(["method", "seed", "channels"]).val_accuracy.to_dict())


def test_supernet_search_is_shared_across_widths(job):
    table = read_results(job["out"]).query("method == 'supernet'")
    assert (table.groupby("seed")[["search_id", "search_seconds"]].nunique() == 1).all(axis=None)
    assert table.groupby("seed").parameters.is_monotonic_increasing.all() and table.parameters.nunique() >= 2


def test_mlflow_nests_every_architecture_under_parent_run(job):
    client, runs = read_mlflow_runs(job["out"])
    table, candidates = read_results(job["out"]), pd.read_csv(job["out"] / "candidates.csv")
    by_id = {run.info.run_id: run for run in runs}
    assert Counter(run.data.tags["kind"] for run in runs) == {
        "study": 1,
        "trial": 8,
        "candidate": len(candidates),
    }
    assert {run.info.status for run in runs} == {"FINISHED"} and len(candidates) >= 12
    (study,) = (run for run in runs if run.data.tags["kind"] == "study")
    assert "report.html" in {item.path for item in client.list_artifacts(study.info.run_id)}

    trial_runs = table.set_index("trial").mlflow_run_id
    for rows, weights in ((table, {"weights.pt", "search.svg", "precision_recall.csv"}), (candidates, set())):
        for row in rows.itertuples():
            run = by_id[row.mlflow_run_id]
            artifacts = Path(unquote(urlparse(run.info.artifact_uri).path))
            assert artifacts.is_relative_to(job["out"])
            assert {path.name for path in artifacts.iterdir()} == {
                "architecture.json",
                "architecture.svg",
            } | weights
            cost = measure_cost(load_architecture((artifacts / "architecture.json").read_text()))
            assert (
                cost
                == (row.parameters, row.macs)
                == (run.data.metrics["parameters"], run.data.metrics["macs"])
            )
            assert run.data.metrics["val_accuracy"] == pytest.approx(row.val_accuracy)
            assert run.data.tags["mlflow.parentRunId"] == (
                study.info.run_id if weights else trial_runs[row.trial]
            )
    for run_id in trial_runs:
        assert [point.step for point in client.get_metric_history(run_id, "retrain/val_accuracy")] == [0, 1]
        assert client.get_metric_history(run_id, "search/train_loss")
        assert by_id[run_id].data.params["validation_fraction"] == "0.1"
        run = client.get_run(run_id)
        assert run.data.tags["control"] == "false" and len(run.outputs.model_outputs) == 1
        assert [item.dataset.name for item in run.inputs.dataset_inputs] == ["data"]


def test_registered_model_predicts_through_mlflow(job, tmp_path, monkeypatch):
    import mlflow

    copy, file = shutil.copytree(job["out"], tmp_path / "copy"), next(job["data"].glob("gear/test/*"))
    model = shapenas.export(copy, tmp_path / "model", register="parts")
    moved = copy.rename(tmp_path / "moved")
    monkeypatch.setenv(
        "MLFLOW_TRACKING_URI", resolve_store_url(moved, shapenas.Results.load(moved).manifest, None)
    )
    logged = mlflow.get_run(
        read_results(moved).set_index("trial").mlflow_run_id[model.metadata.trial]
    ).outputs
    for address in ("models:/parts/1", *(f"models:/{item.model_id}" for item in logged.model_outputs)):
        answer = mlflow.pyfunc.load_model(address).predict(pd.DataFrame({"content": [file.read_bytes()]}))
        assert answer.confidence[0] == pytest.approx(model.predict(file)[0].confidence, abs=1e-3)


def test_optuna_dashboard_opens_study(job):
    from optuna_dashboard import wsgi

    request = {"PATH_INFO": "/api/studies/1"}
    setup_testing_defaults(request)
    reply = wsgi(make_sqlite_url(job["out"] / "optuna.db"))(request, lambda *_: None)
    assert [item["state"] for item in json.loads(b"".join(reply))["trials"]] == ["Complete"] * 8


def test_report_and_terminal_show_scores_and_skipped_get_modification_times(job):
    page, table = (job["out"] / "report.html").read_text(encoding="utf-8"), read_results(job["out"])
    seeds = table.query("method == 'beam' and channels == 4").test_class_accuracy * 100
    mean_and_std = f"{seeds.mean():.1f} ± {seeds.std():.1f}"
    assert (
        mean_and_std in page
        and mean_and_std in job["process"].stdout
        and "shapenas ui" in job["process"].stdout
    )
    chosen = job["process"].stdout.split("Chosen on validation: ")[1].split()[0]
    assert table.set_index("trial").val_accuracy[chosen] == table.val_accuracy.max() and chosen in page
    assert "&lt;b&gt;M8 nut" in page and "&lt;i&gt;broken.stl: it is empty" in page
    assert "<b>" not in page and "http" not in page.split("base64")[0] and str(job["data"]) not in page
    assert "broken.stl: it is empty" in job["process"].stderr and "[100% in " in job["process"].stderr


def test_run_refuses_other_settings_other_data_and_second_driver(job, parts):
    def run(data=job["data"], out=job["out"], **settings):
        shapenas.run(data, out=out, study=job["study"], **settings)

    with pytest.raises(shapenas.StudyError, match=r"beam\.hidden was 16, now 8"):
        run(beam={"hidden": 8})
    with pytest.raises(shapenas.StudyError, match="has the preset smoke, not quick"):
        run(preset="quick")
    with pytest.raises(shapenas.StudyError, match="other data"):
        run(parts)
    with pytest.raises(shapenas.StudyError, match="give that as DATA"):
        run(None)
    with FileLock(job["out"] / ".lock"), pytest.raises(shapenas.StudyError, match="another shapenas"):
        run()
    (job["data"].parent / "results.csv").write_text("mine")
    with pytest.raises(shapenas.StudyError, match=r"would overwrite its results\.csv"):
        run(out=job["data"].parent)


def test_copied_study_extends_without_changing_original(job, tmp_path):
    def get_modification_times(directory):
        return {path: path.stat().st_mtime_ns for path in directory.rglob("*")}

    copy, before, original = (
        shutil.copytree(job["out"], tmp_path / "copy"),
        read_results(job["out"]),
        get_modification_times(job["out"]),
    )
    client, runs = read_mlflow_runs(copy)
    client.rename_experiment(runs[0].info.experiment_id, "tidied up")
    client.delete_experiment(runs[0].info.experiment_id)
    again = run_shapenas(*job["arguments"], "--out", copy, "--seeds", "0,1", "--json")
    assert [row["trial"] for row in json.loads(again.stdout)] == before.trial.tolist()
    assert (len(read_optuna_trials(copy)), len(read_mlflow_runs(copy)[1])) == (8, len(runs))

    run_shapenas(*job["arguments"], "--out", copy, "--seeds", "1,2", "--method", "beam")
    after = read_results(copy)
    assert len(read_optuna_trials(copy)) == len(after) == 10
    pd.testing.assert_frame_equal(after[after.seed < 2].reset_index(drop=True), before)
    assert get_modification_times(job["out"]) == original
    assert all(run.info.artifact_uri.startswith(copy.as_uri()) for run in read_mlflow_runs(copy)[1])


@pytest.mark.slow
def test_failing_trial_is_retried_and_reported_while_others_finish(parts, tmp_path):
    study = tmp_path / "study.toml"
    study.write_text(STUDY.replace("root = { ", "root = { learning_rate = 1e30, "))
    process = run_shapenas("run", parts, "--study", study, "--out", tmp_path / "out", expected_status=1)
    table = read_results(tmp_path / "out").set_index("method")
    assert table.status.to_dict() == {"beam": "failed", "supernet": "complete"}
    for text in (
        table.error["beam"],
        process.stdout,
        (tmp_path / "out/report.html").read_text(encoding="utf-8"),
    ):
        assert "the training loss became nan" in text
    assert Counter(item.state.name for item in read_optuna_trials(tmp_path / "out")) == {
        "FAIL": 2,
        "COMPLETE": 1,
    }
    assert read_mlflow_runs(tmp_path / "out")[0].get_run(table.mlflow_run_id["beam"]).info.status == "FAILED"


def test_run_fails_immediately_for_unreachable_address(parts, tmp_path):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(shapenas.StudyError, match=f"cannot join the Ray cluster at {address}"):
            shapenas.run(parts, out=tmp_path, preset="smoke", address=address)


@pytest.mark.slow
def test_run_fails_immediately_for_unsatisfiable_resources(parts, tmp_path):
    process = run_shapenas(
        "run", parts, "--preset", "smoke", "--out", tmp_path, "--cpus-per-trial", 9999, expected_status=2
    )
    assert "no node can run a trial with cpus_per_trial = 9999" in process.stderr
    assert not (tmp_path / "study.json").exists()


def test_controls_extend_finished_study_and_are_never_chosen(job, tmp_path):
    copy, before = shutil.copytree(job["out"], tmp_path / "copy"), shapenas.Results.load(job["out"])
    process = run_shapenas(*job["arguments"][:-1], 4, "--out", copy, "--seeds", "0,1", "--controls")
    after = shapenas.Results.load(copy)
    controls = after.complete.dropna(subset="control_of")
    assert (
        Counter(controls.method) == {"beam-root": 2, "supernet-random": 2}
        and len(read_optuna_trials(copy)) == 12
    )
    assert not controls.search_seconds.any() and len(after.candidates) == len(before.candidates)
    assert after.chosen.trial == before.chosen.trial
    assert all(item.constraints == {"control": item.params["control"]} for item in read_optuna_trials(copy))
    means = after.summary.query("channels == 4").set_index("method").test_class_accuracy_mean
    verdict = f"beam, 4 channels: {100 * (means['beam'] - means['beam-root']):+z.1f} points"
    assert verdict in process.stdout and verdict in (copy / "report.html").read_text(encoding="utf-8")


@pytest.fixture(scope="module")
def retrained_study(job, tmp_path_factory):
    """The study's results after one trial's directory is deleted, and after a run with two retrainings."""
    copy = shutil.copytree(job["out"], tmp_path_factory.mktemp("retrained") / "copy")
    shutil.rmtree(copy / "trials/beam-seed0-c4")
    options = {"methods": "beam", "channels": 4, "seeds": [0, 1], "retrainings": 2}
    return shapenas.write_report(copy), shapenas.run(job["data"], out=copy, study=job["study"], **options)


def test_retrainings_share_search_and_count_as_one_seed(job, retrained_study):
    _, after = retrained_study
    assert after.trials.query("repeat == 1").trial.tolist() == ["beam-seed0-c4-r1", "beam-seed1-c4-r1"]
    assert after.load_architecture("beam-seed0-c4-r1") == after.load_architecture("beam-seed0-c4")
    assert after.trials.query("method == 'beam' and channels == 4").test_map.nunique() == 4
    assert (after.summary.seeds == 2).all()
    assert len(after.candidates) == len(pd.read_csv(job["out"] / "candidates.csv"))


def test_deleted_trial_is_left_out_and_then_trained_again(job, retrained_study):
    without_trial, after = retrained_study
    assert len(without_trial.complete) == 7
    expected, actual = (
        results.trials.set_index("trial")
        .loc["beam-seed0-c4", ["val_loss", "test_map", "parameters"]]
        .tolist()
        for results in (shapenas.Results.load(job["out"]), after)
    )
    assert actual == expected


def test_run_refuses_unsatisfiable_budget_before_any_trial(parts, tmp_path):
    with pytest.raises(shapenas.SettingsError, match=r"max_parameters: beam needs at least \d+ .* not 80$"):
        shapenas.run(parts, out=tmp_path, preset="smoke", methods="beam", max_parameters=80)
    assert not list(tmp_path.iterdir())
