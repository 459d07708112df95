"""Runs a study's trials in a process pool, without Ray, Optuna or MLflow.

python -m benchmarks.bare_trials SPECS.pickle OUTPUT_DIRECTORY
"""

import os
import pickle
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import torch

from shapenas_trainables.device import initialize_device
from shapenas_trainables.storage.files import LocalStorage
from shapenas_trainables.storage.workspace import TrialWorkspace
from shapenas_trainables.trial.runner import TrialRunner


def run_trial(cpu_count, output_directory, spec):
    """Run `spec` on `cpu_count` cores, with its files in `output_directory`."""
    device = initialize_device(cpu_count, torch.cuda.is_available())
    TrialRunner(spec, device, TrialWorkspace(LocalStorage(output_directory))).run_to_completion()


if __name__ == "__main__":
    specs = pickle.loads(Path(sys.argv[1]).read_bytes())
    worker_count = min(os.cpu_count(), len(specs))
    with ProcessPoolExecutor(worker_count, get_context("fork")) as pool:  # With fork, torch is imported once.
        list(pool.map(partial(run_trial, os.cpu_count() // worker_count, Path(sys.argv[2])), specs))
