# mypy: allow-untyped-defs, allow-untyped-decorators, allow-untyped-calls, allow-incomplete-defs
"""Triton kernels for batch normalisation of a (row, channel) matrix, with a ReLU or a residual.

Each pass takes two launches on a grid of (channel block, partition of the rows). The first writes two sums
per partition and channel. In the second, every program adds those up in a fixed order, then transforms its
own rows. No atomics are used, so the result is deterministic. Arithmetic is float32 for any input type.

Channel counts and row strides are passed in units of `ALIGNMENT` elements. The compiler can then prove
alignment and vectorise accesses without one compilation per channel count. Flags are run-time arguments,
and integers are not specialised, for the same reason.
"""

import triton
import triton.language as tl

_INTEGER_PARAMETERS = (
    "row_count",
    "channel_units",
    "feature_stride",
    "residual_stride",
    "gradient_stride",
    "is_training",
    "apply_relu",
    "has_residual",
)


def _compile_kernel(function):
    parameters = function.__code__.co_varnames[: function.__code__.co_argcount]
    return triton.jit(do_not_specialize=[name for name in parameters if name in _INTEGER_PARAMETERS])(
        function
    )


@triton.jit
def _get_channels(channel_count, BLOCK_CHANNELS: tl.constexpr):
    channels = tl.program_id(0) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    return channels, channels < channel_count


@triton.jit
def _get_writer_mask(channels, channel_count):
    """Only the first partition writes the per-channel results, which all partitions compute."""
    return channels < tl.where(tl.program_id(1) == 0, channel_count, 0)


@triton.jit
def _get_rows(start, row_count, channel_mask, BLOCK_ROWS: tl.constexpr):
    rows = start + tl.arange(0, BLOCK_ROWS)
    return rows.to(tl.int64)[:, None], (rows < row_count)[:, None] & channel_mask[None, :]


