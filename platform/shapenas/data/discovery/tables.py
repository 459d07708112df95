"""Tables with named columns, as spreadsheets save them: delimited text and xlsx."""

import csv
import io
import re
import textwrap
import unicodedata
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from shapenas.errors import DataError
from shapenas.utils.text_encoding import decode_text

_MAX_TABLE_BYTES = 256 << 20
_MAX_SHEET_ROWS = 1 << 20  # Excel's own limit.
_MAX_TITLE_LINES = 50
_SEPARATORS = ",;\t|"

Row = tuple[int, dict[str, str]]  # The line number, and the cell of each column.


class Column(NamedTuple):
    """How a column is recognized.

    Attributes:
        headings: Accepted headings in lower case without spaces, in order of preference. Those joined by "|"
            are equally preferred.
        is_required: Whether a header must have this column.
    """

    headings: tuple[str, ...]
    is_required: bool = False


def read_table(path: Path, columns: Mapping[str, Column], encoding: str | None = None) -> list[Row]:
    """Return the non-empty rows below the header of the table at `path`.

    Args:
        path: An xlsx workbook, or text separated by commas, semicolons, tabs or bars. Titles may precede the
            header.
        columns: The columns to read, by name. An absent column gives empty cells.
        encoding: Of text that is neither UTF-8 nor UTF-16 with a BOM.

    Raises:
        DataError: If the table is unreadable, has no such header, or has two equally good headings for a
            column.
    """
    _check_size(path, path.stat().st_size)
    if path.suffix.lower() == ".xlsx":
        return _read_workbook(path, columns)
    try:
        text = decode_text(path.read_bytes(), encoding)
    except UnicodeError as error:
        raise DataError(
            f"{path}: {error}; save it as UTF-8 or xlsx, or name its encoding, as in --encoding cp1252"
        ) from None
    try:
        return _read_text(path, io.StringIO(text, newline="").readlines(), columns)
    except csv.Error as error:
        raise DataError(f"{path} is not a readable table: {error}") from None


def _read_text(path: Path, lines: Sequence[str], columns: Mapping[str, Column]) -> list[Row]:
    for header_index, line in enumerate(lines[:_MAX_TITLE_LINES]):
        for separator in _SEPARATORS:
            header = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            if (indices := _match_header(path, header, columns)) is None:
                continue
            reader = csv.reader(lines[header_index + 1 :], delimiter=separator, skipinitialspace=True)
            rows = []
            for cells in reader:
                line_number = header_index + 1 + reader.line_num
                if any(cell.strip() for cell in cells[len(header) :]):
                    raise DataError(
                        f"{path}, line {line_number}: more cells than headings; quote any {separator!r}"
                    )
                rows.append((line_number, cells))
            # csv reads everything after an unclosed quote as one cell.
            last_row_index = rows[-2][0] if len(rows) > 1 else header_index + 1
            last_lines = lines[last_row_index:]
            if len(last_lines) > 1 and sum(line.count('"') for line in last_lines) % 2:
                raise DataError(f"{path}, line {last_row_index + 1}: a quotation mark is never closed")
            return _select_columns(rows, indices)
    raise _make_header_error(path, columns, lines[0] if lines else "")


def _read_workbook(path: Path, columns: Mapping[str, Column]) -> list[Row]:
    import zipfile
    from contextlib import closing

    from openpyxl import load_workbook

    tables, first_line = {}, ""
    try:
        with zipfile.ZipFile(path) as archive:
            _check_size(path, sum(member.file_size for member in archive.infolist()))
        with (
            warnings.catch_warnings(action="ignore"),  # About styles and extensions, which are not read.
            closing(load_workbook(path, read_only=True, data_only=True, keep_links=False)) as workbook,
        ):
            for sheet in (sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible"):
                rows = _iterate_sheet_rows(sheet)
                for _, header in islice(rows, _MAX_TITLE_LINES):
                    first_line = first_line or ",".join(header)
                    if (indices := _match_header(path, header, columns)) is not None:
                        tables[sheet.title] = _select_columns(rows, indices)
    except DataError:
        raise
    except Exception as error:  # openpyxl reports damage with whatever exception it runs into.
        raise DataError(
            f"{path} is not a readable xlsx workbook ({type(error).__name__}: {error})"
        ) from error
    if len(tables) > 1:
        raise DataError(
            f"{path} has labels in the sheets {' and '.join(map(repr, tables))}; keep or show only one"
        )
    if not tables:
        raise _make_header_error(path, columns, first_line)
    return tables.popitem()[1]


def _iterate_sheet_rows(sheet: Any) -> Iterator[tuple[int, list[str]]]:
    sheet.reset_dimensions()  # Some writers declare too small a range, which would drop rows.
    for line_number, cells in enumerate(islice(sheet.iter_rows(), _MAX_SHEET_ROWS), 1):
        yield line_number, [_format_cell(cell) for cell in cells]


def _format_cell(cell: Any) -> str:
    """Return the text of `cell`. An integer keeps the leading zeros of its number format."""
    value = cell.value
    if isinstance(value, int | float) and not isinstance(value, bool) and value.is_integer():
        width = len(cell.number_format) if set(cell.number_format) == {"0"} else 0
        return str(int(value)).zfill(width)
    return "" if value is None else str(value)


def _match_header(
    path: Path, header: Sequence[str], columns: Mapping[str, Column]
) -> dict[str, int | None] | None:
    """Return the index of each of `columns` in `header`, or None if a required one is absent.

    An exact heading (`Class`) takes precedence over one that has further digits or symbols (`Class #`).
    """
    exact_headings = [re.sub(r"[\s_-]", "", unicodedata.normalize("NFKC", cell).lower()) for cell in header]
    letter_headings = [re.sub(r"[\W\d]", "", heading) for heading in exact_headings]
    matches = {}
    for name, column in columns.items():
        tiers = (
            [index for index, heading in enumerate(headings) if heading in tier.split("|")]
            for headings in (exact_headings, letter_headings)
            for tier in column.headings
        )
        matches[name] = next(filter(None, tiers), [])
        if column.is_required and not matches[name]:
            return None
    for name, indices in matches.items():
        if len(indices) > 1:
            headings = " and ".join(repr(header[index].strip()) for index in indices)
            raise DataError(
                f"{path} has the headings {headings}; give only the right one the heading {name!r}"
            )
    return {name: indices[0] if indices else None for name, indices in matches.items()}


def _select_columns(
    rows: Iterable[tuple[int, Sequence[str]]], indices: Mapping[str, int | None]
) -> list[Row]:
    return [
        (
            line_number,
            {
                name: "" if index is None or index >= len(cells) else cells[index].strip()
                for name, index in indices.items()
            },
        )
        for line_number, cells in rows
        if any(cell.strip() for cell in cells)
    ]


def _check_size(path: Path, byte_count: int) -> None:
    if byte_count > _MAX_TABLE_BYTES:
        raise DataError(f"{path} holds {byte_count >> 20} MB, over the limit of {_MAX_TABLE_BYTES >> 20} MB")


def _make_header_error(path: Path, columns: Mapping[str, Column], first_line: str) -> DataError:
    names = " and ".join(name for name, column in columns.items() if column.is_required)
    start = textwrap.shorten(first_line[:1000], 80)
    return DataError(f"{path} needs a header with the columns {names}; it starts {start!r}")
