"""ReLU → grouped convolution on (channel, position, image) arrays, as small matrix products.

The rows under the kernel are first packed into a contiguous buffer. In place, their distance is a multiple
of the cache's set stride, so they would evict each other.
"""

import numba
import numpy as np

from shapenas_spaces.backends.cpu.jit import (
    PARTITION_COUNT,
    BackwardFunction,
    FloatArray,
    IndexArray,
    allocate_aligned,
    inlined,
    kernel,
    partition_range,
    subroutine,
    to_signed,
)
from shapenas_spaces.backends.cpu.simd import (
    REGISTER_LANES,
    SimdVector,
    load,
    multiply_add,
    reduce_sum,
    store,
    where_positive,
    zeros,
)
from shapenas_spaces.backends.cpu.taps import TapList

_BLOCK_SIZE = 192  # Images per packed block.
_LANES, _NARROW_LANES = 2 * REGISTER_LANES, REGISTER_LANES
_SINGLE_TAP: TapList = (np.array([0, 1]), np.array([0]), np.array([0]))


def convolve_grouped(
    features: FloatArray,
    filters: FloatArray,
    tap_lists: tuple[TapList, TapList] | None,
    apply_relu: bool,
    required_gradients: tuple[bool, bool],
) -> tuple[FloatArray, BackwardFunction]:
    """Convolve `features` with `filters`, and return the output and its backward function.

    Args:
        features: The input, (channel, position, image).
        filters: The weights in torch's layout, which determines the group count.
        tap_lists: The forward and transposed tap lists, or None for a 1×1 kernel at stride 1.
        apply_relu: Whether to apply a ReLU to the input.
        required_gradients: Whether backward computes the input gradient, and the filter gradient.
    """
    shape, groups = features.shape, len(features) // filters.shape[1]
    flat_filters, output_stride, input_stride = filters.reshape(-1), filters[0].size, filters[0, 0].size
    tap_list, reverse_list = tap_lists or (_SINGLE_TAP, _SINGLE_TAP)
    if tap_lists is None:  # A 1×1 kernel treats all positions as one long row.
        features = features.reshape(len(features), 1, -1)
    empty = np.empty((0, 0, 0), np.float32)
    result = _convolve(
        features, flat_filters, groups, len(filters), output_stride, input_stride, tap_list, apply_relu, empty
    )
    # The closure keeps only the arrays that the required gradients read.
    inputs = features if required_gradients[1] else empty
    mask = features if apply_relu else empty
    result_shape = result.shape

    def backward(gradient: FloatArray) -> tuple[FloatArray | None, ...]:
        gradient, input_gradient, filter_gradient = gradient.reshape(result_shape), None, None
        if required_gradients[0]:
            input_gradient = _convolve(
                gradient,
                flat_filters,
                groups,
                shape[0],
                input_stride,
                output_stride,
                reverse_list,
                False,
                mask,
            ).reshape(shape)
        if required_gradients[1]:
            partial_sums = _compute_filter_gradients(
                inputs, groups, input_stride, tap_list, apply_relu, gradient
            )
            filter_gradient = partial_sums.sum(axis=0).reshape(filters.shape)
        return input_gradient, filter_gradient

    return result.reshape(len(filters), -1, shape[2]), backward


@subroutine
def _pack_position(
    features: FloatArray, position: int, start: int, apply_relu: bool, packed: FloatArray
) -> None:
    """Copy one block of images of every channel at `position`, zero-padded to whole vectors."""
    channels, position_count, image_count = features.shape
    count = min(_BLOCK_SIZE, image_count - start)
    for channel in range(channels):
        first = (channel * position_count + position) * image_count + start
        for image in range(0, count, _LANES):
            values = load(_LANES, features, first + image, count - image)
            store(
                packed,
                channel * _BLOCK_SIZE + image,
                _LANES,
                where_positive(values, values) if apply_relu else values,
            )


