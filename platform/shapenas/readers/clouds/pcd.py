"""The Point Cloud Library's PCD, through pypcd4."""

import io
import re
from itertools import accumulate
from typing import Any

import numpy as np
from pydantic import ValidationError
from pypcd4.pypcd4 import Encoding, MetaData, PointCloud

from shapenas.geometry.limits import check_decompressed_size, check_vertex_count
from shapenas.readers.clouds.columns import find_columns
from shapenas.readers.parsed import ParsedGeometry, make_cloud
from shapenas.readers.text import normalize_mesh_text, strip_trailing_text
from shapenas.readers.tokenizer import Tokenizer

_HEADER_END = re.compile(rb"^[ \t]*DATA[ \t]+\w+[ \t\r]*\n", re.MULTILINE)
_MAX_HEADER_BYTES = 1 << 16
_MAX_VALUES_PER_POINT = 4096


def read_pcd(content: bytes) -> ParsedGeometry:
    """Parse the text, binary or compressed PCD file in `content`."""
    if (end := _HEADER_END.search(content, 0, _MAX_HEADER_BYTES)) is None:
        raise ValueError("it is truncated or not a PCD file: its header has no DATA line")
    header, body = _parse_header(content[: end.end()].decode("utf-8-sig", "replace")), content[end.end() :]
    if not (columns := find_columns(header.fields)):
        raise ValueError(f"its fields have no x, y and z: {' '.join(header.fields)[:120]}")
    check_vertex_count(header.points)
    if header.data == Encoding.ASCII:  # pypcd4 accepts only single spaces, and a truncated table.
        tokens = Tokenizer(strip_trailing_text(normalize_mesh_text(body)))
        lines, offsets = np.arange(len(tokens.line_lengths)), [0, *accumulate(header.count)]
        if len(lines) < header.points or (tokens.line_lengths != offsets[-1]).any():
            raise ValueError(
                f"it is truncated or uneven: expected {header.points} lines of {offsets[-1]} numbers"
            )
        ranges = {name: range(offsets[index], offsets[index] + 1) for name, index in columns.items()}
        return make_cloud(
            {name: tokens.parse_floats(lines, column, "point")[:, 0] for name, column in ranges.items()}
        )
    _check_binary_size(header, body)
    file: Any = io.BytesIO(header.compose_header().encode() + body)
    records = PointCloud.from_fileobj(file).pc_data
    return make_cloud({name: records[header.fields[index]] for name, index in columns.items()})


def _parse_header(text: str) -> MetaData:
    lines = {tokens[0].upper(): " ".join(tokens) for line in text.splitlines() if (tokens := line.split())}
    lines.pop("VERSION", None)  # Older versions differ only in which lines are optional.
    lines.setdefault("COUNT", "COUNT" + " 1" * lines.get("FIELDS", "").count(" "))
    try:
        header = MetaData.parse_header(list(lines.values()))
    except (ValidationError, IndexError) as error:
        raise ValueError("its PCD header is incomplete or invalid") from error
    if not len(header.fields) == len(header.size) == len(header.type) == len(header.count):
        raise ValueError("its FIELDS, SIZE, TYPE and COUNT lines differ in length")
    if sum(header.count) > _MAX_VALUES_PER_POINT:
        raise ValueError(
            f"a point has {sum(header.count):,} values, over the limit of {_MAX_VALUES_PER_POINT:,}"
        )
    return header


def _check_binary_size(header: MetaData, body: bytes) -> None:
    stored_bytes = expected_bytes = header.points * sum(
        size * count for size, count in zip(header.size, header.count, strict=True)
    )
    if header.data != Encoding.BINARY:  # The compressed and the decompressed size come first.
        stored_bytes = 8 + int.from_bytes(body[:4], "little")
        if int.from_bytes(body[4:8], "little") != expected_bytes:
            raise ValueError(f"its compressed data does not hold its {header.points} points")
        check_decompressed_size(expected_bytes, len(body))
    if stored_bytes > len(body):
        raise ValueError(f"it is truncated: it is too short for its {header.points} points")
