"""Matrix products with one dimension as small as a batch. On AMD, torch's BLAS takes up to twice as long."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from shapenas_spaces.backends.cpu.jit import (
    PARTITION_COUNT,
    FloatArray,
    allocate_aligned,
    kernel,
    match_torch_thread_count,
    partition_range,
    subroutine,
    to_signed,
)
from shapenas_spaces.backends.cpu.simd import (
    REGISTER_LANES,
    TRANSPOSE_BLOCK_SIZE,
    load,
    multiply_add,
    store,
    transpose_block,
    zeros,
)

_TILE_ROWS, _LANES = 4, 2 * REGISTER_LANES  # A tile fills eight registers.
_PANEL_WIDTH = 4 * _LANES  # Columns of the right operand that stay in cache for all rows.


def multiply_matrices(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right` for two matrices or two stacks of matrices, with autograd."""
    return _apply_matrix_product(left, right)


def compute_product(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right` without autograd. A transposed `left` is read without a copy."""
    match_torch_thread_count()
    shape = *left.shape[:-1], right.shape[-1]
    (left_stack, left_transposed), (right_stack, right_transposed) = _to_stack(left), _to_stack(right)
    if right_transposed:
        right_stack = _transpose_stack(right_stack)
    return torch.from_numpy(_products(left_stack, left_transposed, right_stack)).view(shape)


def transpose_matrix(matrix: Tensor) -> Tensor:
    """Return the contiguous transpose of `matrix`, without autograd."""
    return torch.from_numpy(_transpose_stack(matrix.detach().contiguous().numpy()[None])[0])


def _to_stack(matrices: Tensor) -> tuple[FloatArray, bool]:
    """Return `matrices` as a contiguous 3-D array, and whether it holds their transposes."""
    is_transposed = not matrices.is_contiguous() and matrices.mT.is_contiguous()
    array = (matrices.mT if is_transposed else matrices).detach().contiguous().numpy()
    return array.reshape(-1, *array.shape[-2:]), is_transposed


class _MatrixProduct(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, left: Tensor, right: Tensor) -> Tensor:
        context.save_for_backward(left, right)
        return compute_product(left, right)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        left, right = context.saved_tensors
        return compute_product(gradient, right.mT), compute_product(left.mT, gradient)


@subroutine
def transpose_rows(source: FloatArray, target: FloatArray, row_range: range) -> None:
    """Transpose the rows `row_range` of `source` into `target`.

    `row_range` starts at a multiple of `TRANSPOSE_BLOCK_SIZE`. Columns past `len(target)` are ignored.
    """
    source_stride, target_stride = source.shape[1], target.shape[1]
    columns = min(source_stride, len(target))
    whole_rows = row_range.stop - row_range.stop % TRANSPOSE_BLOCK_SIZE
    whole_columns = columns - columns % TRANSPOSE_BLOCK_SIZE
    for row in range(row_range.start, whole_rows, TRANSPOSE_BLOCK_SIZE):
        for column in range(0, whole_columns, TRANSPOSE_BLOCK_SIZE):
            transpose_block(
                source,
                row * source_stride + column,
                source_stride,
                target,
                column * target_stride + row,
                target_stride,
            )
    for row in row_range:
        for column in range(whole_columns if row < whole_rows else 0, columns):
            target[column, row] = source[row, column]


@kernel
def _transpose_stack(matrices: FloatArray) -> FloatArray:
    count, rows, columns = matrices.shape
    result, band_count = allocate_aligned((count, columns, rows)), -(-rows // _PANEL_WIDTH)
    for task in numba.prange(count * band_count):
        matrix_index, band = divmod(to_signed(task), band_count)
        transpose_rows(
            matrices[matrix_index],
            result[matrix_index],
            range(band * _PANEL_WIDTH, min(rows, (band + 1) * _PANEL_WIDTH)),
        )
    return result


@subroutine
def _multiply_tiles(
    left: FloatArray,
    is_transposed: bool,
    right: FloatArray,
    row_range: range,
    first_column: int,
    result: FloatArray,
) -> None:
    """Compute the row tiles `row_range` of the panel at `first_column`.

    An incomplete last tile repeats its last row.
    """
    (depth, columns), last_row = right.shape, len(result) - 1
    row_stride, depth_stride = (1, len(result)) if is_transposed else (depth, 1)
    for tile in row_range:
        row = tile * _TILE_ROWS
        rows = row, min(row + 1, last_row), min(row + 2, last_row), min(row + 3, last_row)
        for column in range(first_column, min(columns, first_column + _PANEL_WIDTH), _LANES):
            a = b = c = d = zeros(_LANES)
            for step in range(depth):
                values = load(_LANES, right, step * columns + column, columns - column)
                a = multiply_add(left[np.uintp(rows[0] * row_stride + step * depth_stride)], values, a)
                b = multiply_add(left[np.uintp(rows[1] * row_stride + step * depth_stride)], values, b)
                c = multiply_add(left[np.uintp(rows[2] * row_stride + step * depth_stride)], values, c)
                d = multiply_add(left[np.uintp(rows[3] * row_stride + step * depth_stride)], values, d)
            store(result, rows[0] * columns + column, columns - column, a)
            store(result, rows[1] * columns + column, columns - column, b)
            store(result, rows[2] * columns + column, columns - column, c)
            store(result, rows[3] * columns + column, columns - column, d)


@kernel
def _products(left_stack: FloatArray, is_transposed: bool, right_stack: FloatArray) -> FloatArray:
    count, rows, columns = len(left_stack), left_stack.shape[2 if is_transposed else 1], right_stack.shape[2]
    result, partition_count = allocate_aligned((count, rows, columns)), -(-PARTITION_COUNT // count)
    for task in numba.prange(count * partition_count):
        matrix_index, partition = divmod(to_signed(task), partition_count)
        row_range = partition_range(-(-rows // _TILE_ROWS), partition, partition_count)
        for first_column in range(0, columns, _PANEL_WIDTH):
            _multiply_tiles(
                left_stack[matrix_index].ravel(),
                is_transposed,
                right_stack[matrix_index],
                row_range,
                first_column,
                result[matrix_index],
            )
    return result


_apply_matrix_product: Callable[..., Tensor] = _MatrixProduct.apply
