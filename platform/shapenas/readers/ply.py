"""PLY parser. trimesh rejects binary faces of mixed sizes, fans concave ones, and accepts truncation."""

import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shapenas.geometry.polygons import is_closed_surface, triangulate
from shapenas.geometry.shape import Floats, Indices
from shapenas.readers.binary_records import (
    Field,
    compute_field_offsets,
    convert_to_indices,
    group_by_size,
    scan_records,
)
from shapenas.readers.clouds.columns import find_columns
from shapenas.readers.parsed import ParsedGeometry, make_cloud
from shapenas.readers.text import (
    MAX_TRAILER_BYTES,
    is_padding,
    normalize_mesh_text,
    normalize_to_utf8,
    strip_trailing_text,
)
from shapenas.readers.tokenizer import Tokenizer

_TYPES = {"char": "i1", "uchar": "u1", "short": "i2", "ushort": "u2", "int": "i4", "uint": "u4"}
_TYPES |= {"float": "f4", "double": "f8"} | {
    np.dtype(code).name: code for code in [*_TYPES.values(), "i8", "u8"]
}
_TYPES |= {"float16": "f2", "float32": "f4", "float64": "f8"}
_BYTE_ORDERS = {"ascii": "", "binary_little_endian": "<", "binary_big_endian": ">"}
_HEADER_END = re.compile(rb"[\r\n][ \t]*end_header[ \t]*(?:\r\n|\n|\r)", re.IGNORECASE)
_MAX_HEADER_BYTES = 1 << 20
_PLAIN_TEXT = re.compile(rb"[\t-\r -~]*")
_MAX_FLOAT32_OFFSET = 100  # in multiples of the shape's extent


class _Property(NamedTuple):
    dtype: str
    count_dtype: str | None = None  # of a list


@dataclass
class _Element:
    name: str
    count: int
    properties: dict[str, _Property] = field(default_factory=dict)


