"""Tap lists: sparse matrices in CSR form whose values are indices into a weight vector."""

import numba
import numpy as np

from shapenas_spaces.backends.cpu.jit import (
    PARTITION_COUNT,
    FloatArray,
    IndexArray,
    allocate_aligned,
    inlined,
    kernel,
    partition_range,
    subroutine,
    to_signed,
)
from shapenas_spaces.backends.cpu.simd import REGISTER_LANES, SimdVector, load, multiply_add, store, zeros

# (offsets, sources, taps). Row r sums weights[taps[e]] × source[sources[e]], e in offsets[r]:offsets[r + 1].
TapList = tuple[IndexArray, IndexArray, IndexArray]

ROW_LANES = 4 * REGISTER_LANES


def make_tap_lists(
    sources: IndexArray, source_count: int, targets: IndexArray, target_count: int, taps: IndexArray
) -> tuple[TapList, TapList]:
    """Return the tap list of the entries `(targets[e], sources[e], taps[e])`, and its transpose.

    `source_count` and `target_count` are the row counts of the input and the output. The transpose
    propagates gradients.
    """

    def make_tap_list(sources: IndexArray, targets: IndexArray, count: int) -> TapList:
        order = np.argsort(targets, kind="stable")
        return np.searchsorted(targets[order], np.arange(count + 1)), sources[order], taps[order]

    return make_tap_list(sources, targets, target_count), make_tap_list(targets, sources, source_count)


@inlined
def sum_row_taps(
    source: FloatArray, weights: FloatArray, tap_list: TapList, row: int, start: int, count: int
) -> SimdVector:
    """Return `count` lanes of output `row` from column `start`, as `tap_list` combines `source`."""
    offsets, sources, taps = tap_list
    sums = zeros(ROW_LANES)
    for entry in range(np.uintp(offsets[np.uintp(row)]), np.uintp(offsets[np.uintp(row + 1)])):
        values = load(ROW_LANES, source, sources[entry] * source.shape[1] + start, count)
        sums = multiply_add(weights[np.uintp(taps[entry])], values, sums)
    return sums


@subroutine
def combine_rows(
    source: FloatArray, weights: FloatArray, tap_list: TapList, rows: range, target: FloatArray
) -> None:
    """Write the output `rows` of `tap_list` applied to `source` to the start of `target`."""
    length = source.shape[1]
    for target_row, row in enumerate(rows):
        for start in range(0, length, ROW_LANES):
            sums = sum_row_taps(source, weights, tap_list, row, start, length - start)
            store(target, target_row * length + start, length - start, sums)


@kernel
def apply_tap_list(sources: FloatArray, weights: FloatArray, tap_list: TapList) -> FloatArray:
    """Apply one `tap_list` and its `weights` to every matrix of `sources`."""
    row_count, partition_count = len(tap_list[0]) - 1, -(-PARTITION_COUNT // len(sources))
    result = allocate_aligned((len(sources), row_count, sources.shape[2]))
    for task in numba.prange(len(sources) * partition_count):
        source_index, partition = divmod(to_signed(task), partition_count)
        row_range = partition_range(row_count, partition, partition_count)
        combine_rows(
            sources[source_index], weights, tap_list, row_range, result[source_index][row_range.start :]
        )
    return result
