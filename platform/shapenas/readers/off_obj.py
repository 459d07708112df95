"""OFF and OBJ parsers. trimesh silently misreads ordinary files of both formats."""

import re
from contextlib import suppress

import numpy as np

from shapenas.geometry.polygons import is_closed_surface, triangulate
from shapenas.geometry.shape import Indices
from shapenas.readers.binary_records import Field, compute_field_offsets, convert_to_indices, group_by_size
from shapenas.readers.parsed import ParsedGeometry
from shapenas.readers.text import normalize_mesh_text, strip_trailing_text
from shapenas.readers.tokenizer import Tokenizer

# The keyword is optional, and ModelNet omits the line break after it.
_OFF_HEADER = re.compile(rb"\s*(?:((?:ST)?C?N?)OFF)?\s*(\d+)\s+(\d+)(?:[ \t]+\d+)?", re.IGNORECASE)


def read_off(content: bytes) -> ParsedGeometry:
    """Parse the text OFF file in `content`."""
    if re.match(rb"\w*OFF\s+BINARY", content):
        raise ValueError("it is a binary OFF file; save it as text")
    text = normalize_mesh_text(content)
    header = _OFF_HEADER.match(text)
    if header is None:
        raise ValueError(
            "it does not start with a three-dimensional OFF header and its vertex and face counts"
        )
    vertex_count, face_count = int(header[2]), int(header[3])
    tokens = Tokenizer(strip_trailing_text(text), header.end())
    lines = np.arange(len(tokens.line_lengths))
    if len(lines) == vertex_count + face_count:
        return _read_off_lines(tokens, lines[:vertex_count], lines[vertex_count:])
    if not header[1] and face_count:
        with suppress(ValueError):
            return _read_free_form_off(tokens, vertex_count, face_count)
    is_short = len(lines) < vertex_count + face_count
    if len(lines) > vertex_count:  # Only the face count may be wrong.
        with suppress(ValueError):
            face_lines = lines[vertex_count:]
            mesh = _read_off_lines(tokens, lines[:vertex_count], face_lines)
            are_polygons = tokens.parse_integers(face_lines, range(1), "face").min() >= 3
            if are_polygons and (not is_short or is_closed_surface(mesh.vertices, mesh.faces)):
                return mesh
    raise ValueError(
        f"it is {'truncated' if is_short else 'longer than declared'}: the header counts "
        f"{vertex_count} vertices and {face_count} faces, but {len(lines)} lines follow"
    )


def _read_off_lines(tokens: Tokenizer, vertex_lines: Indices, face_lines: Indices) -> ParsedGeometry:
    vertices = tokens.parse_floats(vertex_lines, range(3), "vertex")  # Later columns hold colors or normals.
    if not len(face_lines):
        return ParsedGeometry(vertices)
    sizes = tokens.parse_integers(face_lines, range(1), "face")[:, 0]
    if sizes.min() < 1 or sizes.max() > len(tokens):
        raise ValueError("a face has an impossible number of corners")
    groups = [
        tokens.parse_integers(lines, range(1, size + 1), "face")
        for size, lines in group_by_size(face_lines, sizes)
    ]
    if not len(faces := triangulate(vertices, groups)):
        raise ValueError("it has no faces, only points and lines")
    return ParsedGeometry(vertices, faces)


def _read_free_form_off(tokens: Tokenizer, vertex_count: int, face_count: int) -> ParsedGeometry:
    """Parse OFF without colors, where line breaks carry no meaning. The counts must consume every token."""
    numbers = tokens.parse_all_floats("vertex or face")
    offsets, end = compute_field_offsets(numbers, 3 * vertex_count, face_count, [Field(1, 1)])
    if end != len(numbers):
        raise ValueError("numbers are left over")
    vertices, starts = numbers[: 3 * vertex_count].reshape(-1, 3), offsets[:, 0]
    groups = [
        convert_to_indices(numbers[group_starts[:, None] + 1 + np.arange(size)])
        for size, group_starts in group_by_size(starts, convert_to_indices(numbers[starts]))
    ]
    return ParsedGeometry(vertices, triangulate(vertices, groups))


def read_obj(content: bytes) -> ParsedGeometry:
    """Parse the vertices and faces of the OBJ file in `content`."""
    text = normalize_mesh_text(content)
    if b"\\" in text:
        text = re.sub(rb"\\\r?\n(?=[ \t]*[-+.\d])", b" ", text)  # continued lines
    tokens = Tokenizer(text, truncate_at=b"/")  # drops texture and normal indices
    if tokens.match_first_token(b"surf").any():
        raise ValueError("it has free-form surfaces; export it as a polygon mesh")
    vertex_lines, face_lines = (np.flatnonzero(tokens.match_first_token(keyword)) for keyword in (b"v", b"f"))
    sizes = tokens.line_lengths[face_lines] - 1
    if (sizes < 3).any():
        raise ValueError(
            f"a face has fewer than three corners: {tokens.get_line(face_lines[sizes.argmin()])!r}"
        )
    if not len(vertex_lines):
        raise ValueError("it has no vertices and no faces")
    vertices = tokens.parse_floats(vertex_lines, range(1, 4), "vertex")
    if not len(face_lines):
        # A mesh that was truncated before its first face must not pass for a point cloud.
        if any(tokens.match_first_token(keyword).any() for keyword in (b"vt", b"l")):
            raise ValueError(
                "it has no faces, but has texture coordinates or lines, so it is not a point cloud"
            )
        if not text[-1:].isspace():
            raise ValueError("it seems truncated: it has no faces, and its last line has no line break")
        return ParsedGeometry(vertices)
    groups = []
    # In order of appearance: of two faces at the same depth, the first is drawn.
    for size, lines in sorted(group_by_size(face_lines, sizes), key=lambda group: group[1][0]):
        indices = tokens.parse_integers(lines, range(1, size + 1), "face")
        # A negative index counts back from the last vertex above its line.
        backward = np.flatnonzero(indices < 0)
        indices.flat[backward] += np.searchsorted(vertex_lines, lines[backward // size]) + 1
        groups.append(indices - 1)
    # OBJ has no counts. The only sign of truncation is an unterminated line with unreferenced vertices.
    if not text[-1:].isspace() and max(group.max() for group in groups) < len(vertices) - 1:
        raise ValueError("it seems truncated: its last line has no end, and no face uses its last vertex")
    return ParsedGeometry(vertices, triangulate(vertices, groups))
