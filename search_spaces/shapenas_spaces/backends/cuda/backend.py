"""The part of the CUDA backends that needs only torch's own operators."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from shapenas_spaces.backends.base import Backend
from shapenas_spaces.layers.conv2d import GroupedConv2d, ReluDepthwiseConv2d, ScaledBatchNorm2d
from shapenas_spaces.layers.kernel_spec import POINTWISE

_STARTS_WITH_RELU = (nn.ReLU, ReluDepthwiseConv2d)


class CudaBackend(Backend):
    """Keeps feature maps and their gradients channels-last.

    With `compose_convolutions`, each depthwise convolution and the pointwise one after it run as one dense
    convolution. That takes more arithmetic, but tensor cores do it, and neither the depthwise output nor a
    copy of the input per edge is written to memory.
    """

    def __init__(self, *, compose_convolutions: bool) -> None:
        self.compose_convolutions = compose_convolutions

    def run_layers(
        self,
        layers: Sequence[nn.Module],
        features: Tensor,
        scale: Tensor | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        while len(layers) > 1:
            layer, *layers = layers
            if type(layer) is ScaledBatchNorm2d:
                apply_relu = type(layers[0]) in _STARTS_WITH_RELU
                features = self.normalize(layer, features, apply_relu=apply_relu)
                if apply_relu:
                    features, layers = self._run_after_relu(layers, features)
            elif type(layer) in _STARTS_WITH_RELU:
                features, layers = self._run_after_relu([layer, *layers], features.relu())
            else:
                features = layer(features)
        if layers and type(layer := layers[0]) is ScaledBatchNorm2d:
            return self.normalize(layer, features, scale, residual)
        return super().run_layers(layers, features, scale, residual)

    def share_input(self, features: Tensor) -> Tensor:
        return features.relu()

    def run_shared_layers(
        self,
        layers: Sequence[nn.Module],
        shared_input: Tensor,
        scale: Tensor | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        features, layers = self._run_after_relu(layers, shared_input)
        return self.run_layers(layers, features, scale, residual)

    def normalize(
        self,
        layer: ScaledBatchNorm2d,
        features: Tensor,
        scale: Tensor | None = None,
        residual: Tensor | None = None,
        *,
        apply_relu: bool = False,
    ) -> Tensor:
        """Return `layer(features, scale)`, after a ReLU if `apply_relu`, plus `residual` if given."""
        normalized: Tensor = layer(features, scale)
        if apply_relu:
            normalized = normalized.relu()
        return normalized if residual is None else residual + normalized

    def compose_filters(
        self, depthwise: Tensor, pointwise: Tensor, groups: int, activations: Tensor
    ) -> Tensor:
        """Return `pointwise[o, i] * depthwise[i, h, w]` in each of `groups`, to convolve `activations`."""
        in_channels, kernel_shape = pointwise.shape[1], depthwise.shape[2:]
        tap_weights = depthwise.view(groups, 1, in_channels, *kernel_shape)
        filters = (pointwise.view(groups, -1, in_channels, 1, 1) * tap_weights).flatten(0, 1)
        # One copy does both the conversions that autocast and cuDNN would otherwise do separately.
        return filters.to(activations.dtype, memory_format=torch.channels_last)

    def mix_channel_blocks(self, features: Tensor, weights: Tensor) -> Tensor:
        # A 1×1 convolution with the Kronecker product of `weights` and the identity needs no transposition.
        channels = features.shape[1] // weights.shape[1]
        identity = torch.eye(channels, dtype=weights.dtype, device=weights.device)
        filters = weights[:, None, :, None] * identity[:, None]
        return functional.conv2d(features, filters.reshape(-1, features.shape[1], 1, 1))

    def average_positions(self, features: Tensor) -> Tensor:
        return features.movedim(1, -1).mean((1, 2))

    def _run_after_relu(
        self, layers: Sequence[nn.Module], activations: Tensor
    ) -> tuple[Tensor, Sequence[nn.Module]]:
        """Finish `layers[0]`, whose ReLU gave `activations`. Return the result and the remaining layers."""
        layer, *layers = layers
        if not isinstance(layer, ReluDepthwiseConv2d):
            return activations, layers
        if (
            self.compose_convolutions
            and layers
            and type(pointwise := layers[0]) is GroupedConv2d
            and pointwise.kernel_spec == POINTWISE
            and layer.copies in (1, pointwise.groups)
        ):
            filters = self.compose_filters(layer.weight, pointwise.weight, pointwise.groups, activations)
            groups = pointwise.groups // layer.copies  # Groups that read copies of one input become one.
            return layer.kernel_spec.convolve(activations, filters, groups), layers[1:]
        return layer.convolve(activations), layers
