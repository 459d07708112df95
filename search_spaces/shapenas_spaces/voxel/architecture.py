"""A voxel network as data."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, ClassVar, Self

from shapenas_spaces.architecture import Architecture, Diagram
from shapenas_spaces.voxel.network import Layer, VoxelNetwork

GRID_SIZE = 30


@dataclass(frozen=True, kw_only=True)
class VoxelArchitecture(Architecture):
    """A stack of 3-D convolutions, one hidden layer and a classifier.

    The `make_*` constructors take the fields of the same names. Their `channels` is the filter count of
    the first convolution.

    Attributes:
        layers: The convolutions, from the input upwards.
        hidden: The number of hidden units, which form the descriptor.
        hidden_norm: Whether the hidden layer has batch normalisation.
        dropout: The dropout probability before the classifier.
        grid: The side of the input grid, in voxels.
    """

    space: ClassVar[str] = "voxel"
    input_name: ClassVar[str] = "voxels"

    layers: tuple[Layer, ...]
    hidden: int = 400
    hidden_norm: bool = False
    dropout: float = 0.0
    grid: int = GRID_SIZE

    @classmethod
    def make_root(cls, classes: int, channels: int = 16, hidden: int = 400, dropout: float = 0.0) -> Self:
        """Return the root of the paper's search."""
        layers = (Layer(channels, size=6, stride=2), Layer(2 * channels, size=5, stride=2))
        return cls(classes=classes, layers=layers, hidden=hidden, dropout=dropout)

    @classmethod
    def make_normalized_root(cls, classes: int, channels: int, hidden: int, dropout: float) -> Self:
        """Return the paper's root with batch norm and a third layer, which shrinks the hidden layer."""
        upper_layers = (
            Layer(2 * channels, size=5, stride=2, norm=True),
            Layer(4 * channels, size=3, norm=True),
        )
        layers = (Layer(channels, size=6, stride=2), *upper_layers)
        return cls(classes=classes, layers=layers, hidden=hidden, dropout=dropout)

    @classmethod
    def make_small_root(cls, classes: int, channels: int, dropout: float) -> Self:
        """Return a root for tight budgets, with about `300 * channels**2` parameters."""
        layers = (
            Layer(channels, size=6, stride=2),
            Layer(4 * channels // 3, size=3, stride=2, norm=True),
            Layer(2 * channels, size=4, stride=2, norm=True),
        )
        return cls(classes=classes, layers=layers, hidden=4 * channels, dropout=dropout)

    @classmethod
    def make_shapenets(cls, classes: int, dropout: float) -> Self:
        """Return 3D ShapeNets (Wu et al., 2015), with a classifier instead of its top RBM."""
        layers = (Layer(48, size=6, stride=2), Layer(160, size=5, stride=2), Layer(512, size=4))
        return cls(classes=classes, layers=layers, hidden=1200, dropout=dropout)

    def with_sigmoids(self) -> Self:
        """Return a copy with a sigmoid instead of every ReLU."""
        return replace(self, layers=tuple(replace(layer, sigmoid=True) for layer in self.layers))

    @property
    def width(self) -> int:
        return self.layers[0].filters

    def with_channels(self, channels: int) -> Self:
        """Scale every convolution by `channels / width`. A residual layer stays a multiple of its input."""
        filters = [channels]
        for previous, layer in pairwise(self.layers):
            multiple = layer.filters // previous.filters * filters[-1]
            filters.append(multiple if layer.residual else max(1, layer.filters * channels // self.width))
        layers = (replace(layer, filters=count) for layer, count in zip(self.layers, filters, strict=True))
        return replace(self, layers=tuple(layers))

    def adapt_to_dataset(self, class_count: int, row_shape: tuple[int, ...]) -> Self:
        return replace(self, classes=class_count)

    @property
    def input_shape(self) -> tuple[int, ...]:
        return (self.grid,) * 3

    def _build_network(self) -> VoxelNetwork:
        return VoxelNetwork(self.grid, self.layers, self.hidden, self.classes, self.dropout, self.hidden_norm)

    def make_diagrams(self) -> list[Diagram]:
        nodes = [
            f"{self.grid}³\nvoxels",
            *(
                f"{layer.filters} filters\n{layer.size}³, "
                + ("residual" if layer.residual else f"stride {layer.stride}")
                + ("\nmax pool" if layer.pool else "")
                for layer in self.layers
            ),
            f"{self.hidden}\nhidden",
            f"{self.classes}\nclasses",
        ]
        return [Diagram.make_chain("Voxel network", nodes)]

    @classmethod
    def _from_fields(cls, fields: dict[str, Any]) -> Self:
        return cls(layers=tuple(Layer(**layer) for layer in fields.pop("layers")), **fields)
