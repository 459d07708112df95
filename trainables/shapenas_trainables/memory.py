"""Measurement of the memory that one computation needs."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode


def measure_peak_bytes(function: Callable[[], object]) -> int:
    """Call `function` and return the peak total size of the tensors that it allocates.

    Unlike the allocator's statistics, the result excludes other threads and cached blocks. Batch sizes
    derived from it are therefore the same in every run. Library workspaces are not counted.
    """
    tracker = _AllocationTracker()
    with tracker:
        function()
    return tracker.peak_bytes


class _AllocationTracker(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.peak_bytes = 0
        self._live_bytes = 0
        self._live_storage_ids: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not (func.is_view or func._schema.is_mutable):
            for output in result if isinstance(result, tuple | list) else [result]:
                if isinstance(output, torch.Tensor):
                    self._track_storage(output.untyped_storage())
        return result

    def _track_storage(self, storage: torch.UntypedStorage) -> None:
        if id(storage) not in self._live_storage_ids:
            self._live_storage_ids.add(id(storage))
            self._live_bytes += storage.nbytes()
            self.peak_bytes = max(self.peak_bytes, self._live_bytes)
            weakref.finalize(storage, self._forget_storage, id(storage), storage.nbytes())

    def _forget_storage(self, storage_id: int, byte_count: int) -> None:
        self._live_storage_ids.remove(storage_id)
        self._live_bytes -= byte_count
