"""Surface reconstruction, so that point clouds are rendered and voxelized as meshes."""

from itertools import combinations

import numpy as np
from scipy.spatial import Delaunay, KDTree

from shapenas.geometry.noise import Mask, compute_core_box, find_distant_boxes
from shapenas.geometry.shape import Floats, Indices, find_distinct_rows

MIN_POINT_COUNT = 32
_NEIGHBOR_COUNT = 7
_CELL_COUNT = 96  # along the longest side: finer than any voxel grid, and than most views
_MAX_CELL_INDEX = 1 << 19  # keeps a cell ID within 64 bits

# Distances in spacings. The spacing is the median distance from a point to its seventh neighbor.
_MAX_EDGE_LENGTH = 2.4
_ISOLATED_DISTANCE = 5.0  # A point with no seventh neighbor this near is always dropped.
_SCATTERED_DISTANCE = 3.0  # A point with none this near, and on no surface, may be noise.

# A noisy cloud loses the points that are too far from their first or seventh neighbor. Each limit is the
# larger of a multiple of the cloud's spacing and a multiple of the noise's, so that sparse noise
# causes no loss of thin parts.
_FIRST_NEIGHBOR_LIMITS = (0.9, 0.06)
_SEVENTH_NEIGHBOR_LIMITS = (2.4, 0.4)

_SAMPLE_SIZE = 8192  # Noise is detected in a sample, which bounds the cost for a clean cloud.
_MIN_OUTLIER_FRACTION = 0.01  # Fewer cannot affect the quantiles that set the cell size.
_MAX_COORDINATE = 1e30
_MIN_ZERO_ROW_COUNT = 32  # Fewer may be one vertex of a mesh, repeated for each of its faces.
_CLUMP_FRACTIONS = (0.01, 0.05)  # Least and greatest limit on the share of points in distant clumps.
_PATCH_SIZE = 16  # Points in the neighborhood whose flatness is measured.
_MAX_SHEET_VARIANCE_RATIO = 0.15  # Least over middle variance. It allows for curvature.
_MAX_WIRE_VARIANCE_RATIO = 0.03  # Middle over greatest variance.

# In longest sides of the cloud's dense part.
_MAX_PATCH_RADIUS = 0.25
_SURROUNDING_MARGIN = 0.05
_MIN_SPARSE_NOISE_SPACING = 0.6


def reconstruct_surface(points: Floats) -> tuple[Floats, Indices, list[str]]:
    """Return the vertices and faces of a surface through `points` (n, 3), and what was dropped as noise.

    The faces are the Delaunay triangles whose edges are all short, as in an alpha shape. This needs no
    normals, closes the gaps of a random sample, and does not thicken sheets and wires.
    """
    is_missing = _find_missing_readings(points)
    points = points[~is_missing] if is_missing.any() else points
    is_outlier = _find_outliers(points)
    points, cell_sizes = _downsample_points(points[~is_outlier] if is_outlier.any() else points)
    neighbor_distances = _measure_neighbor_distances(KDTree(points), points)
    spacing = np.median(neighbor_distances)
    is_isolated = neighbor_distances > _ISOLATED_DISTANCE * spacing
    points = points[~is_isolated]
    points = (points - points.mean(axis=0)) / spacing
    dropped_counts = {
        "missing reading": is_missing.sum(),
        "outlier point": is_outlier.sum() + cell_sizes[is_isolated].sum(),
    }
    dropped = [f"{count:,} {name}{'s' * int(count > 1)}" for name, count in dropped_counts.items() if count]
    return points * spacing, _find_short_triangles(points), dropped


def _check_point_count(points: Floats) -> None:
    if len(points) < MIN_POINT_COUNT:
        raise ValueError(f"it has no faces, and fewer than {MIN_POINT_COUNT} distinct points")


def _find_missing_readings(points: Floats) -> Mask:
    """Depth cameras write NaN, infinity, the largest float or the origin for a pixel without depth."""
    x, y, z = points.T
    is_missing: Mask = ~(np.maximum(np.maximum(np.abs(x), np.abs(y)), np.abs(z)) < _MAX_COORDINATE)
    is_zero = (x == 0) & (y == 0) & (z == 0)
    return is_missing | is_zero if is_zero.sum() >= _MIN_ZERO_ROW_COUNT else is_missing


