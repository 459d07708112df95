"""A scene graph, and its flattening into one geometry within the size limits."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from shapenas.geometry.limits import (
    check_face_count,
    check_nesting_depth,
    check_node_count,
    check_vertex_count,
)
from shapenas.geometry.shape import Floats
from shapenas.readers.parsed import ParsedGeometry, join_geometry

IDENTITY = np.eye(4)


@dataclass(eq=False)
class SceneNode:
    """A node that may have several parents. `matrix` (4, 4) transforms column vectors."""

    matrix: Floats = field(default_factory=lambda: IDENTITY)
    meshes: list[ParsedGeometry] = field(default_factory=list)
    children: list[SceneNode] = field(default_factory=list)


class _SubtreeSize(NamedTuple):
    height: int
    node_count: int
    vertex_count: int
    face_count: int


def flatten_scene(root: SceneNode) -> ParsedGeometry:
    """Return every instance of a mesh below `root`, transformed. Points count only if there is no face."""
    size = _measure_subtree(root, 0, {})
    check_node_count(size.node_count)
    check_face_count(size.face_count)
    check_vertex_count(size.vertex_count)
    parts, stack = [], [(root, IDENTITY)]
    while stack:
        node, parent_matrix = stack.pop()
        matrix = parent_matrix @ node.matrix
        stack += [(child, matrix) for child in node.children]
        if meshes := [mesh for mesh in node.meshes if len(mesh.faces) or not size.face_count]:
            linear_part = _repair_rotation(matrix[:3, :3])
            parts += [
                replace(mesh, vertices=mesh.vertices @ linear_part.T + matrix[:3, 3]) for mesh in meshes
            ]
    return join_geometry(parts)


def _measure_subtree(node: SceneNode, depth: int, sizes: dict[SceneNode, _SubtreeSize]) -> _SubtreeSize:
    """Count the instances below `node` without expanding them, which can take exponential time."""
    check_nesting_depth(depth)
    if node not in sizes:
        for mesh in node.meshes:
            if len(mesh.faces) and (mesh.faces.min() < 0 or mesh.faces.max() >= len(mesh.vertices)):
                raise ValueError(
                    f"a face's vertex index is out of range: there are {len(mesh.vertices)} vertices"
                )
        children = [_measure_subtree(child, depth + 1, sizes) for child in node.children]
        sizes[node] = _SubtreeSize(
            max((child.height + 1 for child in children), default=0),
            max(1, len(node.meshes)) + sum(child.node_count for child in children),
            sum(len(mesh.vertices) for mesh in node.meshes) + sum(child.vertex_count for child in children),
            sum(len(mesh.faces) for mesh in node.meshes) + sum(child.face_count for child in children),
        )
    check_nesting_depth(depth + sizes[node].height)
    return sizes[node]


def _repair_rotation(matrix: Floats) -> Floats:
    """Return the nearest orthogonal matrix if `matrix` (3, 3) differs from one only by rounding."""
    if not 1e-13 < np.abs(matrix @ matrix.T - IDENTITY[:3, :3]).max() < 1e-5:
        return matrix
    left, _, right = np.linalg.svd(matrix)
    repaired: Floats = left @ right
    return repaired
