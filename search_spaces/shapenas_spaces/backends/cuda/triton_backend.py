"""The CUDA backend whose batch normalisation and filter composition run in Triton kernels."""

import torch
from torch import Tensor, nn

from shapenas_spaces.backends.cuda import composition
from shapenas_spaces.backends.cuda.backend import CudaBackend
from shapenas_spaces.backends.cuda.fused_norm import normalize_channels
from shapenas_spaces.backends.cuda.launch import is_supported
from shapenas_spaces.layers.conv2d import ScaledBatchNorm2d
from shapenas_spaces.layers.conv3d import ActivatedConv3d


class TritonBackend(CudaBackend):
    """Fuses batch normalisation with the scale, ReLU or addition that follows it."""

    def normalize(
        self,
        layer: ScaledBatchNorm2d,
        features: Tensor,
        scale: Tensor | None = None,
        residual: Tensor | None = None,
        *,
        apply_relu: bool = False,
    ) -> Tensor:
        if not is_supported(features):
            return super().normalize(layer, features, scale, residual, apply_relu=apply_relu)
        scale, shift = layer.get_scale_and_shift(scale)
        return normalize_channels(layer, features, scale, shift, residual, apply_relu=apply_relu)

    def compose_filters(
        self, depthwise: Tensor, pointwise: Tensor, groups: int, activations: Tensor
    ) -> Tensor:
        if not is_supported(activations) or depthwise.shape[2:].numel() > composition.MAX_TAP_COUNT:
            return super().compose_filters(depthwise, pointwise, groups, activations)
        return composition.compose_filters(depthwise, pointwise, groups, activations.dtype)

    def run_conv3d(self, layer: nn.Module, features: Tensor) -> Tensor:
        if type(layer) is not ActivatedConv3d or layer.sigmoid or not is_supported(features):
            return super().run_conv3d(layer, features)
        if not isinstance(norm := layer.norm, nn.BatchNorm1d):
            return super().run_conv3d(layer, features)
        if norm.training and norm.num_batches_tracked is not None:
            norm.num_batches_tracked.add_(1)
        sums = layer.convolve(features)
        if not layer.residual:
            return normalize_channels(norm, sums, norm.weight, norm.bias, apply_relu=True)
        if (repeats := layer.out_channels // layer.in_channels) > 1:
            features = torch.cat([features] * repeats, dim=1)
        return normalize_channels(norm, sums, norm.weight, norm.bias, features).relu()
