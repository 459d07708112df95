"""Draws the tree of a search's candidates as SVG.

A template replaces matplotlib here: every trial has a tree, and matplotlib would take longer to draw it
than MLflow takes to record the rest of the trial.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from shapenas.report.figures.style import ACCENT_COLOR, FILL_COLOR, MUTED_COLOR, TEXT_COLOR, WARNING_COLOR
from shapenas.report.templates import get_template
from shapenas.study.trial_results import CandidateResult

# In pixels.
_COLUMN_WIDTH, _ROW_HEIGHT = 200, 56
_NODE_WIDTH, _NODE_HEIGHT = 128, 38
_LEGEND_HEIGHT, _MIN_WIDTH = 36, 680
_MAX_TITLE_LENGTH = 14


class _Node(NamedTuple):
    x: float
    y: float
    parent: str | None
    lines: tuple[str, str]
    is_kept: bool
    is_chosen: bool


def draw_search_tree(
    candidates: Sequence[CandidateResult], backtracks: Sequence[tuple[str, str]], selected: str | None
) -> str:
    """Return an SVG of `candidates`, each to the right of its parent.

    Args:
        candidates: The nodes.
        backtracks: For a beam search, each round's best leaves, each with the ancestor that was kept.
        selected: The name of the candidate whose path is highlighted.
    """
    names = {candidate.name for candidate in candidates}
    parents = {node.name: node.parent if node.parent in names else None for node in candidates}
    positions = _compute_layout(parents)
    kept_names = {ancestor for _, ancestor in backtracks} or names
    chosen_names = set()
    while selected in parents:
        chosen_names.add(selected)
        selected = parents[selected]
    nodes = {
        node.name: _Node(
            *positions[node.name],
            parent=parents[node.name],
            lines=_format_label(node),
            is_kept=node.name in kept_names or parents[node.name] is None,
            is_chosen=node.name in chosen_names,
        )
        for node in candidates
    }
    return get_template("search_tree.svg.jinja").render(
        nodes=nodes,
        arrows=[_make_arrow_path(nodes[leaf], nodes[kept]) for leaf, kept in backtracks if leaf != kept],
        has_backtracks=bool(backtracks),
        width=max(_MIN_WIDTH, max(node.x for node in nodes.values()) + _COLUMN_WIDTH / 2),
        height=max(node.y for node in nodes.values()) + _ROW_HEIGHT / 2 + _LEGEND_HEIGHT,
        node_width=_NODE_WIDTH,
        node_height=_NODE_HEIGHT,
        colors={
            "text": TEXT_COLOR,
            "fill": FILL_COLOR,
            "accent": ACCENT_COLOR,
            "muted": MUTED_COLOR,
            "warning": WARNING_COLOR,
        },
    )


def _compute_layout(parents: Mapping[str, str | None]) -> dict[str, tuple[float, float]]:
    """Return each node's center. A leaf has its own row, and a parent is centered on its children."""
    children, positions, leaf_rows = defaultdict(list), {}, iter(range(len(parents)))
    for name, parent in parents.items():
        children[parent].append(name)

    def assign_position(name: str, depth: int) -> float:
        rows = [assign_position(child, depth + 1) for child in children[name]] or [next(leaf_rows)]
        row = (rows[0] + rows[-1]) / 2
        positions[name] = (depth + 0.35) * _COLUMN_WIDTH, (row + 1) * _ROW_HEIGHT
        return row

    for root in children[None]:
        assign_position(root, 0)
    return positions


def _format_label(candidate: CandidateResult) -> tuple[str, str]:
    title = candidate.name.removeprefix(f"{candidate.parent}-")[
        -_MAX_TITLE_LENGTH:
    ]  # Its parent is beside it.
    title = "".join(character if character.isprintable() else "?" for character in title)
    metrics = candidate.metrics
    scores = [
        template.format(metrics[name])
        for name, template in (("val_accuracy", "{:.1%}"), ("val_loss", "loss {:.3f}"))
        if math.isfinite(metrics.get(name, math.nan))
    ]
    return f"{title}, {metrics['parameters'] / 1000:,.0f}k", ", ".join(scores)


def _make_arrow_path(leaf: _Node, ancestor: _Node) -> str:
    """Return SVG path data from the left side of `leaf` to the top or bottom of `ancestor`."""
    side = 1 if leaf.y > ancestor.y else -1
    start_y, end_y = leaf.y + side * _NODE_HEIGHT / 4, ancestor.y + side * (_NODE_HEIGHT / 2 + 2)
    control_y = leaf.y + side * _ROW_HEIGHT * 0.9
    return f"M {leaf.x - _NODE_WIDTH / 2} {start_y} Q {ancestor.x + 50} {control_y} {ancestor.x + 30} {end_y}"
