"""Batch norm → ReLU → depthwise convolution on (channel, position, image), one cached channel at a time."""

import numba
import numpy as np

from shapenas_spaces.backends.cpu.jit import (
    BackwardFunction,
    FloatArray,
    allocate_aligned,
    kernel,
    subroutine,
    to_signed,
)
from shapenas_spaces.backends.cpu.norm import (
    NormParameters,
    backpropagate_norm,
    compute_affine,
    compute_moments,
)
from shapenas_spaces.backends.cpu.simd import load, multiply_add, reduce_sum, store, where_positive, zeros
from shapenas_spaces.backends.cpu.taps import ROW_LANES, TapList, combine_rows

_EMPTY = np.empty(0, np.float32)
_NO_NORM: NormParameters = (_EMPTY, _EMPTY, _EMPTY, _EMPTY, False)


def convolve_depthwise(
    features: FloatArray,
    norm_parameters: NormParameters | None,
    filters: FloatArray,
    tap_lists: tuple[TapList, TapList],
    compute_filter_gradient: bool,
) -> tuple[FloatArray, BackwardFunction]:
    """Return the output of the fused layers, and a backward function for input, filters, scale and shift.

    Args:
        features: The input, (channel, position, image).
        norm_parameters: The batch norm before the ReLU, or None for no normalisation.
        filters: Output channel `o` convolves input channel `o % channels` with `filters[o]`.
        tap_lists: The forward and transposed tap lists.
        compute_filter_gradient: Whether backward computes the gradient of `filters`.
    """
    norm, flat_filters = norm_parameters or _NO_NORM, filters.reshape(len(filters), -1)
    result, moments = _convolve(features, norm, flat_filters, tap_lists[0])

    def backward(gradient: FloatArray) -> tuple[FloatArray | None, ...]:
        input_gradient, flat_filter_gradient, *norm_gradients = _compute_gradients(
            features, norm, moments, flat_filters, tap_lists[1], gradient, compute_filter_gradient
        )
        return (
            input_gradient,
            flat_filter_gradient.reshape(filters.shape) if compute_filter_gradient else None,
            *(norm_gradients if norm_parameters else ()),
        )

    return result, backward


@subroutine
def _normalize_and_relu(
    plane: FloatArray, norm_parameters: NormParameters, moments: FloatArray, channel: int
) -> FloatArray:
    gain, offset = np.float32(1), np.float32(0)
    if moments.size:
        gain, offset = compute_affine(norm_parameters, moments, channel)
    result = allocate_aligned(plane.shape)
    for start in range(0, plane.size, ROW_LANES):
        values = multiply_add(gain, load(ROW_LANES, plane, start, plane.size - start), offset)
        store(result, start, plane.size - start, where_positive(values, values))
    return result


@kernel
def _convolve(
    features: FloatArray, norm_parameters: NormParameters, filters: FloatArray, tap_list: TapList
) -> tuple[FloatArray, FloatArray]:
    position_count = len(tap_list[0]) - 1
    result = allocate_aligned((len(filters), position_count, features.shape[2]))
    moments = np.empty((2, len(norm_parameters[0])), np.float32)
    for task in numba.prange(len(features)):
        channel = to_signed(task)
        if moments.size:
            compute_moments(features[channel], norm_parameters, channel, moments)
        activations = _normalize_and_relu(features[channel], norm_parameters, moments, channel)
        for output in range(channel, len(result), len(features)):
            combine_rows(activations, filters[output], tap_list, range(position_count), result[output])
    return result, moments


@subroutine
def _backpropagate_filter(
    activations: FloatArray,
    weights: FloatArray,
    reverse_list: TapList,
    gradient: FloatArray,
    accumulate: bool,
    result: FloatArray,
    weight_gradient: FloatArray,
) -> None:
    """Compute the input and weight gradients in one pass, since both read the same rows.

    `weight_gradient` is empty if it is not required.
    """
    offsets, sources, taps = reverse_list
    length = activations.shape[1]
    tap_sums = allocate_aligned((len(weight_gradient), ROW_LANES))
    tap_sums.fill(0)
    for row in range(len(activations)):
        entries = range(np.uintp(offsets[row]), np.uintp(offsets[row + 1]))
        for start in range(0, length, ROW_LANES):
            count, offset = length - start, row * length + start
            inputs = load(ROW_LANES, activations, offset, count)
            sums = load(ROW_LANES, result, offset, count) if accumulate else zeros(ROW_LANES)
            for entry in entries:
                tap = taps[entry]
                values = load(ROW_LANES, gradient, sources[entry] * length + start, count)
                sums = multiply_add(weights[np.uintp(tap)], values, sums)
                if len(weight_gradient):
                    products = multiply_add(
                        inputs, values, load(ROW_LANES, tap_sums, tap * ROW_LANES, ROW_LANES)
                    )
                    store(tap_sums, tap * ROW_LANES, ROW_LANES, products)
            store(result, offset, count, where_positive(inputs, sums))
    for tap in range(len(weight_gradient)):
        weight_gradient[tap] = reduce_sum(load(ROW_LANES, tap_sums, tap * ROW_LANES, ROW_LANES))


@kernel
def _compute_gradients(
    features: FloatArray,
    norm_parameters: NormParameters,
    moments: FloatArray,
    filters: FloatArray,
    reverse_list: TapList,
    gradient: FloatArray,
    compute_filter_gradient: bool,
) -> tuple[FloatArray, FloatArray, FloatArray, FloatArray]:
    result = allocate_aligned(features.shape)
    scale_gradient = np.empty_like(moments[0])
    shift_gradient = np.empty_like(moments[0])
    filter_gradient = np.empty((len(filters), filters.shape[1] if compute_filter_gradient else 0), np.float32)
    for task in numba.prange(len(features)):
        channel = to_signed(task)
        plane, target = features[channel], result[channel]
        activations = _normalize_and_relu(plane, norm_parameters, moments, channel)
        for output in range(channel, len(gradient), len(features)):
            accumulate = output > channel
            _backpropagate_filter(
                activations,
                filters[output],
                reverse_list,
                gradient[output],
                accumulate,
                target,
                filter_gradient[output],
            )
        if moments.size:
            scale_gradient[channel], shift_gradient[channel] = backpropagate_norm(
                plane, norm_parameters, moments, channel, target, target
            )
    return result, filter_gradient, scale_gradient, shift_gradient
