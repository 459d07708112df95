"""Shortening of long shapes, so that their cross-section stays visible in a view or a voxel grid."""

import numpy as np

from shapenas.geometry.jit import Vector, compute_normal, kernel
from shapenas.geometry.shape import Floats, Indices, Shape

# Maximum lengths, in diameters of the cross-section. A profile, such as an I-beam, is defined by its section
# and cut to any length. For a round section the length matters: it separates washers, spacers and pipes.
_MAX_LENGTH = 4.0
_MAX_ROUND_EXTRUSION_LENGTH = 2.0
_MAX_PROFILE_LENGTH = 0.4

_MIN_ROUNDNESS = 0.85  # Least width over diameter. A hexagon has 0.87, and a square 0.71.
_MAX_SIDE_SLOPE = 0.01  # Sine of the angle between a side face and the axis.
_END_LENGTH = 0.01  # Fraction of the length, at each end, in which a face counts as an end cap.
_MAX_SHOULDER_FRACTION = 0.05  # Of the end caps' area.
_MIN_BOX_FILL = 0.95  # Fraction of its bounding rectangle that a box's cross-section covers.
_WIDTH_ANGLES = np.linspace(0, np.pi, 32, endpoint=False)


def shorten_long_shape(shape: Shape) -> Shape:
    """Return `shape` scaled along its long axis to the maximum length, or itself if it is no longer.

    The axis may have any direction. The result is for rendering and voxelization: it has no physical size.
    """
    position_covariance, normal_covariance = compute_covariances(shape.vertices, shape.faces)
    # An extrusion's side faces have no normal component along its axis.
    axes = np.linalg.eigh(normal_covariance)[1]
    if not (is_extrusion := _is_extrusion(shape, axes[:, 0])):
        axes = np.linalg.eigh(position_covariance)[1][:, ::-1]
    along, first, second = axes.T @ shape.vertices.T
    length, max_length = np.ptp(along), _MAX_PROFILE_LENGTH if is_extrusion else _MAX_LENGTH
    if length <= max_length * max(np.ptp(first), np.ptp(second)):  # A lower bound of the diameter.
        return shape
    widths = [np.ptp(np.cos(angle) * first + np.sin(angle) * second) for angle in _WIDTH_ANGLES]
    diameter = max(widths)
    if is_extrusion and min(widths) >= _MIN_ROUNDNESS * diameter:
        max_length = _MAX_ROUND_EXTRUSION_LENGTH
    if length <= max_length * diameter:
        return shape
    shortened = shape.vertices + np.outer(along, (max_length * diameter / length - 1) * axes[:, 0])
    return Shape.from_mesh(shortened, shape.faces)


def _is_extrusion(shape: Shape, axis: Floats) -> bool:
    """Return whether `shape` has one cross-section along `axis`, other than a solid rectangle.

    A box is an extrusion along each of its three axes, so all of its proportions are features.
    """
    axis = np.ascontiguousarray(axis)
    along = shape.vertices @ axis
    cap_area, shoulder_area, side_normal = _classify_faces(shape.vertices, shape.faces, axis, along)
    if not cap_area or shoulder_area > _MAX_SHOULDER_FRACTION * cap_area:
        return False
    width, height = (
        np.ptp(shape.vertices @ direction)
        for direction in (np.array(side_normal), np.cross(axis, side_normal))
    )
    return bool(cap_area < _MIN_BOX_FILL * 2 * width * height)


@kernel
def compute_covariances(vertices: Floats, faces: Indices) -> tuple[Floats, Floats]:
    """Return the area-weighted covariance of the surface's points, and the second moment of its normals."""
    positions, normals, mean, total_area = np.zeros((3, 3)), np.zeros((3, 3)), np.zeros(3), 0.0
    for face in range(len(faces)):
        a, b, c = faces[face, 0], faces[face, 1], faces[face, 2]
        normal, area = compute_normal(vertices, a, b, c)
        total_area += area
        for i in range(3):
            sum_i = vertices[a, i] + vertices[b, i] + vertices[c, i]
            mean[i] += area * sum_i / 3
            for j in range(i + 1):  # `eigh` reads the lower triangle.
                products = sum_i * (vertices[a, j] + vertices[b, j] + vertices[c, j])
                for corner in (a, b, c):
                    products += vertices[corner, i] * vertices[corner, j]
                positions[i, j] += area * products / 12
                normals[i, j] += area * normal[i] * normal[j]
    for i in range(3):
        for j in range(i + 1):
            positions[i, j] -= mean[i] * mean[j] / total_area
    return positions, normals


@kernel
def _classify_faces(
    vertices: Floats, faces: Indices, axis: Floats, along: Floats
) -> tuple[float, float, Vector]:
    """Return the areas of the end caps and of other faces across `axis`, and the largest side's normal."""
    low, high = np.inf, -np.inf
    for position in along:
        low, high = min(low, position), max(high, position)
    low, high = low + _END_LENGTH * (high - low), high - _END_LENGTH * (high - low)
    cap_area = shoulder_area = largest_side_area = 0.0
    side_normal = (0.0, 0.0, 0.0)
    for face in range(len(faces)):
        a, b, c = faces[face, 0], faces[face, 1], faces[face, 2]
        normal, area = compute_normal(vertices, a, b, c)
        if abs(normal[0] * axis[0] + normal[1] * axis[1] + normal[2] * axis[2]) <= _MAX_SIDE_SLOPE:
            if area > largest_side_area:
                largest_side_area, side_normal = area, normal
        elif max(along[a], along[b], along[c]) <= low or min(along[a], along[b], along[c]) >= high:
            cap_area += area
        else:
            shoulder_area += area
    return cap_area, shoulder_area, side_normal
