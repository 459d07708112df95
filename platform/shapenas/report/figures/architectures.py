"""Draws architectures as SVG."""

from collections import Counter
from functools import lru_cache

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import FancyArrowPatch
from matplotlib.path import Path

from shapenas.report.figures.style import ACCENT_COLOR, FILL_COLOR, TEXT_COLOR, escape_label, render_svg
from shapenas_spaces.architecture import Architecture, Diagram

_ARC_HEIGHT = 0.22  # Per node that an edge spans.


@lru_cache(maxsize=256)  # The seeds of a beam search train many identical architectures.
def draw_architecture(architecture: Architecture) -> str:
    """Return an SVG drawing of `architecture`, with one row per diagram."""
    diagrams = architecture.make_diagrams()
    heights = [2.9 if any(label for *_, label in diagram.edges) else 1.1 for diagram in diagrams]
    figure = Figure(figsize=(1.45 * max(len(diagram.nodes) for diagram in diagrams), sum(heights)))
    rows = figure.subplots(len(diagrams), squeeze=False, height_ratios=heights)[:, 0]
    for axes, diagram in zip(rows, diagrams, strict=True):
        _draw_diagram(axes, diagram)
    figure.subplots_adjust(0.01, 0.02, 0.99, 1 - 0.35 / figure.get_figheight(), hspace=0.25)
    return render_svg(figure)


def _draw_diagram(axes: Axes, diagram: Diagram) -> None:
    """Draw the nodes in a row. A node's labelled incoming edges are arcs, alternately above and below."""
    style = {"ha": "center", "va": "center", "fontsize": 9, "color": TEXT_COLOR}
    box = {"boxstyle": "round,pad=0.45", "facecolor": FILL_COLOR, "edgecolor": ACCENT_COLOR}
    for position, label in enumerate(diagram.nodes):
        axes.text(position, 0, escape_label(label), style, bbox=box)
    incoming_counts: Counter[int] = Counter()
    top, bottom = 0.3, -0.3
    for source, target, label in diagram.edges:
        side = -1 if incoming_counts[target] % 2 else 1
        incoming_counts[target] += 1
        if label:
            edge, apex = 0.14 * side, side * (0.14 + _ARC_HEIGHT * (target - source))
            points = [(source + 0.1, edge), ((source + target) / 2, 2 * apex - edge), (target - 0.1, edge)]
            path = Path(points, [Path.MOVETO, Path.CURVE3, Path.CURVE3])
            axes.text(
                (source + target) / 2,
                apex,
                escape_label(label),
                style,
                bbox={"facecolor": "white", "pad": 1, "lw": 0},
            )
            top, bottom = max(top, apex + 0.1), min(bottom, apex - 0.1)
        else:
            path = Path([(source + 0.36, 0), (target - 0.36, 0)])
        axes.add_patch(
            FancyArrowPatch(path=path, arrowstyle="-|>", mutation_scale=11, color=TEXT_COLOR, fill=False)
        )
    axes.set(xlim=(-0.5, len(diagram.nodes) - 0.5), ylim=(bottom, top))
    axes.set_title(escape_label(diagram.title), loc="left", fontsize=10)
    axes.set_axis_off()
