"""The backend interface, whose own methods are the plain torch reference."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class Backend:
    """Runs layers and rearranges feature maps.

    A backend holds no weights. A subclass overrides what it has kernels for, and defers to these methods
    for every other layer and tensor. 2-D feature maps are indexed (image, channel, height, width) under all
    backends; only their memory layout differs. Here it is channels-last.
    """

    def run_layers(
        self,
        layers: Sequence[nn.Module],
        features: Tensor,
        scale: Tensor | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        """Apply `layers` to `features` in order.

        Args:
            layers: Any modules that map one 2-D feature map to another.
            features: The input of the first layer.
            scale: A factor per channel for the last layer, which must then be a `ScaledBatchNorm2d`.
            residual: A feature map to add to the result.
        """
        for index, layer in enumerate(layers, 1):
            is_scaled = scale is not None and index == len(layers)
            features = layer(features, scale) if is_scaled else layer(features)
        return features if residual is None else residual + features

    def share_input(self, features: Tensor) -> Tensor:
        """Return the input of `run_shared_layers`, for several branches that apply a ReLU to `features`.

        A backend that cannot fuse the ReLU into each branch may compute it here, once.
        """
        return features

    def run_shared_layers(
        self,
        layers: Sequence[nn.Module],
        shared_input: Tensor,
        scale: Tensor | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        """Do as `run_layers`, for `layers` that start with a ReLU and the result of `share_input`."""
        return self.run_layers(layers, shared_input, scale, residual)

    def run_conv3d(self, layer: nn.Module, features: Tensor) -> Tensor:
        """Apply `layer`, a convolution from `layers.conv3d`, to `features`."""
        result: Tensor = layer(features)
        return result

    def multiply_matrices(self, left: Tensor, right: Tensor) -> Tensor:
        """Return `left @ right`, where `right` has one column per sample."""
        return left @ right

    def convert_layout(self, features: Tensor) -> Tensor:
        """Return `features` in the memory layout of this backend."""
        return features.contiguous(memory_format=torch.channels_last)

    def concatenate_channels(self, parts: Sequence[Tensor]) -> Tensor:
        """Concatenate `parts` along the channel axis."""
        return torch.cat(list(parts), dim=1)

    def split_channels(self, features: Tensor, sizes: int | list[int]) -> list[Tensor]:
        """Split `features` along the channel axis into `sizes`.

        Unlike slices, the parts share one gradient tensor, which keeps the memory layout.
        """
        return list(features.split(sizes, dim=1))

    def shuffle_channels(self, features: Tensor, groups: int) -> Tensor:
        """Interleave the channels of `groups` consecutive groups of `features`."""
        grouped = torch.unflatten(features.movedim(1, -1), -1, (groups, -1))
        return grouped.mT.flatten(-2).movedim(-1, 1)

    def mix_channel_blocks(self, features: Tensor, weights: Tensor) -> Tensor:
        """Return weighted sums of equal blocks of channels of `features`, for `weights` (sums, blocks)."""
        blocks = torch.unflatten(features, 1, (weights.shape[1], -1))
        return torch.einsum("sb,nbchw->nschw", weights, blocks).flatten(1, 2)

    def average_positions(self, features: Tensor) -> Tensor:
        """Return the spatial mean of `features`, as (image, channel)."""
        return features.mean((2, 3))


class BackendModule(nn.Module):
    """A module whose `forward` calls a backend: the reference, until `assign_backend` replaces it."""

    backend = Backend()
