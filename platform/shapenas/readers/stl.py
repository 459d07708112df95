"""STL parser. trimesh accepts truncated text files."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shapenas.geometry.limits import check_face_count
from shapenas.geometry.polygons import is_closed_surface, triangulate
from shapenas.readers.binary_records import group_by_size
from shapenas.readers.parsed import ParsedGeometry
from shapenas.readers.text import is_padding, normalize_to_utf8

_HEADER_BYTES = 84
_FACET = np.dtype([("normal", "<f4", 3), ("corners", "<f4", 9), ("attribute", "<u2")])
_SOLID_NAME = re.compile(rb"solid(?:(?!facet\s+normal|endsolid)[^\r\n])*")  # It may hold any word.
_TEXT_VERTEX = re.compile(rb"vertex\s+[-+.\d]", re.IGNORECASE)
_SNIFFED_BYTES = 2048


def read_stl(content: bytes) -> ParsedGeometry:
    """Parse the binary or text STL file in `content`."""
    declared_count = int.from_bytes(content[_HEADER_BYTES - 4 : _HEADER_BYTES], "little")
    start = content[:_SNIFFED_BYTES]
    # A binary header may start with "solid", and a text may have null bytes: in UTF-16, or in its name.
    if len(content) == _HEADER_BYTES + _FACET.itemsize * declared_count or (
        b"\0" in start and not _TEXT_VERTEX.search(start.replace(b"\0", b""))
    ):
        return _read_binary(content, declared_count)
    return _read_text(content)


def _read_binary(content: bytes, declared_count: int) -> ParsedGeometry:
    stored_count = max(0, len(content) - _HEADER_BYTES) // _FACET.itemsize
    facets = np.frombuffer(memoryview(content)[_HEADER_BYTES:], _FACET, stored_count)
    if declared_count < stored_count:
        facets = facets[: declared_count + _count_facets(facets[declared_count:]) or None]
    trailer = content[_HEADER_BYTES + facets.nbytes :]
    if len(facets) == declared_count:
        # A trailer of whole records may be facets with invalid normals.
        is_complete = trailer.isascii() or len(trailer) % _FACET.itemsize != 0
    else:
        is_complete = len(facets) > declared_count and is_padding(trailer)
    if len(facets) >= declared_count or is_padding(trailer):
        mesh = _convert_facets(facets)
        if is_complete or is_closed_surface(mesh.vertices, mesh.faces):
            return mesh
    raise ValueError(
        f"it is truncated or miscounted: {len(content)} bytes cannot be its {declared_count} faces"
    )


def _count_facets(records: NDArray[Any]) -> int:
    """Return how many of the first `records`, which the header does not count, are real facets."""
    with np.errstate(all="ignore"):
        first, second, third = records["corners"].astype(np.float64).reshape(-1, 3, 3).swapaxes(0, 1)
        products, normals = np.cross(second - first, third - first), records["normal"].astype(np.float64)
        product_lengths, lengths = np.linalg.norm(products, axis=1), np.linalg.norm(normals, axis=1)
        is_parallel = np.abs((normals * products).sum(axis=1)) > 0.9 * lengths * product_lengths
        has_valid_length = np.isclose(lengths, 1, rtol=0.01) | np.isclose(
            lengths / product_lengths, 1, rtol=0.01
        )
        indices = np.flatnonzero((product_lengths > 0) & ((lengths == 0) | (is_parallel & has_valid_length)))
    # Real meshes have some degenerate facets.
    return int(indices[-1]) + 1 if len(indices) and 2 * len(indices) > indices[-1] + 1 else 0


def _convert_facets(facets: NDArray[Any]) -> ParsedGeometry:
    if not len(facets):
        raise ValueError("it has no faces")
    check_face_count(len(facets))
    with np.errstate(invalid="ignore"):
        vertices = facets["corners"].astype(np.float64).reshape(-1, 3)
    return ParsedGeometry(vertices, np.arange(len(vertices)).reshape(-1, 3))


def _read_text(content: bytes) -> ParsedGeometry:
    from shapenas.readers.tokenizer import Tokenizer  # Binary files, the usual kind, load without pyarrow.

    tokens = Tokenizer(_SOLID_NAME.sub(b"solid ", normalize_to_utf8(content).lower()).replace(b",", b"."))
    corners, loops, loop_ends, solids, solid_ends = map(
        tokens.find_token, (b"vertex", b"loop", b"endloop", b"solid", b"endsolid")
    )
    if not len(loop_ends) or len(loops) != len(loop_ends):
        raise ValueError("it is truncated or not an STL file: it has no facets, or its last one has no end")
    first_corners = np.searchsorted(corners, loops)
    sizes = np.searchsorted(corners, loop_ends) - first_corners
    if (sizes < 3).any() or (loop_ends - loops != 4 * sizes + 1).any() or sizes.sum() != len(corners):
        raise ValueError("a facet is incomplete: it needs three vertices of three numbers each")
    vertices = tokens.parse_float_runs(corners + 1, 3, "vertex")
    groups = (starts[:, None] + np.arange(size) for size, starts in group_by_size(first_corners, sizes))
    faces = triangulate(vertices, groups)
    if not len(solid_ends) or solid_ends[-1] < loop_ends[-1] or len(solids) > len(solid_ends):
        is_cut = any((tokens.find_token(token) > loop_ends[-1]).any() for token in (b"facet", b"normal"))
        starts_new_solid = len(solid_ends) and solid_ends[-1] > loop_ends[-1] and solids[-1] > solid_ends[-1]
        if is_cut or starts_new_solid or not is_closed_surface(vertices, faces):
            raise ValueError("it is truncated: its last solid has no end, and is not a closed surface")
    return ParsedGeometry(vertices, faces)
