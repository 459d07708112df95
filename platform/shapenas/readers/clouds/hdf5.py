"""HDF5 files that hold one shape, through h5py."""

import io
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from shapenas.geometry.limits import check_decompressed_size
from shapenas.geometry.polygons import triangulate
from shapenas.geometry.shape import Grids
from shapenas.readers.binary_records import convert_to_indices
from shapenas.readers.clouds.arrays import convert_array
from shapenas.readers.clouds.columns import find_columns
from shapenas.readers.parsed import ParsedGeometry, make_cloud

_POINT_NAMES = (
    "vertices",
    "points",
    "xyz",
    "positions",
    "coords",
    "coordinates",
    "pointcloud",
    "voxels",
    "data",
)
_FACE_NAMES = ("faces", "triangles")


def read_hdf5(content: bytes) -> ParsedGeometry | Grids:
    """Parse the one cloud, mesh or voxel grid of the HDF5 file in `content`."""
    try:
        with h5py.File(io.BytesIO(content)) as file:
            return _read_shape(_list_datasets(file), len(content))
    except OSError as error:
        raise ValueError(f"it is truncated or not an HDF5 file ({error})") from error


def _list_datasets(file: h5py.File) -> list[tuple[str, h5py.Dataset]]:
    """Return each dataset with its own name in lower case. Links to other files are not followed."""
    items = []
    file.visititems(lambda path, item: items.append((path.rpartition("/")[2].lower(), item)))
    return [(name, item) for name, item in items if isinstance(item, h5py.Dataset) and item.shape]


def _read_shape(datasets: list[tuple[str, h5py.Dataset]], file_size: int) -> ParsedGeometry | Grids:
    def read_values(dataset: h5py.Dataset) -> NDArray[Any]:
        if dataset.is_virtual or dataset.external:
            raise ValueError(f"its dataset {dataset.name} is stored in other files; save it as one file")
        check_decompressed_size(dataset.nbytes, file_size)
        return np.asarray(dataset)

    names = [name for name, _ in datasets]
    if columns := find_columns(names):
        return make_cloud({name: read_values(datasets[index][1]).ravel() for name, index in columns.items()})
    preferred_name = next((name for name in _POINT_NAMES if name in names), None)
    candidates = [
        dataset
        for name, dataset in datasets
        if (name == preferred_name if preferred_name else dataset.ndim > 1 or dataset.dtype.names)
    ]
    if len(candidates) != 1:
        raise ValueError(
            f"it has {len(candidates)} datasets that may be the shape; name exactly one of them 'points'"
        )
    (dataset,) = candidates
    if (
        dataset.ndim >= 3
        and len(dataset) > 1
        and any(name in ("label", "labels") and item.size == len(dataset) for name, item in datasets)
    ):
        raise ValueError(f"it holds {len(dataset)} labelled shapes; give the file, or its directory, as DATA")
    parsed = convert_array(read_values(dataset))
    faces = next((item for name, item in datasets if name in _FACE_NAMES and item.ndim == 2), None)
    if faces is None or isinstance(parsed, np.ndarray):
        return parsed
    return ParsedGeometry(
        parsed.vertices, triangulate(parsed.vertices, [convert_to_indices(read_values(faces))])
    )
