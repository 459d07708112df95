"""From a mesh file to 12 views of 224 pixels and 12 voxel grids, beside trimesh, moderngl and Open3D.

Each side has one thread. Files are independent, so a data set is best prepared with one such process on
each core, which is what shapenas does; threads inside one small picture or grid would scale less well.
A job prepares several files, so that it lasts long enough to time. Files come from the page cache.
"""

import os
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np

import shapenas
from benchmarks.measure import run_comparison

_BASELINE = "trimesh, moderngl and Open3D"
# Faces, as twice the steps around a ring and around its tube, and the files in a job.
_SIZES = {"1k": (25, 20, 20), "20k": (125, 80, 5), "200k": (400, 250, 1)}
_FORMATS = ("off", "stl", "obj")
_REAL_FILE_COUNT = 40
# At zero, llvmpipe draws in the calling thread.
_SINGLE_THREAD_ENVIRONMENT = {
    "LP_NUM_THREADS": "0",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
}


def run():
    """Yield one comparison row per mesh size and format."""
    os.environ.update(_SINGLE_THREAD_ENVIRONMENT)  # before the sides' processes start
    baseline_error = _find_baseline_error()
    with tempfile.TemporaryDirectory() as directory:
        for case, paths in _generate_cases(Path(directory)):
            if baseline_error:
                print(f"Skipped {case}: {baseline_error}", file=sys.stderr)
            else:
                yield run_comparison(
                    case,
                    partial(_set_up_shapenas, paths),
                    _BASELINE,
                    partial(_set_up_baseline, paths),
                    repeats=5,
                )


def make_rippled_torus(around, across):
    """Return a tilted, closed mesh of 2 × around × across faces, with a hole and hidden surfaces."""
    import trimesh

    torus = trimesh.creation.torus(1, 0.45, around, across)
    x, y, z = torus.vertices.T
    torus.vertices = 30 * np.stack([x, y, z + 0.2 * np.sin(3 * np.arctan2(y, x))], axis=1)
    return torus.apply_transform(trimesh.transformations.euler_matrix(0.4, 0.3, 0.1))


def find_real_meshes(count):
    """Return `count` evenly spaced ModelNet10 files, or none if SHAPENAS_MODELNET10 is not set."""
    paths = sorted(Path(root).glob("*/*/*.off")) if (root := os.environ.get("SHAPENAS_MODELNET10")) else []
    return paths[:: max(1, len(paths) // count)][:count]


def _generate_cases(directory):
    for size, (around, across, file_count) in _SIZES.items():
        for suffix in _FORMATS:
            path = directory / f"{size}.{suffix}"
            make_rippled_torus(around, across).export(path)
            yield (
                f"{size} faces, {suffix.upper()}, {file_count} file{'s' * (file_count > 1)}",
                [path] * file_count,
            )
    if paths := find_real_meshes(_REAL_FILE_COUNT):
        yield f"ModelNet10, {len(paths)} files", paths
    else:
        print("Skipped ModelNet10: SHAPENAS_MODELNET10 names no directory of it", file=sys.stderr)


def _find_baseline_error():
    """Return why the baseline cannot run. A subprocess checks, since a missing driver can crash it."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        if error := pool.submit(_try_baseline).exception():
            return f"the baseline needs Open3D, and moderngl with libegl1 and Mesa's drivers ({error})"


def _try_baseline():
    _set_up_baseline([])


def _set_up_shapenas(paths):
    return partial(_prepare_files, paths, shapenas.load_shape, shapenas.render_views, shapenas.voxelize)


def _set_up_baseline(paths):
    import open3d

    from benchmarks.plain_prepare import Renderer, load_mesh, voxelize_mesh

    open3d.utility.set_max_threads(1)
    renderer = Renderer()
    return partial(
        _prepare_files,
        paths,
        load_mesh,
        lambda mesh: renderer.views(*mesh),
        lambda mesh: voxelize_mesh(*mesh),
    )


def _prepare_files(paths, read, views, voxels):
    seconds = Counter()

    def time_stage(stage, step, argument):
        start = time.perf_counter()
        result = step(argument)
        seconds[stage] += time.perf_counter() - start
        return result

    for path in paths:
        mesh = time_stage("read", read, path)
        time_stage("views", views, mesh)
        time_stage("voxels", voxels, mesh)
    return seconds