@subroutine
def _pack_window(
    features: FloatArray,
    tap_list: TapList,
    position: int,
    start: int,
    apply_relu: bool,
    channel_stride: int,
    packed: FloatArray,
    weight_offsets: IndexArray,
) -> int:
    """Pack the input rows of output `position`, and return their count.

    `weight_offsets` receives the offset of each row's weight within a filter.
    """
    offsets, sources, taps = tap_list
    row_count = 0
    for entry in range(offsets[position], offsets[position + 1]):
        _pack_position(features, sources[entry], start, apply_relu, packed[row_count:])
        for channel in range(len(features)):
            weight_offsets[row_count] = channel * channel_stride + taps[entry]
            row_count += 1
    return row_count


@subroutine
def _multiply_packed(
    weights: FloatArray,
    output_stride: int,
    weight_offsets: IndexArray,
    packed: FloatArray,
    first: int,
    count: int,
    mask: FloatArray,
    result: FloatArray,
) -> None:
    """Compute four output channels at a time. An incomplete last tile repeats its last channel."""
    last, plane_size = len(result) - 1, result[0].size
    for output in range(0, len(result), 4):
        outputs = (output, min(output + 1, last), min(output + 2, last), min(output + 3, last))
        for image in range(0, count, _LANES):
            a = b = c = d = zeros(_LANES)
            for row in range(len(weight_offsets)):
                values = load(_LANES, packed, row * _BLOCK_SIZE + image, _LANES)
                weight_offset = weight_offsets[row]
                a = multiply_add(weights[np.uintp(outputs[0] * output_stride + weight_offset)], values, a)
                b = multiply_add(weights[np.uintp(outputs[1] * output_stride + weight_offset)], values, b)
                c = multiply_add(weights[np.uintp(outputs[2] * output_stride + weight_offset)], values, c)
                d = multiply_add(weights[np.uintp(outputs[3] * output_stride + weight_offset)], values, d)
            _store_masked(mask, result, outputs[0] * plane_size + first + image, count - image, a)
            _store_masked(mask, result, outputs[1] * plane_size + first + image, count - image, b)
            _store_masked(mask, result, outputs[2] * plane_size + first + image, count - image, c)
            _store_masked(mask, result, outputs[3] * plane_size + first + image, count - image, d)


@inlined
def _store_masked(mask: FloatArray, result: FloatArray, index: int, count: int, values: SimdVector) -> None:
    store(
        result,
        index,
        count,
        where_positive(load(_LANES, mask, index, count), values) if mask.size else values,
    )


@subroutine
def _allocate_scratch(channels: int, tap_list: TapList) -> tuple[FloatArray, IndexArray]:
    offsets, max_tap_count = tap_list[0], 0
    for position in range(len(offsets) - 1):
        max_tap_count = max(max_tap_count, offsets[position + 1] - offsets[position])
    row_count = channels * max_tap_count
    return allocate_aligned((row_count, _BLOCK_SIZE)), np.empty(row_count, np.int64)


