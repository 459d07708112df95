"""Helpers that run the CLI in a subprocess and read a study's outputs."""

import os
import re
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import optuna
import pandas as pd

import shapenas.tracking  # noqa: F401  (disables MLflow's telemetry)
from shapenas.study.backends import make_sqlite_url

SHAPENAS_COMMAND = [sys.executable, "-m", "shapenas"]
REPOSITORY_ROOT = Path(__file__).parents[2]
STORED_DIRECTORY = REPOSITORY_ROOT / "tests" / "stored"
# A network namespace whose default route has no peer: an unexpected connection is attempted and traced.
ISOLATED_NETWORK_PREFIX = [
    *("unshare", "--net", "sh", "-c"),
    "ip link set lo up && ip link add v0 type veth peer name v1 && ip addr add 192.0.2.2/24 dev v0"
    ' && ip link set v0 up && ip link set v1 up && ip route add default dev v0 && exec "$@"',
    "sh",
]


def make_strace_prefix(log_path):
    """Return a command prefix that logs network system calls to `log_path`."""
    calls = "trace=connect,bind,sendto,sendmsg,sendmmsg"
    return ["strace", "-f", "--seccomp-bpf", "-e", calls, "-o", log_path]


def parse_traced_addresses(log_path):
    """Return the (system call, IP address) pairs in the strace log at `log_path`."""
    pattern = r'(bind|connect|send\w+)\(.*?(?:inet_addr\(|AF_INET6, )"([^"]+)"'
    return re.findall(pattern, log_path.read_text(errors="replace"))


def run_shapenas(*arguments, expected_status=0, prefix=()):
    """Run the CLI with `arguments` after the command `prefix`, and assert its exit status."""
    process = subprocess.run(
        [*prefix, *SHAPENAS_COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=900
    )
    assert process.returncode == expected_status, process.stderr
    return process


def list_imported_modules(statement):
    """Return the modules that a new interpreter has imported after it executes `statement`."""
    program = f"import sys\n{statement}\nprint(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", program], text=True).split())


def read_results(study_directory):
    return pd.read_csv(study_directory / "results.csv")


def read_scores(study_directory):
    return read_results(study_directory).filter(regex="^(trial|val_|test_|parameters)")


def read_optuna_trials(study_directory):
    return optuna.load_study(study_name=None, storage=make_sqlite_url(study_directory / "optuna.db")).trials


def read_mlflow_runs(study_directory):
    """Return a client of the study's MLflow store, and all of its runs."""
    from mlflow import MlflowClient

    client = MlflowClient(make_sqlite_url(study_directory / "mlflow.db"))
    return client, client.search_runs(
        [experiment.experiment_id for experiment in client.search_experiments()]
    )


def wait_until(condition, timeout_seconds=180):
    """Poll `condition` until its result is true, and return that result."""
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return value


def list_session_processes(process):
    """Return the `ps` line of each live process in the session that `process` leads."""
    listing = subprocess.run(
        ["ps", "-o", "pid=,stat=,args=", "-s", str(process.pid)], capture_output=True, text=True
    )
    return [line for line in listing.stdout.splitlines() if not line.split()[1].startswith("Z")]


@contextmanager
def start_process(*command, **popen_options):
    """Start `command` in a new session, and kill that session's processes on exit."""
    # A shell's background jobs inherit an ignored SIGINT, unlike commands in a terminal.
    restore_sigint = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(
        command, start_new_session=True, preexec_fn=restore_sigint, text=True, **popen_options
    ) as process:
        try:
            yield process
        finally:
            for line in list_session_processes(process):
                with suppress(ProcessLookupError):
                    os.kill(int(line.split()[0]), signal.SIGKILL)
