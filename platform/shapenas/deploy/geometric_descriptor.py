"""A descriptor that needs no model: histograms of pairs of surface points, after Osada et al. (2002).

It is invariant to rotation, position, size and triangulation, up to the noise of sampling.
"""

import numpy as np
from numpy.typing import NDArray

from shapenas.geometry.frames import compute_surface_tensors, sample_surface
from shapenas.geometry.shape import Floats, Shape
from shapenas.readers.images import PrerenderedViews

DESCRIPTOR_VERSION = 1  # Part of the cache key. Raise it when a descriptor may change.

_POINT_COUNT = 4096
_PAIRS_PER_POINT = 8
_MAX_DISTANCE = 3.5  # In root-mean-square radii. A rod's length is 3.46.
_DISTANCE_BIN_COUNT = 24
_ANGLE_BIN_COUNT = 6
# The logarithms of the variances tell proportions apart where distances cannot, as a thin washer's thickness.
_MIN_LOG_VARIANCE = -10
_VARIANCE_BIN_COUNT = 16
_VARIANCE_WEIGHT = 0.15


def compute_geometric_descriptor(shape: Shape | PrerenderedViews) -> NDArray[np.float32]:
    """Return the unit descriptor of `shape`. The cosine of two is their Bhattacharyya coefficient."""
    if not isinstance(shape, Shape):
        raise ValueError("it is an image, and only a model that was trained on views can compare images")
    points, normals = sample_surface(shape, _POINT_COUNT)
    points = (points - points.mean(axis=0)) / np.sqrt(points.var(axis=0).sum())
    first = np.tile(np.arange(_POINT_COUNT), _PAIRS_PER_POINT)
    second = (first + 1 + np.arange(len(first)) // _POINT_COUNT) % _POINT_COUNT
    offsets = points[second] - points[first]
    distances = np.linalg.norm(offsets, axis=1).clip(min=1e-12)
    # Absolute cosines, since the winding of faces is unreliable.
    normal_cosines = np.abs(np.einsum("na,na->n", normals[first], normals[second]))
    offset_cosines = np.abs(np.einsum("na,na->n", normals[first], offsets)) / distances
    distance_weights = _assign_to_bins(distances / _MAX_DISTANCE, _DISTANCE_BIN_COUNT)
    histograms = [
        distance_weights.T @ _assign_to_bins(cosines, _ANGLE_BIN_COUNT) / len(distances)
        for cosines in (normal_cosines, offset_cosines)
    ]
    variances = np.linalg.eigvalsh(compute_surface_tensors(shape))[:, :2].ravel()
    positions = np.log(variances.clip(min=1e-12)) / _MIN_LOG_VARIANCE
    histograms.append(_VARIANCE_WEIGHT * _assign_to_bins(positions, _VARIANCE_BIN_COUNT))
    values = np.concatenate([histogram.ravel() for histogram in histograms])
    return np.asarray(np.sqrt(values / values.sum()), np.float32)


def _assign_to_bins(values: Floats, bin_count: int) -> Floats:
    """Return the weights (value, bin) that interpolate `values`, from 0 to 1, linearly between bins."""
    positions = values.clip(0, 1)[:, None] * (bin_count - 1)
    return np.asarray((1 - np.abs(positions - np.arange(bin_count))).clip(min=0))
