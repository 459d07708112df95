"""Dispatch from a file suffix to its parser. Every failure becomes a ShapeError with the path and cause."""

import io
import stat
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import cast

import numpy as np

from shapenas.errors import SettingsError, ShapeError
from shapenas.geometry.limits import MAX_FILE_BYTES
from shapenas.geometry.shape import Grids, Shape, check_vertex_indices
from shapenas.readers.parsed import ParsedGeometry, join_geometry
from shapenas.readers.parsed import Up as Up

# Stored with studies and models. Increase it when a clean file may be read as another shape than before.
READER_VERSION = 1
# Part of the cache keys only. Increase it when any file, such as a noisy scan, may be read differently.
READER_REVISION = 2

ContentReader = Callable[[Path], bytes]

# The module and the function of each parser. It is imported on first use, with the libraries that it needs.
_READERS = {
    ".off": ("off_obj", "read_off"),
    ".obj": ("off_obj", "read_obj"),
    ".stl": ("stl", "read_stl"),
    ".ply": ("ply", "read_ply"),
    ".glb": ("scenes.gltf", "read_glb"),
    ".gltf": ("scenes.gltf", "read_gltf"),
    ".3mf": ("scenes.threemf", "read_3mf"),
    ".dae": ("scenes.collada_scene", "read_dae"),
    **dict.fromkeys((".step", ".stp"), ("cad.step", "read_step")),
    **dict.fromkeys((".iges", ".igs"), ("cad.iges", "read_iges")),
    **dict.fromkeys(
        (".xyz", ".xyzn", ".xyzrgb", ".txt", ".csv", ".asc"), ("clouds.tables", "read_point_table")
    ),
    ".pts": ("clouds.tables", "read_pts"),
    ".pcd": ("clouds.pcd", "read_pcd"),
    **dict.fromkeys((".las", ".laz"), ("clouds.las", "read_las")),
    **dict.fromkeys((".h5", ".hdf5"), ("clouds.hdf5", "read_hdf5")),
    ".npy": ("clouds.arrays", "read_npy"),
    ".binvox": ("voxel_grids", "read_binvox"),
    ".mat": ("voxel_grids", "read_mat"),
}
SHAPE_SUFFIXES, Y_UP_SUFFIXES = tuple(_READERS), (".glb", ".gltf")
CAD_SUFFIXES = (".step", ".stp", ".iges", ".igs")  # Tessellation makes these slow to read.
# Which of the file's axes become X, Y and Z, and with what signs. Each is a rotation, never a mirror.
_AXIS_ROTATIONS = {
    "x": ([2, 1, 0], [-1, 1, 1]),
    "y": ([0, 2, 1], [1, -1, 1]),
    "z": ([0, 1, 2], [1, 1, 1]),
    "-x": ([2, 1, 0], [1, 1, -1]),
    "-y": ([0, 2, 1], [1, 1, -1]),
    "-z": ([0, 1, 2], [1, -1, -1]),
}
_MIN_GRID_SIZE = 4


def load_shape(path: str | Path, up: Up = "z") -> Shape:
    """Read a mesh, a point cloud or a voxel grid.

    Args:
        path: The file to read. Its suffix selects the format.
        up: The file's vertical axis. Ignored for a file that states its own, as glTF does.

    Raises:
        ShapeError: If the file holds no usable shape.
    """
    return parse_shape([Path(path)], read_content, parse_up_axis(up))


def ensure_shape(shape: Shape | str | Path) -> Shape:
    """Return `shape` if it is a Shape, and otherwise load it as a path."""
    return shape if isinstance(shape, Shape) else load_shape(shape)


def normalize_axis_name(axis: str) -> str:
    """Return `axis` in lower case, without a plus sign."""
    return axis.lower().removeprefix("+")


def parse_up_axis(axis: str) -> Up:
    """Return `axis` normalized, or raise SettingsError if it names no axis."""
    if (normalized := normalize_axis_name(axis)) not in _AXIS_ROTATIONS:
        raise SettingsError(f"up: choose from {', '.join(_AXIS_ROTATIONS)}, not {axis!r}")
    return cast(Up, normalized)


def parse_shape(paths: Sequence[Path], read: ContentReader, up: Up) -> Shape:
    """Parse `paths`, whose bytes `read` supplies, and rotate the axis `up` to +Z.

    Several paths are the parts of one object, in shared coordinates, or the rotations of one voxel grid.
    """
    parts = [_parse_file(path, read) for path in paths]
    with _wrap_read_errors(paths[0]):
        if len(grids := [part for part in parts if isinstance(part, np.ndarray)]) == len(parts):
            return _make_grid_shape(
                np.concatenate(grids) if len(grids) > 1 else grids[0], *_AXIS_ROTATIONS[up]
            )
        geometries = [part for part in parts if isinstance(part, ParsedGeometry)]
        if (
            grids
            or len({(not len(part.faces), part.up, part.millimeters_per_unit) for part in geometries}) > 1
        ):
            raise ValueError(
                "its parts differ in kind, in units or in their up axis; save them in one format"
            )
        if len(geometries) > 1:  # An index past its own part's vertices would select one of the next part.
            for part in geometries:
                if len(part.faces):
                    check_vertex_indices(part.vertices, part.faces)
        geometry = join_geometry(geometries)
        return _make_shape(
            replace(geometry, up=geometry.up or up, is_scan=geometry.is_scan and len(parts) == 1)
        )


