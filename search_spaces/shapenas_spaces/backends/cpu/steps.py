"""The mapping of 2-D layers to kernels. A step is one kernel call, which covers one or two layers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from shapenas_spaces.backends.cpu.depthwise import convolve_depthwise
from shapenas_spaces.backends.cpu.grouped_conv import convolve_grouped
from shapenas_spaces.backends.cpu.jit import BackwardFunction, FloatArray
from shapenas_spaces.backends.cpu.norm import NormParameters, normalize
from shapenas_spaces.backends.cpu.pool import average_pool, max_pool
from shapenas_spaces.backends.cpu.taps import TapList, make_tap_lists
from shapenas_spaces.layers.conv2d import GroupedConv2d, Pool2d, ReluDepthwiseConv2d, ScaledBatchNorm2d
from shapenas_spaces.layers.kernel_spec import POINTWISE, KernelSpec


class StepInput(NamedTuple):
    """The input of a step, and the gradients that its backward function must compute."""

    planes: FloatArray  # (channel, position, image)
    size: tuple[int, int]  # (height, width)
    residual: FloatArray | None
    requires_input_gradient: bool
    requires_filter_gradient: bool


class Step(ABC):
    """One kernel call with its backward function."""

    kernel_spec = POINTWISE

    def get_weights(self, scale: Tensor | None) -> Sequence[Tensor]:
        """Return the differentiable tensors that the kernel reads, filters first. A norm takes `scale`."""
        return ()

    @abstractmethod
    def run(self, source: StepInput, weights: Sequence[FloatArray]) -> tuple[FloatArray, BackwardFunction]:
        """Return the output for `source` and the backward function. `weights` match `get_weights`."""


class NormStep(Step):
    """Batch normalisation by `layer`, plus the residual."""

    def __init__(self, layer: ScaledBatchNorm2d) -> None:
        self._layer = layer

    def get_weights(self, scale: Tensor | None) -> Sequence[Tensor]:
        return self._layer.get_scale_and_shift(scale)

    def get_parameters(self, weights: Sequence[FloatArray]) -> NormParameters:
        """Return the kernel's view of the layer, with the scale and the shift in `weights`."""
        (scale, shift), layer = weights, self._layer
        return scale, shift, layer.running_mean.numpy(), layer.running_var.numpy(), layer.training

    def run(self, source: StepInput, weights: Sequence[FloatArray]) -> tuple[FloatArray, BackwardFunction]:
        return normalize(source.planes, self.get_parameters(weights), source.residual)


class _DepthwiseStep(Step):
    def __init__(self, layer: ReluDepthwiseConv2d, norm: NormStep | None = None) -> None:
        self._layer, self._norm, self.kernel_spec = layer, norm, layer.kernel_spec

    def get_weights(self, scale: Tensor | None) -> Sequence[Tensor]:
        return self._layer.weight, *(self._norm.get_weights(None) if self._norm else ())

    def run(self, source: StepInput, weights: Sequence[FloatArray]) -> tuple[FloatArray, BackwardFunction]:
        norm_parameters = self._norm.get_parameters(weights[1:]) if self._norm else None
        tap_lists = _get_tap_lists(self.kernel_spec, *source.size)
        return convolve_depthwise(
            source.planes, norm_parameters, weights[0], tap_lists, source.requires_filter_gradient
        )


class _GroupedConvStep(Step):
    def __init__(self, layer: GroupedConv2d, apply_relu: bool = False) -> None:
        self._layer, self._apply_relu, self.kernel_spec = layer, apply_relu, layer.kernel_spec

    def get_weights(self, scale: Tensor | None) -> Sequence[Tensor]:
        return (self._layer.weight,)

    def run(self, source: StepInput, weights: Sequence[FloatArray]) -> tuple[FloatArray, BackwardFunction]:
        tap_lists = None if self.kernel_spec == POINTWISE else _get_tap_lists(self.kernel_spec, *source.size)
        required_gradients = source.requires_input_gradient, source.requires_filter_gradient
        return convolve_grouped(source.planes, weights[0], tap_lists, self._apply_relu, required_gradients)


class _PoolStep(Step):
    def __init__(self, layer: Pool2d) -> None:
        self._pool, self.kernel_spec = max_pool if layer.maximum else average_pool, layer.kernel_spec

    def run(self, source: StepInput, weights: Sequence[FloatArray]) -> tuple[FloatArray, BackwardFunction]:
        return self._pool(source.planes, _get_tap_lists(self.kernel_spec, *source.size))


# The keys are exact types: a subclass may override `forward`, so it runs in plain torch.
_STEP_FACTORIES: dict[tuple[type, ...], Callable[..., Step]] = {
    (ScaledBatchNorm2d, ReluDepthwiseConv2d): lambda norm, layer: _DepthwiseStep(layer, NormStep(norm)),
    (nn.ReLU, GroupedConv2d): lambda _, layer: _GroupedConvStep(layer, apply_relu=True),
    (ReluDepthwiseConv2d,): _DepthwiseStep,
    (GroupedConv2d,): _GroupedConvStep,
    (ScaledBatchNorm2d,): NormStep,
    (Pool2d,): _PoolStep,
}


def plan_steps(layers: Sequence[nn.Module]) -> tuple[list[Step], Sequence[nn.Module]]:
    """Return the steps for the longest prefix of `layers` that has kernels, and the layers after it."""
    steps, types, start = [], tuple(map(type, layers)), 0
    while start < len(layers):
        pattern = types[start : start + 2]
        if pattern not in _STEP_FACTORIES and (pattern := pattern[:1]) not in _STEP_FACTORIES:
            break
        steps.append(_STEP_FACTORIES[pattern](*layers[start : start + len(pattern)]))
        start += len(pattern)
    return steps, layers[start:]


@cache
def _get_tap_lists(kernel_spec: KernelSpec, height: int, width: int) -> tuple[TapList, TapList]:
    """Return the tap list of `kernel_spec` and its transpose. Taps in the zero padding are omitted."""
    numbered = torch.arange(1.0, height * width + 1).view(1, 1, height, width)
    numbered, padding = kernel_spec.pad_features(numbered)
    patches = functional.unfold(
        numbered, kernel_spec.shape, kernel_spec.dilation, padding, kernel_spec.stride
    )
    positions = patches[0].T.long().numpy() - 1
    outputs, taps = np.nonzero(positions >= 0)
    return make_tap_lists(positions[outputs, taps], height * width, outputs, len(positions), taps)
