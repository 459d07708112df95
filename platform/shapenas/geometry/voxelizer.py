"""Solid occupancy grids in the protocol of 3D ShapeNets (Wu et al., 2015).

Increase `data.representations.VOXELIZER_VERSION` when a voxel may change.
"""

import math
from typing import get_args

import numpy as np
from numpy.typing import NDArray

from shapenas.geometry.elongation import shorten_long_shape
from shapenas.geometry.jit import Vector, inlined, kernel, unsigned
from shapenas.geometry.poses import Pose, align_pose
from shapenas.geometry.protocols import FITTED_GRID_SIZE, GRID_SIZE, VoxelProtocol
from shapenas.geometry.shape import Floats, Indices, Shape, make_z_rotation

# CAD faces often lie exactly between two voxels. Shrinking moves them off the boundary, and the
# tolerance decides the central planes, so that rounding in the file cannot choose the side.
_SHRINK_FACTOR = 1 - 1e-4
_HALF_VOXEL = 0.5 + 1e-5

# A grid (30, 30) indexed x, y, with a bit for each z, so that one operation treats a whole column.
Columns = NDArray[np.int32]


def voxelize(
    shape: Shape, rotations: int = 12, pose: Pose = "upright", protocol: VoxelProtocol = "adaptive"
) -> NDArray[np.bool_]:
    """Return grids (rotations, 30, 30, 30) of `shape`, indexed x, y, z, each fitted into the central 24³.

    Grids that were read at this size, in a multiple of `rotations`, are returned unchanged.

    Args:
        shape: The shape to voxelize.
        rotations: Number of clockwise rotations about +Z. Grid k faces -Y as view k faces its camera.
        pose: With "any", the shape is first aligned to its principal axes.
        protocol: "adaptive" shortens long shapes first. "voxnet" and "shapenets" give the published grids.
    """
    if rotations < 1:
        raise ValueError(f"rotations must be at least 1; got {rotations}")
    if protocol not in get_args(VoxelProtocol):
        raise ValueError(f"protocol must be one of {', '.join(get_args(VoxelProtocol))}; got {protocol!r}")
    shape = align_pose(shape, pose)
    stored_grids = shape.grids
    if (
        stored_grids is not None
        and stored_grids.shape[1:] == (GRID_SIZE,) * 3
        and not len(stored_grids) % rotations
    ):
        return stored_grids[:: len(stored_grids) // rotations].copy()
    if protocol == "adaptive":
        shape = shorten_long_shape(shape)
    grids = np.zeros((rotations, GRID_SIZE, GRID_SIZE), "<i4")
    distinct_count = rotations // math.gcd(rotations, 4)
    for index in range(distinct_count):
        axes = make_z_rotation(-2 * np.pi * index / rotations) @ shape.vertices.T
        low, high = axes.min(axis=1, keepdims=True), axes.max(axis=1, keepdims=True)
        axes -= (low + high) / 2
        axes *= FITTED_GRID_SIZE * _SHRINK_FACTOR / (high - low).max()
        axes += (GRID_SIZE - 1) / 2
        _mark_surface(axes, shape.faces, grids[index])
        _fill_cavities(grids[index])
    # Whole quarter turns only reorder the voxels.
    for start in range(distinct_count, rotations, distinct_count):
        grids[start : start + distinct_count] = np.rot90(
            grids[:distinct_count], -4 * start // rotations, (1, 2)
        )
    return np.unpackbits(grids[..., None].view(np.uint8), axis=3, count=GRID_SIZE, bitorder="little").view(
        np.bool_
    )


@kernel
def _mark_surface(axes: Floats, faces: Indices, grid: Columns) -> None:
    """Mark each voxel that a triangle intersects. Voxel centers are at integer values of `axes` (3, n)."""
    for face in range(len(faces)):
        a, b, c = (
            _get_point(axes, faces[face, 0]),
            _get_point(axes, faces[face, 1]),
            _get_point(axes, faces[face, 2]),
        )
        xs, ys, zs = (
            _compute_voxel_range(a[0], b[0], c[0]),
            _compute_voxel_range(a[1], b[1], c[1]),
            _compute_voxel_range(a[2], b[2], c[2]),
        )
        candidates = (1 << zs[1]) - (1 << zs[0])
        for x in range(*xs):
            for y in range(*ys):
                # In a fine mesh, most triangles find their voxels marked already.
                unmarked = candidates & ~grid[unsigned(x), unsigned(y)]
                if unmarked:
                    grid[x, y] |= _intersect_column(a, b, c, x, y, zs, unmarked)


@inlined
def _intersect_column(
    a: Vector, b: Vector, c: Vector, x: int, y: int, zs: tuple[int, int], candidates: int
) -> int:
    """Return the bits of `candidates` in column (x, y) that no axis separates from triangle abc."""
    if not _projection_overlaps(a[0] - x, a[1] - y, b[0] - x, b[1] - y, c[0] - x, c[1] - y):
        return 0
    u, v = _subtract(b, a), _subtract(c, a)
    normal = (u[1] * v[2] - u[2] * v[1], u[2] * v[0] - u[0] * v[2], u[0] * v[1] - u[1] * v[0])
    radius = _HALF_VOXEL * (abs(normal[0]) + abs(normal[1]) + abs(normal[2]))
    height = normal[0] * (a[0] - x) + normal[1] * (a[1] - y)
    intersected = 0
    for z in range(*zs):
        # The face's plane, then its edges in the other two projections.
        if (
            candidates & (1 << z) != 0
            and abs(height + normal[2] * (a[2] - z)) <= radius
            and _projection_overlaps(a[0] - x, a[2] - z, b[0] - x, b[2] - z, c[0] - x, c[2] - z)
            and _projection_overlaps(a[1] - y, a[2] - z, b[1] - y, b[2] - z, c[1] - y, c[2] - z)
        ):
            intersected |= 1 << z
    return intersected


@inlined
def _get_point(axes: Floats, index: int) -> Vector:
    return axes[0, unsigned(index)], axes[1, unsigned(index)], axes[2, unsigned(index)]


@inlined
def _subtract(a: Vector, b: Vector) -> Vector:
    return a[0] - b[0], a[1] - b[1], a[2] - b[2]


@inlined
def _compute_voxel_range(a: float, b: float, c: float) -> tuple[int, int]:
    return max(0, math.ceil(min(a, b, c) - _HALF_VOXEL)), min(GRID_SIZE, int(max(a, b, c) + _HALF_VOXEL) + 1)


@inlined
def _projection_overlaps(ax: float, ay: float, bx: float, by: float, cx: float, cy: float) -> bool:
    """Return whether no edge of a 2D triangle separates it from the voxel's square at the origin."""
    return not (
        _is_separating_edge(ax, ay, bx, by, cx, cy)
        | _is_separating_edge(bx, by, cx, cy, ax, ay)
        | _is_separating_edge(cx, cy, ax, ay, bx, by)
    )


@inlined
def _is_separating_edge(ax: float, ay: float, bx: float, by: float, cx: float, cy: float) -> bool:
    nx, ny = ay - by, bx - ax
    edge, opposite = nx * ax + ny * ay, nx * cx + ny * cy
    radius = _HALF_VOXEL * (abs(nx) + abs(ny))
    return (min(edge, opposite) > radius) | (max(edge, opposite) < -radius)


@kernel
def _fill_cavities(grid: Columns) -> None:
    """Flood-fill the exterior of `grid` from the padding, and mark every other voxel as occupied."""
    outside = np.full_like(grid, -1)
    outside[1:-1, 1:-1] = 1 | -1 << (GRID_SIZE - 1)
    changed = True
    while changed:
        changed = False
        for x in range(1, GRID_SIZE - 1):
            for y in range(1, GRID_SIZE - 1):
                previous = outside[x, y]
                neighbors = outside[x - 1, y] | outside[x + 1, y] | outside[x, y - 1] | outside[x, y + 1]
                outside[x, y] = (previous | previous << 1 | previous >> 1 | neighbors) & ~grid[x, y]
                changed |= outside[x, y] != previous
    np.invert(outside, grid)
