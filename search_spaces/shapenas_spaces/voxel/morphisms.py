"""Function-preserving growth of voxel networks, after Net2Net (Chen et al., 2016), and pooling."""

from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor

from shapenas_spaces.backends import REFERENCE_BACKEND
from shapenas_spaces.layers.conv3d import ActivatedConv3d
from shapenas_spaces.randomness import use_generator
from shapenas_spaces.voxel.architecture import VoxelArchitecture
from shapenas_spaces.voxel.network import Layer

StateDict = dict[str, Tensor]


class Morphism(Protocol):
    """An action of the beam search: a change to an architecture, and to its weights."""

    def grow_architecture(self, parent: VoxelArchitecture) -> VoxelArchitecture:
        """Return the child of `parent`."""

    def transfer_weights(
        self, parent: VoxelArchitecture, weights: StateDict, generator: torch.Generator | None = None
    ) -> StateDict:
        """Return the child's state dict, which preserves the function of `parent`'s `weights` if possible.

        `weights` must be on the CPU. New weights are drawn from `generator`, or from torch's global one.
        """


@dataclass(frozen=True)
class Widen:
    """Doubles the filter count of the top convolution.

    Attributes:
        noise: The perturbation of the hidden layer's weights, relative to their standard deviation.
    """

    noise: float = 0.5

    def grow_architecture(self, parent: VoxelArchitecture) -> VoxelArchitecture:
        *lower_layers, top = parent.layers
        return replace(parent, layers=(*lower_layers, replace(top, filters=2 * top.filters)))

    def transfer_weights(
        self, parent: VoxelArchitecture, weights: StateDict, generator: torch.Generator | None = None
    ) -> StateDict:
        prefix = f"convolutions.{len(parent.layers) - 1}."
        duplicates = {
            name: torch.cat([values] * 2)
            for name, values in weights.items()
            if name.startswith(prefix) and values.ndim
        }
        half = weights["hidden.weight"].unflatten(1, (-1, parent.layers[-1].filters)) / 2
        # Duplicate filters would always get equal gradients. Opposite noise breaks the symmetry, and
        # cancels in the sum.
        noise = self.noise * half.std() * torch.empty_like(half).normal_(generator=generator)
        return (
            weights
            | duplicates
            | {"hidden.weight": torch.cat([half + noise, half - noise], dim=2).flatten(1)}
        )


@dataclass(frozen=True)
class Deepen:
    """Adds a top convolution that starts as the identity, which requires stride 1.

    Above a normalised layer, the new layer is normalised and residual, and its scale starts at zero.

    Attributes:
        size: The kernel size, which must be odd.
    """

    size: int

    def grow_architecture(self, parent: VoxelArchitecture) -> VoxelArchitecture:
        top = parent.layers[-1]
        layer = Layer(
            top.filters, self.size, stride=1, padding=self.size // 2, norm=top.norm, residual=top.norm
        )
        return replace(parent, layers=(*parent.layers, layer))

    def transfer_weights(
        self, parent: VoxelArchitecture, weights: StateDict, generator: torch.Generator | None = None
    ) -> StateDict:
        filters, prefix = parent.layers[-1].filters, f"convolutions.{len(parent.layers)}"
        if parent.layers[-1].norm:
            with use_generator(generator):
                layer = ActivatedConv3d(filters, filters, self.size, norm=True)
            initial_weights = layer.state_dict(prefix=f"{prefix}.")
            return weights | initial_weights | {f"{prefix}.norm.weight": torch.zeros(filters)}
        identity = torch.nn.init.dirac_(torch.empty(filters, filters, self.size, self.size, self.size))
        return weights | {f"{prefix}.weight": identity, f"{prefix}.bias": torch.zeros(filters)}


class Pool:
    """Adds max pooling after the top convolution. The layers above it are initialised again."""

    def grow_architecture(self, parent: VoxelArchitecture) -> VoxelArchitecture:
        """Return the child of `parent`, which equals `parent` if its top layer is already pooled."""
        *lower_layers, top = parent.layers
        return replace(parent, layers=(*lower_layers, replace(top, pool=True)))

    def transfer_weights(
        self, parent: VoxelArchitecture, weights: StateDict, generator: torch.Generator | None = None
    ) -> StateDict:
        convolution_weights = {
            name: values for name, values in weights.items() if name.startswith("convolutions.")
        }
        return (
            dict(self.grow_architecture(parent).build(REFERENCE_BACKEND, generator).state_dict())
            | convolution_weights
        )
