"""The Triton normalisation kernels as a differentiable function."""

import math
from collections.abc import Callable
from typing import Any

import torch
import triton
from torch import Tensor, nn

from shapenas_spaces.backends.cuda import norm_kernels
from shapenas_spaces.backends.cuda.launch import launch_kernel
from shapenas_spaces.layers.conv2d import EPSILON, MOMENTUM

TILE_SIZE = 4096  # 16 elements per thread.
_MIN_BLOCK_CHANNELS, _MAX_BLOCK_CHANNELS = 16, 64
_VECTOR_LENGTH = 8  # bfloat16 values in a 128-bit access.
_MAX_PARTITION_COUNT = 512  # About four programs per multiprocessor of an H100.


def normalize_channels(
    layer: nn.BatchNorm1d | nn.BatchNorm2d,
    features: Tensor,
    scale: Tensor,
    shift: Tensor,
    residual: Tensor | None = None,
    *,
    apply_relu: bool = False,
) -> Tensor:
    """Return the batch normalisation of `features`, stored channels-last.

    Args:
        layer: The owner of the running statistics and the training flag.
        features: (image, channel, *position). Any layout but channels-last, or a channel slice of it, is
            copied first.
        scale: The factor for each normalised channel.
        shift: The offset for each scaled channel.
        residual: A tensor to add last, after any ReLU.
        apply_relu: Whether a ReLU follows the shift.
    """
    channels_last = features.movedim(1, -1)
    rows = _apply_fused_norm(
        channels_last.flatten(0, -2),
        None if residual is None else residual.movedim(1, -1).flatten(0, -2),
        scale.contiguous(),
        shift.contiguous(),
        layer.running_mean,
        layer.running_var,
        layer.training,
        apply_relu,
    )
    return rows.view(channels_last.shape).movedim(-1, 1)


class _FusedNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        rows: Tensor,
        residual: Tensor | None,
        scale: Tensor,
        shift: Tensor,
        running_mean: Tensor,
        running_var: Tensor,
        is_training: bool,
        apply_relu: bool,
    ) -> Tensor:
        rows = _pack_channels(rows)
        residual = None if residual is None else _pack_channels(residual)
        output: Tensor
        output, moments = _run_forward(
            rows, residual, scale, shift, running_mean, running_var, is_training, apply_relu
        )
        context.save_for_backward(rows, moments, scale, shift)
        context.flags = is_training, apply_relu
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        row_gradient, scale_gradient, shift_gradient = _run_backward(
            _pack_channels(gradient), *context.saved_tensors, *context.flags
        )
        residual_gradient = gradient if context.needs_input_grad[1] else None
        return row_gradient, residual_gradient, scale_gradient, shift_gradient, None, None, None, None


def _pack_channels(rows: Tensor) -> Tensor:
    """Return `rows` with adjacent channels. The kernels accept any distance between rows."""
    return rows if rows.stride(1) == 1 else rows.contiguous()


class _Launch:
    """The grid, the shared arguments and the partial sums of one pass over equally shaped matrices."""

    def __init__(self, rows: Tensor, other_rows: Tensor) -> None:
        row_count, channel_count = rows.shape
        strides = rows.stride(0), other_rows.stride(0)
        alignment = _VECTOR_LENGTH if math.gcd(channel_count, *strides) % _VECTOR_LENGTH == 0 else 1
        block_channels = triton.next_power_of_2(channel_count)
        block_channels = min(max(block_channels, _MIN_BLOCK_CHANNELS), _MAX_BLOCK_CHANNELS)
        block_rows = TILE_SIZE // block_channels
        # Every program reads all partial sums, so that traffic grows with the square of the partition count.
        # The count depends only on the shape, so the order of summation is the same on every device.
        partition_count = min(
            triton.cdiv(row_count, block_rows), math.isqrt(row_count // 4) + 1, _MAX_PARTITION_COUNT
        )
        self.grid = triton.cdiv(channel_count, block_channels), partition_count
        self.other_stride = strides[1] // alignment
        self.arguments = {
            "partial_sums": rows.new_empty((partition_count, 2, channel_count), dtype=torch.float32),
            "row_count": row_count,
            "channel_units": channel_count // alignment,
            "feature_stride": strides[0] // alignment,
            "BLOCK_ROWS": block_rows,
            "BLOCK_CHANNELS": block_channels,
            "ALIGNMENT": alignment,
        }
        self._rows = rows

    def run(self, kernel: Any, **arguments: object) -> None:
        launch_kernel(kernel, self.grid, self._rows, **self.arguments, **arguments)


def _allocate_forward(rows: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return rows.new_empty(rows.shape), rows.new_empty((2, rows.shape[1]), dtype=torch.float32)


@torch.library.custom_op("shapenas::batch_norm", mutates_args=("running_mean", "running_var"))
def _run_forward(
    rows: Tensor,
    residual: Tensor | None,
    scale: Tensor,
    shift: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    is_training: bool,
    apply_relu: bool,
) -> tuple[Tensor, Tensor]:
    output, moments = _allocate_forward(rows)
    addend = rows if residual is None else residual  # The kernel needs a valid pointer either way.
    launch = _Launch(rows, addend)
    if is_training:
        launch.run(norm_kernels.sum_moments)
    launch.run(
        norm_kernels.normalize_rows,
        residual=addend,
        output=output,
        moments=moments,
        scale=scale,
        shift=shift,
        running_mean=running_mean,
        running_var=running_var,
        momentum=MOMENTUM,
        epsilon=EPSILON,
        residual_stride=launch.other_stride,
        is_training=int(is_training),
        apply_relu=int(apply_relu),
        has_residual=int(residual is not None),
    )
    return output, moments


def _allocate_backward(
    gradient: Tensor, rows: Tensor, moments: Tensor, scale: Tensor, shift: Tensor, *_: object
) -> tuple[Tensor, Tensor, Tensor]:
    return rows.new_empty(rows.shape), torch.empty_like(scale), torch.empty_like(shift)


@torch.library.custom_op("shapenas::batch_norm_backward", mutates_args=())
def _run_backward(
    gradient: Tensor,
    rows: Tensor,
    moments: Tensor,
    scale: Tensor,
    shift: Tensor,
    is_training: bool,
    apply_relu: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    row_gradient, scale_gradient, shift_gradient = _allocate_backward(gradient, rows, moments, scale, shift)
    launch = _Launch(rows, gradient)
    launch.arguments |= {
        "output_gradient": gradient,
        "moments": moments,
        "scale": scale,
        "shift": shift,
        "gradient_stride": launch.other_stride,
        "apply_relu": int(apply_relu),
    }
    launch.run(norm_kernels.sum_gradients)
    launch.run(
        norm_kernels.backpropagate_rows,
        feature_gradient=row_gradient,
        scale_gradient=scale_gradient,
        shift_gradient=shift_gradient,
        is_training=int(is_training),
    )
    return row_gradient, scale_gradient, shift_gradient


_run_forward.register_fake(_allocate_forward)
_run_backward.register_fake(_allocate_backward)
_apply_fused_norm: Callable[..., Tensor] = _FusedNorm.apply
