"""The modules of the operations on an edge.

Every `forward` takes the arguments of `Backend.run_layers`: `features`, a per-channel `scale` for the final
normalisation, and a `residual` to add. A module with an `edge_count` runs the operation for several edges
that share their input, and orders its output channels (edge, channel).
"""

from abc import ABC, abstractmethod
from dataclasses import replace

import torch
from torch import Tensor, nn

from shapenas_spaces.backends.base import BackendModule
from shapenas_spaces.layers.conv2d import GroupedConv2d, Pool2d, ReluDepthwiseConv2d, ScaledBatchNorm2d
from shapenas_spaces.layers.kernel_spec import KernelSpec
from shapenas_spaces.multiview.operation_registry import EdgeSpec, get_operation_factory

# name: (kernel size, dilation, repetitions of ReLU → depthwise → pointwise → batch norm)
_CONVOLUTIONS = {"sep_3": (3, 1, 2), "sep_5": (5, 1, 2), "dil_3": (3, 2, 1), "dil_5": (5, 2, 1)}
POOLS = ("avg_pool", "max_pool")


class LayerSequence(nn.Sequential, BackendModule):
    """Layers that the backend runs in order, and may fuse."""

    def forward(self, input: Tensor, scale: Tensor | None = None, residual: Tensor | None = None) -> Tensor:
        """Apply the layers to `input`, with `scale` and `residual`."""
        return self.backend.run_layers(list(self), input, scale, residual)


class ReluOperation(BackendModule, ABC):
    """An operation that starts with a ReLU, which it can share with others of the same input."""

    def forward(
        self, features: Tensor, scale: Tensor | None = None, residual: Tensor | None = None
    ) -> Tensor:
        """Apply the operation to `features`, with `scale` and `residual`."""
        return self.run_shared(self.backend.share_input(features), scale, residual)

    @abstractmethod
    def run_shared(self, shared_input: Tensor, scale: Tensor | None, residual: Tensor | None) -> Tensor:
        """Do as `forward`, given the `shared_input` that `Backend.share_input` returned."""


class SeparableConvolution(ReluOperation):
    """The separable or dilated convolution `name`, for `edge_count` edges of `spec`."""

    def __init__(self, name: str, spec: EdgeSpec, edge_count: int = 1) -> None:
        super().__init__()
        size, dilation, repetitions = _CONVOLUTIONS[name]
        channels, total_channels = spec.channels, edge_count * spec.channels
        kernel_spec = _make_kernel_spec(spec, size, dilation)
        layers: list[nn.Module] = [
            ReluDepthwiseConv2d(channels, kernel_spec, edge_count),
            GroupedConv2d(channels, channels, edge_count),
        ]
        for _ in range(repetitions - 1):
            layers += [
                ScaledBatchNorm2d(total_channels, affine=spec.affine),
                ReluDepthwiseConv2d(total_channels, replace(kernel_spec, stride=1)),
                GroupedConv2d(channels, channels, edge_count),
            ]
        self.layers = nn.ModuleList(layers)
        self.norm = ScaledBatchNorm2d(total_channels, affine=spec.affine)

    def run_shared(self, shared_input: Tensor, scale: Tensor | None, residual: Tensor | None) -> Tensor:
        return self.backend.run_shared_layers([*self.layers, self.norm], shared_input, scale, residual)


class FactorizedReduce(ReluOperation):
    """The stride-2 skip connection: half of `out_channels` read the even pixels, and half the odd ones."""

    def __init__(
        self, in_channels: int, out_channels: int, edge_count: int = 1, *, affine: bool = True
    ) -> None:
        super().__init__()
        self.half_channels = (out_channels - out_channels // 2, out_channels // 2)
        self.relu = nn.ReLU()
        self.even, self.odd = (
            GroupedConv2d(
                in_channels, edge_count * channels, kernel_spec=KernelSpec(1, stride=2, start=start)
            )
            for start, channels in enumerate(self.half_channels)
        )
        self.norm = ScaledBatchNorm2d(edge_count * out_channels, affine=affine)

    def run_shared(self, shared_input: Tensor, scale: Tensor | None, residual: Tensor | None) -> Tensor:
        backend = self.backend
        halves = [
            backend.split_channels(
                backend.run_shared_layers([self.relu, convolution], shared_input), channels
            )
            for convolution, channels in zip((self.even, self.odd), self.half_channels, strict=True)
        ]
        joined = backend.concatenate_channels([half for edge in zip(*halves, strict=True) for half in edge])
        return backend.run_layers([self.norm], joined, scale, residual)


class UserOperation(BackendModule):
    """The registered operation `name` in plain torch, with one module for each of `edge_count` edges."""

    def __init__(self, name: str, spec: EdgeSpec, edge_count: int = 1) -> None:
        super().__init__()
        self.name, self.stride = name, spec.stride
        self.edges = nn.ModuleList()
        for _ in range(edge_count):
            if not isinstance(module := get_operation_factory(name)(spec), nn.Module):
                raise TypeError(f"the factory of operation {name!r} must return an nn.Module; got {module!r}")
            self.edges.append(module)

    def forward(
        self, features: Tensor, scale: Tensor | None = None, residual: Tensor | None = None
    ) -> Tensor:
        """Apply each edge's module to `features`, with `scale` and `residual`."""
        # Other edges read `features` too, so a module that works in place must get a copy.
        outputs = [module(features.clone(memory_format=torch.contiguous_format)) for module in self.edges]
        expected_shape = (*features.shape[:2], *(-(-side // self.stride) for side in features.shape[2:]))
        if outputs[0].shape != expected_shape:
            raise ValueError(
                f"operation {self.name!r} at stride {self.stride} must map shape {tuple(features.shape)} to "
                f"{expected_shape}; got {tuple(outputs[0].shape)}"
            )
        result = self.backend.concatenate_channels(outputs)
        if scale is not None:
            result = result * scale.to(result.dtype)[:, None, None]
        return result if residual is None else residual + result


def build_pool(name: str, spec: EdgeSpec) -> Pool2d:
    """Return the 3×3 pool `name`, one of `POOLS`, for an edge of `spec`."""
    return Pool2d(_make_kernel_spec(spec, 3), maximum=name == "max_pool")


def build_operation(name: str, spec: EdgeSpec, edge_count: int = 1) -> nn.Module:
    """Return the operation `name` for `edge_count` edges of `spec`.

    Pools and the stride-1 skip connection have no weights, and ignore `edge_count`.

    Raises:
        ValueError: If `name` is neither built in nor registered.
    """
    if name in _CONVOLUTIONS:
        return SeparableConvolution(name, spec, edge_count)
    if name in POOLS:
        return LayerSequence(build_pool(name, spec))
    if name != "skip":
        return UserOperation(name, spec, edge_count)
    if spec.stride == 1:
        return LayerSequence()
    return FactorizedReduce(spec.channels, spec.channels, edge_count, affine=spec.affine)


def _make_kernel_spec(spec: EdgeSpec, size: int, dilation: int = 1) -> KernelSpec:
    return KernelSpec(size, spec.stride, dilation, spec.along_views, spec.circular)
