"""OpenGL and Open3D as references. This also shows that the `prepare` benchmark's sides do the same work."""

import os
from pathlib import Path

import numpy as np
import pytest

from benchmarks import plain_prepare
from benchmarks.prepare import make_rippled_torus
from shapenas import load_shape, render_views, voxelize

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=["off", "stl", "obj", "ModelNet10"])
def paths(request, tmp_path_factory):
    if request.param == "ModelNet10":
        if "SHAPENAS_MODELNET10" not in os.environ:
            pytest.skip("SHAPENAS_MODELNET10 names no directory")
        directories = Path(os.environ["SHAPENAS_MODELNET10"]).glob("*/train")
        return [min(directory.glob("*.off")) for directory in directories]
    directory = tmp_path_factory.mktemp("rings")
    for around, across in (25, 20), (125, 80):
        make_rippled_torus(around, across).export(directory / f"{around}.{request.param}")
    return list(directory.iterdir())


@pytest.fixture(scope="module")
def renderer():
    """Only one: a context that is collected frees the objects of whichever is current."""
    pytest.importorskip("moderngl")
    return plain_prepare.Renderer()


def test_views_match_opengl(paths, renderer):
    """OpenGL snaps corners to 1/256 of a sample, which moves a few samples across an edge."""
    for path in paths:
        errors = np.abs(
            render_views(load_shape(path), protocol="su2018").astype(int)
            - renderer.views(*plain_prepare.load_mesh(path))
        )
        assert errors.mean() < 0.05 and (errors > 1).mean() < 0.002


def test_voxels_match_open3d(paths):
    """Ours reach 1e-5 of a voxel further, which now and then adds one."""
    pytest.importorskip("open3d")
    for path in paths:
        actual, expected = (
            voxelize(load_shape(path), protocol="voxnet"),
            plain_prepare.voxelize_mesh(*plain_prepare.load_mesh(path)),
        )
        assert (actual >= expected).all() and expected.sum() > 0.999 * actual.sum()
