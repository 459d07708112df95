import numpy as np
import pytest
import trimesh
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import binary_fill_holes

from shapenas import Shape
from shapenas.geometry.shape import make_z_rotation
from shapenas.geometry.voxelizer import _fill_cavities, voxelize
from tests.support.solids import make_box, make_triangle_soup


def compute_reference_grid(shape, angle):
    """All 13 separating axes for every voxel and triangle."""
    points = shape.vertices @ make_z_rotation(angle).T
    points = (points - (points.min(0) + points.max(0)) / 2) * 24 * (1 - 1e-4) / np.ptp(
        points, axis=0
    ).max() + 14.5
    centers = np.indices((30, 30, 30)).reshape(3, -1).T
    surface = np.zeros(len(centers), bool)
    for corners in points[shape.faces]:
        edges = np.roll(corners, 1, axis=0) - corners
        axes = np.array(
            [*np.eye(3), np.cross(*edges[:2]), *np.cross(edges[:, None], np.eye(3)).reshape(-1, 3)]
        )
        corner_projections, center_projections, radii = (
            corners @ axes.T,
            centers @ axes.T,
            (0.5 + 1e-5) * np.abs(axes).sum(axis=1),
        )
        surface |= (
            (corner_projections.min(0) <= center_projections + radii)
            & (corner_projections.max(0) >= center_projections - radii)
        ).all(axis=1)
    return binary_fill_holes(surface.reshape(30, 30, 30))


@given(seed=st.integers(0, 10**6), rotations=st.sampled_from([1, 5, 6, 12]), data=st.data())
def test_voxelize_matches_separating_axis_reference(seed, rotations, data):
    shape, index = make_triangle_soup(seed), data.draw(st.integers(0, rotations - 1))
    assert (
        voxelize(shape, rotations, protocol="voxnet")[index]
        == compute_reference_grid(shape, -2 * np.pi * index / rotations)
    ).all()


@given(seed=st.integers(0, 10**6), density=st.floats(0.5, 0.8))
def test_fill_cavities_matches_scipy(seed, density):
    """Near a density of 0.7 the outside winds far into the noise."""
    grid = np.pad(np.random.default_rng(seed).random((24, 24, 24)) < density, 3)
    bits = 1 << np.arange(30)
    columns = (grid @ bits).astype(np.int32)
    _fill_cavities(columns)
    assert (columns == binary_fill_holes(grid) @ bits).all()


def test_voxelize_fills_fits_and_pads_box():
    grids = voxelize(make_box(4, 2, 1))
    expected = np.zeros((30, 30, 30), bool)
    expected[3:27, 9:21, 12:18] = True
    assert (grids.shape, grids.dtype) == ((12, 30, 30, 30), bool)
    assert (grids[0] == expected).all() and (grids[3] == expected.transpose(1, 0, 2)).all()


def test_voxelize_leaves_through_hole_empty():
    annulus = trimesh.creation.annulus(r_min=0.5, r_max=1, height=1)
    grid = voxelize(Shape.from_mesh(annulus.vertices, annulus.faces))[0]
    assert not grid[13:17, 13:17].any()
    assert grid.sum() == pytest.approx(np.pi * (12**2 - 6**2) * 12, rel=0.25)
