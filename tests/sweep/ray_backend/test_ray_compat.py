"""Each patch of Ray has its effect on the pinned release.

`test_real_processes.py` also traces the network calls of a whole private run.
"""

import ipaddress
import os
import stat
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import ray
from ray import tune

from shapenas.sweep.ray_backend import ray_compat

pytestmark = pytest.mark.usefixtures("gpu_cluster")


def list_ray_processes():
    session_directory = ray.get_runtime_context().get_temp_dir()
    return [
        process
        for process in psutil.Process().children(recursive=True)
        if session_directory in " ".join(process.cmdline())
    ]


def test_private_cluster_listens_on_loopback_only():
    addresses = {
        ipaddress.ip_address(connection.laddr.ip)
        for process in list_ray_processes()
        for connection in process.net_connections()
    }
    assert addresses
    assert all(address.is_loopback for address in addresses)


def test_private_cluster_starts_no_api_server_or_monitor():
    programs = {Path(argument).name for process in list_ray_processes() for argument in process.cmdline()}
    assert {"gcs_server", "raylet"} <= programs
    assert not {"dashboard.py", "monitor.py", "log_monitor.py"} & programs


def test_private_cluster_keeps_files_in_private_directory():
    directory = Path(ray.get_runtime_context().get_temp_dir())
    assert list(directory.glob("session_*"))
    assert stat.S_IMODE(directory.parent.stat().st_mode) == 0o700


def test_job_does_not_record_command_line():
    assert [job["Entrypoint"] for job in ray._private.state.jobs()] == ["shapenas"]


def test_ray_job_is_detected_from_environment(monkeypatch):
    assert not ray_compat.is_ray_job()
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")
    assert ray_compat.is_ray_job()


def test_autoscaler_is_detected_from_launcher_file(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert not ray_compat.has_autoscaler()
    (tmp_path / "ray_bootstrap_config.yaml").touch()
    assert ray_compat.has_autoscaler()


def test_driver_joins_cluster_with_other_python_patch_release_only():
    script = """
import sys
import ray._private.utils
from shapenas import StudyError
from shapenas.sweep.ray_backend.cluster import start_ray

for minor, patch in ((sys.version_info.minor, 99), (99, 0)):
    ray._private.utils.compute_version_info = lambda: (ray.__version__, f"3.{minor}.{patch}")
    try:
        with start_ray(sys.argv[1]):
            print("joined")
    except StudyError as error:
        print(error)
"""
    address = ray.get_runtime_context().gcs_address
    process = subprocess.run([sys.executable, "-c", script, address], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    patch_line, minor_line = process.stdout.splitlines()
    assert patch_line == "joined"
    assert "cannot join the Ray cluster" in minor_line
    assert "Python: 3.99.0" in minor_line


def test_lightweight_tune_is_silent_stateless_and_exposes_errors(tmp_path, capfd):
    class Trainable(tune.Trainable):
        def reset_config(self, new_config):
            return True

        def step(self):
            return {"score": 1 / self.config["divisor"], "done": True}

    class Recorder(tune.Callback):
        def on_trial_complete(self, iteration, trials, trial, **info):
            observed["before"] = (
                "score" in trial.run_metadata.metric_analysis and "score" in trial.run_metadata.metric_n_steps
            )
            ray_compat.release_trial_memory(trial)
            observed["after"] = bool(trial.run_metadata.metric_analysis or trial.run_metadata.metric_n_steps)

        def on_trial_error(self, iteration, trials, trial, **info):
            observed["error"] = ray_compat.read_trial_error(trial)
            observed["exception"] = ray_compat.read_trial_exception(trial)

    observed = {}
    with ray_compat.configure_lightweight_tune(max_pending_trials=1):
        results = tune.Tuner(
            Trainable,
            param_space={"divisor": tune.grid_search([1, 0])},
            tune_config=tune.TuneConfig(reuse_actors=True, max_concurrent_trials=1),
            run_config=tune.RunConfig(
                storage_path=str(tmp_path),
                callbacks=[Recorder()],
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
                verbose=0,
            ),
        ).fit()

    assert "ZeroDivisionError" in observed["error"]
    assert isinstance(observed["exception"], ZeroDivisionError)
    assert (observed["before"], observed["after"]) == (True, False)
    assert len(results) == 0
    assert not list(tmp_path.rglob("experiment_state*"))
    assert tuple(capfd.readouterr()) == ("", "")
    assert "TUNE_MAX_PENDING_TRIALS_PG" not in os.environ
