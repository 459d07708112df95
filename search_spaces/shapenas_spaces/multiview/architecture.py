"""A derived multi-view network as data."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from torch import nn

from shapenas_spaces.architecture import Diagram, ViewArchitecture
from shapenas_spaces.multiview.cell import DerivedCell
from shapenas_spaces.multiview.config import INPUT_COUNT, MacroConfig
from shapenas_spaces.multiview.genotype import CELL_KINDS, CellGenotype, Edge, validate_cell
from shapenas_spaces.multiview.network import MultiViewNetwork


@dataclass(frozen=True, kw_only=True)
class MultiViewArchitecture(ViewArchitecture, MacroConfig):
    """A `MacroConfig` with one genotype for each kind of cell.

    Attributes:
        normal: The genotype of the normal cells.
        reduction: The genotype of the reduction cells.
        fusion: The genotype of the fusion cells.
        loss_weights: The weights of the shape, view and retrieval losses, which the search learns together
            with the cells.
    """

    space: ClassVar[str] = "multiview"

    normal: CellGenotype
    reduction: CellGenotype
    fusion: CellGenotype
    loss_weights: tuple[float, ...] = (1.0, 1.0, 1.0)

    def __post_init__(self) -> None:
        super().__post_init__()
        for cell in self.cells.values():
            validate_cell(cell, self.operations, self.node_count)

    @property
    def cells(self) -> dict[str, CellGenotype]:
        """The genotypes by kind, including any kind that `cell_layout` does not use."""
        return {kind: getattr(self, kind) for kind in CELL_KINDS}

    @property
    def width(self) -> int:
        return self.channels

    def with_channels(self, channels: int) -> Self:
        return replace(self, channels=channels)

    def _build_network(self) -> nn.Module:
        return MultiViewNetwork(self, lambda kind, spec: DerivedCell(self.cells[kind], spec))

    def make_diagrams(self) -> list[Diagram]:
        states = ["cell k−2", "cell k−1", *(f"node {node + 1}" for node in range(self.node_count))]
        return [
            Diagram(
                f"{kind.capitalize()} cell (its output concatenates the nodes)",
                states,
                [
                    (source, target, name)
                    for target, edges in enumerate(cell, INPUT_COUNT)
                    for name, source in edges
                ],
            )
            for kind, cell in self.cells.items()
            if kind in self.cell_layout
        ]

    @classmethod
    def _from_fields(cls, fields: dict[str, Any]) -> Self:
        for kind in CELL_KINDS:
            fields[kind] = tuple(tuple(Edge(*edge) for edge in edges) for edges in fields[kind])
        fields |= {name: tuple(value) for name, value in fields.items() if isinstance(value, list)}
        return cls(**fields)
