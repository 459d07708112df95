"""The cell of a derived network."""

from dataclasses import replace

from torch import Tensor, nn

from shapenas_spaces.backends.base import BackendModule
from shapenas_spaces.multiview.config import INPUT_COUNT
from shapenas_spaces.multiview.genotype import CellGenotype
from shapenas_spaces.multiview.operation_registry import EdgeSpec
from shapenas_spaces.multiview.operations import build_operation


class DerivedCell(BackendModule):
    """The nodes of `genotype`. `spec` describes the edges from the cell's inputs; others have stride 1."""

    def __init__(self, genotype: CellGenotype, spec: EdgeSpec) -> None:
        super().__init__()
        self.genotype = genotype
        self.operations = nn.ModuleList(
            build_operation(operation, spec if source < INPUT_COUNT else replace(spec, stride=1))
            for edges in genotype
            for operation, source in edges
        )

    def forward(self, prev_prev: Tensor, prev: Tensor) -> Tensor:
        """Return the concatenated nodes for the cell's inputs `prev_prev` and `prev`."""
        states, operations = [prev_prev, prev], iter(self.operations)
        for first_edge, *other_edges in self.genotype:
            node = next(operations)(states[first_edge.source])
            for edge in other_edges:
                node = next(operations)(states[edge.source], residual=node)
            states.append(node)
        return self.backend.concatenate_channels(states[INPUT_COUNT:])
