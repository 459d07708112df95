"""Average and max pooling of (channel, position, image) arrays."""

import numba
import numpy as np

from shapenas_spaces.backends.cpu.jit import (
    BackwardFunction,
    FloatArray,
    allocate_aligned,
    inlined,
    kernel,
    subroutine,
)
from shapenas_spaces.backends.cpu.simd import (
    SimdVector,
    load,
    multiply_add,
    store,
    vector_max,
    where_positive,
)
from shapenas_spaces.backends.cpu.taps import ROW_LANES, TapList, apply_tap_list


def average_pool(
    features: FloatArray, tap_lists: tuple[TapList, TapList]
) -> tuple[FloatArray, BackwardFunction]:
    """Return the means of `features` over `tap_lists`, without padding, and the backward function."""
    (offsets, sources, _), (reverse_offsets, outputs, _) = tap_lists
    counts = np.diff(offsets)
    tap_weights = (1 / counts).astype(np.float32)
    result = apply_tap_list(features, tap_weights, (offsets, sources, np.arange(len(counts)).repeat(counts)))
    return result, lambda gradient: (
        apply_tap_list(gradient, tap_weights, (reverse_offsets, outputs, outputs)),
    )


def max_pool(features: FloatArray, tap_lists: tuple[TapList, TapList]) -> tuple[FloatArray, BackwardFunction]:
    """Return the maxima of `features` over `tap_lists`, and the backward function."""
    result = _max_pool_forward(features, tap_lists[0])
    return result, lambda gradient: (_max_pool_backward(features, tap_lists[0], gradient),)


@inlined
def _compute_window_maxima(plane: FloatArray, tap_list: TapList, row: int, start: int) -> SimdVector:
    (offsets, sources, _), length = tap_list, plane.shape[1]
    maxima = load(ROW_LANES, plane, sources[offsets[row]] * length + start, length - start)
    for entry in range(np.uintp(offsets[row] + 1), np.uintp(offsets[row + 1])):
        maxima = vector_max(maxima, load(ROW_LANES, plane, sources[entry] * length + start, length - start))
    return maxima


@subroutine
def _pool_plane(plane: FloatArray, tap_list: TapList, result: FloatArray) -> None:
    length = plane.shape[1]
    for row in range(len(result)):
        for start in range(0, length, ROW_LANES):
            store(
                result,
                row * length + start,
                length - start,
                _compute_window_maxima(plane, tap_list, row, start),
            )


@subroutine
def _unpool_plane(plane: FloatArray, tap_list: TapList, gradient: FloatArray, result: FloatArray) -> None:
    """Route `gradient` to the maxima. As in torch, the first of equal maxima receives all of it."""
    (offsets, sources, _), length = tap_list, plane.shape[1]
    result.fill(0)
    for row in range(len(gradient)):
        for start in range(0, length, ROW_LANES):
            count, maxima = length - start, _compute_window_maxima(plane, tap_list, row, start)
            unassigned = load(ROW_LANES, gradient, row * length + start, count)
            for entry in range(np.uintp(offsets[row]), np.uintp(offsets[row + 1])):
                offset = sources[entry] * length + start
                remainder = where_positive(
                    multiply_add(-1, load(ROW_LANES, plane, offset, count), maxima), unassigned
                )
                assigned = multiply_add(-1, remainder, unassigned)
                store(
                    result, offset, count, multiply_add(1, assigned, load(ROW_LANES, result, offset, count))
                )
                unassigned = remainder


@kernel
def _max_pool_forward(features: FloatArray, tap_list: TapList) -> FloatArray:
    result = allocate_aligned((len(features), len(tap_list[0]) - 1, features.shape[2]))
    for channel in numba.prange(len(features)):
        _pool_plane(features[channel], tap_list, result[channel])
    return result


@kernel
def _max_pool_backward(features: FloatArray, tap_list: TapList, gradient: FloatArray) -> FloatArray:
    result = allocate_aligned(features.shape)
    for channel in numba.prange(len(features)):
        _unpool_plane(features[channel], tap_list, gradient[channel], result[channel])
    return result