class _Body:
    """The data after the header: a stream of numbers for text PLY, or of bytes for binary PLY."""

    def __init__(self, content: bytes, byte_order: str) -> None:
        self.byte_order, self.offset = byte_order, 0
        self.stream: NDArray[Any] = (
            np.frombuffer(content, np.uint8)
            if byte_order
            else Tokenizer(strip_trailing_text(normalize_mesh_text(content))).parse_all_floats(
                "vertex or face"
            )
        )

    def get_item_size(self, dtype: str | None) -> int:
        return 0 if dtype is None else np.dtype(dtype).itemsize if self.byte_order else 1

    def consume_element(self, element: _Element) -> dict[str, Indices]:
        """Advance past `element`, and return the offsets of each property in each of its records."""
        offsets, self.offset = compute_field_offsets(
            self.stream, self.offset, element.count, self._list_fields(element), self.byte_order == ">"
        )
        return dict(zip(element.properties, offsets.T, strict=True))

    def count_final_faces(self, element: _Element) -> int:
        """Return how many records of the face `element` fill the rest of the stream, or else its count."""
        fields = self._list_fields(element)
        index_size = max((field.size for field in fields if field.count_size), default=0)
        min_size = sum(field.count_size or field.size for field in fields) + 3 * index_size
        if not index_size or (max_count := (len(self.stream) - self.offset) // min_size) == element.count:
            return element.count
        offsets, end = scan_records(self.stream, self.offset, max_count, fields, self.byte_order == ">")
        declared_end = offsets[element.count, 0] if element.count < len(offsets) else None
        if self.ends_at(end) and not (declared_end is not None and self.ends_at(declared_end)):
            return len(offsets)
        return element.count

    def ends_at(self, offset: int) -> bool:
        """Return whether only padding follows `offset`."""
        return is_padding(self.stream[offset:].tobytes()) if self.byte_order else offset == len(self.stream)

    def _list_fields(self, element: _Element) -> list[Field]:
        return [Field(*map(self.get_item_size, dtypes)) for dtypes in element.properties.values()]

    def read_values(self, offsets: Indices, dtype: str) -> NDArray[Any]:
        if not self.byte_order:
            return self.stream[offsets]
        number = np.dtype(self.byte_order + dtype)
        # A view with a number at every byte, since records are not aligned.
        return np.ndarray(max(0, len(self.stream) - number.itemsize + 1), number, self.stream, strides=1)[
            offsets
        ]

    def read_lists(self, offsets: Indices, list_property: _Property) -> list[Indices]:
        """Return the lists at `offsets`, grouped by size."""
        sizes = self.read_values(offsets, list_property.count_dtype or "").astype(np.int64)
        starts, step = (
            offsets + self.get_item_size(list_property.count_dtype),
            self.get_item_size(list_property.dtype),
        )
        return [
            convert_to_indices(
                self.read_values(group_starts[:, None] + step * np.arange(size), list_property.dtype)
            )
            for size, group_starts in group_by_size(starts, sizes)
        ]


def read_ply(content: bytes) -> ParsedGeometry:
    """Parse the text or binary PLY file in `content`."""
    if content.startswith((b"\xff\xfe", b"\xfe\xff")):
        content = normalize_to_utf8(content)
    if (end := _HEADER_END.search(content, 0, _MAX_HEADER_BYTES)) is None:
        raise ValueError("it is truncated or not a PLY file: its header has no end")
    byte_order, elements = _read_header(content[: end.start()].decode(errors="replace").lower())
    body, groups, declared_count = _Body(content[end.end() :], byte_order), [], 0
    columns: dict[str, NDArray[Any]] = {}
    for element in elements:
        if element.name == "face" and element is elements[-1]:
            declared_count, element.count = element.count, body.count_final_faces(element)
        offsets = body.consume_element(element)
        if element.name == "vertex":
            columns = _read_vertex_columns(body, offsets, element.properties)
        elif element.name in ("face", "tristrips") and element.count:
            groups += _read_polygons(body, offsets, element)
    # After binary faces, valid indices show that the body was read in step. Points have no such check.
    if not body.ends_at(body.offset) and not (
        byte_order and _is_trailer(body.stream[body.offset :].tobytes(), follows_faces=bool(groups))
    ):
        raise ValueError("it is longer than declared: more follows what its header counts")
    if not columns:
        raise ValueError("it has no vertices")
    vertices = np.stack([columns[axis] for axis in "xyz"], axis=1)
    faces = triangulate(vertices, groups)
    if elements[-1].count < declared_count and not is_closed_surface(vertices, faces):
        raise ValueError(f"it is truncated: it has {elements[-1].count} of its {declared_count} faces")
    if any(polygons.shape[1] < 3 for polygons in groups):
        raise ValueError("a face has fewer than three corners")
    return ParsedGeometry(vertices, faces) if groups else make_cloud(columns)


def _is_trailer(data: bytes, *, follows_faces: bool) -> bool:
    """Return whether `data`, after a binary body, is text or a few bytes, and not uncounted records."""
    return bool(_PLAIN_TEXT.fullmatch(data.strip(b"\0\x1a"))) or (
        follows_faces and len(data) <= MAX_TRAILER_BYTES
    )


def _read_polygons(body: _Body, offsets: dict[str, Indices], element: _Element) -> list[Indices]:
    name = next((name for name in ("vertex_indices", "vertex_index") if name in element.properties), "")
    if not name or not element.properties[name].count_dtype:
        raise ValueError("its faces have no list called vertex_indices")
    groups = body.read_lists(offsets[name], element.properties[name])
    return groups if element.name == "face" else [_triangulate_strips(strips) for strips in groups]


def _read_header(text: str) -> tuple[str, list[_Element]]:
    first, *lines = re.split(r"[\r\n]+", text.lstrip("\ufeff \t\r\n"))
    byte_order, elements = None, []
    for line in lines if first.strip() == "ply" else ():
        match line.split():
            case ["format", encoding, *_] if encoding in _BYTE_ORDERS:
                byte_order = _BYTE_ORDERS[encoding]
            case ["element", name, count] if count.isdecimal():
                elements.append(_Element(name, int(count)))
            case ["property", *type_names, name] if elements and name not in elements[-1].properties:
                elements[-1].properties[name] = _parse_property(type_names, line)
            case ["element" | "property" | "format", *_]:
                raise ValueError(f"its header has a wrong line: {line[:120]!r}")
    if byte_order is None:
        raise ValueError("it does not start with a PLY header")
    return byte_order, elements


def _parse_property(tokens: list[str], line: str) -> _Property:
    match tokens:
        case [dtype] if dtype in _TYPES:
            return _Property(_TYPES[dtype])
        case ["list", count, dtype] if dtype in _TYPES and not _TYPES.get(count, "f").startswith("f"):
            return _Property(_TYPES[dtype], _TYPES[count])
    raise ValueError(f"its header has an unknown type: {line[:120]!r}")


def _read_vertex_columns(
    body: _Body, offsets: dict[str, Indices], properties: dict[str, _Property]
) -> dict[str, Floats]:
    scalar_names = [name for name, item in properties.items() if not item.count_dtype]
    if not (indices := find_columns(scalar_names)):
        raise ValueError("its vertices have no x, y and z")
    names = {column: scalar_names[index] for column, index in indices.items()}
    with np.errstate(all="ignore"):
        columns = {
            column: body.read_values(offsets[name], properties[name].dtype).astype(np.float64)
            for column, name in names.items()
        }
        # Text floats are rounded as binary ones are, unless that would blur a shape far from the origin.
        if not body.byte_order and properties[names["x"]].dtype == "f4" and len(columns["x"]):
            axes = np.stack([columns[axis] for axis in "xyz"])
            if np.abs(axes).max() < _MAX_FLOAT32_OFFSET * np.ptp(axes, axis=1).max():
                columns |= dict(zip("xyz", axes.astype(np.float32).astype(np.float64), strict=True))
    return columns


def _triangulate_strips(strips: Indices) -> Indices:
    """Return the triangles of `strips`, in which an index of -1 starts a new strip."""
    if strips.shape[1] < 3:
        return np.empty((0, 3), np.int64)
    triangles = np.lib.stride_tricks.sliding_window_view(strips, 3, axis=1).reshape(-1, 3)
    return triangles.compress((triangles != -1).all(axis=1), axis=0)
