"""Runs each part in its own process with a timeout, so that one failure does not hide the other results.

It needs only torch, numpy and numba:

    PYTHONPATH=search_spaces:trainables python -m benchmarks.gpu_check [PART...]
"""

import argparse
import json
import logging
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pkgutil import resolve_name

import torch

from benchmarks.workloads import initialize_benchmark_device
from shapenas_trainables.device import describe_device

# Each part's function, which takes a device and a temporary directory, and its timeout in seconds.
PARTS = {
    "self-check": ("checks:check_selection", 300),
    "backends": ("checks:check_backends", 240),
    "loaders": ("checks:check_loaders", 60),
    "graphs": ("checks:check_graphs", 240),
    "capture-failure": ("checks:check_capture_failure", 90),
    "trials": ("checks:check_trials", 300),
    "memory": ("checks:check_memory_limit", 240),
    "supernet": ("targets:measure_supernet_steps", 180),
    "retrain-quick": ("targets:measure_quick_retraining", 120),
    "paper": ("targets:measure_paper_search", 240),
    "sharing": ("targets:measure_shared_trials", 400),
    "determinism": ("targets:measure_determinism_cost", 180),
    "retrain-full": ("targets:measure_full_retraining", 540),
    "traffic": ("traffic:print_traffic", 300),
}
_CPU_PARTS = {"backends", "loaders", "traffic"}
_TABLE_HEADER = ("Work", "shapenas", "Baseline", "Result", "Target")


def run_part(name, rows_path):
    """Run the part `name` in this process, and write the table rows that it yields to `rows_path`."""
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    function = resolve_name(f"{__package__}.{PARTS[name][0]}")
    rows = []
    for row in function(initialize_benchmark_device(), rows_path.parent) or ():
        print(" | ".join(row))
        rows.append(row)
        rows_path.write_text(json.dumps(rows))


def run_isolated_part(name, environment):
    """Run the part `name` in a child process with `environment`; return its status and its table rows."""
    with tempfile.TemporaryDirectory() as directory:
        rows_path = Path(directory, "rows.json")
        command = [sys.executable, "-u", "-m", __package__, name, "--rows", rows_path]
        with subprocess.Popen(command, env=environment, start_new_session=True) as process:
            try:
                status = "passed" if process.wait(PARTS[name][1]) == 0 else "FAILED"
            except subprocess.TimeoutExpired:
                status = "TIMED OUT"
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)
        return status, json.loads(rows_path.read_text()) if rows_path.exists() else []


def main():
    """Run the parts that the command line names, print a summary, and exit with 1 if any failed."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check")
    parser.add_argument(
        "parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)} (default: all; without a GPU, traffic)"
    )
    parser.add_argument("--rows", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown_parts := set(arguments.parts) - set(PARTS):
        parser.error(f"PART must be one of {', '.join(PARTS)}; got {', '.join(sorted(unknown_parts))}")
    if arguments.rows:
        return run_part(arguments.parts[0], arguments.rows)

    device = initialize_benchmark_device()
    if device.type != "cuda" and (gpu_parts := set(arguments.parts) - _CPU_PARTS):
        parser.error(f"these parts need a GPU: {', '.join(sorted(gpu_parts))}")
    print(f"{describe_device(device)}, torch {torch.__version__}")
    statuses, rows = {}, []
    with tempfile.TemporaryDirectory() as cache_directory:
        environment = {"SHAPENAS_CACHE": cache_directory, **os.environ}
        for name in arguments.parts or (PARTS if device.type == "cuda" else ["traffic"]):
            print(f"\n== {name}", flush=True)
            start = time.perf_counter()
            status, part_rows = run_isolated_part(name, environment)
            statuses[name] = status, time.perf_counter() - start
            rows += part_rows
    print()
    for row in [_TABLE_HEADER, ["---"] * len(_TABLE_HEADER), *rows] if rows else ():
        print(f"| {' | '.join(row)} |")
    for name, (status, seconds) in statuses.items():
        print(f"{name}: {status} in {seconds:.0f} s")
    sys.exit(any(status != "passed" for status, _ in statuses.values()))


if __name__ == "__main__":
    main()
