import numpy as np
import pytest
import trimesh
from hypothesis import given, settings
from hypothesis import strategies as st

from shapenas import Shape, load_shape, render_views, voxelize
from shapenas.geometry.point_clouds import reconstruct_surface
from tests.support.solids import compute_iou

TORUS = trimesh.creation.torus(1, 0.4)
POINTS = (64 * trimesh.sample.sample_surface_even(TORUS, 1000, seed=0)[0]).round() / 8


def make_cloud_shape(points):
    return Shape.from_mesh(*reconstruct_surface(points)[:2])


def sample_points(mesh, count, seed=0):
    return np.asarray(trimesh.sample.sample_surface(mesh, count, seed=seed)[0])


def make_cube(side, x):
    return trimesh.creation.box([side] * 3).apply_translation((x, 0, 0))


def assert_noise_is_dropped(points, noise):
    vertices, faces, dropped = reconstruct_surface(np.vstack([noise, points]))
    assert (
        compute_iou(voxelize(Shape.from_mesh(vertices, faces), 1), voxelize(make_cloud_shape(points), 1))
        > 0.85
    )
    assert "outlier points" in dropped[0]


@pytest.mark.parametrize("count", [1024, 300_000])
def test_reconstruct_surface_matches_sampled_mesh(count):
    sample = trimesh.sample.sample_surface_even if count < 2000 else trimesh.sample.sample_surface
    shape, mesh = (
        make_cloud_shape(sample(TORUS, count, seed=0)[0]),
        Shape.from_mesh(TORUS.vertices, TORUS.faces),
    )
    assert compute_iou(render_views(shape, 4, 64) > 0, render_views(mesh, 4, 64) > 0) > 0.95
    assert compute_iou(voxelize(shape), voxelize(mesh)) > 0.9
    assert len(shape.vertices) < 40_000


@given(seed=st.integers(0, 999), scale=st.sampled_from([1e-3, 1, 1e4]), offset=st.sampled_from([0, 1e6]))
def test_reconstruct_surface_ignores_order_scale_offset_duplicates_and_outliers(seed, scale, offset):
    rng = np.random.default_rng(seed)
    points = rng.permutation(np.vstack([POINTS, POINTS[:300], 1e3 * rng.normal(size=(4, 3))]))
    actual, expected = make_cloud_shape(scale * points + offset), make_cloud_shape(POINTS)
    assert compute_iou(voxelize(actual, 1), voxelize(expected, 1)) > 0.97


@pytest.mark.parametrize("radius", [3, 10, 1000])
@pytest.mark.parametrize("fraction", [0.02, 0.05, 0.2])
def test_reconstruct_surface_drops_scattered_outliers(fraction, radius):
    noise = np.random.default_rng(0).uniform(-radius, radius, (int(3000 * fraction), 3))
    assert_noise_is_dropped(sample_points(TORUS, 3000), noise)


@settings(max_examples=6)
@given(count=st.sampled_from([20, 150]), distance=st.floats(6, 1000), seed=st.integers(0, 999))
def test_reconstruct_surface_drops_distant_clump(count, distance, seed):
    clump = np.random.default_rng(seed).normal((distance, 0, 0), 0.02, (count, 3))
    assert_noise_is_dropped(sample_points(TORUS, 3000), clump)


@pytest.mark.parametrize("noise_count", [0, 100])
def test_reconstruct_surface_keeps_sparsely_sampled_legs(noise_count):
    seat = sample_points(trimesh.creation.box([1, 1, 0.05]), 2000)
    legs = [(x, y, -z) for x in (-0.45, 0.45) for y in (-0.45, 0.45) for z in np.linspace(0, 1, 30)]
    rng = np.random.default_rng(0)
    points = np.vstack([seat, rng.normal(legs, 0.003), rng.uniform(-9, 9, (noise_count, 3))])
    assert make_cloud_shape(points).dimensions == pytest.approx([1, 1, 1], abs=0.1)


def test_reconstruct_surface_keeps_separate_part():
    vertices, _, dropped = reconstruct_surface(sample_points(make_cube(1, 0) + make_cube(0.3, 4), 3000))
    assert np.ptp(vertices[:, 0]) == pytest.approx(4.65, rel=0.01)
    assert not dropped


def test_reconstruct_surface_keeps_sparsely_scanned_surface():
    points = sample_points(TORUS, 3000)
    dense = sample_points(TORUS, 60_000, seed=1)
    vertices, _, _ = reconstruct_surface(np.vstack([points, dense[dense[:, 0] > 1.2]]))
    assert np.ptp(vertices, axis=0) == pytest.approx([2.8, 2.8, 0.8], rel=0.03)


@pytest.mark.parametrize("suffix", ["stl", "ply", "obj", "off", "glb"])
def test_load_shape_drops_distant_speck(tmp_path, suffix):
    (TORUS + make_cube(0.01, 30) + make_cube(0.02, -9)).export(tmp_path / f"scan.{suffix}")
    shape = load_shape(tmp_path / f"scan.{suffix}")
    assert shape.area == pytest.approx(TORUS.area)
    assert shape.dropped_noise == "dropped 24 faces of tiny, distant fragments"


@pytest.mark.parametrize(
    "part",
    [
        make_cube(0.3, 30),  # distant, but not tiny
        make_cube(0.01, 3),  # tiny, but near
        trimesh.creation.cylinder(1e-5, segment=[(1, 0, 0), (30, 0, 0)]),  # an attached wire
    ],
)
def test_load_shape_keeps_real_parts_of_assembly(tmp_path, part):
    (TORUS + part).export(tmp_path / "assembly.ply")
    shape = load_shape(tmp_path / "assembly.ply")
    assert len(shape.faces) == len(TORUS.faces) + len(part.faces)
    assert not shape.dropped_noise
