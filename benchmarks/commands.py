"""Every command from a cold start, against the same work in a Python session with its libraries imported.

Both start from an empty cache, and run the commands once, in the order of `COMMANDS`.
"""

import contextlib
import io
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.workloads import get_data_directory
from shapenas.cli import main as cli
from shapenas.data.synthetic import ensure_synthetic_dataset, write_synthetic_dataset

COMMANDS = {
    "prepare": "prepare DATA",
    "prepare, cached": "prepare DATA",
    "check": "check DATA --to sheet.png",
    "show": "show FILE --to shape.png",
    "run": "run DATA --out study --preset smoke",
    "run, finished": "run DATA --out study --preset smoke",
    "train": "train study/trials/supernet-seed0-c8 DATA --out trained --preset smoke",
    "status": "status study",
    "report": "report study",
    "export, supernet": "export study --trial supernet-seed0-c8 --to model",
    "export, beam": "export study --trial beam-seed0-c8 --to other",
    "evaluate": "evaluate model DATA",
    "predict, one file": "predict model FILE",
    "predict, all": "predict model DATA",
    "similar": "similar model FILE --library DATA",
    "similar, cached": "similar model FILE --library DATA",
}


def run():
    with (
        tempfile.TemporaryDirectory() as scratch_directory,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as session,
    ):
        write_synthetic_dataset(tiny := Path(scratch_directory, "tiny"), train_count=6, test_count=2)
        session.submit(_time_commands, _run_in_process, tiny).result()  # Also compiles the kernels.
        for data in (tiny, (get_data_directory() or ensure_synthetic_dataset()).absolute()):
            cold = _time_commands(_run_in_subprocess, data)
            warm = session.submit(_time_commands, _run_in_process, data).result()
            for name in COMMANDS:
                row = {"case": f"{data.name}: {name}", "baseline": "a Python session"}
                yield row | {"seconds": cold[name], "baseline_seconds": warm[name]}


def _time_commands(run_command, data):
    operands, seconds = {"DATA": str(data), "FILE": str(min(data.glob("*/test/*")))}, {}
    with tempfile.TemporaryDirectory() as scratch_directory, contextlib.chdir(scratch_directory):
        os.environ["SHAPENAS_CACHE"] = str(Path(scratch_directory, "cache"))
        for name, command in COMMANDS.items():
            start = time.perf_counter()
            run_command([operands.get(argument, argument) for argument in command.split()])
            seconds[name] = time.perf_counter() - start
    return seconds


def _run_in_subprocess(arguments):
    subprocess.run([sys.executable, "-m", "shapenas", *arguments], check=True, capture_output=True)


def _run_in_process(arguments):
    with contextlib.redirect_stdout(io.StringIO()):
        assert cli.main(arguments) == 0
