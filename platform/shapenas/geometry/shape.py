"""A validated triangle mesh in the coordinate frame that every later stage assumes."""

from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]
Indices = NDArray[np.int64]
Grids = NDArray[np.bool_]

# In units of the longest side squared. Below this, every face is a line or a point.
_MIN_AREA = 1e-12
_FACES_PER_AREA_CHECK = 256  # the first chunk nearly always exceeds _MIN_AREA


@dataclass(frozen=True, eq=False)
class Shape:
    """A triangle mesh with +Z up, and a bounding box centered on the origin whose longest side is 1.

    Create one with `load_shape` or `Shape.from_mesh`: the compiled kernels rely on their validation.
    """

    vertices: Floats  # (n, 3), each used by a face
    faces: Indices  # (m, 3)
    scale: float  # the longest side, in the file's units
    # (rotation, x, y, z), if it was read as voxels. The mesh is then the first one's surface.
    grids: Grids | None = None
    millimeters_per_unit: float | None = None  # None if the format has no units
    dropped_noise: str = ""  # what the reader left out, such as "dropped 40 outlier points"

    @classmethod
    def from_mesh(cls, vertices: ArrayLike, faces: ArrayLike) -> Self:
        """Validate, center and scale the mesh of `vertices` (n, 3) and `faces` (m, 3).

        Raises:
            ValueError: If the mesh has no surface, or has invalid indices or coordinates.
        """
        points, triangles = np.asarray(vertices, np.float64), np.asarray(faces, np.int64)
        if triangles.size == 0:
            raise ValueError("it has no faces")
        if points.shape[1:] != (3,) or triangles.shape[1:] != (3,):
            raise ValueError(
                f"vertices and faces must have three columns; got shapes {points.shape}, {triangles.shape}"
            )
        check_vertex_indices(points, triangles)
        is_used = np.zeros(len(points), bool)
        is_used[triangles] = True
        if not is_used.all():
            points, triangles = points.compress(is_used, axis=0), (np.cumsum(is_used) - 1)[triangles]
        # Axis by axis, since numpy is slow along rows of three.
        low, high = np.array([(axis.min(), axis.max()) for axis in points.T]).T
        scale = float((high - low).max())
        if not 0 < scale < np.inf:
            raise ValueError("its faces have no measurable size")
        centered = np.empty(points.shape)
        np.subtract(points, low / 2 + high / 2, out=centered, order="F")
        centered /= scale
        shape = cls(centered, np.ascontiguousarray(triangles), scale)
        starts = range(0, len(triangles), _FACES_PER_AREA_CHECK)
        areas = (
            shape._compute_normalized_area(triangles[start : start + _FACES_PER_AREA_CHECK])
            for start in starts
        )
        if all(total < _MIN_AREA for total in accumulate(areas)):
            raise ValueError("its faces have no area")
        return shape

    @property
    def has_units(self) -> bool:
        """Whether the file states its units, so that `dimensions` are in millimeters."""
        return self.millimeters_per_unit is not None

    @property
    def dimensions(self) -> Floats:
        """Extents along X, Y and Z: in millimeters if `has_units`, and otherwise in the file's units."""
        extents = np.array([np.ptp(axis) for axis in self.vertices.T])
        dimensions: Floats = extents * self.scale * (self.millimeters_per_unit or 1)
        return dimensions

    def transform(self, matrix: Floats) -> Self:
        """Return the shape with `matrix` (3, 3) applied to its column vectors, keeping its units and size."""
        transformed = self.from_mesh(self.vertices @ matrix.T, self.faces)
        return replace(self, vertices=transformed.vertices, scale=self.scale * transformed.scale, grids=None)

    @property
    def area(self) -> float:
        """Surface area in the file's units."""
        return self._compute_normalized_area(self.faces) * self.scale**2

    def _compute_normalized_area(self, faces: Indices) -> float:
        return float(compute_triangle_areas(self.vertices[faces]).sum())


def compute_triangle_areas(corners: Floats) -> Floats:
    """Return the area of each triangle in `corners` (triangle, corner, axis)."""
    first, second, third = corners.swapaxes(0, 1)
    areas: Floats = np.linalg.norm(np.cross(second - first, third - first), axis=1) / 2
    return areas


def check_vertex_indices(vertices: Floats, corners: Indices) -> None:
    """Raise ValueError if an index in `corners` is out of range or selects a non-finite row of `vertices`."""
    if corners.min() < 0 or corners.max() >= len(vertices):
        raise ValueError(f"a face's vertex index is out of range: there are {len(vertices)} vertices")
    is_finite = np.isfinite(vertices)
    if not is_finite.all() and not is_finite[corners].all():
        raise ValueError("a vertex has a NaN or infinite coordinate")


def make_z_rotation(angle: float) -> Floats:
    """Return the matrix that rotates column vectors counterclockwise about +Z by `angle` radians."""
    cos, sin = np.cos(angle), np.sin(angle)
    return np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]])


def find_distinct_rows(rows: NDArray[Any]) -> tuple[Indices, Indices]:
    """Return the index of one of each distinct row of `rows` (n, 3), and each row's position among those.

    This is several times as fast as `np.unique` along an axis.
    """
    order = np.lexsort(rows.T)
    is_first = np.ones(len(rows), bool)
    is_first[1:] = (rows[order[1:]] != rows[order[:-1]]).any(axis=1)
    inverse = np.empty(len(rows), np.int64)
    inverse[order] = np.cumsum(is_first) - 1
    return order[is_first], inverse
