"""The device and the data that benchmarks run on."""

import os
from pathlib import Path

import numpy as np
import torch

from shapenas_trainables.data.cached_dataset import CachedDataset
from shapenas_trainables.device import initialize_device


def initialize_benchmark_device(deterministic=True):
    """Initialize this process as a trial does, with all cores and `deterministic`; return its device."""
    return initialize_device(torch.get_num_threads(), torch.cuda.is_available(), deterministic)


def write_random_dataset(path, shape_count, row_shape, class_count):
    """Write `shape_count` rows of random bytes to `path`; return them labelled with `class_count` classes."""
    rng = np.random.default_rng(0)
    with path.open("wb") as file:
        for _ in range(shape_count):
            file.write(rng.integers(0, 256, row_shape, np.uint8))
    rows = tuple(range(shape_count))
    return CachedDataset(path, row_shape, rows, tuple(row % class_count for row in rows), class_count)


def read_all_rows(dataset):
    """Return all of `dataset` as one array."""
    return dataset.read_samples(np.arange(len(dataset))).reshape(-1, *dataset.row_shape)


def get_data_directory():
    """Return the directory in SHAPENAS_MODELNET10, or None, which selects the built-in parts."""
    directory = os.environ.get("SHAPENAS_MODELNET10")
    return Path(directory) if directory else None


def prepare_real_splits(method):
    """Return the data set's name, and its splits as the `quick` preset prepares them for `method`."""
    import shapenas  # Imported late, so that this module works on a GPU image without the platform.

    (splits,) = shapenas.prepare(get_data_directory(), methods=[method]).inputs.values()
    return "ModelNet10" if get_data_directory() else "parts", splits


def sample_subset(dataset, shape_count):
    """Return `shape_count` random shapes of `dataset`."""
    return dataset.select_subset(np.random.default_rng(0).permutation(len(dataset))[:shape_count])
