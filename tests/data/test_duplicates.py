"""Duplicate detection: other exports of a part match, while its neighbors and mirror image do not."""

import numpy as np
import pytest
import trimesh
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from shapenas import Shape, load_shape
from shapenas.data.duplicates import (
    compute_signature,
    find_duplicate_pairs,
    find_invariant_pairs,
    label_components,
)
from tests.support.solids import make_triangle_soup


def label_duplicates(meshes, find_pairs=find_duplicate_pairs):
    signatures = np.stack([compute_signature(Shape.from_mesh(mesh.vertices, mesh.faces)) for mesh in meshes])
    return label_components(len(meshes), find_pairs(signatures)).tolist()


def move_mesh(mesh, seed, scale=1.0):
    """Return `mesh` rotated, translated and scaled. A negative `scale` mirrors it."""
    return trimesh.Trimesh(
        scale * Rotation.random(rng=seed).apply(np.array(mesh.vertices)) + 9, mesh.faces, process=False
    )


def make_bracket():
    """Return an angle bracket whose only asymmetry is a small off-center boss."""
    boxes = [[(0, 0, 0), (80, 40, 4)], [(0, 0, 4), (4, 40, 50)], [(60, 4, 4), (66, 10, 8)]]
    return trimesh.util.concatenate([trimesh.creation.box(bounds=bounds) for bounds in boxes])


def make_helical_gear():
    angles, heights = np.meshgrid(np.linspace(0, 2 * np.pi, 97), np.linspace(0, 0.5, 9), indexing="ij")
    radii, twisted_angles = 1 + 0.1 * np.cos(12 * angles), angles + 0.5 * heights
    vertices = np.stack([radii * np.cos(twisted_angles), radii * np.sin(twisted_angles), heights], axis=-1)
    indices = np.arange(angles.size).reshape(angles.shape)
    quads = np.stack([indices[:-1, :-1], indices[1:, :-1], indices[1:, 1:], indices[:-1, 1:]], axis=-1)
    return trimesh.Trimesh(vertices.reshape(-1, 3), trimesh.geometry.triangulate_quads(quads.reshape(-1, 4)))


@given(st.integers(0, 10**6))
def test_duplicates_are_invariant_to_pose_scale_and_triangulation(seed):
    shape = make_triangle_soup(seed)
    mesh = trimesh.Trimesh(shape.vertices, shape.faces, process=False)
    copy = move_mesh(mesh.subdivide(), seed, 40)
    copy.faces = copy.faces[:, ::-1]
    longer = trimesh.Trimesh(shape.vertices * [1.01, 1, 1], shape.faces, process=False)
    assert label_duplicates([mesh, copy, longer, move_mesh(mesh, seed, -1)]) == [0, 0, 1, 2]


@pytest.mark.parametrize("make_mesh", [make_bracket, make_helical_gear])
def test_mirror_image_of_chiral_part_is_different(make_mesh):
    mesh = make_mesh()
    meshes = [mesh, move_mesh(mesh, 1), move_mesh(mesh, 2, -1), move_mesh(mesh.subdivide(), 3, -1)]
    assert label_duplicates(meshes) == [0, 0, 1, 1]
    assert label_duplicates(meshes, find_invariant_pairs) == [0, 0, 0, 0]


def test_mirror_image_of_achiral_part_is_duplicate(parts):
    shapes = [
        load_shape(path)
        for name in ("nut", "bracket", "gear", "screw")
        for path in parts.glob(f"{name}/test/*")
    ]
    labels = label_duplicates([move_mesh(shape, 0, scale) for scale in (1, -1) for shape in shapes])
    assert labels == [*range(8)] * 2


@pytest.mark.parametrize("unit_scale", [1, 1 / 1000, 25.4])
def test_tessellations_of_one_part_are_paired(unit_scale):
    rng = np.random.default_rng(0)
    dimensions = rng.uniform((2, 6, 0.5), (5, 12, 20), (40, 3))
    coarse, fine = (
        [trimesh.creation.annulus(*(scale * row), sections=sections) for row in dimensions]
        for sections, scale in ((48, 1), (96, unit_scale))
    )
    assert label_duplicates(coarse + fine) == [*range(40)] * 2


def test_parametric_family_is_not_merged():
    bars = [trimesh.creation.box((20, 10, length)) for length in range(300, 320)]
    long_bars = [trimesh.creation.box((40, 40, 6000)), trimesh.creation.cylinder(20, 6000)]
    assert label_duplicates(bars + long_bars) == [*range(22)]


def test_pair_count_is_linear_in_number_of_copies():
    signatures = np.tile(compute_signature(make_triangle_soup(0)), (2000, 1))
    assert len(find_duplicate_pairs(signatures)) < 3 * len(signatures)
