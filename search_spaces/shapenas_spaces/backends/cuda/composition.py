# mypy: allow-untyped-defs, allow-untyped-decorators, allow-untyped-calls, allow-incomplete-defs
"""The composition of depthwise and pointwise filters, as one Triton launch in each direction.

torch's operators need seven launches for the same work, and launches bound the speed of small networks.
Both kernels run on a grid of (block of input channels, group), and loop over the group's output channels.
"""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from shapenas_spaces.backends.cuda.launch import launch_kernel

MAX_TAP_COUNT = 32
BLOCK_SIZES = {"BLOCK_OUTPUTS": 16, "BLOCK_TAPS": MAX_TAP_COUNT, "BLOCK_INPUTS": 8}

_compile_kernel = triton.jit(do_not_specialize=["out_channels", "in_channels", "tap_count"])


def compose_filters(depthwise: Tensor, pointwise: Tensor, groups: int, dtype: torch.dtype) -> Tensor:
    """Return `pointwise[o, i] * depthwise[i, h, w]` in each of `groups`, channels-last and as `dtype`.

    `depthwise` and `pointwise` are convolution weights. `depthwise` has at most `MAX_TAP_COUNT` taps.
    """
    filters = _apply_composition(
        depthwise.flatten(1).contiguous(), pointwise.flatten(1).contiguous(), groups, dtype
    )
    return torch.unflatten(filters, 1, depthwise.shape[2:]).permute(0, 3, 1, 2)


@triton.jit
def _locate_depthwise(in_channels, tap_count, BLOCK_TAPS: tl.constexpr, BLOCK_INPUTS: tl.constexpr):
    taps = tl.arange(0, BLOCK_TAPS)[None, :, None]
    inputs = tl.program_id(0) * BLOCK_INPUTS + tl.arange(0, BLOCK_INPUTS)[None, None, :]
    offsets = (tl.program_id(1) * in_channels + inputs) * tap_count + taps
    return taps, inputs, offsets, (taps < tap_count) & (inputs < in_channels)


@triton.jit
def _locate_outputs(start, out_channels, BLOCK_OUTPUTS: tl.constexpr):
    outputs = start + tl.arange(0, BLOCK_OUTPUTS)[:, None, None]
    return tl.program_id(1) * out_channels + outputs, outputs < out_channels


@_compile_kernel
def multiply_filters(
    depthwise,
    pointwise,
    filters,
    out_channels,
    in_channels,
    tap_count,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_TAPS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
):
    """Write `filters` (output, tap, input) from `depthwise` (input, tap) and `pointwise` (output, input)."""
    taps, inputs, offsets, mask = _locate_depthwise(in_channels, tap_count, BLOCK_TAPS, BLOCK_INPUTS)
    tap_weights = tl.load(depthwise + offsets, mask=mask, other=0.0).to(tl.float32)
    for start in range(0, out_channels, BLOCK_OUTPUTS):
        outputs, output_mask = _locate_outputs(start, out_channels, BLOCK_OUTPUTS)
        pair_mask = output_mask & (inputs < in_channels)
        pair_weights = tl.load(pointwise + outputs * in_channels + inputs, mask=pair_mask, other=0.0)
        pointers = filters + (outputs * tap_count + taps) * in_channels + inputs
        tl.store(pointers, pair_weights * tap_weights, mask=output_mask & mask)


@_compile_kernel
def backpropagate_filters(
    depthwise,
    pointwise,
    filter_gradient,
    depthwise_gradient,
    pointwise_gradient,
    out_channels,
    in_channels,
    tap_count,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_TAPS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
):
    """Write `depthwise_gradient` and `pointwise_gradient`, given the `filter_gradient` of the product."""
    taps, inputs, offsets, mask = _locate_depthwise(in_channels, tap_count, BLOCK_TAPS, BLOCK_INPUTS)
    tap_weights = tl.load(depthwise + offsets, mask=mask, other=0.0).to(tl.float32)
    tap_sums = tl.zeros((BLOCK_OUTPUTS, BLOCK_TAPS, BLOCK_INPUTS), tl.float32)
    for start in range(0, out_channels, BLOCK_OUTPUTS):
        outputs, output_mask = _locate_outputs(start, out_channels, BLOCK_OUTPUTS)
        pair_offsets, pair_mask = outputs * in_channels + inputs, output_mask & (inputs < in_channels)
        pointers = filter_gradient + (outputs * tap_count + taps) * in_channels + inputs
        gradient = tl.load(pointers, mask=output_mask & mask, other=0.0).to(tl.float32)
        pair_sums = tl.sum(gradient * tap_weights, axis=1, keep_dims=True)
        tl.store(pointwise_gradient + pair_offsets, pair_sums, mask=pair_mask)
        tap_sums += gradient * tl.load(pointwise + pair_offsets, mask=pair_mask, other=0.0)
    tl.store(depthwise_gradient + offsets, tl.sum(tap_sums, axis=0, keep_dims=True), mask=mask)


class _Composition(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, depthwise: Tensor, pointwise: Tensor, groups: int, dtype: torch.dtype
    ) -> Tensor:
        context.save_for_backward(depthwise, pointwise)
        context.groups = groups
        filters: Tensor = _run_forward(depthwise, pointwise, groups, dtype)
        return filters

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return *_run_backward(*context.saved_tensors, context.groups, gradient.contiguous()), None, None


def _launch(kernel: Any, depthwise: Tensor, pointwise: Tensor, groups: int, *tensors: Tensor) -> None:
    out_channels, in_channels = len(pointwise) // groups, pointwise.shape[1]
    grid = triton.cdiv(in_channels, BLOCK_SIZES["BLOCK_INPUTS"]), groups
    sizes = out_channels, in_channels, depthwise.shape[1]
    launch_kernel(kernel, grid, depthwise, pointwise, *tensors, *sizes, **BLOCK_SIZES)


def _allocate_forward(depthwise: Tensor, pointwise: Tensor, groups: int, dtype: torch.dtype) -> Tensor:
    return pointwise.new_empty((len(pointwise), depthwise.shape[1], pointwise.shape[1]), dtype=dtype)


@torch.library.custom_op("shapenas::compose_filters", mutates_args=())
def _run_forward(depthwise: Tensor, pointwise: Tensor, groups: int, dtype: torch.dtype) -> Tensor:
    filters = _allocate_forward(depthwise, pointwise, groups, dtype)
    _launch(multiply_filters, depthwise, pointwise, groups, filters)
    return filters


def _allocate_backward(depthwise: Tensor, pointwise: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return torch.empty_like(depthwise), torch.empty_like(pointwise)


@torch.library.custom_op("shapenas::compose_filters_backward", mutates_args=())
def _run_backward(
    depthwise: Tensor, pointwise: Tensor, groups: int, gradient: Tensor
) -> tuple[Tensor, Tensor]:
    gradients = _allocate_backward(depthwise, pointwise)
    _launch(backpropagate_filters, depthwise, pointwise, groups, gradient, *gradients)
    return gradients


_run_forward.register_fake(_allocate_forward)
_run_backward.register_fake(_allocate_backward)
_apply_composition: Callable[..., Tensor] = _Composition.apply