def _parse_file(path: Path, read: ContentReader) -> ParsedGeometry | Grids:
    if (suffix := path.suffix.lower()) not in _READERS:
        raise ShapeError(path, f"its type is not one of {', '.join(SHAPE_SUFFIXES)}")
    module, function = _READERS[suffix]
    parser = getattr(import_module(f"shapenas.readers.{module}"), function)
    with _wrap_read_errors(path):
        return cast(ParsedGeometry | Grids, parser(_validate_content(read(path))))


def _make_shape(geometry: ParsedGeometry) -> Shape:
    """Return `geometry` as an upright surface without noise."""
    from shapenas.geometry.noise import find_specks

    vertices, faces, dropped = geometry.vertices, geometry.faces, list(geometry.dropped)
    if not len(faces):
        from shapenas.geometry.point_clouds import reconstruct_surface

        vertices, faces, dropped_points = reconstruct_surface(vertices)
        dropped += dropped_points
    if geometry.up and geometry.up != "z":
        axes, signs = _AXIS_ROTATIONS[geometry.up]
        vertices = vertices[:, axes] * signs
    shape = Shape.from_mesh(vertices, faces)
    if geometry.is_scan and (is_speck := find_specks(shape)) is not None:
        shape, count = Shape.from_mesh(vertices, faces[~is_speck]), int(is_speck.sum())
        dropped.append(f"{count:,} face{'s' * (count > 1)} of tiny, distant fragments")
    dropped_noise = f"dropped {' and '.join(dropped)}" if dropped else ""
    return replace(shape, millimeters_per_unit=geometry.millimeters_per_unit, dropped_noise=dropped_noise)


def read_content(path: Path) -> bytes:
    """Return all bytes that determine the shape at `path`, including a glTF file's external buffers."""
    content = _read_bytes(path)
    if path.suffix.lower() != ".gltf":
        return content
    from shapenas.readers.scenes.gltf_container import embed_buffers

    with _wrap_read_errors(path):
        return embed_buffers(_validate_content(content), path.parent, _read_bytes)


def read_npy_shape(start: bytes) -> tuple[int, ...]:
    """Return the array shape from `start`, the first bytes of an NPY file."""
    file = io.BytesIO(start)
    is_version_1 = np.lib.format.read_magic(file) == (1, 0)
    return tuple(
        (np.lib.format.read_array_header_1_0 if is_version_1 else np.lib.format.read_array_header_2_0)(file)[
            0
        ]
    )


def is_grid_shape(dimensions: Sequence[int]) -> bool:
    """Return whether an array with `dimensions` is one voxel grid or a stack of them."""
    dimensions = [dimension for dimension in dimensions if dimension != 1]
    return len(dimensions) in (3, 4) and min(dimensions[-3:]) >= _MIN_GRID_SIZE


def _read_bytes(path: Path) -> bytes:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise ShapeError(path, "it is not an ordinary file")
        if status.st_size > MAX_FILE_BYTES:
            raise ShapeError(path, f"it is over the limit of {MAX_FILE_BYTES >> 30} GB")
        return path.read_bytes()
    except OSError as error:
        raise ShapeError(path, f"it cannot be opened ({error.strerror})") from error


def _validate_content(content: bytes) -> bytes:
    if not content or content.isspace():
        raise ValueError("it is empty")
    if content.startswith(b"version https://git-lfs"):
        raise ValueError("it is a Git LFS pointer, not the mesh; run `git lfs pull`")
    return content


def _make_grid_shape(grids: Grids, axes: list[int], signs: list[int]) -> Shape:
    from shapenas.readers.voxel_grids import extract_grid_surface

    rotated = grids.transpose(0, *(1 + axis for axis in axes))[:, :: signs[0], :: signs[1], :: signs[2]]
    return replace(Shape.from_mesh(*extract_grid_surface(rotated[0])), grids=rotated)


@contextmanager
def _wrap_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except ShapeError as error:
        if error.path == path:
            raise
        raise ShapeError(path, f"it needs {error.path.name}, but {error.cause}") from error
    except ValueError as error:
        raise ShapeError(path, str(error)) from error
    except Exception as error:  # libraries report damage with whatever exception they run into
        raise ShapeError(path, f"it is damaged ({type(error).__name__}: {error})") from error
