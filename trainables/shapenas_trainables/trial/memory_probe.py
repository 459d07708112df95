"""A short run on random data that uses as much GPU memory as a real trial."""

import tempfile
from collections.abc import Iterable
from dataclasses import fields, replace
from pathlib import Path

import numpy as np

from shapenas_trainables.data.cached_dataset import Splits
from shapenas_trainables.device import initialize_device
from shapenas_trainables.seeding import make_numpy_generator
from shapenas_trainables.storage.files import MemoryStorage
from shapenas_trainables.storage.workspace import TrialWorkspace
from shapenas_trainables.training_config import TrainingConfig
from shapenas_trainables.trial.runner import TrialRunner
from shapenas_trainables.trial.spec import TrialSpec

_SHAPE_COUNT = 128
_STEP_COUNT = 6  # enough to capture a CUDA graph


def run_memory_probe(specs: Iterable[TrialSpec], use_gpu: bool = True) -> None:
    """Run each of `specs` for a few steps per stage, on a GPU if `use_gpu`. Nothing is read or stored."""
    for spec in specs:
        with tempfile.TemporaryDirectory() as directory:
            device = initialize_device(1, use_gpu, spec.deterministic)
            short_spec = _shorten_trial(spec, Path(directory, "rows"))
            TrialRunner(short_spec, device, TrialWorkspace(MemoryStorage())).run_to_completion()


def _shorten_trial(spec: TrialSpec, data_path: Path) -> TrialSpec:
    dataset, rows = spec.data.train, tuple(range(_SHAPE_COUNT))
    make_numpy_generator("probe").integers(0, 256, (len(rows), *dataset.row_shape), np.uint8).tofile(
        data_path
    )
    dataset = replace(
        dataset, path=data_path, rows=rows, labels=tuple(row % dataset.class_count for row in rows)
    )
    short_configs = {
        field.name: replace(config, min_steps=_STEP_COUNT, max_steps=_STEP_COUNT)
        for field in fields(spec.settings)
        if isinstance(config := getattr(spec.settings, field.name), TrainingConfig)
    }
    return replace(
        spec,
        method=replace(spec.method, make_initial_weights=None),
        settings=replace(spec.settings, **short_configs),
        data=Splits(dataset, dataset, dataset),
        pretrained_path=None,
    )
