"""Cells as plain data, and their derivation from α."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from torch import Tensor

from shapenas_spaces.multiview.config import DEFAULT_NODE_COUNT, INPUT_COUNT, MAX_NODE_COUNT, list_edges
from shapenas_spaces.multiview.operation_registry import DEFAULT_OPERATIONS

CELL_KINDS = ("normal", "reduction", "fusion")  # In the order of α's tables.

_NODE_COUNTS = {len(list_edges(count)): count for count in range(1, MAX_NODE_COUNT + 1)}  # By edge count.


class Edge(NamedTuple):
    """An input of a node: the name of an operation, and the index of the state that it reads."""

    operation: str
    source: int


CellGenotype = tuple[tuple[Edge, ...], ...]  # The incoming edges of each node.


def validate_cell(
    cell: CellGenotype, operations: Sequence[str] = DEFAULT_OPERATIONS, node_count: int = DEFAULT_NODE_COUNT
) -> None:
    """Raise `ValueError` unless `cell` is an acyclic graph of `node_count` nodes over `operations`."""
    if len(cell) != node_count or not all(cell):
        raise ValueError(
            f"a cell must have node_count={node_count} nodes, each with at least one edge; "
            f"got edge counts {[len(edges) for edges in cell]}"
        )
    allowed = [name for name in operations if name != "zero"]
    for target, edges in enumerate(cell, INPUT_COUNT):
        for operation, source in edges:
            if operation not in allowed:
                raise ValueError(
                    f"an edge's operation must be listed in operations ({', '.join(allowed)}); "
                    f"got {operation!r}"
                )
            if not 0 <= source < target:
                raise ValueError(f"node {target} cannot read state {source}; a source must precede its node")


def count_skips(cell: CellGenotype) -> int:
    """Return the number of skip connections in `cell`."""
    return sum(edge.operation == "skip" for edges in cell for edge in edges)


def derive_cell(
    alpha: Tensor,
    max_skips: int,
    per: Literal["node", "edge"] = "node",
    operations: Sequence[str] = DEFAULT_OPERATIONS,
) -> CellGenotype:
    """Return the discrete cell that `alpha` weights highest. The zero operation is never selected.

    Args:
        alpha: The logits of one kind of cell, (edge, operation). Its rows determine the node count.
        max_skips: The limit on skip connections, to which DARTS tends to collapse since they are the easiest
            to train. While the cell exceeds it, the weakest one is excluded and the cell is derived again.
        per: "node" keeps each node's two strongest edges, each with its best operation. "edge" keeps the two
            best operations of every edge.
        operations: The names of the columns of `alpha`.
    """
    if len(alpha) not in _NODE_COUNTS or alpha.shape[1] != len(operations):
        raise ValueError(
            f"alpha must have one row per edge of a cell and {len(operations)} columns; "
            f"got shape {tuple(alpha.shape)}"
        )
    node_count = _NODE_COUNTS[len(alpha)]
    strengths = {
        (target, Edge(operation, source)): weight
        for (source, target), row in zip(list_edges(node_count), alpha.softmax(dim=1).tolist(), strict=True)
        for operation, weight in zip(operations, row, strict=True)
        if operation != "zero"
    }
    while True:
        selected: dict[int, list[Edge]] = {INPUT_COUNT + node: [] for node in range(node_count)}
        skips = []
        for target, edge in sorted(strengths, key=strengths.__getitem__, reverse=True):
            parallel_count = sum(other.source == edge.source for other in selected[target])
            if parallel_count < 2 if per == "edge" else not parallel_count and len(selected[target]) < 2:
                selected[target].append(edge)
                if edge.operation == "skip":
                    skips.append((target, edge))
        if len(skips) <= max_skips:
            return tuple(tuple(sorted(edges, key=lambda edge: edge.source)) for edges in selected.values())
        del strengths[skips[-1]]
