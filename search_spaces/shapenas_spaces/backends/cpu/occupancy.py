"""Stride-2 convolution and ReLU of binary voxels, by table lookup instead of multiplication.

A 2×2×2 block of voxels is one byte. A table holds the contribution of each of the 256 bytes under each
block of the filter, so a 6³ filter takes 27 additions instead of 216 products, and none in empty space.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from shapenas_spaces.backends.cpu.jit import (
    PARTITION_COUNT,
    FloatArray,
    IndexArray,
    allocate_aligned,
    kernel,
    match_torch_thread_count,
    partition_range,
    subroutine,
    to_signed,
)
from shapenas_spaces.backends.cpu.matmul import transpose_rows
from shapenas_spaces.backends.cpu.simd import load, multiply_add, store, where_positive

ByteArray = NDArray[np.uint8]
EntryArray = NDArray[np.uint32]

_LANES = 16
# Fewer than PARTITION_COUNT, since each partition has its own table to clear and to sum.
_GRADIENT_PARTITION_COUNT = 4


def pack_blocks(grids: Tensor) -> ByteArray | None:
    """Pack `grids` (image, x, y, z) into bytes (x, y, z, image) at half the resolution.

    Returns:
        The blocks, or None if any voxel is neither 0 nor 1.
    """
    match_torch_thread_count()
    blocks, non_binary = _pack_blocks(grids.contiguous().numpy())
    return None if non_binary.any() else blocks


def convolve_blocks(blocks: ByteArray, block_filters: Tensor, bias: Tensor) -> Tensor:
    """Return the ReLU of `bias` plus `blocks` convolved with `block_filters`.

    `block_filters` is (filter, corner, x, y, z), and the result is (position, filter, image).
    """
    bits = (torch.arange(256)[:, None] >> torch.arange(8) & 1).float()
    padding = -len(bias) % _LANES
    table = bits @ functional.pad(block_filters.flatten(2).permute(1, 2, 0), (0, padding)).flatten(1)
    return _apply_table_lookup(
        blocks, table, functional.pad(bias, (0, padding)), len(bias), block_filters.shape[-1]
    )


class _TableLookup(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, blocks: ByteArray, table: Tensor, bias: Tensor, filter_count: int, size: int
    ) -> Tensor:
        side = len(blocks)
        positions = np.arange(side**3).reshape(side, side, side)
        output_size = side - size + 1
        context.corners, context.tap_offsets = (positions[:n, :n, :n].flatten() for n in (output_size, size))
        context.blocks, context.width = blocks.reshape(side**3, -1), len(bias)
        arrays = table.detach().contiguous().numpy(), bias.detach().numpy()
        result = torch.from_numpy(
            _look_up_sums(context.blocks, context.corners, context.tap_offsets, *arrays, filter_count)
        )
        context.save_for_backward(result)
        return result

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, Tensor, Tensor, None, None]:
        result, output_gradient = context.saved_tensors[0].detach().numpy(), gradient.contiguous().numpy()
        table_gradient, bias_gradient = _compute_gradients(
            context.blocks, context.corners, context.tap_offsets, result, output_gradient, context.width
        )
        return (
            None,
            torch.from_numpy(table_gradient).sum(dim=0),
            torch.from_numpy(bias_gradient).sum(dim=0),
            None,
            None,
        )


@subroutine
def _pack_slab(first: FloatArray, second: FloatArray, result: ByteArray, image: int) -> bool:
    """Pack two planes of one grid, and return whether any voxel is neither 0 nor 1.

    Bit 4x + 2y + z holds the corner (x, y, z) of a block.
    """
    side, is_non_binary = len(first), False
    pairs = np.empty(first.size, np.uint8)
    for offset in range(first.size):
        low, high = first.flat[offset], second.flat[offset]
        is_non_binary |= (low != 0) & (low != 1) | (high != 0) & (high != 1)
        pairs[offset] = (low != 0) + 16 * (high != 0)
    for y in range(side // 2):
        for z in range(side // 2):
            near, far = 2 * (y * side + z), 2 * (y * side + z) + side
            result[y, z, image] = (
                pairs[np.uintp(near)]
                + 2 * pairs[np.uintp(near + 1)]
                + 4 * pairs[np.uintp(far)]
                + 8 * pairs[np.uintp(far + 1)]
            )
    return is_non_binary


@kernel
def _pack_blocks(grids: FloatArray) -> tuple[ByteArray, NDArray[np.bool_]]:
    side = grids.shape[1] // 2
    blocks = np.empty((side, side, side, len(grids)), np.uint8)
    non_binary = np.empty((side, len(grids)), np.bool_)
    for task in numba.prange(side):
        x = to_signed(task)
        for image in range(len(grids)):
            non_binary[x, image] = _pack_slab(grids[image, 2 * x], grids[image, 2 * x + 1], blocks[x], image)
    return blocks, non_binary


@subroutine
def _find_entries(
    blocks: ByteArray,
    corner: int,
    tap_offsets: IndexArray,
    width: int,
    entries: EntryArray,
    occupied: ByteArray,
) -> None:
    """Write the table offset of each (tap, image), and whether an image has voxels under the filter."""
    occupied.fill(0)
    for tap in range(len(tap_offsets)):
        offset = np.uintp(corner + tap_offsets[tap])
        for image in range(len(occupied)):
            occupied[image] |= blocks[offset, image]
            entries[tap, image] = (blocks[offset, image] * len(tap_offsets) + tap) * width


@subroutine
def _sum_entries(
    entries: EntryArray, table: FloatArray, bias: FloatArray, occupied: ByteArray, sums: FloatArray
) -> None:
    width = len(bias)
    for start in range(0, width, _LANES):
        for image in range(len(sums)):
            values = load(_LANES, bias, start, _LANES)
            for tap in range(len(entries) if occupied[image] else 0):
                values = multiply_add(1, load(_LANES, table, entries[tap, image] + start, _LANES), values)
            store(sums, image * width + start, _LANES, where_positive(values, values))


@kernel
def _look_up_sums(
    blocks: ByteArray,
    corners: IndexArray,
    tap_offsets: IndexArray,
    table: FloatArray,
    bias: FloatArray,
    filter_count: int,
) -> FloatArray:
    image_count = blocks.shape[1]
    result = allocate_aligned((len(corners), filter_count, image_count))
    for partition in numba.prange(PARTITION_COUNT):
        sums, occupied = allocate_aligned((image_count, len(bias))), np.empty(image_count, np.uint8)
        entries = np.empty((len(tap_offsets), image_count), np.uint32)
        for position in partition_range(len(corners), to_signed(partition), PARTITION_COUNT):
            _find_entries(blocks, corners[position], tap_offsets, len(bias), entries, occupied)
            _sum_entries(entries, table, bias, occupied, sums)
            transpose_rows(sums, result[position], range(image_count))
    return result


@subroutine
def _add_to_entries(
    entries: EntryArray, occupied: ByteArray, output_gradient: FloatArray, table: FloatArray, bias: FloatArray
) -> None:
    width = len(bias)
    for start in range(0, width, _LANES):
        sums = load(_LANES, bias, start, _LANES)
        for image in range(len(output_gradient)):
            values = load(_LANES, output_gradient, image * width + start, _LANES)
            sums = multiply_add(1, values, sums)
            for tap in range(len(entries) if occupied[image] else 0):
                offset = entries[tap, image] + start
                store(table, offset, _LANES, multiply_add(1, values, load(_LANES, table, offset, _LANES)))
        store(bias, start, _LANES, sums)


@subroutine
def _mask_gradient(gradient: FloatArray, result: FloatArray, target: FloatArray) -> None:
    for start in range(0, target.size, _LANES):
        count = target.size - start
        values = where_positive(load(_LANES, result, start, count), load(_LANES, gradient, start, count))
        store(target, start, count, values)


@kernel
def _compute_gradients(
    blocks: ByteArray,
    corners: IndexArray,
    tap_offsets: IndexArray,
    result: FloatArray,
    gradient: FloatArray,
    width: int,
) -> tuple[FloatArray, FloatArray]:
    """Return one partial gradient of the table and of the bias per partition."""
    image_count = blocks.shape[1]
    tables = allocate_aligned((_GRADIENT_PARTITION_COUNT, 256, len(tap_offsets) * width))
    biases = np.zeros((_GRADIENT_PARTITION_COUNT, width), np.float32)
    for partition in numba.prange(_GRADIENT_PARTITION_COUNT):
        tables[partition].fill(0)
        output_gradient = np.zeros((image_count, width), np.float32)
        occupied = np.empty(image_count, np.uint8)
        masked_gradient = np.empty_like(result[0])
        entries = np.empty((len(tap_offsets), image_count), np.uint32)
        for position in partition_range(len(corners), to_signed(partition), _GRADIENT_PARTITION_COUNT):
            _find_entries(blocks, corners[position], tap_offsets, width, entries, occupied)
            _mask_gradient(gradient[position], result[position], masked_gradient)
            transpose_rows(masked_gradient, output_gradient, range(len(masked_gradient)))
            _add_to_entries(entries, occupied, output_gradient, tables[partition], biases[partition])
    return tables, biases


_apply_table_lookup: Callable[..., Tensor] = _TableLookup.apply
