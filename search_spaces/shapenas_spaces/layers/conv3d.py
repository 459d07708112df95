"""The 3-D layers of voxel networks. Feature maps are indexed (image, channel, x, y, z)."""

import torch
from torch import Tensor, nn
from torch.nn import functional


class ActivatedConv3d(nn.Conv3d):
    """Convolution, then batch norm if `norm`, the input if `residual`, and a ReLU or a `sigmoid`."""

    bias: Tensor

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int,
        stride: int = 1,
        padding: int = 0,
        *,
        norm: bool = False,
        residual: bool = False,
        sigmoid: bool = False,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, padding)
        self.norm = nn.BatchNorm1d(out_channels) if norm else nn.Identity()
        self.residual, self.sigmoid = residual, sigmoid

    def forward(self, input: Tensor) -> Tensor:
        """Apply the whole layer to `input`."""
        sums = self.convolve(input)
        return self.activate(sums.flatten(2), input.flatten(2)).view_as(sums)

    def convolve(self, features: Tensor) -> Tensor:
        """Return the convolution of `features`, with the bias."""
        return super().forward(features)

    def activate(self, sums: Tensor, inputs: Tensor) -> Tensor:
        """Apply all that follows the convolution to its result `sums`, given the layer's `inputs`.

        Both have three axes with the channels in the middle. The other two may be in either order.
        """
        normalized: Tensor = self.norm(sums)
        if self.residual:
            normalized = normalized + inputs.repeat(1, self.out_channels // self.in_channels, 1)
        return normalized.sigmoid() if self.sigmoid else normalized.relu()


class OccupancyConv3d(nn.Conv3d):
    """A first layer of even `kernel_size` and stride 2, computed at stride 1 after `space_to_depth`."""

    bias: Tensor

    def __init__(self, out_channels: int, kernel_size: int, *, sigmoid: bool = False) -> None:
        super().__init__(1, out_channels, kernel_size, stride=2)
        self.sigmoid = sigmoid

    def forward(self, input: Tensor) -> Tensor:
        """Convolve the single-channel `input`, and apply a ReLU or a sigmoid."""
        sums = functional.conv3d(space_to_depth(input), space_to_depth(self.weight), self.bias)
        return sums.sigmoid() if self.sigmoid else sums.relu_()


def max_pool_3d(features: Tensor) -> Tensor:
    """Return the maxima of `features` over blocks of 2³, including incomplete blocks."""
    # torch has no deterministic backward pass for 3-D max pooling on CUDA. Two 2-D pools are equivalent.
    channels = features.shape[1]
    planes = functional.max_pool2d(features.flatten(1, 2), 2, ceil_mode=True)
    rows = torch.unflatten(planes, 1, (channels, -1)).flatten(3)
    return torch.unflatten(functional.max_pool2d(rows, (2, 1), ceil_mode=True), 3, planes.shape[2:])


def space_to_depth(cubes: Tensor) -> Tensor:
    """Rearrange single-channel `cubes` into eight channels at half the resolution, stored channels-last."""
    half = cubes.shape[-1] // 2
    corners = cubes.reshape(-1, half, 2, half, 2, half, 2).permute(0, 1, 3, 5, 2, 4, 6)
    return torch.movedim(corners.reshape(-1, half, half, half, 8), -1, 1)


def depth_to_space(blocks: Tensor) -> Tensor:
    """Invert `space_to_depth` for the eight-channel tensor `blocks`."""
    side = 2 * blocks.shape[-1]
    return torch.unflatten(blocks, 1, (2, 2, 2)).permute(0, 4, 1, 5, 2, 6, 3).reshape(-1, 1, side, side, side)
