"""A whole `quick` trial at ten times ModelNet10's size, beside one at its size. Linear is 0.1×.

Epochs are reduced to a fraction of the preset's, so steps still grow with the data. Every shape is scored.
"""

import tempfile
from dataclasses import fields, replace
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.measure import run_comparison
from benchmarks.workloads import initialize_benchmark_device, write_random_dataset
from shapenas.config.study_config import resolve_config
from shapenas_trainables.data.cached_dataset import Splits
from shapenas_trainables.methods.registry import METHODS
from shapenas_trainables.storage.files import LocalStorage
from shapenas_trainables.storage.workspace import TrialWorkspace
from shapenas_trainables.training_config import TrainingConfig
from shapenas_trainables.trial.runner import TrialRunner
from shapenas_trainables.trial.spec import TrialSpec

MODELNET10_SPLIT_SIZES, WARMUP_SPLIT_SIZES = (3533, 395, 899), (64, 16, 16)
EPOCH_FRACTION = 0.01


def run():
    """Yield one comparison for each default method."""
    config = resolve_config({})
    for method in config.methods:
        large, baseline = (partial(_set_up_trial, method, size_factor) for size_factor in (10, 1))
        yield run_comparison(
            f"{method}: {10 * sum(MODELNET10_SPLIT_SIZES)} shapes",
            large,
            "a tenth of them",
            baseline,
            repeats=1,
        )


def _set_up_trial(method, size_factor):
    config, device = resolve_config({}), initialize_benchmark_device()
    directory = tempfile.TemporaryDirectory()
    row_shape = config.get_representation(method).row_shape
    dataset = write_random_dataset(
        Path(directory.name, "rows"), size_factor * sum(MODELNET10_SPLIT_SIZES), row_shape, class_count=10
    )
    sizes = iter([WARMUP_SPLIT_SIZES, [size_factor * count for count in MODELNET10_SPLIT_SIZES]])

    def run_trial():
        ends = np.cumsum(next(sizes))
        spec = TrialSpec(
            method=METHODS[method],
            settings=_reduce_epochs(config.get_method_settings(method)),
            seed=0,
            channels=config.channels[0],
            data=Splits(*map(dataset.select_subset, np.split(np.arange(ends[-1]), ends[:-1]))),
        )
        workspace = TrialWorkspace(LocalStorage(Path(tempfile.mkdtemp(dir=directory.name))))
        TrialRunner(spec, device, workspace).run_to_completion()

    return run_trial


def _reduce_epochs(settings):
    values = {field.name: getattr(settings, field.name) for field in fields(settings)}
    training_configs = {
        name: replace(value, epochs=EPOCH_FRACTION * value.epochs, min_steps=1)
        for name, value in values.items()
        if isinstance(value, TrainingConfig)
    }
    return replace(settings, **training_configs)
