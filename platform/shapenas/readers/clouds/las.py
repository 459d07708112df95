"""LAS and LAZ, through laspy."""

import io
import struct

import laspy
import lazrs
import numpy as np

from shapenas.geometry.limits import check_decompressed_size, check_vertex_count
from shapenas.readers.parsed import ParsedGeometry

_NOISE_CLASSES = (7, 18)  # ASPRS's "low point" and "high noise".
_MIN_HEADER_BYTES, _RECORD_HEADER_BYTES = 227, 54
_RECORD_COUNT_OFFSET = 100


def read_las(content: bytes) -> ParsedGeometry:
    """Parse the points of the LAS or LAZ file in `content`, without those marked as noise or withheld."""
    if not content.startswith(b"LASF") or len(content) < _MIN_HEADER_BYTES:
        raise ValueError("it is truncated or not a LAS file")
    # laspy would loop over every declared metadata record.
    if struct.unpack_from("<I", content, _RECORD_COUNT_OFFSET)[0] * _RECORD_HEADER_BYTES > len(content):
        raise ValueError("it is truncated: it is too short for the records that its header counts")
    with laspy.open(io.BytesIO(content), laz_backend=laspy.LazBackend.Lazrs, read_evlrs=False) as reader:
        header = reader.header
        check_vertex_count(header.point_count)
        point_bytes = header.point_count * header.point_format.size
        if not header.are_points_compressed and header.offset_to_point_data + point_bytes > len(content):
            raise ValueError(f"it is truncated: it is too short for its {header.point_count} points")
        check_decompressed_size(point_bytes, len(content))
        try:
            points = reader.read_points(-1)
        except lazrs.LazrsError as error:
            raise ValueError(f"it is truncated, or its compressed points are damaged ({error})") from error
    is_noise = np.isin(np.asarray(points.classification), _NOISE_CLASSES) | np.asarray(points.withheld, bool)
    vertices = np.stack([np.asarray(points[axis]) for axis in "xyz"], axis=1)[~is_noise]
    count = int(is_noise.sum())
    return ParsedGeometry(
        vertices, dropped=(f"{count:,} point{'s' * (count > 1)} marked as noise",) if count else ()
    )
