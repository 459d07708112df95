"""Signals, full disks, clusters, servers and network use, with real processes."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
import tomllib
import urllib.request
from contextlib import ExitStack, suppress

import pandas as pd
import pytest

import shapenas
from shapenas.sweep.ray_backend.cluster import start_ray
from tests.support.browser import open_chromium_page
from tests.support.commands import (
    ISOLATED_NETWORK_PREFIX,
    SHAPENAS_COMMAND,
    list_session_processes,
    make_strace_prefix,
    parse_traced_addresses,
    read_mlflow_runs,
    read_optuna_trials,
    read_results,
    read_scores,
    run_shapenas,
    start_process,
    wait_until,
)
from tests.support.tiny_settings import STUDY

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def command(parts, tmp_path_factory):
    study = tmp_path_factory.mktemp("study") / "study.toml"
    study.write_text(STUDY)
    return [
        "run",
        str(parts),
        "--study",
        str(study),
        "--seeds",
        "0,1",
        "--channels",
        "4",
        "--cpus-per-trial",
        "1",
    ]


@pytest.fixture(scope="module")
def traced_run(command, tmp_path_factory):
    """An uninterrupted study, and every address that any of its processes used."""
    directory = tmp_path_factory.mktemp("traced_run")
    run_shapenas(
        *command,
        "--out",
        directory / "out",
        prefix=[*ISOLATED_NETWORK_PREFIX, *make_strace_prefix(directory / "trace")],
    )
    return directory / "out", parse_traced_addresses(directory / "trace")


def test_local_run_uses_loopback_only(traced_run):
    calls = traced_run[1]
    assert {call for call, _ in calls} >= {"bind", "connect"}
    assert {address for _, address in calls} <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


def test_study_resumes_to_same_results_after_signals(command, traced_run, tmp_path, request):
    stack, drivers = ExitStack(), []
    request.addfinalizer(stack.close)

    def count_running():
        return shapenas.status(tmp_path).counts["running"] if (tmp_path / "study.json").exists() else 0

    for stop_signal, condition in [
        (signal.SIGKILL, lambda: list(tmp_path.glob(".*partial"))[:1] and (tmp_path / "optuna.db").exists()),
        (signal.SIGKILL, lambda: list(tmp_path.glob("searches/*.pt"))),
        (signal.SIGINT, lambda: list(tmp_path.glob("trials/*/weights.pt")) and count_running()),
        (signal.SIGTERM, lambda: len(list(tmp_path.glob("searches/beam*.pt"))) == 2),
    ]:
        driver = stack.enter_context(
            start_process(*SHAPENAS_COMMAND, *command, "--out", tmp_path, stderr=subprocess.PIPE)
        )
        drivers.append(driver)
        wait_until(condition)
        driver.send_signal(stop_signal)
        status = driver.wait(30)
        assert not count_running() and not shapenas.status(tmp_path).active
        if stop_signal != signal.SIGKILL:
            wait_until(lambda: not list_session_processes(drivers[-1]), 15)
            assert status == 130 and "To resume:" in driver.stderr.read()
            assert "RUNNING" not in {run.info.status for run in read_mlflow_runs(tmp_path)[1]}
    run_shapenas(*command, "--out", tmp_path)
    # Ray's agents outlive a killed driver by a minute.
    wait_until(lambda: not any(map(list_session_processes, drivers)), 60)

    pd.testing.assert_frame_equal(read_scores(tmp_path), read_scores(traced_run[0]), check_exact=True)
    assert sum(trial.state.name == "COMPLETE" for trial in read_optuna_trials(tmp_path)) == 4
    client, runs = read_mlflow_runs(tmp_path)
    assert sorted(run.info.run_name for run in runs if run.data.tags["kind"] != "study") == sorted(
        run.info.run_name for run in read_mlflow_runs(traced_run[0])[1] if run.data.tags["kind"] != "study"
    )
    assert {run.info.status for run in runs} == {"FINISHED"}
    for run_id in read_results(tmp_path).mlflow_run_id:
        assert len(client.get_metric_history(run_id, "retrain/val_accuracy")) == 2


def test_cluster_study_survives_node_worker_and_server_failures():
    proof = subprocess.run([sys.executable, "-m", "tests.cluster.proof"], capture_output=True, text=True)
    assert proof.returncode == 0, proof.stdout + proof.stderr


def test_study_stops_on_full_disk_and_resumes(command, traced_run, tmp_path):
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=20m", "small", tmp_path], check=True)
    try:
        with start_process(
            *SHAPENAS_COMMAND, *command, "--out", tmp_path / "out", stderr=subprocess.PIPE
        ) as driver:
            wait_until(lambda: list(tmp_path.glob("out/trials/*/weights.pt")))
            with (tmp_path / "filler").open("wb", buffering=0) as filler:
                while driver.poll() is None:
                    with suppress(OSError):
                        filler.write(bytes(1 << 20))
                    time.sleep(0.005)
            message = driver.stderr.read()
        assert driver.returncode == 2 and "Traceback" not in message
        assert re.search("No space left|disk is full", message.splitlines()[-1]), message
        assert shapenas.status(tmp_path / "out").counts["failed"] == 0
        (tmp_path / "filler").unlink()
        truncated_path = tmp_path / "out/trials/beam-seed1-c4/checkpoint.pt"
        truncated_path.parent.mkdir(exist_ok=True)
        truncated_path.write_bytes(b"PK")
        assert "checkpoint.pt is damaged" in run_shapenas(*command, "--out", tmp_path / "out").stderr
        pd.testing.assert_frame_equal(
            read_scores(tmp_path / "out"), read_scores(traced_run[0]), check_exact=True
        )
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_beam_result_is_unchanged_by_second_worker(parts, tmp_path):
    settings = tomllib.loads(STUDY) | {"methods": "beam", "channels": 4, "cpus_per_trial": 1}
    settings["beam"] |= {"width": 2, "depth": 2, "max_growth": 3, "child": {"min_steps": 50, "max_steps": 50}}
    with start_ray():
        sequential, parallel = (
            shapenas.run(parts, out=tmp_path / str(workers), workers_per_search=workers, **settings)
            for workers in (1, 2)
        )
    assert parallel.trials.helped_jobs[0] > 0
    pd.testing.assert_frame_equal(
        read_scores(sequential.folder), read_scores(parallel.folder), check_exact=True
    )
    assert sequential.candidates.val_loss.tolist() == parallel.candidates.val_loss.tolist()


def test_ui_serves_runs_and_artifacts_and_stops_cleanly(traced_run):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    run_id = read_results(traced_run[0]).mlflow_run_id[0]

    def fetch_architecture():
        url = f"http://127.0.0.1:{port}/get-artifact?run_uuid={run_id}&path=architecture.json"
        with (
            suppress(ConnectionError, urllib.error.URLError),
            urllib.request.urlopen(url, timeout=60) as reply,
        ):
            return json.load(reply)

    with start_process(*SHAPENAS_COMMAND, "ui", traced_run[0], "--port", str(port)) as server:
        assert wait_until(fetch_architecture)["space"] == "voxel"
        with open_chromium_page() as (page, _):
            page.goto(f"http://127.0.0.1:{port}/#/experiments/1/runs/{run_id}")
            for text in ("beam-seed0-c4", "test_class_accuracy", "parts ("):
                page.get_by_text(text).first.wait_for()
            page.get_by_role("tab", name="Artifacts").click()
            for text in ("architecture.svg", "search.svg", "precision_recall.csv"):
                page.get_by_text(text).first.wait_for()
        server.terminate()
        wait_until(lambda: not list_session_processes(server), 30)


@pytest.mark.skipif("SHAPENAS_MODELNET10" not in os.environ, reason="SHAPENAS_MODELNET10 names no real data")
def test_both_searches_learn_real_shapes(tmp_path):
    run_shapenas("run", os.environ["SHAPENAS_MODELNET10"], "--preset", "smoke", "--out", tmp_path)
    assert (read_results(tmp_path).test_class_accuracy > 0.6).tolist() == [True, True]
