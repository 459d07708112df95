"""The numba decorators, array types and work partitioning that all CPU kernels share."""

from collections.abc import Callable
from typing import Any, Protocol, cast

import numba
import numpy as np
import torch
from numba.core import event
from numpy.typing import NDArray

from shapenas_spaces.compile_time import COMPILE_TIMER
from shapenas_spaces.kernel_cache import enable_cache

FloatArray = NDArray[np.float32]
IndexArray = NDArray[np.int64]
# Maps the output gradient to the gradients of the input and of each weight; None if one is not required.
BackwardFunction = Callable[[FloatArray], tuple[FloatArray | None, ...]]


class _CompileListener(event.Listener):
    def on_start(self, event: object) -> None:
        COMPILE_TIMER.__enter__()

    def on_end(self, event: object) -> None:
        COMPILE_TIMER.__exit__()


event.register("numba:compiler_lock", _CompileListener())


class _Decorator(Protocol):
    def __call__[Function: Callable[..., Any]](self, function: Function, /) -> Function: ...


def _make_jit_decorator(**options: Any) -> _Decorator:
    """Return `numba.njit` with `options`.

    fastmath stays off: with it, freshly compiled and cached kernels round differently, so a seed would not
    determine the result.
    """
    options["no_cfunc_wrapper"] = True
    return cast(_Decorator, numba.njit(error_model="numpy", **options))


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` as a cached entry point whose `prange` loops run in parallel."""
    compile_parallel = _make_jit_decorator(parallel={"prange": True, "numpy": False, "setitem": False})
    return enable_cache(compile_parallel(function))


subroutine = _make_jit_decorator(no_cpython_wrapper=True)  # Callable from kernels only.
inlined = _make_jit_decorator(no_cpython_wrapper=True, forceinline=True)

# A prange index is unsigned, and numba types the sum of an unsigned and a signed integer as a float.
to_signed = cast(Callable[[int], int], np.int64)

# Reductions use a fixed number of partitions, so that rounding does not depend on the thread count.
PARTITION_COUNT = 16


@subroutine
def partition_range(item_count: int, partition: int, partition_count: int) -> range:
    """Return the indices of `partition` when `item_count` items are split into `partition_count` ranges."""
    return range(partition * item_count // partition_count, (partition + 1) * item_count // partition_count)


@subroutine
def allocate_aligned(shape: tuple[int, ...]) -> FloatArray:
    """Return an uninitialised array of `shape` that starts on a cache line.

    A vector access that straddles two cache lines takes twice as long.
    """
    size = 1
    for axis_length in shape:
        size *= axis_length
    buffer = np.empty(size + 16, np.float32)
    start = -to_signed(buffer.ctypes.data) % 64 // 4
    return buffer[start : start + size].reshape(shape)


def match_torch_thread_count() -> None:
    """Give numba torch's thread count, so that a one-core trial does not start a thread on every core."""
    thread_count = torch.get_num_threads()
    numba.set_num_threads(min(thread_count, numba.config.NUMBA_NUM_THREADS))  # type: ignore[attr-defined]
    if torch.get_num_threads() != thread_count:  # Starting numba's threads resets the shared OpenMP pool.
        torch.set_num_threads(thread_count)
