# mypy: allow-untyped-calls
"""The on-disk cache of numba kernels. This module does not import torch.

The cache is in the first writable one of `$NUMBA_CACHE_DIR`, the kernel's `__pycache__`,
`$SHAPENAS_CACHE/kernels` and numba's per-user directory. If none is writable, each process compiles.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from numba.core import caching


class _ShapenasCacheLocator(caching.InTreeCacheLocator):
    def get_cache_path(self) -> str:
        subdirectory = self.get_suitable_cache_subpath(self._py_file)
        return str(Path(os.environ["SHAPENAS_CACHE"], "kernels", subdirectory).absolute())

    @classmethod
    def from_function(cls, py_func: Callable[..., Any], py_file: str) -> Any:
        return super().from_function(py_func, py_file) if os.environ.get("SHAPENAS_CACHE") else None


class _KernelCacheImpl(caching.CompileResultCacheImpl):
    _locator_classes = [  # noqa: RUF012
        caching.UserProvidedCacheLocator,
        caching.InTreeCacheLocator,
        _ShapenasCacheLocator,
        caching.UserWideCacheLocator,
    ]


class _KernelCache(caching.FunctionCache):
    _impl_class = _KernelCacheImpl


def enable_cache[Dispatcher](dispatcher: Dispatcher) -> Dispatcher:
    """Enable caching for `dispatcher`, the result of `numba.njit` without `cache=True`, and return it."""
    kernel: Any = dispatcher
    with suppress(RuntimeError):  # No directory is writable.
        kernel._cache = _KernelCache(kernel.py_func)
    return dispatcher
