"""The tracker's handling of errors, against servers on the loopback interface."""

import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from mlflow import MlflowClient

from shapenas.errors import StudyError
from shapenas.study.backends import BackendConfig
from shapenas.tracking.tracker import Tracker
from tests.support.commands import read_mlflow_runs, start_process, wait_until
from tests.tracking.helpers import find_free_port, log_study, read_runs_by_name, wait_for_server


@contextmanager
def serve_status(status_code):
    """Yield the URL of a proxy that answers everything with `status_code`, and the requested paths."""
    paths = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            paths.append(self.path)
            self.send_error(status_code)

        def do_POST(self):
            self.do_GET()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", paths
        finally:
            server.shutdown()


@pytest.mark.parametrize("status_code", [401, 403])
def test_permanent_refusal_is_reported_and_not_retried(study, status_code, capsys):
    with serve_status(status_code) as (url, paths):
        log_study(study.save(stores={"mlflow_url": url}), mlflow_url=url)

    messages = capsys.readouterr().err
    assert "MLflow refused records" in messages and str(status_code) in messages
    assert "will follow" not in messages
    assert sum("experiments/search" in path for path in paths) == 1


def test_outage_is_retried(study, capsys):
    with serve_status(503) as (url, paths):
        study.save(stores={"mlflow_url": url})
        with Tracker(study.directory, study.manifest, BackendConfig(mlflow_url=url)):
            wait_until(lambda: sum("experiments/search" in path for path in paths) > 1)

    assert "the records will follow" in capsys.readouterr().err


def test_unusable_trial_does_not_block_others(study):
    corrupt_name, name = study.add_trial("supernet", 0, 0.7), study.add_trial("supernet", 1, 0.9)
    (study.directory / "trials" / corrupt_name / "weights.pt").write_bytes(b"truncated")

    with pytest.raises(StudyError, match=r"MLflow refused records: .*damaged"):
        log_study(study.save())

    assert read_runs_by_name(study.directory)[name].info.status == "FINISHED"


def test_run_deleted_during_training_is_restored(study):
    name = study.add_trial("supernet", 0, 0.9, status="running")
    result = study.results.pop(name)
    record = {
        "stage": "retrain",
        "step": 0,
        "timestamp": 1,
        "metrics": {"val_accuracy": 0.5},
        "candidates": [],
    }
    with Tracker(study.save(), study.manifest, BackendConfig()) as tracker:
        tracker.log_trial(result, [])
        tracker.flush()
        client, _ = read_mlflow_runs(study.directory)
        client.delete_run(read_runs_by_name(study.directory)[name].info.run_id)
        tracker.log_trial(result, [record])
        tracker.flush()

    assert read_runs_by_name(study.directory)[name].data.metrics["retrain/val_accuracy"] == 0.5


def test_backlog_of_local_store_is_bounded(study, monkeypatch):
    monkeypatch.setattr("shapenas.tracking.tracker._MAX_LOCAL_BACKLOG", 2)
    monkeypatch.setattr("shapenas.tracking.tracker._POLL_INTERVAL_SECONDS", 60)
    with Tracker(study.save(), study.manifest, BackendConfig()) as tracker:
        tracker.flush()
        for seed in range(8):
            name = study.add_trial("supernet", seed, 0.5, status="pruned")
            tracker.log_trial(study.results[name], [])
        finished_count = sum(run.info.status == "KILLED" for run in read_mlflow_runs(study.directory)[1])
        tracker.flush()

    assert finished_count >= 8 - 2 - 1  # Two are queued, and one is being sent.


@pytest.mark.slow
def test_server_with_workspaces_accepts_study_with_storage(study, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")
    port = find_free_port()
    url = f"http://127.0.0.1:{port}"
    name = study.add_trial("supernet", 0, 0.9)
    command = [sys.executable, "-m", "mlflow", "server", "--port", str(port), "--workers", "1"]
    command += ["--enable-workspaces", "--backend-store-uri", f"sqlite:///{tmp_path}/server.db"]
    with start_process(*command, cwd=tmp_path) as server:
        wait_for_server(server, url)
        log_study(study.save(stores={"mlflow_url": url}), mlflow_url=url, storage=str(tmp_path / "storage"))

        client = MlflowClient(url)
        experiment_ids = [experiment.experiment_id for experiment in client.search_experiments()]
        (run,) = client.search_runs(experiment_ids, "tags.kind = 'trial'")

    assert (run.info.run_name, run.info.status) == (name, "FINISHED")
    assert "in its own location, not in --storage" in capsys.readouterr().err
