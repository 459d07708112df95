"""Variable-length records of scalars and counted lists, such as PLY elements and OFF faces."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shapenas.geometry.jit import kernel
from shapenas.geometry.shape import Indices


class Field(NamedTuple):
    """The layout of one field. Sizes are in stream items: bytes, or numbers for a text format."""

    size: int  # of a number, or of a list's entry
    count_size: int = 0  # of a list's count; 0 for a number


def compute_field_offsets(
    stream: NDArray[Any], start: int, record_count: int, fields: Sequence[Field], big_endian: bool = False
) -> tuple[Indices, int]:
    """Return the offsets (record, field) in `stream` of `record_count` records from `start`, and their end.

    `fields` is the layout of one record, and `big_endian` the byte order of its list counts.
    """
    if not fields:
        return np.empty((0, 0), np.int64), start
    if record_count * sum(field.count_size or field.size for field in fields) > len(stream) - start:
        raise ValueError(
            f"it is truncated: it is too short for the {record_count} entries that its header counts"
        )
    offsets, end = scan_records(stream, start, record_count, fields, big_endian)
    if len(offsets) < record_count:
        raise ValueError("it is truncated, or a face has an impossible number of corners")
    return offsets, end


def scan_records(
    stream: NDArray[Any], start: int, max_count: int, fields: Sequence[Field], big_endian: bool = False
) -> tuple[Indices, int]:
    """Return what `compute_field_offsets` does, for as many whole records as there are, up to `max_count`."""
    offsets = np.empty((max_count, len(fields)), np.int64)
    count, end = _scan_records(stream, start, np.array(fields, np.int64), big_endian, offsets)
    return offsets[:count], end


def group_by_size(starts: Indices, sizes: Indices) -> list[tuple[int, Indices]]:
    """Return each distinct value of `sizes` with the entries of `starts` that have that size."""
    if len(sizes) and sizes.min() == sizes.max():
        return [(int(sizes[0]), starts)]
    order = np.argsort(sizes, kind="stable")
    distinct_sizes, first_indices = np.unique(sizes[order], return_index=True)
    return list(zip(distinct_sizes.tolist(), np.split(starts[order], first_indices[1:]), strict=False))


def convert_to_indices(values: NDArray[Any]) -> Indices:
    """Return `values` as int64, or raise ValueError if one is not an integer."""
    if values.dtype.kind == "f" and not ((values == np.floor(values)) & (np.abs(values) < 2**53)).all():
        raise ValueError("a face's vertex index is not an integer")
    return values.astype(np.int64)


@kernel
def _scan_records(
    stream: NDArray[Any], offset: int, sizes: Indices, big_endian: bool, offsets: Indices
) -> tuple[int, int]:
    for record in range(len(offsets)):
        start = offset
        for field in range(len(sizes)):
            size, count_size = sizes[field, 0], sizes[field, 1]
            if offset + count_size > len(stream):
                return record, start
            offsets[record, field] = offset
            count = 0.0 if count_size else 1.0
            for item in range(count_size):
                count = 256 * count + stream[offset + (item if big_endian else count_size - 1 - item)]
            if not 0 <= count <= len(stream) or count != int(count):
                return record, start
            offset += count_size + int(count) * size
            if offset > len(stream):
                return record, start
    return len(offsets), offset
