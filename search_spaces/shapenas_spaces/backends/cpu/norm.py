"""Batch normalisation of (channel, position, image) arrays."""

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
from shapenas_spaces.backends.cpu.simd import load, multiply_add, reduce_sum, store, zeros
from shapenas_spaces.layers.conv2d import EPSILON, MOMENTUM

# (scale, shift, running mean, running variance, training)
NormParameters = tuple[FloatArray, FloatArray, FloatArray, FloatArray, bool]

_LANES = 32


def normalize(
    features: FloatArray, norm_parameters: NormParameters, residual: FloatArray | None
) -> tuple[FloatArray, BackwardFunction]:
    """Return `features` normalised by `norm_parameters`, plus `residual` if given.

    The backward function that is returned with it gives the gradients of the input, scale and shift.
    """
    result, moments = _normalize(features, norm_parameters, features[:0] if residual is None else residual)
    return result, lambda gradient: _compute_gradients(features, norm_parameters, moments, gradient)


@subroutine
def compute_moments(
    plane: FloatArray, norm_parameters: NormParameters, channel: int, moments: FloatArray
) -> None:
    """Write the mean and inverse standard deviation of `plane` to `moments[:, channel]`.

    In training this also updates the running statistics in `norm_parameters`.
    """
    _, _, means, variances, training = norm_parameters
    mean, variance, count = means[channel], variances[channel], plane.size
    if training:
        # Two passes: E[x²] - E[x]² cancels catastrophically when the mean is large.
        mean = _compute_sums(plane, plane, np.float32(0))[0] / np.float32(count)
        sums, vectorized_count = zeros(_LANES), count - count % _LANES
        for start in range(0, vectorized_count, _LANES):
            centered = multiply_add(1, load(_LANES, plane, start, _LANES), -mean)
            sums = multiply_add(centered, centered, sums)
        squares = reduce_sum(sums)
        for index in range(vectorized_count, count):
            squares += (plane.flat[index] - mean) ** 2
        variance = squares / np.float32(count)
        means[channel] += MOMENTUM * (mean - means[channel])
        variances[channel] += MOMENTUM * (squares / max(1, count - 1) - variances[channel])
    moments[0, channel], moments[1, channel] = mean, 1 / np.sqrt(variance + EPSILON)


@subroutine
def compute_affine(
    norm_parameters: NormParameters, moments: FloatArray, channel: int
) -> tuple[np.float32, np.float32]:
    """Return the gain and offset that normalise, scale and shift `channel`, given its `moments`."""
    gain = norm_parameters[0][channel] * moments[1, channel]
    return gain, norm_parameters[1][channel] - gain * moments[0, channel]


@subroutine
def backpropagate_norm(
    plane: FloatArray,
    norm_parameters: NormParameters,
    moments: FloatArray,
    channel: int,
    gradient: FloatArray,
    result: FloatArray,
) -> tuple[np.float32, np.float32]:
    """Write the gradient of `plane` to `result`, and return the gradients of the scale and shift.

    `result` may be the same array as `gradient`.
    """
    mean, inverse_std, count = moments[0, channel], moments[1, channel], plane.size
    shift_gradient, centered_dot = _compute_sums(gradient, plane, mean)
    gain = norm_parameters[0][channel] * inverse_std
    correction = -gain / np.float32(count) if norm_parameters[4] else np.float32(0)
    intercept, slope = correction * shift_gradient, correction * centered_dot * inverse_std * inverse_std
    for start in range(0, count, _LANES):
        centered = multiply_add(1, load(_LANES, plane, start, count - start), -mean)
        output_gradient = load(_LANES, gradient, start, count - start)
        store(
            result,
            start,
            count - start,
            multiply_add(gain, output_gradient, multiply_add(slope, centered, intercept)),
        )
    return centered_dot * inverse_std, shift_gradient


@subroutine
def _compute_sums(values: FloatArray, plane: FloatArray, mean: np.float32) -> tuple[np.float32, np.float32]:
    """Return the sum of `values`, and their dot product with `plane - mean`."""
    sums = products = zeros(_LANES)
    for start in range(0, plane.size, _LANES):
        vector = load(_LANES, values, start, plane.size - start)
        centered = multiply_add(1, load(_LANES, plane, start, plane.size - start), -mean)
        sums, products = multiply_add(1, vector, sums), multiply_add(vector, centered, products)
    return reduce_sum(sums), reduce_sum(products)


@subroutine
def _apply_affine(
    plane: FloatArray, gain: np.float32, offset: np.float32, residual: FloatArray, result: FloatArray
) -> None:
    for start in range(0, plane.size, _LANES):
        count = plane.size - start
        values = multiply_add(gain, load(_LANES, plane, start, count), offset)
        if residual.size:
            values = multiply_add(1, load(_LANES, residual, start, count), values)
        store(result, start, count, values)


@kernel
def _normalize(
    features: FloatArray, norm_parameters: NormParameters, residual: FloatArray
) -> tuple[FloatArray, FloatArray]:
    result, moments = allocate_aligned(features.shape), np.empty((2, len(features)), np.float32)
    for task in numba.prange(len(features)):
        channel = to_signed(task)
        compute_moments(features[channel], norm_parameters, channel, moments)
        gain, offset = compute_affine(norm_parameters, moments, channel)
        _apply_affine(features[channel], gain, offset, residual[channel : channel + 1], result[channel])
    return result, moments


@kernel
def _compute_gradients(
    features: FloatArray, norm_parameters: NormParameters, moments: FloatArray, gradient: FloatArray
) -> tuple[FloatArray, FloatArray, FloatArray]:
    result = allocate_aligned(features.shape)
    scale_gradient = np.empty_like(moments[0])
    shift_gradient = np.empty_like(moments[0])
    for task in numba.prange(len(features)):
        channel = to_signed(task)
        scale_gradient[channel], shift_gradient[channel] = backpropagate_norm(
            features[channel], norm_parameters, moments, channel, gradient[channel], result[channel]
        )
    return result, scale_gradient, shift_gradient
