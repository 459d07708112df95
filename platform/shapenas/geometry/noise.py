"""Detection of scan noise: scattered outliers, and small fragments far from the shape.

A shape in which nothing is detected is passed on unchanged.
"""

import numpy as np
from numpy.typing import NDArray

from shapenas.geometry.jit import compute_normal, kernel, unsigned
from shapenas.geometry.shape import Floats, Indices, Shape, compute_triangle_areas

Mask = NDArray[np.bool_]

MAX_SPECK_AREA_FRACTION = 0.002
_MIN_FRAGMENT_GAP = 1.0  # In longest sides of the rest of the shape.
_BIN_COUNT = 32


def find_specks(shape: Shape) -> Mask | None:
    """Return which faces of `shape` belong to tiny, distant fragments, or None if it has none."""
    # Without its specks, the shape would span at most half of its bounding box.
    core_bin_count = _count_core_bins(shape.vertices, shape.faces, MAX_SPECK_AREA_FRACTION)
    if core_bin_count > _BIN_COUNT / (1 + _MIN_FRAGMENT_GAP) + 2:
        return None
    corners = shape.vertices[shape.faces]
    lows, highs, areas = corners.min(axis=1), corners.max(axis=1), compute_triangle_areas(corners)
    core_low, core_high = compute_core_box(lows, highs, areas, MAX_SPECK_AREA_FRACTION)
    is_speck = find_distant_boxes(lows, highs, core_low, core_high)
    if is_speck.any() and areas[is_speck].sum() <= MAX_SPECK_AREA_FRACTION * areas.sum():
        return is_speck
    return None


def compute_core_box(lows: Floats, highs: Floats, weights: Floats, fraction: float) -> tuple[Floats, Floats]:
    """Return the corners of a box, beyond each side of which lies at most `fraction` of the `weights`.

    `lows` and `highs` (n, 3) are the corners of the weighted boxes.
    """
    return (
        np.quantile(lows, fraction, axis=0, weights=weights, method="inverted_cdf"),
        np.quantile(highs, 1 - fraction, axis=0, weights=weights, method="inverted_cdf"),
    )


def find_distant_boxes(lows: Floats, highs: Floats, core_low: Floats, core_high: Floats) -> Mask:
    """Return which of the boxes from `lows` to `highs` (n, 3) a wide gap separates from the core box.

    The core absorbs each box that is near it, so that anything attached to the shape is kept.
    """
    is_distant = np.ones(len(lows), bool)
    # Any two passes that absorb a box extend the core by the gap, so few are needed.
    while True:
        gap = _MIN_FRAGMENT_GAP * (core_high - core_low).max()
        is_near = is_distant.copy()
        for axis in range(3):
            is_near &= (highs[:, axis] >= core_low[axis] - gap) & (lows[:, axis] <= core_high[axis] + gap)
        is_distant &= ~is_near
        if not is_near.any() or not is_distant.any():
            return is_distant
        core_low = np.minimum(core_low, lows[is_near].min(axis=0))
        core_high = np.maximum(core_high, highs[is_near].max(axis=0))


@kernel
def _count_core_bins(vertices: Floats, faces: Indices, fraction: float) -> int:
    """Return the most bins, along any axis, that remain when `fraction` of the area is cut from each end."""
    areas, total_area = np.zeros((3, _BIN_COUNT + 1)), 0.0
    for face in range(len(faces)):
        a, b, c = unsigned(faces[face, 0]), unsigned(faces[face, 1]), unsigned(faces[face, 2])
        area = compute_normal(vertices, a, b, c)[1]
        total_area += area
        for axis in range(3):
            bin_index = min(max(int((vertices[a, axis] + 0.5) * _BIN_COUNT), 0), _BIN_COUNT)
            areas[axis, unsigned(bin_index)] += area
    max_count = 0
    for axis in range(3):
        count, cumulative_area = 0, 0.0
        for area in areas[axis]:
            count += (
                cumulative_area < (1 - fraction) * total_area
                and cumulative_area + area > fraction * total_area
            )
            cumulative_area += area
        max_count = max(max_count, count)
    return max_count