@kernel
def _convolve(
    features: FloatArray,
    weights: FloatArray,
    groups: int,
    channels: int,
    output_stride: int,
    input_stride: int,
    tap_list: TapList,
    apply_relu: bool,
    mask: FloatArray,
) -> FloatArray:
    """Convolve `features`. Swapped strides and the transposed tap list give the input gradient."""
    position_count, image_count = len(tap_list[0]) - 1, features.shape[2]
    input_count = len(features) // groups
    output_count = channels // groups
    block_count = -(-image_count // _BLOCK_SIZE)
    partition_count = min(PARTITION_COUNT, position_count * block_count)
    result = allocate_aligned((channels, position_count, image_count))
    for task in numba.prange(groups * partition_count):
        group, partition = divmod(to_signed(task), partition_count)
        source = features[group * input_count : (group + 1) * input_count]
        filters = weights[group * (len(weights) // groups) :]
        first_output, end_output = group * output_count, (group + 1) * output_count
        packed, weight_offsets = _allocate_scratch(input_count, tap_list)
        for item in partition_range(position_count * block_count, partition, partition_count):
            position, start = item // block_count, item % block_count * _BLOCK_SIZE
            row_count = _pack_window(
                source, tap_list, position, start, apply_relu, input_stride, packed, weight_offsets
            )
            first, count = position * image_count + start, min(_BLOCK_SIZE, image_count - start)
            _multiply_packed(
                filters,
                output_stride,
                weight_offsets[:row_count],
                packed,
                first,
                count,
                mask[first_output:end_output],
                result[first_output:end_output],
            )
    return result


@subroutine
def _accumulate_filter_gradient(
    packed: FloatArray,
    weight_offsets: IndexArray,
    packed_gradient: FloatArray,
    count: int,
    result: FloatArray,
) -> None:
    """Add to `result[output, weight_offset]`, in tiles of four output channels by two packed rows."""
    last, last_row = len(result) - 1, len(weight_offsets) - 1
    for row in range(0, len(weight_offsets), 2):
        second_row = min(row + 1, last_row)
        for output in range(0, len(result), 4):
            outputs = (output, min(output + 1, last), min(output + 2, last), min(output + 3, last))
            a = b = c = d = e = f = g = h = zeros(_NARROW_LANES)
            for image in range(0, count, _NARROW_LANES):
                values_0 = load(_NARROW_LANES, packed, row * _BLOCK_SIZE + image, _NARROW_LANES)
                values_1 = load(_NARROW_LANES, packed, second_row * _BLOCK_SIZE + image, _NARROW_LANES)
                values = load(_NARROW_LANES, packed_gradient, outputs[0] * _BLOCK_SIZE + image, _NARROW_LANES)
                a, e = multiply_add(values_0, values, a), multiply_add(values_1, values, e)
                values = load(_NARROW_LANES, packed_gradient, outputs[1] * _BLOCK_SIZE + image, _NARROW_LANES)
                b, f = multiply_add(values_0, values, b), multiply_add(values_1, values, f)
                values = load(_NARROW_LANES, packed_gradient, outputs[2] * _BLOCK_SIZE + image, _NARROW_LANES)
                c, g = multiply_add(values_0, values, c), multiply_add(values_1, values, g)
                values = load(_NARROW_LANES, packed_gradient, outputs[3] * _BLOCK_SIZE + image, _NARROW_LANES)
                d, h = multiply_add(values_0, values, d), multiply_add(values_1, values, h)
            sums_0 = (reduce_sum(a), reduce_sum(b), reduce_sum(c), reduce_sum(d))
            sums_1 = (reduce_sum(e), reduce_sum(f), reduce_sum(g), reduce_sum(h))
            for step in range(min(4, len(result) - output)):
                result[np.uintp(output + step), np.uintp(weight_offsets[row])] += sums_0[step]
                if second_row > row:
                    result[np.uintp(output + step), np.uintp(weight_offsets[second_row])] += sums_1[step]


@kernel
def _compute_filter_gradients(
    features: FloatArray,
    groups: int,
    input_stride: int,
    tap_list: TapList,
    apply_relu: bool,
    gradient: FloatArray,
) -> FloatArray:
    """Return one partial filter gradient per partition."""
    channels, position_count, image_count = gradient.shape
    input_count = len(features) // groups
    output_count = channels // groups
    block_count = -(-image_count // _BLOCK_SIZE)
    partition_count = min(PARTITION_COUNT, position_count * block_count)
    result = np.empty((partition_count, channels, input_count * input_stride), np.float32)
    for task in numba.prange(groups * partition_count):
        group, partition = divmod(to_signed(task), partition_count)
        source = features[group * input_count : (group + 1) * input_count]
        first_output = group * output_count
        end_output = (group + 1) * output_count
        packed, weight_offsets = _allocate_scratch(input_count, tap_list)
        packed_gradient = allocate_aligned((output_count, _BLOCK_SIZE))
        sums = result[partition][first_output:end_output]
        sums.fill(0)
        for item in partition_range(position_count * block_count, partition, partition_count):
            position, start = item // block_count, item % block_count * _BLOCK_SIZE
            row_count = _pack_window(
                source, tap_list, position, start, apply_relu, input_stride, packed, weight_offsets
            )
            _pack_position(gradient[first_output:end_output], position, start, False, packed_gradient)
            _accumulate_filter_gradient(
                packed,
                weight_offsets[:row_count],
                packed_gradient,
                min(_BLOCK_SIZE, image_count - start),
                sums,
            )
    return result
