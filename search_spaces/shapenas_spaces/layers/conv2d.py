"""The 2-D layers that cells consist of. Feature maps are indexed (image, channel, height, width)."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from shapenas_spaces.layers.kernel_spec import POINTWISE, KernelSpec

EPSILON, MOMENTUM = 1e-5, 0.1  # Of batch normalisation; torch's defaults.

# Until July 2026, CUDA computed wrong gradients for padded, channels-last average pooling (pytorch#188344).
_HAS_AVERAGE_POOL_BUG = torch.__version__ < "2.14"


class Pool2d(nn.Module):
    """Max pooling if `maximum`, else average pooling that ignores padding, over `kernel_spec`."""

    def __init__(self, kernel_spec: KernelSpec, *, maximum: bool) -> None:
        super().__init__()
        self.kernel_spec, self.maximum = kernel_spec, maximum

    def forward(self, features: Tensor) -> Tensor:
        """Pool `features`."""
        features, padding = self.kernel_spec.pad_features(features)
        geometry = self.kernel_spec.shape, self.kernel_spec.stride, padding
        if self.maximum:
            return functional.max_pool2d(features, *geometry)
        if _HAS_AVERAGE_POOL_BUG and features.is_cuda:
            features = features.clone(memory_format=torch.contiguous_format)
            means = functional.avg_pool2d(features, *geometry, count_include_pad=False)
            return means.contiguous(memory_format=torch.channels_last)
        return functional.avg_pool2d(features, *geometry, count_include_pad=False)


class ReluDepthwiseConv2d(nn.Module):
    """A ReLU, then `copies` independent filters for each of `channels`. Outputs are (copy, channel)."""

    def __init__(self, channels: int, kernel_spec: KernelSpec, copies: int = 1) -> None:
        super().__init__()
        self.kernel_spec, self.copies = kernel_spec, copies
        self.weight = _make_filters(copies * channels, 1, *kernel_spec.shape)

    def forward(self, features: Tensor) -> Tensor:
        """Apply the ReLU and the filters to `features`."""
        return self.convolve(features.relu())

    def convolve(self, activations: Tensor) -> Tensor:
        """Apply the filters to `activations`, to which the ReLU has been applied."""
        if self.copies > 1:
            activations = torch.cat([activations] * self.copies, dim=1)
        return self.kernel_spec.convolve(activations, self.weight, len(self.weight))


class GroupedConv2d(nn.Module):
    """A convolution from `in_channels` to `out_channels` in each of `groups`, without a bias."""

    def __init__(
        self, in_channels: int, out_channels: int, groups: int = 1, kernel_spec: KernelSpec = POINTWISE
    ) -> None:
        super().__init__()
        self.groups, self.kernel_spec = groups, kernel_spec
        self.weight = _make_filters(groups * out_channels, in_channels, *kernel_spec.shape)

    def forward(self, features: Tensor) -> Tensor:
        """Convolve `features`."""
        return self.kernel_spec.convolve(features, self.weight, self.groups)


class ScaledBatchNorm2d(nn.BatchNorm2d):
    """Batch normalisation of `channels`. Without `affine`, it applies a given scale at no extra cost."""

    running_mean: Tensor
    running_var: Tensor
    ones: Tensor
    zeros: Tensor

    def __init__(self, channels: int, *, affine: bool = True) -> None:
        super().__init__(channels, EPSILON, MOMENTUM, affine=affine)
        if not affine:
            self.register_buffer("ones", torch.ones(channels), persistent=False)
            self.register_buffer("zeros", torch.zeros(channels), persistent=False)

    def get_scale_and_shift(self, scale: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the per-channel scale and shift. A `scale` other than None replaces the layer's own."""
        own_scale, shift = (self.weight, self.bias) if self.affine else (self.ones, self.zeros)
        return own_scale if scale is None else scale, shift

    def forward(self, input: Tensor, scale: Tensor | None = None) -> Tensor:
        """Normalise `input`, and multiply each channel by `scale` if given."""
        scale, shift = self.get_scale_and_shift(scale)
        return functional.batch_norm(
            input, self.running_mean, self.running_var, scale, shift, self.training, MOMENTUM, EPSILON
        )


def _make_filters(*shape: int) -> nn.Parameter:
    """Return a weight of `shape`, initialised as `nn.Conv2d` does."""
    return nn.Parameter(nn.init.kaiming_uniform_(torch.empty(shape), a=5**0.5))
