"""Arrays of points or voxels, as NPY and HDF5 files hold them."""

import io
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shapenas.geometry.shape import Grids
from shapenas.readers.clouds.columns import find_columns, is_row_index
from shapenas.readers.parsed import ParsedGeometry, make_cloud
from shapenas.readers.registry import is_grid_shape, read_npy_shape
from shapenas.readers.voxel_grids import convert_to_grids

_MAX_COLUMN_COUNT = 16  # More suggest a picture or a table of features.
_MAX_PIXEL_STEP = 0.25  # Between neighboring pixels of a depth image, in distances between unrelated points.


def read_npy(content: bytes) -> ParsedGeometry | Grids:
    """Parse the points, or the voxel grid, of the NPY file in `content`."""
    if math.prod(read_npy_shape(content)) > len(content):
        raise ValueError("it is truncated: it is too short for the values that its header counts")
    return convert_array(np.lib.format.read_array(io.BytesIO(content), allow_pickle=False))


def convert_array(array: NDArray[Any]) -> ParsedGeometry | Grids:
    """Interpret `array` as named columns, N×3 or 3×N points, a depth image's points, or a voxel grid."""
    array = array.squeeze()
    if array.dtype.names and (columns := find_columns(array.dtype.names)):
        return make_cloud({name: array[array.dtype.names[index]].ravel() for name, index in columns.items()})
    if is_grid_shape(array.shape):
        return convert_to_grids(array)
    if array.ndim == 3 and array.dtype.kind in "fi" and 3 in (array.shape[0], array.shape[2]):
        image = (array if array.shape[2] == 3 else np.moveaxis(array, 0, 2)).astype(np.float64)
        if not _is_depth_image(image):
            raise ValueError(
                f"it holds values of shape {array.shape} that are not one depth image; "
                "if they are several clouds, save each in its own file"
            )
        return ParsedGeometry(image.reshape(-1, 3))
    if array.ndim != 2 or array.dtype.kind not in "fiu" or not 3 <= min(array.shape) <= _MAX_COLUMN_COUNT:
        raise ValueError(
            f"it holds {array.dtype} values of shape {array.shape}, not N×3 points, H×W×3 points or a grid"
        )
    rows = array if array.shape[0] >= array.shape[1] else array.T
    first_column = int(rows.shape[1] > 3 and is_row_index(rows[:, 0]))
    return ParsedGeometry(rows[:, first_column : first_column + 3].astype(np.float64))


def _is_depth_image(image: NDArray[np.float64]) -> bool:
    """Return whether neighbors in `image` (height, width, 3) are near, unlike those in stacked clouds."""
    is_valid = np.isfinite(image).all(axis=2) & image.any(axis=2)
    pairs = is_valid[:, 1:] & is_valid[:, :-1]
    if not pairs.any():
        return False
    left, right = image[:, :-1][pairs], image[:, 1:][pairs]
    unrelated = np.random.default_rng(0).permutation(len(right))
    step, distance = (np.median(np.abs(left - other).sum(axis=1)) for other in (right, right[unrelated]))
    return bool(step < _MAX_PIXEL_STEP * distance)
