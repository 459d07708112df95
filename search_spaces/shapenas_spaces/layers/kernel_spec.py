"""The geometry of a 2-D convolution or pool."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional


@dataclass(frozen=True)
class KernelSpec:
    """A kernel, padded so that a side of n becomes ceil(n / stride) for odd and even n.

    Attributes:
        size: The side of the kernel, which must be odd.
        stride: The stride.
        dilation: The dilation.
        along_views: Whether the feature map is (views, 1), and the kernel (size, 1).
        circular: Whether the first spatial axis is padded circularly instead of with zeros.
        start: The row and column of the centre of the first window.
    """

    size: int
    stride: int = 1
    dilation: int = 1
    along_views: bool = False
    circular: bool = False
    start: int = 0

    @property
    def shape(self) -> tuple[int, int]:
        """The height and width of the kernel."""
        return self.size, 1 if self.along_views else self.size

    def compute_output_size(self, height: int, width: int) -> tuple[int, int]:
        """Return the size of the output for an input of `height` and `width`."""
        return -(-height // self.stride), -(-width // self.stride)

    def pad_features(self, features: Tensor) -> tuple[Tensor, tuple[int, int]]:
        """Return `features` shifted by `start` and circularly padded, and the remaining zero padding."""
        rows, columns = (side // 2 * self.dilation for side in self.shape)
        if self.start:
            features = functional.pad(features[:, :, self.start :, self.start :], (0, self.start) * 2)
        if not self.circular:
            return features, (rows, columns)
        # torch's circular padding cannot exceed the height, and the backward pass of indexing sorts on a GPU.
        # The gradient of a slice is contiguous, so slicing with the channel axis last keeps it channels-last.
        height = features.shape[2]
        repeats = -(-rows // height)
        tiled = torch.cat([features.movedim(1, -1)] * (2 * repeats + 1), dim=1)
        return tiled.narrow(1, repeats * height - rows, height + 2 * rows).movedim(-1, 1), (0, columns)

    def convolve(self, features: Tensor, weight: Tensor, groups: int) -> Tensor:
        """Return the convolution of `features` with `weight` in `groups`, with this geometry."""
        if self.size == 1 and self.stride > 1:
            # oneDNN corrupts memory in the backward pass of a strided 1×1 convolution of few channels-last
            # channels. Subsampling first also avoids a shifted copy of the whole input.
            return functional.conv2d(self._subsample(features), weight, groups=groups)
        features, padding = self.pad_features(features)
        return functional.conv2d(features, weight, None, self.stride, padding, self.dilation, groups)

    def _subsample(self, features: Tensor) -> Tensor:
        height, width = self.compute_output_size(*features.shape[2:])
        pixels = features.movedim(1, -1)[:, self.start :: self.stride, self.start :: self.stride]
        if pixels.shape[1:3] != (height, width):
            pixels = functional.pad(pixels, (0, 0, 0, width - pixels.shape[2], 0, height - pixels.shape[1]))
        return pixels.contiguous().movedim(-1, 1)


POINTWISE = KernelSpec(1)
