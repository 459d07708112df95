"""Surface descriptors that are invariant to triangulation, translation and rotation."""

from typing import NamedTuple

import numpy as np

from shapenas.geometry.jit import kernel
from shapenas.geometry.shape import Floats, Indices, Shape

# Dunavant's six points, which integrate any polynomial of degree 4 over a triangle exactly.
_QUADRATURE_POINTS = np.array(
    [np.roll([1 - 2 * a, a, a], shift) for a in (0.445948490915965, 0.091576213509771) for shift in range(3)]
)
_QUADRATURE_WEIGHTS = np.repeat([0.223381589678011, 0.109951743655322], 3)
# A principal axis is unstable if its standard deviation is within this of another's.
_MIN_AXIS_GAP = 0.02


class SurfaceDescriptors(NamedTuple):
    """Descriptors of a surface. All but `rms_radius` are computed at an RMS radius of 1.

    Attributes:
        invariants: Eight invariants of the central moments, which reflection leaves unchanged: the
            eigenvalues of the means of x xᵀ and of |x|² x xᵀ, and the norms of the means of x ⊗ x ⊗ x and of
            |x|² x.
        rms_radius: Root mean square distance from the centroid, in the file's units.
        area: Surface area.
        max_radius: Largest distance of a vertex from the centroid.
        chirality: Six pseudoscalars. Reflection negates them, so they are zero for an achiral surface.
    """

    invariants: Floats
    rms_radius: float
    area: float
    max_radius: float
    chirality: Floats


def compute_surface_descriptors(shape: Shape) -> SurfaceDescriptors:
    """Return the descriptors of the surface of `shape`."""
    second, third, fourth, twist, support, area, max_radius = _integrate_moments(
        shape.vertices, shape.faces, _QUADRATURE_POINTS, _QUADRATURE_WEIGHTS
    )
    variance = np.trace(second)
    radius = float(np.sqrt(variance))
    second, third, fourth = second / variance, third / variance**1.5, fourth / variance**2
    skewness_norms = np.linalg.norm(third), np.linalg.norm(np.einsum("iij", third))
    return SurfaceDescriptors(
        invariants=np.concatenate([np.linalg.eigvalsh(second), np.linalg.eigvalsh(fourth), skewness_norms]),
        rms_radius=radius * shape.scale,
        area=area / variance,
        max_radius=max_radius / radius,
        chirality=_compute_chirality(second, third, (twist + twist.T) / (2 * radius), support / radius),
    )


def _compute_chirality(second: Floats, third: Floats, twist: Floats, support: Floats) -> Floats:
    """Return pseudoscalars that grow linearly with an asymmetry, so that one off-center hole is detected.

    They are tensor components in the right-handed principal frame that do not depend on the axes' signs.
    Each fades to zero as its axes become degenerate. `twist` detects helices, which the moments cannot.
    """
    variances, axes = np.linalg.eigh(second)
    axes[:, 0] *= np.sign(np.linalg.det(axes))
    minor_weight, major_weight = np.minimum(1, np.diff(np.sqrt(np.abs(variances))) / _MIN_AXIS_GAP) ** 2
    frame_weight = minor_weight * major_weight
    vectors = np.stack([np.einsum("iij", third), support]) @ axes
    return np.array(
        [
            frame_weight * np.einsum("ijk,i,j,k", third, *axes.T),
            *(frame_weight * np.sign(vectors).prod(axis=1) * np.abs(vectors).min(axis=1)),
            minor_weight * axes[:, 0] @ twist @ axes[:, 0],
            major_weight * axes[:, 2] @ twist @ axes[:, 2],
            np.linalg.eigvalsh(twist)[1],
        ]
    )


@kernel
def _integrate_moments(
    vertices: Floats, faces: Indices, points: Floats, weights: Floats
) -> tuple[Floats, Floats, Floats, Floats, Floats, float, float]:
    """Return five area-weighted means about the centroid, the area, and the largest vertex radius.

    The means are of x xᵀ, x ⊗ x ⊗ x, |x|² x xᵀ, (x × n) nᵀ and (x · n) n, where n is the unit normal. The
    last two are even in n, so they do not depend on the winding of the faces.
    """
    areas, normals, center = np.empty(len(faces)), np.empty((len(faces), 3)), np.zeros(3)
    for face in range(len(faces)):
        a, b, c = faces[face, 0], faces[face, 1], faces[face, 2]
        squared = 0.0
        for i, j, k in ((0, 1, 2), (1, 2, 0), (2, 0, 1)):
            left = (vertices[b, i] - vertices[a, i]) * (vertices[c, j] - vertices[a, j])
            normals[face, k] = left - (vertices[b, j] - vertices[a, j]) * (vertices[c, i] - vertices[a, i])
            squared += normals[face, k] ** 2
        areas[face] = np.sqrt(squared)  # Twice the area.
        for i in range(3):
            center[i] += areas[face] * (vertices[a, i] + vertices[b, i] + vertices[c, i]) / 3
    total_area = areas.sum()
    center /= total_area
    second, third, fourth, x = np.zeros((3, 3)), np.zeros((3, 3, 3)), np.zeros((3, 3)), np.empty(3)
    twist, support, max_squared_radius = np.zeros((3, 3)), np.zeros(3), 0.0
    for face in range(len(faces)):
        if areas[face] == 0:
            continue
        a, b, c = faces[face, 0], faces[face, 1], faces[face, 2]
        for point in range(6):
            u, v, w = points[point, 0], points[point, 1], points[point, 2]
            for i in range(3):
                x[i] = u * vertices[a, i] + v * vertices[b, i] + w * vertices[c, i] - center[i]
            weight, squared_radius = weights[point] * areas[face], x[0] ** 2 + x[1] ** 2 + x[2] ** 2
            for i in range(3):
                for j in range(3):
                    product = weight * x[i] * x[j]
                    second[i, j] += product
                    fourth[i, j] += product * squared_radius
                    for k in range(3):
                        third[i, j, k] += product * x[k]
        for i in range(3):
            x[i] = (vertices[a, i] + vertices[b, i] + vertices[c, i]) / 3 - center[i]
        height = (x[0] * normals[face, 0] + x[1] * normals[face, 1] + x[2] * normals[face, 2]) / areas[face]
        for i, j, k in ((0, 1, 2), (1, 2, 0), (2, 0, 1)):
            support[k] += height * normals[face, k]
            moment = (x[i] * normals[face, j] - x[j] * normals[face, i]) / areas[face]
            for column in range(3):
                twist[k, column] += moment * normals[face, column]
        for vertex in (a, b, c):
            squared_radius = 0.0
            for i in range(3):
                squared_radius += (vertices[vertex, i] - center[i]) ** 2
            max_squared_radius = max(max_squared_radius, squared_radius)
    return (
        second / total_area,
        third / total_area,
        fourth / total_area,
        twist / total_area,
        support / total_area,
        total_area / 2,
        np.sqrt(max_squared_radius),
    )
