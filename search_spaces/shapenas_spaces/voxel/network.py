"""The voxel network: convolutions, one hidden layer and a classifier."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from shapenas_spaces.architecture import Outputs
from shapenas_spaces.backends.base import BackendModule
from shapenas_spaces.layers.conv3d import ActivatedConv3d, OccupancyConv3d, max_pool_3d


@dataclass(frozen=True)
class Layer:
    """One convolution with its activation.

    Attributes:
        filters: The number of output channels.
        size: The kernel size.
        stride: The stride.
        padding: The zero padding on each side.
        norm: Whether batch normalisation precedes the activation.
        residual: Whether the input, repeated to `filters` channels, is added before the activation.
        sigmoid: Whether the activation is a sigmoid instead of a ReLU.
        pool: Whether 2³ max pooling follows the activation.
    """

    filters: int
    size: int
    stride: int = 1
    padding: int = 0
    norm: bool = False
    residual: bool = False
    sigmoid: bool = False
    pool: bool = False

    def supports_space_to_depth(self, input_size: int) -> bool:
        """Return whether, on a grid of `input_size`, it equals a stride-1 layer after `space_to_depth`."""
        return self.stride == 2 and self.size % 2 == input_size % 2 == self.padding == 0

    def compute_output_size(self, input_size: int) -> int:
        """Return the side of the output for an input of side `input_size`."""
        size = (input_size + 2 * self.padding - self.size) // self.stride + 1
        return -(-size // 2) if self.pool else size


class VoxelNetwork(BackendModule):
    """The network of a `VoxelArchitecture`, whose fields are the constructor's parameters."""

    def __init__(
        self, grid: int, layers: Sequence[Layer], hidden: int, classes: int, dropout: float, hidden_norm: bool
    ) -> None:
        super().__init__()
        self.grid, self.layers = grid, layers
        self.convolutions = nn.ModuleList()
        channels, side = 1, grid
        for index, layer in enumerate(layers):
            sizes = channels, layer.filters, layer.size, layer.stride, layer.padding
            self.convolutions.append(
                OccupancyConv3d(layer.filters, layer.size, sigmoid=layer.sigmoid)
                if index == 0 and layer.supports_space_to_depth(side) and not layer.norm
                else ActivatedConv3d(*sizes, norm=layer.norm, residual=layer.residual, sigmoid=layer.sigmoid)
            )
            channels, side = layer.filters, layer.compute_output_size(side)
        self.hidden = nn.Linear(side**3 * channels, hidden)
        self.hidden_norm = nn.BatchNorm1d(hidden) if hidden_norm else nn.Identity()
        self.dropout = nn.Dropout(dropout)
        self.classifier = nn.Linear(hidden, classes)
        for layer, module in zip([*layers, layers[0]], [*self.convolutions, self.hidden], strict=True):
            if layer.sigmoid:
                _initialize_for_sigmoid(module.get_parameter("weight"))

    def forward(self, voxels: Tensor) -> Outputs:
        """Classify `voxels`, which is (batch, x, y, z) with values of 0 or 1."""
        if voxels.shape[1:] != (self.grid,) * 3:  # The CPU kernels do not check their indices.
            raise ValueError(f"voxels must be a batch of {self.grid}³ grids; got shape {tuple(voxels.shape)}")
        features = voxels.unsqueeze(1)
        for layer, convolution in zip(self.layers, self.convolutions, strict=True):
            features = self.backend.run_conv3d(convolution, features)
            if layer.pool:
                features = max_pool_3d(features)
        features = features.permute(2, 3, 4, 1, 0).flatten(0, 3)  # (position × channel, batch)
        sums = self.backend.multiply_matrices(self.hidden.weight, features).T + self.hidden.bias
        sums = self.hidden_norm(sums)
        # The hidden layer has the activation of the first convolution.
        descriptor = sums.sigmoid() if self.layers[0].sigmoid else sums.relu_()
        return Outputs(self.classifier(self.dropout(descriptor)), descriptor)


@torch.no_grad()
def _initialize_for_sigmoid(weight: Tensor) -> None:
    """Compensate for a sigmoid's slope of 1/4 and mean of 1/2; torch's default does not train."""
    nn.init.normal_(weight, std=4 / weight[0].numel() ** 0.5)
    weight -= weight.mean(dim=tuple(range(1, weight.ndim)), keepdim=True)
