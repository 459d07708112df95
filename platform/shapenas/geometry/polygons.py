"""Triangulation of polygons, concave ones included, and the test for a closed surface."""

from collections.abc import Iterable

import mapbox_earcut
import numpy as np

from shapenas.geometry.limits import MAX_POLYGON_VERTEX_COUNT, check_face_count
from shapenas.geometry.shape import Floats, Indices, check_vertex_indices, find_distinct_rows


def triangulate(vertices: Floats, groups: Iterable[Indices]) -> Indices:
    """Return triangles (m, 3) for `groups` of polygons, each (polygon, corner) indices into `vertices`."""
    triangles = [np.empty((0, 3), np.int64)]
    groups = list(groups)
    check_face_count(sum(len(polygons) * max(0, polygons.shape[1] - 2) for polygons in groups))
    for polygons in groups:
        if (vertex_count := polygons.shape[1]) > MAX_POLYGON_VERTEX_COUNT:
            raise ValueError(
                f"a face has {vertex_count:,} corners, over the limit of {MAX_POLYGON_VERTEX_COUNT:,}"
            )
        if vertex_count == 3:
            triangles.append(polygons)
        elif vertex_count > 3:  # fewer corners make a point or a line, which has no surface
            check_vertex_indices(vertices, polygons)
            points = vertices[polygons] - vertices[polygons[:, :1]]
            fan_normals = np.cross(points[:, 1:-1], points[:, 2:])
            normals = fan_normals.sum(axis=1)
            # A fan covers the polygon exactly when none of its triangles faces backwards.
            is_fan_valid = (np.einsum("pij,pj->pi", fan_normals, normals) >= 0).all(axis=1)
            fan = [(0, corner, corner + 1) for corner in range(1, vertex_count - 1)]
            triangles.append(polygons[is_fan_valid][:, fan].reshape(-1, 3))
            for index in np.flatnonzero(~is_fan_valid):
                triangles.append(polygons[index][_clip_ears(points[index], normals[index])])
    return np.concatenate(triangles)


def _clip_ears(points: Floats, normal: Floats) -> Indices:
    projected = np.ascontiguousarray(np.delete(points, np.abs(normal).argmax(), axis=1))
    indices = mapbox_earcut.triangulate_float64(projected, np.array([len(projected)], np.uint32))
    return indices.astype(np.int64).reshape(-1, 3)


def is_closed_surface(vertices: Floats, faces: Indices) -> bool:
    """Return whether each edge of `faces` lies in an even number of them, once equal `vertices` are merged.

    A mesh that lacks some of its faces is not closed, unless they are a whole separate body.
    """
    if not len(faces):
        return False
    check_vertex_indices(vertices, faces)
    corners = np.sort(find_distinct_rows(vertices)[1][faces], axis=1)
    corners = corners[(corners[:, 0] != corners[:, 1]) & (corners[:, 1] != corners[:, 2])]
    # A face that is stored once for each side would close its own edges.
    first_indices = find_distinct_rows(corners)[0]
    if 2 * len(first_indices) <= len(corners) + 1:
        corners = corners[first_indices]
    edges = np.sort((corners[:, [0, 0, 1]] * len(vertices) + corners[:, [1, 2, 2]]).ravel())
    return bool(len(edges)) and np.array_equal(edges[::2], edges[1::2])
