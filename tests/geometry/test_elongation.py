from itertools import combinations

import numpy as np
import pytest
import trimesh
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from shapenas.geometry.elongation import shorten_long_shape
from shapenas.geometry.polygons import triangulate
from shapenas.geometry.render import render_thumbnail, render_views
from shapenas.geometry.shape import Shape
from shapenas.geometry.voxelizer import voxelize
from tests.support.solids import compute_iou, make_box

ANGLES = np.linspace(0, 2 * np.pi, 48, endpoint=False)
HALF_I_BEAM = [(20, -20), (20, -16), (2, -16), (2, 16), (20, 16), (20, 20)]
SECTIONS = {
    "round": 20 * np.stack([np.cos(ANGLES), np.sin(ANGLES)], axis=1),
    "square": np.array([(-20, -20), (20, -20), (20, 20), (-20, 20)]),
    "angle": np.array([(0, 0), (40, 0), (40, 4), (4, 4), (4, 40), (0, 40)]),
    "i_beam": np.vstack([HALF_I_BEAM, np.negative(HALF_I_BEAM)]),
}


def extrude_section(name, length):
    outline = SECTIONS[name]
    vertices = np.array([(x, y, z) for z in (0, length) for x, y in outline], float)
    bottom = np.arange(len(outline))
    top = bottom + len(outline)
    sides = np.stack([bottom, np.roll(bottom, -1), np.roll(top, -1), top], axis=1)
    return Shape.from_mesh(vertices, triangulate(vertices, [np.stack([bottom, top]), sides]))


def make_screw(length):
    head = trimesh.creation.cylinder(4, segment=[(0, 0, 0), (0, 0, -4)])
    mesh = head + trimesh.creation.cylinder(2, segment=[(0, 0, 0), (0, 0, length)])
    return Shape.from_mesh(mesh.vertices, mesh.faces)


@pytest.mark.parametrize("length", [1000, 6000])
def test_adaptive_inputs_separate_sections_of_long_profiles(length):
    for first, second in combinations([extrude_section(name, length) for name in SECTIONS], 2):
        assert compute_iou(voxelize(first), voxelize(second)) < 0.75
        assert compute_iou(render_views(first, 12, 64) > 0, render_views(second, 12, 64) > 0) < 0.9


@given(name=st.sampled_from(list(SECTIONS)), length=st.floats(300, 1e5), seed=st.integers(0, 999))
def test_shorten_long_shape_ignores_length_and_orientation(name, length, seed):
    rotation = Rotation.random(random_state=seed).as_matrix()
    actual = shorten_long_shape(extrude_section(name, length).transform(rotation)).transform(rotation.T)
    expected = shorten_long_shape(extrude_section(name, 300))
    np.testing.assert_allclose(actual.vertices, expected.vertices, atol=2e-3)


@pytest.mark.parametrize(
    ("shape", "diameter", "expected_ratio"),
    [
        (extrude_section("i_beam", 500), 2**0.5, 0.4),
        (extrude_section("round", 500), 1, 2),
        (extrude_section("square", 500), 2**0.5, 4),
        (make_screw(100), 1, 4),
    ],
)
def test_shorten_long_shape_limits_length_by_section_type(shape, diameter, expected_ratio):
    width, _, length = shorten_long_shape(shape).dimensions
    assert length / (diameter * width) == pytest.approx(expected_ratio, rel=0.01)


@pytest.mark.parametrize(
    "shape",
    [make_box(1, 1, 1), make_box(1, 2, 4), make_box(9, 4, 0.1), extrude_section("round", 70), make_screw(15)],
)
def test_adaptive_protocol_equals_published_protocols_for_compact_shapes(shape):
    assert np.array_equal(render_views(shape, 3, 32), render_views(shape, 3, 32, protocol="su2018"))
    assert np.array_equal(voxelize(shape), voxelize(shape, protocol="voxnet"))


@pytest.mark.parametrize("protocol", ["voxnet", "shapenets"])
def test_published_protocols_do_not_shorten(protocol):
    rod = extrude_section("round", 12_000)
    assert voxelize(rod, 1, protocol=protocol).sum() == 2 * 2 * 24
    assert not render_views(rod, 12, 64, protocol="su2018").any()


@pytest.mark.parametrize("pose", ["upright", "any"])
def test_adaptive_views_show_hairline_ring(pose):
    ring = trimesh.creation.torus(1000, 0.1, 64, 6)
    views = render_views(Shape.from_mesh(ring.vertices, ring.faces), 12, 64, pose)
    assert ((views >= 128).sum(axis=(1, 2)) >= 57).all()


def test_render_thumbnail_shows_thin_rod():
    assert (render_thumbnail(extrude_section("round", 1e6), 96) >= 128).sum() >= 86


def test_voxelize_rejects_unknown_protocol():
    with pytest.raises(ValueError, match="adaptive, voxnet, shapenets; got 'su2018'"):
        voxelize(make_box(1, 1, 1), protocol="su2018")


def test_transform_keeps_size_and_units():
    box = make_box(1, 2, 4)
    shape = Shape(box.vertices, box.faces, box.scale, millimeters_per_unit=25.4)
    rotated = shape.transform(Rotation.from_euler("x", 90, degrees=True).as_matrix())
    assert rotated.has_units and not box.has_units
    assert rotated.dimensions == pytest.approx([25.4, 101.6, 50.8])
