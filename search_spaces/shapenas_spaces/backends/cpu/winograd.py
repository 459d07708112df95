"""Winograd's 3-D convolution: three transforms, and one matrix product over the channels per point."""

from collections.abc import Callable
from typing import Any

import numba
import torch
from torch import Tensor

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
from shapenas_spaces.backends.cpu.matmul import compute_product, transpose_matrix
from shapenas_spaces.backends.cpu.simd import load, store
from shapenas_spaces.backends.cpu.taps import ROW_LANES, TapList, combine_rows, sum_row_taps
from shapenas_spaces.backends.cpu.winograd_plan import Transform, WinogradPlan


def convolve(features: Tensor, filters: Tensor, plan: WinogradPlan) -> Tensor:
    """Convolve `features` (position, channel, image) with `filters` (output, input, x, y, z) by `plan`."""
    return _apply_convolution(features, filters.flatten(2), plan)


class _WinogradConvolution(torch.autograd.Function):
    """The convolution with autograd. `filters` is (output, input, tap)."""

    @staticmethod
    def forward(context: Any, features: Tensor, filters: Tensor, plan: WinogradPlan) -> Tensor:
        match_torch_thread_count()
        context.plan, context.filter_shape = plan, filters.shape
        out_channels, in_channels, tap_count = filters.shape
        # torch reverses three axes one element at a time. These two steps both copy whole vectors.
        filters = transpose_matrix(filters.flatten(1)).view(in_channels, tap_count, -1).transpose(0, 1)
        filters = _apply_transform(filters, plan.filter_transform).view(plan.point_count, -1, out_channels)
        image_count = features.shape[2]
        features = _apply_transform(features, plan.input_transform).view(plan.point_count, -1, image_count)
        context.save_for_backward(features, filters)
        return _apply_transform(compute_product(filters.mT, features), plan.output_transform)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        (features, filters), plan = context.saved_tensors, context.plan
        products = _apply_transform(gradient, plan.output_transform, transposed=True)

        def apply_transposed(values: Tensor, transform: Transform) -> Tensor:
            rows = values.view(plan.filter_row_count, context.filter_shape[1], -1)
            return _apply_transform(rows, transform, transposed=True)

        feature_gradient = apply_transposed(compute_product(filters, products), plan.input_transform)
        filter_gradient = apply_transposed(compute_product(features, products.mT), plan.filter_transform)
        filter_gradient = transpose_matrix(filter_gradient.transpose(0, 1).flatten(0, 1))
        return feature_gradient, filter_gradient.view(context.filter_shape), None


def _apply_transform(tensor: Tensor, transform: Transform, *, transposed: bool = False) -> Tensor:
    """Apply `transform`, or its transpose, along the first axis of `tensor`."""
    weights, tap_list, reverse_list, sources, targets = transform
    rows = tensor.detach().contiguous().numpy().reshape(len(tensor), -1)
    arguments = (reverse_list, targets, sources) if transposed else (tap_list, sources, targets)
    return torch.from_numpy(_apply_to_cube(rows, weights, *arguments)).view(-1, *tensor.shape[1:])


@subroutine
def _gather_columns(rows: FloatArray, sources: IndexArray, start: int, cube: FloatArray) -> None:
    length = rows.shape[1]
    for offset in range(len(sources)):
        store(
            cube,
            offset * ROW_LANES,
            ROW_LANES,
            load(ROW_LANES, rows, sources[offset] * length + start, length - start),
        )


@subroutine
def _apply_to_plane(
    plane: FloatArray,
    weights: FloatArray,
    tap_list: TapList,
    line: FloatArray,
    targets: IndexArray,
    start: int,
    result: FloatArray,
) -> None:
    length = result.shape[1]
    for y in range(len(targets)):
        for offset in range(0, plane.shape[1], ROW_LANES):
            store(line, offset, ROW_LANES, sum_row_taps(plane, weights, tap_list, y, offset, ROW_LANES))
        for z in range(len(targets)):
            sums = sum_row_taps(line, weights, tap_list, z, 0, ROW_LANES)
            store(result, targets[y, z] * length + start, length - start, sums)


@kernel
def _apply_to_cube(
    rows: FloatArray, weights: FloatArray, tap_list: TapList, sources: IndexArray, targets: IndexArray
) -> FloatArray:
    """Transform a few columns at a time along all three axes, so that intermediates stay in cache."""
    length, input_size, output_size = rows.shape[1], len(sources), len(targets)
    result, chunk_count = allocate_aligned((targets.size, length)), -(-length // ROW_LANES)
    partition_count = min(PARTITION_COUNT, chunk_count)
    for partition in numba.prange(partition_count):
        cube = allocate_aligned((input_size, input_size * input_size * ROW_LANES))
        plane = allocate_aligned((input_size, input_size * ROW_LANES))
        line = allocate_aligned((input_size, ROW_LANES))
        for chunk in partition_range(chunk_count, to_signed(partition), partition_count):
            start = chunk * ROW_LANES
            _gather_columns(rows, sources.ravel(), start, cube)
            for x in range(output_size):
                combine_rows(cube, weights, tap_list, range(x, x + 1), plane)
                _apply_to_plane(plane, weights, tap_list, line, targets[x], start, result)
    return result


_apply_convolution: Callable[..., Tensor] = _WinogradConvolution.apply
