"""Parsers of voxel grids: binvox, NPY, and 3D ShapeNets' MAT."""

import io
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shapenas.geometry.limits import MAX_GRID_SIZE
from shapenas.geometry.shape import Floats, Grids, Indices

_BINVOX_HEADER = re.compile(
    rb"#binvox.*?^dim\s+(\d+)\s+(\d+)\s+(\d+).*?^data[ \r]*\n", re.DOTALL | re.MULTILINE
)
_SQUARE = np.array([[0, 0], [1, 0], [1, 1], [0, 1]], np.int16)
_MAX_SURFACE_FACE_COUNT = 3_200_000  # A solid cube of the largest size has 3.1 million.


def read_binvox(content: bytes) -> Grids:
    """Parse binvox `content`: runs of (value, length), with y fastest, then z, then x."""
    if (header := _BINVOX_HEADER.match(content[:1024])) is None:
        raise ValueError("it does not start with a binvox header")
    dimensions = _validate_dimensions(tuple(map(int, header.groups())))
    runs = np.frombuffer(content, np.uint8, (len(content) - header.end()) // 2 * 2, header.end()).reshape(
        -1, 2
    )
    ends, declared_count = runs[:, 1].cumsum(dtype=np.int64), int(np.prod(dimensions))
    run_count = np.searchsorted(ends, declared_count) + 1
    # Text may follow the last run. A further run starts with the value 0 or 1.
    if declared_count not in ends[run_count - 1 : run_count] or (runs[run_count:][:1] == 1).any():
        raise ValueError(
            f"it is truncated or miscounted: it holds {runs[:, 1].sum()} of {declared_count} voxels"
        )
    runs = runs[:run_count]
    return (runs[:, 0] > 0).repeat(runs[:, 1]).reshape(dimensions).transpose(0, 2, 1)[None]


def read_mat(content: bytes) -> Grids:
    """Parse the variable `instance`, or the only 3D variable, of the MAT file in `content`."""
    from scipy.io import loadmat, whosmat

    if content.startswith(b"MATLAB 7.3"):
        raise ValueError("it is a MATLAB 7.3 file; save it with -v7")
    volumes = {
        name: dimensions
        for name, dimensions, kind in whosmat(io.BytesIO(content))
        if len(dimensions) == 3 and kind != "cell"
    }
    if "instance" not in volumes and len(volumes) != 1:
        raise ValueError("it has no three-dimensional variable called instance")
    _validate_dimensions(volumes[name := "instance" if "instance" in volumes else next(iter(volumes))])
    return convert_to_grids(loadmat(io.BytesIO(content), variable_names=[name])[name])


def convert_to_grids(array: NDArray[Any]) -> Grids:
    """Return the binary `array`, one grid or one per rotation, as booleans (rotation, x, y, z)."""
    _validate_dimensions(array.shape[-3:])
    occupied: Grids = array > 0
    if (
        array.dtype.kind not in "bfiu"
        or not (array[~occupied] == 0).all()
        or len(np.unique(array[occupied])) > 1
    ):
        raise ValueError("its grid holds other values than empty and full; threshold it first")
    return occupied.reshape(-1, *array.shape[-3:])


def extract_grid_surface(grid: Grids) -> tuple[Floats, Indices]:
    """Return the mesh of the squares between occupied and empty voxels of `grid`.

    A large porous grid, whose mesh would take gigabytes, is first max-pooled until the mesh is small enough.
    """
    if not grid.any():
        raise ValueError("its grid is empty")
    voxel_size = 1.0
    while True:
        transitions = [np.diff(grid, axis=axis, prepend=False, append=False) for axis in range(3)]
        if 2 * sum(map(np.count_nonzero, transitions)) <= _MAX_SURFACE_FACE_COUNT:
            break
        for axis in range(3):
            grid = np.logical_or.reduceat(grid, np.arange(0, grid.shape[axis], 2), axis)
        voxel_size *= 2
    squares = [
        np.argwhere(transition).astype(np.int16)[:, None] + np.insert(_SQUARE, axis, 0, axis=1)
        for axis, transition in enumerate(transitions)
    ]
    vertices = voxel_size * np.concatenate(squares).reshape(-1, 3)
    first_corners = np.arange(0, len(vertices), 4, dtype=np.int64)
    return vertices, np.add.outer(first_corners, [0, 1, 2, 0, 2, 3]).reshape(-1, 3)


def _validate_dimensions(dimensions: tuple[int, ...]) -> tuple[int, ...]:
    if max(dimensions) > MAX_GRID_SIZE:
        raise ValueError(f"its grid has a side of {max(dimensions)}, over the limit of {MAX_GRID_SIZE}")
    return dimensions
