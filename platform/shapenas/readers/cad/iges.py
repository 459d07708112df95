"""IGES surfaces and solids, in the fixed format of 80 columns."""

from collections import Counter

from shapenas.geometry.polygons import is_closed_surface
from shapenas.readers.cad.tessellator import get_tessellator
from shapenas.readers.parsed import ParsedGeometry

_SECTION_COLUMN = slice(72, 73)
_SECTIONS = (b"S", b"G", b"D", b"P")  # Start, global, directory and parameter data.
_EXTERNAL_REFERENCE_TYPE = b"416"


def read_iges(content: bytes) -> ParsedGeometry:
    """Tessellate the IGES file in `content`, in millimeters."""
    content = content.removeprefix(b"\xef\xbb\xbf")
    lines = content.splitlines()
    if len(lines) == 1:  # Records need no line breaks.
        lines = [content[start : start + 80] for start in range(0, len(content), 80)]
    has_end_marker = any(line[_SECTION_COLUMN] == b"T" for line in lines)
    records = [line for line in lines if line[_SECTION_COLUMN] in _SECTIONS]
    entries = [line for line in records if line[_SECTION_COLUMN] == b"D"]
    counts = Counter(line[_SECTION_COLUMN] for line in records)
    if not entries or len(entries) % 2:
        raise ValueError("it is truncated or not an IGES file: it has no complete directory section")
    if any(line[:8].strip() == _EXTERNAL_REFERENCE_TYPE for line in entries):
        raise ValueError("it is an assembly of other files; export it as one file")
    # An entry has two lines. They hold the first of its parameter lines, and their count.
    last_line = max(
        _parse_field(first[8:16]) + _parse_field(second[24:32]) - 1
        for first, second in zip(entries[::2], entries[1::2], strict=True)
    )
    if last_line > counts[b"P"]:
        raise ValueError(f"it is truncated: it has {counts[b'P']} of its {last_line} parameter lines")
    end_marker = (
        b"".join(b"%b%7d" % (section, counts[section]) for section in _SECTIONS).ljust(72) + b"T0000001"
    )
    mesh = get_tessellator().tessellate(b"\n".join([*records, end_marker, b""]), "iges")
    if not has_end_marker and not is_closed_surface(mesh.vertices, mesh.faces):
        raise ValueError("it is truncated: it has no terminate section, and its surface is not closed")
    return mesh


def _parse_field(field: bytes) -> int:
    return int(field) if field.strip().isdigit() else 0
