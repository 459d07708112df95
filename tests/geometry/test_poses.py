import numpy as np
import pytest
import trimesh
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from shapenas import Shape, render_views, voxelize
from shapenas.geometry.poses import align_pose, make_sphere_directions
from tests.support.solids import make_box, make_triangle_soup


@given(seed=st.integers(0, 999))
def test_any_pose_inputs_ignore_rotation_and_subdivision(seed):
    shape = make_triangle_soup(seed)
    rotated = Shape.from_mesh(Rotation.random(random_state=seed).apply(shape.vertices), shape.faces)
    subdivided = Shape.from_mesh(*trimesh.remesh.subdivide(rotated.vertices, rotated.faces, face_index=[0]))
    assert np.allclose(align_pose(rotated, "any").vertices, align_pose(shape, "any").vertices)
    assert (voxelize(subdivided, 2, "any") != voxelize(shape, 2, "any")).mean() < 1e-3
    assert (
        np.abs(
            render_views(subdivided, 20, 16, "any") - render_views(shape, 20, 16, "any").astype(int)
        ).mean()
        < 0.1
    )


@given(seed=st.integers(0, 999))
def test_align_pose_preserves_handedness(seed):
    shape = make_triangle_soup(seed)
    before, after = (
        np.linalg.det(variant.vertices[1:4] - variant.vertices[0])
        for variant in (shape, align_pose(shape, "any"))
    )
    assert before * after > 0


def test_align_pose_makes_longest_side_vertical():
    assert np.ptp(align_pose(make_box(4, 1, 2), "any").vertices, axis=0) == pytest.approx([0.25, 0.5, 1])


@pytest.mark.parametrize(("count", "nearest"), [(20, 41.8), (12, 50), (80, 19)])
def test_sphere_directions_are_evenly_spaced(count, nearest):
    directions = make_sphere_directions(count)
    assert np.linalg.norm(directions, axis=1) == pytest.approx(np.ones(count))
    assert np.degrees(np.arccos(np.triu(directions @ directions.T, 1).max())) > nearest


def test_voxelize_rejects_unknown_pose():
    with pytest.raises(ValueError, match="'upright' or 'any'"):
        voxelize(make_box(1, 1, 1), pose="all")