def _find_outliers(points: Floats) -> Mask:
    """Return which of `points` are scattered around the shape, or lie in small clumps far from it."""
    sample = points
    if len(points) > _SAMPLE_SIZE:
        sample = points[np.random.default_rng(0).choice(len(points), _SAMPLE_SIZE, replace=False)]
    sample = sample[find_distinct_rows(sample)[0]]
    is_outlier = np.zeros(len(points), bool)
    if len(sample) < MIN_POINT_COUNT:
        return is_outlier
    tree = KDTree(sample)
    distances = _measure_neighbor_distances(tree, sample)
    spacing = float(np.median(distances))
    max_radius = _MAX_PATCH_RADIUS * np.ptp(sample[distances <= spacing], axis=0).max()
    is_scattered = distances > _SCATTERED_DISTANCE * spacing
    is_scattered[is_scattered] = ~_lie_on_surface(tree, sample[is_scattered], spacing, max_radius)
    if is_scattered.mean() >= _MIN_OUTLIER_FRACTION:
        noise_spacing = float(np.median(distances[is_scattered]))
        if _is_noise(sample[is_scattered], sample[~is_scattered], noise_spacing):
            limits = np.max(
                np.array([_FIRST_NEIGHBOR_LIMITS, _SEVENTH_NEIGHBOR_LIMITS]) * [spacing, noise_spacing],
                axis=1,
            )
            is_outlier = (tree.query(points, [2, 1 + _NEIGHBOR_COUNT])[0] > limits).any(axis=1)
            is_outlier[is_outlier] = ~_lie_on_surface(tree, points[is_outlier], spacing, max_radius)
    # A point stands for an area, so a dense clump has little weight however many points it has.
    weights = np.where(is_scattered, 0, np.minimum(distances, spacing) ** 2)
    fraction = float(np.clip(MIN_POINT_COUNT / len(sample), *_CLUMP_FRACTIONS))
    inliers = points[~is_outlier] if is_outlier.any() else points
    is_outlier[~is_outlier] = find_distant_boxes(
        inliers, inliers, *compute_core_box(sample, sample, weights, fraction)
    )
    return is_outlier


def _is_noise(scattered: Floats, others: Floats, scattered_spacing: float) -> bool:
    """Return whether the `scattered` points surround the `others` or are very sparse, as legs do not."""
    low, high = np.quantile(others, [_MIN_OUTLIER_FRACTION, 1 - _MIN_OUTLIER_FRACTION], axis=0)
    extent = (high - low).max()
    margin = _SURROUNDING_MARGIN * extent
    side_count = np.count_nonzero(
        [scattered.min(axis=0) < low - margin, scattered.max(axis=0) > high + margin]
    )
    return bool(side_count == 6 or scattered_spacing > _MIN_SPARSE_NOISE_SPACING * extent)


def _lie_on_surface(tree: KDTree, points: Floats, spacing: float, max_radius: float) -> Mask:
    """Return which of `points` lie on a sparsely sampled sheet or wire of the cloud in `tree`."""
    results = [np.zeros(0, bool)]
    for start in range(0, len(points), _SAMPLE_SIZE):
        chunk = points[start : start + _SAMPLE_SIZE]
        distances, indices = tree.query(chunk, _PATCH_SIZE)
        # Measured about the point itself, so that one above a sheet is not flat.
        offsets = tree.data[indices] - chunk[:, None]
        least, middle, most = np.linalg.eigvalsh(offsets.swapaxes(1, 2) @ offsets).T
        is_sheet = least <= _MAX_SHEET_VARIANCE_RATIO * middle
        is_wire = (middle <= _MAX_WIRE_VARIANCE_RATIO * most) & (
            distances[:, 1] <= _MAX_EDGE_LENGTH * spacing
        )
        results.append((is_sheet | is_wire) & (distances[:, _NEIGHBOR_COUNT] <= max_radius))
    return np.concatenate(results)


def _measure_neighbor_distances(tree: KDTree, points: Floats) -> Floats:
    distances: Floats = tree.query(points, [1 + _NEIGHBOR_COUNT])[0][:, 0]
    return distances


def _downsample_points(points: Floats) -> tuple[Floats, Indices]:
    """Return the mean and the count of `points` in each cell of a grid.

    This bounds the work, evens the density and smooths noise.
    """
    _check_point_count(points)
    low, high = np.quantile(points, [0.01, 0.99], axis=0)  # outliers must not set the scale
    if not (cell := (high - low).max() / _CELL_COUNT):
        _check_point_count(points[:1])
    positions = (points - low) / cell
    cells = np.rint(positions).clip(-_MAX_CELL_INDEX, _MAX_CELL_INDEX).astype(np.int64) + _MAX_CELL_INDEX
    cell_ids = np.ravel_multi_index(cells.T, (2 * _MAX_CELL_INDEX + 1,) * 3)
    _, cell_indices, counts = np.unique(cell_ids, return_inverse=True, return_counts=True)
    means = low + cell * np.stack([np.bincount(cell_indices, axis) / counts for axis in positions.T], axis=1)
    _check_point_count(means)
    return means, counts


def _find_short_triangles(points: Floats) -> Indices:
    # Qhull's joggle, which is seeded, handles planar and gridded clouds.
    corners = np.sort(Delaunay(points, qhull_options="QJ").simplices).T.astype(np.int64)
    x, y, z = (axis[corners] for axis in points.T)
    is_short = {
        (a, b): np.sqrt((x[a] - x[b]) ** 2 + (y[a] - y[b]) ** 2 + (z[a] - z[b]) ** 2) <= _MAX_EDGE_LENGTH
        for a, b in combinations(range(4), 2)
    }
    sizes = (len(points),) * 3
    face_ids = [
        np.ravel_multi_index(corners[[a, b, c]], sizes)[is_short[a, b] & is_short[a, c] & is_short[b, c]]
        for a, b, c in combinations(range(4), 3)
    ]
    sorted_ids = np.sort(np.concatenate(face_ids))  # Several times as fast as `np.unique`.
    return np.stack(np.unravel_index(sorted_ids[np.diff(sorted_ids, prepend=-1) != 0], sizes), axis=1)
