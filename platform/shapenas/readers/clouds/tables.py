"""Text files with one point per line: XYZ, TXT, CSV, ASC and PTS."""

import re

import numpy as np

from shapenas.geometry.shape import Indices
from shapenas.readers.clouds.columns import find_columns, is_row_index
from shapenas.readers.parsed import ParsedGeometry, make_cloud
from shapenas.readers.text import normalize_to_utf8, strip_comments, strip_trailing_text
from shapenas.readers.tokenizer import Tokenizer

_MAX_HEADER_BYTES = 4096
_LINE = re.compile(rb"[^\r\n]+")
_NUMBER = rb"[-+]?[.,]?\d[-+.,\deE]*"
_FIRST_POINT = re.compile(rb"(?<![^\r\n])[ \t]*" + _NUMBER + rb"[ \t;,]+[-+.\d][^\r\n]*")
_TWO_FRACTIONS = re.compile(rb"\d\.\d+[ \t;,]+[-+]?\d+\.\d+")  # No header has these.
_COUNT_LINE = re.compile(rb"\s*(\d+)[ \t]*(?=[\r\n])")
_LEADING_COLUMN = re.compile(
    r"(?i)\w*id|idx|index|no?|nr|t|time\w*|label|name|class|intensity|n_?[xyz]|[irgb]"
)
_DELIMITERS = (b";", b"\t", b",")


def read_point_table(content: bytes) -> ParsedGeometry:
    """Parse the points in `content`: from the columns that a header names, or else from the first three."""
    text = normalize_to_utf8(content).replace(b'"', b"")
    delimiter, columns, header_end = _find_header(text)
    text = strip_comments(text[header_end:])
    if columns:
        text = text[count_line.end() :] if (count_line := _COUNT_LINE.match(text)) else text
    elif (first := _FIRST_POINT.search(text)) is None or first.start() > _MAX_HEADER_BYTES:
        raise ValueError("it does not start with lines of x, y and z")
    elif damaged := _TWO_FRACTIONS.search(text, 0, first.start()):
        raise ValueError(f"a point line is incomplete or not numbers (at {damaged[0].decode()!r})")
    else:
        text = strip_trailing_text(text[first.start() :])
    tokens = Tokenizer(_convert_delimiters(text.lstrip(b"\r\n"), delimiter))
    return _read_rows(tokens, np.arange(len(tokens.line_lengths)), columns)


def read_pts(content: bytes) -> ParsedGeometry:
    """Parse `content` as Leica's PTS, in which a count precedes each scan, or else as a plain table."""
    text = strip_comments(content)
    if not _COUNT_LINE.match(text):
        return read_point_table(content)
    tokens = Tokenizer(text.replace(b",", b"." if b"." not in text else b" "))
    is_count = tokens.line_lengths == 1
    declared_count = tokens.parse_integers(np.flatnonzero(is_count), range(1), "count").sum()
    lines = np.flatnonzero(~is_count)
    if len(lines) < declared_count:
        raise ValueError(f"it is truncated: it has {len(lines)} of its {declared_count} points")
    return _read_rows(tokens, lines, None)


def _find_header(text: bytes) -> tuple[bytes | None, dict[str, int] | None, int]:
    """Return the delimiter, the columns and the end of the last line of column names before the data."""
    header: tuple[bytes | None, dict[str, int] | None, int] = None, None, 0
    for line in _LINE.finditer(text, 0, _MAX_HEADER_BYTES):
        if _FIRST_POINT.match(line[0]):
            break
        names_text = re.sub(rb"^\s*(?:#+|//|%) *", b"", line[0])
        delimiter = next((delimiter for delimiter in _DELIMITERS if names_text.count(delimiter) >= 2), None)
        if delimiter is None:
            names_text = re.sub(rb" +(?=[(\[])", b"", names_text)  # A unit belongs to the name before it.
        names = [name.decode(errors="replace") for name in names_text.split(delimiter)]
        if not (columns := find_columns(names)):
            continue
        # A comment may be prose, such as "# columns are x y z".
        is_comment = delimiter is None and line[0].lstrip().startswith(b"#")
        if is_comment and not all(map(_LEADING_COLUMN.fullmatch, names[: min(columns.values())])):
            continue
        # A trailing delimiter adds an empty name.
        name_count = len(names) - (not names[-1].strip())
        if (
            _count_first_row_fields(text[line.end() : line.end() + _MAX_HEADER_BYTES], delimiter)
            >= name_count
        ):
            header = delimiter, columns, line.end()
    return header


def _count_first_row_fields(text: bytes, delimiter: bytes | None) -> int:
    """Return the number of fields in the first row of `text`, or 0 if that row has no number."""
    rows = (row for row in strip_comments(text).splitlines() if row.strip() and not row.strip().isdigit())
    row = next(rows, b"")
    return len(_convert_delimiters(row, delimiter).split()) if re.search(rb"(?i)\d|nan|inf", row) else 0


def _convert_delimiters(text: bytes, delimiter: bytes | None) -> bytes:
    """Return `text` with whitespace between fields and with decimal points. `delimiter` is its header's."""
    first_line = match[0] if (match := _LINE.search(text)) else b""
    if delimiter and first_line.count(delimiter) >= 2:
        # A field may be empty, or hold spaces.
        text = b"\n" + text.translate(None, b" \t".replace(delimiter, b"")).replace(b"\r", b"\n") + b"\n"
        for before, after in (
            (b"\n", delimiter),
            (delimiter, delimiter),
            (delimiter, delimiter),
            (delimiter, b"\n"),
        ):
            text = text.replace(before + after, before + b"nan" + after)
        return text.replace(delimiter, b" ").replace(b",", b".")
    fields = first_line.replace(b";", b" ").split()
    has_decimal_commas = len(fields) >= 3 and all(
        field.count(b",") < 2 and field[-1:] != b"," for field in fields
    )
    return text.replace(b";", b" ").replace(b",", b"." if has_decimal_commas else b" ")


def _read_rows(tokens: Tokenizer, lines: Indices, columns: dict[str, int] | None) -> ParsedGeometry:
    if not len(lines):
        raise ValueError("it has no lines of x, y and z")
    column_count = tokens.line_lengths[lines[0]]
    if (is_uneven := tokens.line_lengths[lines] != column_count).any():
        line = tokens.get_line(lines[is_uneven.argmax()])[:120]
        raise ValueError(f"it is truncated or uneven: {line!r} lacks the {column_count} columns above it")
    if columns is None:
        values = tokens.parse_floats(lines, range(3), "point")
        if column_count > 3 and is_row_index(values[:, 0]):
            values = tokens.parse_floats(lines, range(1, 4), "point")
        return ParsedGeometry(values)
    return make_cloud(
        {
            name: tokens.parse_floats(lines, range(index, index + 1), "point")[:, 0]
            for name, index in columns.items()
        }
    )
