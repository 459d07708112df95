"""One copy of each data set in GPU memory, shared by all trials of a process."""

import math
import threading
from collections.abc import Hashable
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from shapenas_trainables.data.cached_dataset import CachedDataset
from shapenas_trainables.device import fits_in_device_memory

_UPLOAD_CHUNK_BYTES = 64 << 20  # Bounds host memory.

_lock = threading.Lock()
_resident_rows: WeakValueDictionary[Hashable, Tensor] = WeakValueDictionary()


def load_resident_rows(dataset: CachedDataset, device: torch.device) -> Tensor | None:
    """Return the bytes of `dataset` on `device` as (shape, byte), or None if they do not fit.

    Callers with the same rows of the same file share one tensor, which is freed with its last reference.
    The upload is complete on return, so any stream may read it.
    """
    key = dataset.path, dataset.row_shape, dataset.rows, device
    row_size = math.prod(dataset.row_shape)
    with _lock:
        rows = _resident_rows.get(key)
        if rows is None and fits_in_device_memory(device, len(dataset) * row_size):
            rows = torch.empty(len(dataset), row_size, dtype=torch.uint8, device=device)
            chunk_size = max(1, _UPLOAD_CHUNK_BYTES // row_size)
            for start in range(0, len(dataset), chunk_size):
                stop = min(start + chunk_size, len(dataset))
                rows[start:stop] = torch.from_numpy(dataset.read_samples(np.arange(start, stop)))
            _resident_rows[key] = rows
        return rows
