"""Pose normalization for shapes with no consistent orientation."""

from itertools import product
from typing import Literal, get_args

import numpy as np

from shapenas.errors import SettingsError
from shapenas.geometry.shape import Floats, Shape, compute_triangle_areas

Pose = Literal["upright", "any"]

_GOLDEN_RATIO = (1 + 5**0.5) / 2


def align_pose(shape: Shape, pose: Pose) -> Shape:
    """Return `shape` unchanged if `pose` is "upright", or aligned to its principal axes if it is "any"."""
    if pose not in get_args(Pose):
        raise SettingsError(f"pose must be 'upright' or 'any', not {pose!r}")
    return shape if pose == "upright" else _align_to_principal_axes(shape)


def _align_to_principal_axes(shape: Shape) -> Shape:
    """Rotate `shape`, without reflection, so that its surface variance is least along X and most along Z.

    Training augmentation covers the remaining ambiguity: the signs of the axes, and their order where
    two variances are close.
    """
    corners = shape.vertices[shape.faces]
    areas = compute_triangle_areas(corners)
    corners -= np.average(corners.mean(axis=1), axis=0, weights=areas)
    # Exact over each triangle, so that the triangulation does not matter.
    terms = np.concatenate([corners, corners.sum(axis=1, keepdims=True)], axis=1)
    covariance = (terms * areas[:, None, None]).reshape(-1, 3).T @ terms.reshape(-1, 3)
    axes = np.linalg.eigh(covariance)[1]
    projected = corners @ axes
    total = projected.sum(axis=1)
    skew = areas @ (total**3 + 3 * total * (projected**2).sum(axis=1) + 2 * (projected**3).sum(axis=1))
    axes *= np.where(skew < 0, -1, 1)
    axes[:, 0] *= np.sign(np.linalg.det(axes))
    return shape.transform(axes.T)


def make_sphere_directions(count: int) -> Floats:
    """Return `count` unit vectors, none along Z: a dodecahedron's vertices if 20, else a Fibonacci spiral."""
    if count == 20:
        signs = list(product((-1, 1), repeat=2))
        rectangle_vertices = [
            np.roll((0, a / _GOLDEN_RATIO, b * _GOLDEN_RATIO), shift) for shift in range(3) for a, b in signs
        ]
        vertices: Floats = np.vstack([list(product((-1, 1), repeat=3)), rectangle_vertices]) / 3**0.5
        return vertices
    heights, angles = 1 - (2 * np.arange(count) + 1) / count, 2 * np.pi * np.arange(count) / _GOLDEN_RATIO
    radii = np.sqrt(1 - heights**2)
    return np.stack([radii * np.cos(angles), radii * np.sin(angles), heights], axis=1)
