import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shapenas import Shape
from shapenas.geometry.render import render_views
from shapenas.geometry.shape import make_z_rotation
from tests.support.solids import make_box, make_triangle_soup


def cast_rays(shape, azimuth, size, samples):
    """One view by intersecting every ray with every triangle."""
    elevation = np.radians(30)
    towards = np.array([np.sin(azimuth), -np.cos(azimuth), np.tan(elevation)]) * np.cos(elevation)
    right = np.array([np.cos(azimuth), np.sin(azimuth), 0])
    up = np.cross(towards, right)
    horizontal, vertical = shape.vertices @ right, shape.vertices @ up
    steps = (
        ((np.arange(size * samples) + 0.5) / (size * samples) - 0.5)
        * max(np.ptp(horizontal), np.ptp(vertical))
        / 0.9
    )
    x, y = np.meshgrid(
        steps + (horizontal.min() + horizontal.max()) / 2, (vertical.min() + vertical.max()) / 2 - steps
    )
    origins = x[..., None] * right + y[..., None] * up
    nearest, image = np.full(x.shape, -np.inf), np.zeros(x.shape)
    for a, b, c in shape.vertices[shape.faces]:
        u, v, height = np.moveaxis((origins - a) @ np.linalg.inv([b - a, c - a, -towards]), -1, 0)
        hit = (u >= 0) & (v >= 0) & (u + v <= 1) & (height > nearest)
        normal = np.cross(b - a, c - a)
        nearest[hit], image[hit] = height[hit], 0.2 + 0.8 * abs(normal @ towards) / np.linalg.norm(normal)
    return 255 * image.reshape(size, samples, size, samples).mean(axis=(1, 3))


@given(seed=st.integers(0, 10**6), view=st.integers(0, 4))
def test_views_match_ray_casting(seed, view):
    shape = make_triangle_soup(seed)
    expected = cast_rays(shape, 2 * np.pi * view / 5, size=48, samples=4)
    assert np.abs(render_views(shape, 5, 48, protocol="su2018")[view] - expected).max() <= 1


@pytest.mark.parametrize(("size", "samples", "triangles"), [(7, 28, 64), (39, 5, 65), (101, 2, 150)])
def test_many_triangles_match_ray_casting_at_odd_sizes(size, samples, triangles):
    """Slivers, specks that hold no sample, and large faces, over more than one batch."""
    rng = np.random.default_rng(size)
    triangle_scales = rng.choice([1e-3, 0.05, 1], (triangles, 3, 1))
    corners = rng.normal(size=(triangles, 1, 3)) + triangle_scales * rng.normal(size=(triangles, 3, 3))
    shape = Shape.from_mesh(corners.reshape(-1, 3), np.arange(3 * triangles).reshape(-1, 3))
    assert (
        np.abs(
            render_views(shape, 3, size, protocol="su2018")[1]
            - cast_rays(shape, 2 * np.pi / 3, size, samples)
        ).max()
        <= 1
    )


@given(seed=st.integers(0, 10**6))
def test_views_roll_when_shape_rotates(seed):
    shape = make_triangle_soup(seed)
    rotated = Shape.from_mesh(shape.vertices @ make_z_rotation(np.pi / 6).T, shape.faces)
    assert (
        np.abs(
            np.roll(render_views(shape, size=32), 1, axis=0).astype(int) - render_views(rotated, size=32)
        ).max()
        <= 1
    )


def test_default_views_fill_black_frame_without_cracks():
    views = render_views(make_box(1, 1, 1))
    assert (views.shape, views.dtype) == ((12, 224, 224), np.uint8)
    assert not views[:, :8].any() and not views[:, :, :8].any()
    assert views[0].any(axis=1).sum() == pytest.approx(0.9 * 224, abs=2)
    assert set(np.unique(views[0, 120:200, 60:160])) == {round(255 * (0.2 + 0.8 * np.cos(np.radians(30))))}


def test_edge_on_view_of_flat_shape_is_black():
    views = render_views(Shape.from_mesh([(0, 0, 0), (1, 0, 0), (0, 0, 1)], [(0, 1, 2)]), count=4, size=16)
    assert views.any(axis=(1, 2)).tolist() == [True, False, True, False]
