"""Tables that give each file's label, and perhaps its split and group."""

from collections import defaultdict
from pathlib import Path, PureWindowsPath

from shapenas.data.discovery.directories import select_images, select_shapes, walk_files
from shapenas.data.discovery.file_types import is_3d_file, rank_format
from shapenas.data.discovery.samples import merge_exports, merge_object_files
from shapenas.data.discovery.shape_file import SPLIT_ALIASES, ShapeFile, fold_name, normalize_label
from shapenas.data.discovery.tables import Column, read_table
from shapenas.errors import DataError

_COLUMNS = {
    "file": Column(("file", "filename", "filepath", "path", "part", "partnumber", "partname", "name"), True),
    "label": Column(("label", "class|category", "classname"), True),
    "split": Column(("split", "set")),
    "group": Column(("group",)),
}
_FORMULA_ERRORS = ("#N/A", "#REF!", "#VALUE!", "#NAME?", "#DIV/0!", "#NUM!", "#NULL!")


def read_label_table(table_path: Path, encoding: str | None = None) -> list[ShapeFile]:
    """Return the samples that the table at `table_path` lists, sorted by path.

    Paths are relative to the table's directory. A directory is one sample, made of its views or parts.

    Args:
        table_path: A delimited text file or an xlsx workbook.
        encoding: Of text that is neither UTF-8 nor UTF-16 with a BOM.

    Raises:
        DataError: If the table is unreadable or ambiguous.
    """
    entries: dict[Path, tuple[int, ShapeFile]] = {}
    resolver = _PathResolver(table_path.parent)
    for line_number, cells in read_table(table_path, _COLUMNS, encoding):
        name, label, split, group = cells.values()
        location = f"{table_path}, line {line_number}"
        if not name or not label:
            raise DataError(f"{location}: it needs a file and a label; got file={name!r}, label={label!r}")
        if label in _FORMULA_ERRORS:
            raise DataError(f"{location}: the label {label!r} is the error of a spreadsheet formula")
        if split and split.lower() not in SPLIT_ALIASES:
            raise DataError(f"{location}: the split {split!r} is not train, val or test")
        path, *alternatives = resolver.resolve_name(name)
        file = ShapeFile(
            path,
            label,
            SPLIT_ALIASES.get(split.lower(), ""),
            group=normalize_label(group),
            alternatives=tuple(alternatives),
        )
        first_line_number, first_file = entries.setdefault(path, (line_number, file))
        if _get_row_values(first_file) != _get_row_values(file):
            raise DataError(
                f"{table_path}, lines {first_line_number} and {line_number}: they differ about {name}"
            )
    if not entries:
        raise DataError(f"{table_path} has no rows below its header")
    lines_without_split = [line_number for line_number, file in entries.values() if not file.split]
    if 0 < len(lines_without_split) < len(entries):
        raise DataError(
            f"{table_path}, line {lines_without_split[0]}: it has no split, though other lines do"
        )
    return [_expand_directory(entries[path][1]) for path in sorted(entries)]


def _get_row_values(file: ShapeFile) -> tuple[str, str, str]:
    return normalize_label(file.label), file.split, file.group


def _expand_directory(file: ShapeFile) -> ShapeFile:
    if not file.path.is_dir():
        return file
    found_files = list(walk_files(file.path))
    members = [
        ShapeFile(path, file.label, file.split, group=file.group)
        for path, _ in select_shapes(found_files) or select_images(found_files)
    ]
    return merge_object_files(merge_exports(members), file.path.name) if members else file


class _PathResolver:
    """Finds files in `directory` by name in any case or Unicode form, by stem, or by Windows path."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._entries_by_directory: dict[Path, dict[str, list[Path]]] = {}

    def resolve_name(self, name: str) -> list[Path]:
        """Return the exports of the shape `name`, best first; or the path as given if none exists."""
        given_path, windows_path = self._directory / name.replace("\\", "/"), PureWindowsPath(name)
        tails = (
            [windows_path.parts[start:] for start in range(1, len(windows_path.parts))]
            if windows_path.drive
            else []
        )
        candidates = (given_path, *(self._directory.joinpath(*tail) for tail in tails))
        return next(filter(None, map(self._match_existing, candidates)), [given_path])

    def _match_existing(self, path: Path) -> list[Path]:
        if path.exists():
            return [path]
        parent = next(iter(self._match_existing(path.parent)), None)
        if parent is None or not parent.is_dir():
            return []
        if parent not in self._entries_by_directory:
            entries = self._entries_by_directory[parent] = defaultdict(list)
            for entry in parent.iterdir():
                entries[fold_name(entry.name)].append(entry)
                if is_3d_file(entry):
                    entries[fold_name(entry.stem)].append(entry)
        matches = sorted(self._entries_by_directory[parent][fold_name(path.name)], key=rank_format)
        if len({match.suffix.lower() for match in matches}) < len(matches):
            raise DataError(
                f"{path.name} may be {' or '.join(sorted(match.name for match in matches))}; name one"
            )
        return matches
