"""Logs simulated studies to real MLflow stores."""

import socket
import urllib.error
import urllib.request
from contextlib import suppress

from shapenas.study.backends import BackendConfig
from shapenas.study.manifest import Manifest
from shapenas.study.results import Results
from shapenas.tracking.tracker import Tracker
from tests.support.commands import read_mlflow_runs, wait_until


def log_study(study_directory, **backends):
    """Send every result in `study_directory` to MLflow, as the end of `shapenas run` does."""
    with Tracker(study_directory, Manifest.load(study_directory), BackendConfig(**backends)) as tracker:
        tracker.flush()
        tracker.finish_study(Results.load(study_directory))


def read_runs_by_name(study_directory):
    return {run.info.run_name: run for run in read_mlflow_runs(study_directory)[1]}


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_for_server(process, url):
    """Wait until the MLflow server in `process` answers at `url`."""

    def is_ready():
        assert process.poll() is None
        with suppress(ConnectionError, urllib.error.URLError), urllib.request.urlopen(f"{url}/health"):
            return True

    wait_until(is_ready)
