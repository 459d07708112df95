"""Datasets in SHREC's layout: label tables at the root, and files named by id in any directory."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, get_args
from urllib.parse import quote

from shapenas.data.discovery.directories import FoundFile, select_shapes
from shapenas.data.discovery.file_types import rank_format
from shapenas.data.discovery.shape_file import SPLIT_ALIASES, Discovery, ShapeFile
from shapenas.data.discovery.tables import Column, read_table
from shapenas.data.split_config import ShrecVersion, SplitConfig
from shapenas.errors import DataError, ShapeError
from shapenas_trainables.data.cached_dataset import ShrecLabels

_COLUMNS = {
    name: Column((name.lower(),), is_required=name == "synsetId")
    for name in ("id", "synsetId", "subSynsetId", "modelId", "split")
}
_SYNSET_DIGITS = 8
_SNIFFED_BYTES = 4096


class ShrecRow(NamedTuple):
    """A row of a SHREC table. `model_id` is ShapeNet's name of the model, and `id` has no leading zeros."""

    id: str
    synset: str
    subsynset: str
    model_id: str
    split: str


def find_shrec_files(
    directory: Path, found_files: Sequence[FoundFile], config: SplitConfig
) -> Discovery | None:
    """Label `found_files` by the tables in `directory`, or return None if none has SHREC's columns.

    Class directories take precedence over a table beside them, unless `config.shrec` selects a version.
    """
    version, versions = config.shrec, get_args(ShrecVersion)
    class_names = (path.parent.name for path in directory.glob("*/[tT][rR][aA][iI][nN]"))
    if not version and sum(not name.lower().endswith(versions) for name in class_names) > 1:
        return None
    table_paths = find_shrec_tables(directory)
    rows: dict[str, ShrecRow] = {}
    for table_path in table_paths:
        for row in read_shrec_rows(table_path, config.encoding):
            if rows.setdefault(row.id, row)._replace(model_id=row.model_id) != row:
                raise DataError(f"{table_path} gives id {row.id} other labels than an earlier row does")
    if not rows:
        return None

    other_versions = tuple(name for name in versions if version and name != version)
    paths_by_id = defaultdict(list)
    for path, parts in select_shapes(found_files, config.split_version):
        if not any(part.lower().endswith(other_versions) for part in parts):
            paths_by_id[_get_id(path).lstrip("0")].append(path)
    if not paths_by_id:
        raise DataError(f"{directory} has SHREC's labels but no {f'{version} ' if version else ''}shapes")
    files, errors = [], []
    for shape_id, paths in paths_by_id.items():
        path = min(paths, key=rank_format)
        if conflicting_paths := [other for other in paths if other.with_suffix("") != path.with_suffix("")]:
            hint = "" if version else "; if it holds both versions, choose one: --shrec normal or perturbed"
            raise DataError(f"{path} and {conflicting_paths[0]} have one id{hint}")
        if shape_id in rows:
            row = rows[shape_id]
            files.append(ShapeFile(path, row.synset, row.split, (_get_id(path), row.subsynset)))
        else:
            errors.append(ShapeError(path, "no table of labels has its id"))
    # A split without any file was omitted on purpose.
    splits = {file.split for file in files}
    errors += [
        ShapeError(directory / row.id, "it is in a table of labels, but no file has this id")
        for row in rows.values()
        if row.id not in paths_by_id and row.split in splits
    ]
    if not files:
        raise DataError(
            f"no file in {directory} is named by an id of its tables, as model_000003.obj would be"
        )
    return Discovery(files, errors, source_paths=table_paths)


def find_shrec_tables(directory: Path) -> list[Path]:
    """Return the CSV files in `directory` that mention SHREC's column synsetId, whatever their encoding."""
    table_paths = []
    for path in filter(Path.is_file, sorted(directory.glob("[!.]*.[cC][sS][vV]"))):
        with path.open("rb") as file:
            if b"synsetid" in file.read(_SNIFFED_BYTES).translate(None, b"\0 _-").lower():
                table_paths.append(path)
    return table_paths


def read_shrec_rows(table_path: Path, encoding: str | None) -> Iterator[ShrecRow]:
    """Yield the rows of `table_path`, restoring the leading zeros that spreadsheets drop from synsets."""
    for line_number, cells in read_table(table_path, _COLUMNS, encoding):
        shape_id, synset, subsynset, model_id, split = cells.values()
        if not (shape_id and synset and subsynset) or split.lower() not in SPLIT_ALIASES:
            raise DataError(
                f"{table_path}, line {line_number}: "
                f"expected an id, a synsetId, a subSynsetId, and train, val or test; got {cells}"
            )
        synset, subsynset = (
            text.zfill(_SYNSET_DIGITS) if text.isdigit() else text for text in (synset, subsynset)
        )
        yield ShrecRow(shape_id.lstrip("0"), synset, subsynset, model_id, SPLIT_ALIASES[split.lower()])


def make_shrec_labels(directory: Path, files: Sequence[ShapeFile], version: ShrecVersion) -> ShrecLabels:
    """Return the ids and subclasses of `files` for the SHREC protocol `version`.

    Without a table, a file's id is its path relative to `directory`, and its subclass is its class.
    """
    ids, subclasses = zip(
        *(
            file.shrec or (quote(os.fsencode(os.path.relpath(file.path, directory)), safe=""), file.label)
            for file in files
        ),
        strict=True,
    )
    return ShrecLabels(version, ids, tuple(file.label for file in files), subclasses)


def _get_id(path: Path) -> str:
    return path.stem.removeprefix("model_")