@triton.jit
def _load(pointers, mask):
    return tl.load(pointers, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def _store_partial_sums(partial_sums, first, second, channels, channel_mask, channel_count):
    pointers = partial_sums + tl.program_id(1) * 2 * channel_count + channels
    tl.store(pointers, tl.sum(first, axis=0), mask=channel_mask)
    tl.store(pointers + channel_count, tl.sum(second, axis=0), mask=channel_mask)


@triton.jit
def _reduce_partial_sums(
    partial_sums,
    channels,
    channel_mask,
    channel_count,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
):
    first = tl.zeros((BLOCK_ROWS, BLOCK_CHANNELS), tl.float32)
    second = tl.zeros((BLOCK_ROWS, BLOCK_CHANNELS), tl.float32)
    for start in range(0, tl.num_programs(1), BLOCK_ROWS):
        partitions, mask = _get_rows(start, tl.num_programs(1), channel_mask, BLOCK_ROWS)
        pointers = partial_sums + partitions * 2 * channel_count + channels[None, :]
        first += _load(pointers, mask)
        second += _load(pointers + channel_count, mask)
    return tl.sum(first, axis=0), tl.sum(second, axis=0)


@triton.jit
def _load_parameters(moments, scale, shift, channels, channel_mask, channel_count):
    return (
        _load(moments + channels, channel_mask)[None, :],
        _load(moments + channel_count + channels, channel_mask)[None, :],
        _load(scale + channels, channel_mask)[None, :],
        _load(shift + channels, channel_mask)[None, :],
    )


@triton.jit
def _mask_gradient(gradient, normalized, scale, shift, apply_relu):
    """Recompute the ReLU's input, which is cheaper than reading its output."""
    if apply_relu != 0:
        gradient = tl.where(normalized * scale + shift <= 0, 0.0, gradient)
    return gradient


@_compile_kernel
def sum_moments(
    features,
    partial_sums,
    row_count,
    channel_units,
    feature_stride,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    ALIGNMENT: tl.constexpr,
):
    """Write the sums of d and d² to `partial_sums`, where d is `features` minus its first row.

    Subtracting a sample keeps E[d²] - E[d]² accurate when the mean is large.
    """
    channel_count = channel_units * ALIGNMENT
    channels, channel_mask = _get_channels(channel_count, BLOCK_CHANNELS)
    pivot = _load(features + channels, channel_mask)[None, :]
    sums = tl.zeros((BLOCK_ROWS, BLOCK_CHANNELS), tl.float32)
    squares = tl.zeros((BLOCK_ROWS, BLOCK_CHANNELS), tl.float32)
    for start in range(tl.program_id(1) * BLOCK_ROWS, row_count, tl.num_programs(1) * BLOCK_ROWS):
        rows, mask = _get_rows(start, row_count, channel_mask, BLOCK_ROWS)
        values = _load(features + rows * (feature_stride * ALIGNMENT) + channels[None, :], mask)
        differences = tl.where(mask, values - pivot, 0.0)
        sums += differences
        squares += differences * differences
    _store_partial_sums(partial_sums, sums, squares, channels, channel_mask, channel_count)


@_compile_kernel
def normalize_rows(
    features,
    residual,
    output,
    partial_sums,
    moments,
    scale,
    shift,
    running_mean,
    running_var,
    momentum,
    epsilon,
    row_count,
    channel_units,
    feature_stride,
    residual_stride,
    is_training,
    apply_relu,
    has_residual,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    ALIGNMENT: tl.constexpr,
):
    """Write the normalised `features` to `output`, and their mean and inverse deviation to `moments`.

    In training, the statistics come from `partial_sums`, and update `running_mean` and `running_var`.
    """
    channel_count = channel_units * ALIGNMENT
    channels, channel_mask = _get_channels(channel_count, BLOCK_CHANNELS)
    writer_mask = _get_writer_mask(channels, channel_count)
    if is_training != 0:
        sums, squares = _reduce_partial_sums(
            partial_sums, channels, channel_mask, channel_count, BLOCK_ROWS, BLOCK_CHANNELS
        )
        mean_difference = sums / row_count
        mean = _load(features + channels, channel_mask) + mean_difference
        variance = squares / row_count - mean_difference * mean_difference
        variance = tl.where(variance < 0, 0.0, variance)
        unbiased_variance = variance * row_count / tl.maximum(row_count - 1, 1)
        old_mean = _load(running_mean + channels, writer_mask)
        old_variance = _load(running_var + channels, writer_mask)
        tl.debug_barrier()  # Several warps may hold one channel; all must read before one writes.
        tl.store(running_mean + channels, old_mean + momentum * (mean - old_mean), mask=writer_mask)
        new_variance = old_variance + momentum * (unbiased_variance - old_variance)
        tl.store(running_var + channels, new_variance, mask=writer_mask)
    else:
        mean = _load(running_mean + channels, channel_mask)
        variance = _load(running_var + channels, channel_mask)
    inverse_std = tl.rsqrt(variance + epsilon)
    tl.store(moments + channels, mean, mask=writer_mask)
    tl.store(moments + channel_count + channels, inverse_std, mask=writer_mask)

    scales = _load(scale + channels, channel_mask)[None, :]
    shifts = _load(shift + channels, channel_mask)[None, :]
    for start in range(tl.program_id(1) * BLOCK_ROWS, row_count, tl.num_programs(1) * BLOCK_ROWS):
        rows, mask = _get_rows(start, row_count, channel_mask, BLOCK_ROWS)
        values = _load(features + rows * (feature_stride * ALIGNMENT) + channels[None, :], mask)
        result = (values - mean[None, :]) * inverse_std[None, :] * scales + shifts
        if apply_relu != 0:
            result = tl.where(result <= 0, 0.0, result)  # NaN passes, as in torch.
        if has_residual != 0:
            result += _load(residual + rows * (residual_stride * ALIGNMENT) + channels[None, :], mask)
        tl.store(output + rows * channel_count + channels[None, :], result, mask=mask)


@_compile_kernel
def sum_gradients(
    features,
    output_gradient,
    partial_sums,
    moments,
    scale,
    shift,
    row_count,
    channel_units,
    feature_stride,
    gradient_stride,
    apply_relu,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    ALIGNMENT: tl.constexpr,
):
    """Write each partition's part of the gradients of `shift` and `scale` to `partial_sums`."""
    channel_count = channel_units * ALIGNMENT
    channels, channel_mask = _get_channels(channel_count, BLOCK_CHANNELS)
    mean, inverse_std, scales, shifts = _load_parameters(
        moments, scale, shift, channels, channel_mask, channel_count
    )
    sums = tl.zeros((BLOCK_ROWS, BLOCK_CHANNELS), tl.float32)
    products = tl.zeros((BLOCK_ROWS, BLOCK_CHANNELS), tl.float32)
    for start in range(tl.program_id(1) * BLOCK_ROWS, row_count, tl.num_programs(1) * BLOCK_ROWS):
        rows, mask = _get_rows(start, row_count, channel_mask, BLOCK_ROWS)
        values = _load(features + rows * (feature_stride * ALIGNMENT) + channels[None, :], mask)
        gradient = _load(output_gradient + rows * (gradient_stride * ALIGNMENT) + channels[None, :], mask)
        normalized = (values - mean) * inverse_std
        gradient = _mask_gradient(gradient, normalized, scales, shifts, apply_relu)
        sums += gradient
        products += gradient * normalized
    _store_partial_sums(partial_sums, sums, products, channels, channel_mask, channel_count)


@_compile_kernel
def backpropagate_rows(
    features,
    output_gradient,
    feature_gradient,
    scale_gradient,
    shift_gradient,
    partial_sums,
    moments,
    scale,
    shift,
    row_count,
    channel_units,
    feature_stride,
    gradient_stride,
    is_training,
    apply_relu,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    ALIGNMENT: tl.constexpr,
):
    """Write `feature_gradient`, `scale_gradient` and `shift_gradient`, given `sum_gradients`' results."""
    channel_count = channel_units * ALIGNMENT
    channels, channel_mask = _get_channels(channel_count, BLOCK_CHANNELS)
    writer_mask = _get_writer_mask(channels, channel_count)
    mean, inverse_std, scales, shifts = _load_parameters(
        moments, scale, shift, channels, channel_mask, channel_count
    )
    sums, products = _reduce_partial_sums(
        partial_sums, channels, channel_mask, channel_count, BLOCK_ROWS, BLOCK_CHANNELS
    )
    tl.store(shift_gradient + channels, sums, mask=writer_mask)
    tl.store(scale_gradient + channels, products, mask=writer_mask)

    # In evaluation, the statistics do not depend on the batch.
    intercept = tl.where(is_training != 0, sums / row_count, 0.0)[None, :]
    slope = tl.where(is_training != 0, products / row_count, 0.0)[None, :]
    for start in range(tl.program_id(1) * BLOCK_ROWS, row_count, tl.num_programs(1) * BLOCK_ROWS):
        rows, mask = _get_rows(start, row_count, channel_mask, BLOCK_ROWS)
        values = _load(features + rows * (feature_stride * ALIGNMENT) + channels[None, :], mask)
        gradient = _load(output_gradient + rows * (gradient_stride * ALIGNMENT) + channels[None, :], mask)
        normalized = (values - mean) * inverse_std
        gradient = _mask_gradient(gradient, normalized, scales, shifts, apply_relu)
        result = scales * inverse_std * (gradient - intercept - slope * normalized)
        tl.store(feature_gradient + rows * channel_count + channels[None, :], result, mask=mask)
