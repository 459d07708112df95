"""The macro-architecture and the cell space of a multi-view network. It does not import torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from shapenas_spaces.multiview.operation_registry import DEFAULT_OPERATIONS

INPUT_COUNT = 2  # A cell's states 0 and 1 are its inputs, and the following ones its nodes.
DEFAULT_NODE_COUNT = 4
DEFAULT_BACKBONE_CELLS = ("normal", "reduction", "normal", "reduction", "normal")
DEFAULT_TOP_CELL_COUNT = 2

MAX_NODE_COUNT = 12
MAX_CELL_COUNT = 32
MAX_REDUCTION_COUNT = 5  # Each doubles the channels.


@dataclass(frozen=True, kw_only=True)
class MacroConfig:
    """Everything about a multi-view network except the operation on each edge.

    Attributes:
        classes: The number of classes.
        views: The number of views per shape.
        image_size: The side of a view, in pixels.
        channels: The channel count of a node in the first cell.
        stem_multiplier: The stem's output channels, as a multiple of `channels`.
        circular: Whether fusion cells pad the view axis circularly instead of with zeros.
        top_cells: The kind of the cells above the backbone. Normal cells process each view separately.
        operations: The candidate operations of an edge, in the order of α's columns.
        node_count: The number of nodes in every cell.
        backbone_cells: The kinds of the backbone's cells, "normal" or "reduction", from the stem upwards.
        top_cell_count: The number of cells above the backbone, unless `top_cells` is "none".
    """

    classes: int
    views: int
    image_size: int
    channels: int
    stem_multiplier: int = 1
    circular: bool = True
    top_cells: Literal["fusion", "normal", "none"] = "fusion"
    operations: tuple[str, ...] = DEFAULT_OPERATIONS
    node_count: int = DEFAULT_NODE_COUNT
    backbone_cells: tuple[str, ...] = DEFAULT_BACKBONE_CELLS
    top_cell_count: int = DEFAULT_TOP_CELL_COUNT

    def __post_init__(self) -> None:
        validate_cell_space(self.operations, self.node_count, self.backbone_cells, self.top_cell_count)

    @property
    def stem_strides(self) -> tuple[int, ...]:
        """The strides of the three stem layers: 2, unless the first cell would get less than 8×8."""
        return tuple(2 if self.image_size >= 16 << layer else 1 for layer in range(3))

    @property
    def edges(self) -> tuple[tuple[int, int], ...]:
        """The (source, target) states of a cell's edges, in the order of α's rows."""
        return list_edges(self.node_count)

    @property
    def cell_layout(self) -> tuple[str, ...]:
        """The kinds of all cells, from the stem upwards."""
        top_cell_count = 0 if self.top_cells == "none" else self.top_cell_count
        return (*self.backbone_cells, *[self.top_cells] * top_cell_count)


def list_edges(node_count: int) -> tuple[tuple[int, int], ...]:
    """Return the (source, target) states of all edges of a cell of `node_count` nodes, grouped by source."""
    state_count = INPUT_COUNT + node_count
    return tuple(
        (source, target)
        for source in range(state_count)
        for target in range(max(INPUT_COUNT, source + 1), state_count)
    )


def validate_cell_space(
    operations: Sequence[str], node_count: int, backbone_cells: Sequence[str], top_cell_count: int
) -> None:
    """Check the arguments, which are the fields of `MacroConfig` of the same names.

    Whether `operations` are registered is checked only when a network is built.

    Raises:
        ValueError: If an argument is invalid.
    """
    if len(set(operations)) < len(operations):
        raise ValueError(f"operations must not repeat a name; got {list(operations)}")
    if set(operations) <= {"skip", "zero"}:
        raise ValueError(f"operations must include one other than skip and zero; got {list(operations)}")
    if not isinstance(node_count, int) or not 1 <= node_count <= MAX_NODE_COUNT:
        raise ValueError(f"node_count must be an integer from 1 to {MAX_NODE_COUNT}; got {node_count!r}")
    if not 1 <= len(backbone_cells) <= MAX_CELL_COUNT:
        raise ValueError(f"backbone_cells must list 1 to {MAX_CELL_COUNT} cells; got {len(backbone_cells)}")
    if not set(backbone_cells) <= {"normal", "reduction"}:
        raise ValueError(
            f'backbone_cells must list only "normal" and "reduction"; got {list(backbone_cells)}'
        )
    if (reduction_count := backbone_cells.count("reduction")) > MAX_REDUCTION_COUNT:
        raise ValueError(
            f"backbone_cells must list at most {MAX_REDUCTION_COUNT} reduction cells; got {reduction_count}"
        )
    if not isinstance(top_cell_count, int) or not 0 <= top_cell_count <= MAX_CELL_COUNT:
        raise ValueError(
            f"top_cell_count must be an integer from 0 to {MAX_CELL_COUNT}; got {top_cell_count!r}"
        )
