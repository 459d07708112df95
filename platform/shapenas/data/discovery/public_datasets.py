"""The layouts of public datasets as they are downloaded. In all of these, +Y is up.

Each `find_*` function takes the dataset's root and all its files, and returns None for another layout.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from shapenas.data.discovery.directories import FoundFile, find_shape_files
from shapenas.data.discovery.samples import merge_object_files
from shapenas.data.discovery.shape_file import SPLIT_ALIASES, Discovery, ShapeFile
from shapenas.data.discovery.shrec import find_shrec_tables, read_shrec_rows
from shapenas.errors import DataError, ShapeError
from shapenas.utils.text_encoding import decode_text

MODELNET_LIST_NAME = re.compile(r"(modelnet(?:10|40))_(?:train|test)\.txt")

_SYNSET = re.compile(r"\d{8}")
_PARTNET_SPLIT_NAME = re.compile(r"\w+\.(train|val|test)\.json")


def find_shapenet_core(directory: Path, found_files: Sequence[FoundFile]) -> Discovery | None:
    """ShapeNetCore v2 (SYNSET/ID/models/model_normalized.obj) or v1 (SYNSET/ID/model.obj).

    `taxonomy.json` gives the class names, and a table with SHREC's columns gives the splits.
    """
    model_ids = {}
    for path, parts in found_files:
        if path.name == "model_normalized.obj" and len(parts) >= 3 and parts[-1] == "models":
            model_ids[path] = parts[-2]
        elif path.name == "model.obj" and len(parts) >= 2 and _SYNSET.fullmatch(parts[-2]):
            model_ids[path] = parts[-1]
    if not _is_majority(len(model_ids), found_files):
        return None
    discovery = find_shape_files(directory, [found for found in found_files if found.path in model_ids])
    files = [replace(file, object_name=model_ids[file.path]) for file in discovery.files]
    taxonomy_paths = _find_by_name(found_files, "taxonomy.json")
    table_paths = [
        path
        for parent in {directory, *(path.parent for path in taxonomy_paths)}
        for path in find_shrec_tables(parent)
    ]
    if rows := {
        (row.synset, row.model_id): row for path in table_paths for row in read_shrec_rows(path, None)
    }:
        # The official table omits some of the models.
        files = [
            replace(file, split=row.split, shrec=(row.id, row.subsynset))
            for file in files
            if (row := rows.get((file.label, file.object_name)))
        ]
        if not files:
            raise DataError(
                f"{table_paths[0]} has no row with the synsetId and modelId of a model in {directory}"
            )
    for path in taxonomy_paths:
        with _wrap_metadata_errors(path):
            files = _rename_classes(
                files, {entry["synsetId"]: entry["name"].split(",")[0] for entry in _read_json(path)}
            )
    return Discovery(files, discovery.errors, "y", taxonomy_paths + table_paths)


def find_shapenet_part(directory: Path, found_files: Sequence[FoundFile]) -> Discovery | None:
    """ShapeNet-part: SYNSET/points/ID.pts, or SYNSET/ID.txt in the edition with normals.

    `synsetoffset2category.txt` gives the class names, and `train_test_split` gives the splits.
    """
    category_paths = _find_by_name(found_files, "synsetoffset2category.txt")
    files = []
    for path, parts in found_files:
        if (
            path.suffix == ".pts"
            and len(parts) >= 2
            and parts[-1] == "points"
            and _SYNSET.fullmatch(parts[-2])
        ):
            files.append(ShapeFile(path, parts[-2], ""))
        elif category_paths and path.suffix == ".txt" and parts and _SYNSET.fullmatch(parts[-1]):
            files.append(ShapeFile(path, parts[-1], ""))
    if not files:
        return None
    splits: dict[tuple[str, ...], str] = {}
    split_paths = []
    for alias in ("train", "val", "test"):
        for path in _find_by_name(found_files, f"shuffled_{alias}_file_list.json"):
            split_paths.append(path)
            with _wrap_metadata_errors(path):  # An entry is "shape_data/SYNSET/ID".
                splits |= {tuple(entry.split("/")[-2:]): SPLIT_ALIASES[alias] for entry in _read_json(path)}
    files, errors = _assign_splits(files, {file: splits.get((file.label, file.path.stem)) for file in files})
    for path in category_paths:
        with _wrap_metadata_errors(path):
            entries = (line.rsplit(maxsplit=1) for line in read_lines(path))
            files = _rename_classes(files, {synset: name for name, synset in entries})
    return Discovery(files, errors, "y", category_paths + split_paths)


def find_partnet(directory: Path, found_files: Sequence[FoundFile]) -> Discovery | None:
    """PartNet: ID/objs/*.obj, with the class in ID/meta.json. CLASS.train.json and so on give the splits."""
    metadata_paths = {path.parent: path for path, _ in found_files if path.name == "meta.json"}
    parts_by_object = defaultdict(list)
    for path, parts in found_files if metadata_paths else ():
        if path.suffix == ".obj" and parts[-1:] == ("objs",) and path.parent.parent in metadata_paths:
            parts_by_object[path.parent.parent].append(path)
    if not parts_by_object:
        return None
    files = []
    for object_directory, paths in parts_by_object.items():
        with _wrap_metadata_errors(metadata_paths[object_directory]):
            label = str(_read_json(metadata_paths[object_directory])["model_cat"])
        files.append(
            merge_object_files([ShapeFile(path, label, "") for path in paths], object_directory.name)
        )
    splits: dict[str, str] = {}
    split_paths = []
    for path, _ in found_files:
        if match := _PARTNET_SPLIT_NAME.fullmatch(path.name):
            split_paths.append(path)
            with _wrap_metadata_errors(path):
                splits |= {str(entry["anno_id"]): SPLIT_ALIASES[match[1]] for entry in _read_json(path)}
    files, _ = _assign_splits(files, {file: splits.get(file.object_name) for file in files})
    return Discovery(files, (), "y", [*metadata_paths.values(), *split_paths])


def find_modelnet_resampled(
    directory: Path, found_files: Sequence[FoundFile], edition: str | None = None
) -> Discovery | None:
    """ModelNet's resampled clouds: CLASS/CLASS_0001.txt, listed in modelnet40_{train,test}.txt.

    `edition` is "modelnet10" or "modelnet40". By default, it is the larger one that is present.
    """
    list_paths = {
        path: match[1] for path, _ in found_files if (match := MODELNET_LIST_NAME.fullmatch(path.name))
    }
    edition = edition or max(list_paths.values(), default=None)
    selected_paths = [path for path, path_edition in list_paths.items() if path_edition == edition]
    files = [
        ShapeFile(path.parent / label / f"{name}.txt", label, path.stem.rpartition("_")[2])
        for path in selected_paths
        for name in sorted(read_lines(path))
        if (label := name.rpartition("_")[0])
    ]
    # The same lists also accompany copies of the meshes.
    if not files or {path for path, _ in found_files}.isdisjoint(file.path for file in files):
        return None
    return Discovery(files, (), "y", selected_paths)


def read_lines(path: Path) -> list[str]:
    """Return the non-empty lines of the metadata file `path`, stripped."""
    with _wrap_metadata_errors(path):
        return [line.strip() for line in decode_text(path.read_bytes()).splitlines() if line.strip()]


def _read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


@contextmanager
def _wrap_metadata_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise DataError(f"{path} is damaged ({type(error).__name__}: {error})") from error


def _find_by_name(found_files: Sequence[FoundFile], name: str) -> list[Path]:
    """Return the first path with the file `name` as a list, which is empty if there is none."""
    return [path for path, _ in found_files if path.name == name][:1]


def _is_majority(model_count: int, found_files: Sequence[FoundFile]) -> bool:
    suffixes = (".obj", ".stl", ".off", ".step", ".stp")
    return model_count > 0 and 2 * model_count >= sum(
        path.suffix.lower() in suffixes for path, _ in found_files
    )


def _assign_splits(
    files: Sequence[ShapeFile], splits: Mapping[ShapeFile, str | None]
) -> tuple[list[ShapeFile], list[ShapeError]]:
    """Return the `files` that have one of `splits` and an error for each other, if any has one."""
    if not any(splits.values()):
        return list(files), []
    return (
        [replace(file, split=split) for file in files if (split := splits[file])],
        [ShapeError(file.path, "it is in none of the lists of splits") for file in files if not splits[file]],
    )


def _rename_classes(files: Sequence[ShapeFile], names: Mapping[str, str]) -> list[ShapeFile]:
    """Return `files` labelled by `names`, unless that would merge two classes."""
    new_labels = {file.label: names.get(file.label, file.label) for file in files}
    if len(set(new_labels.values())) < len(new_labels):
        return list(files)
    return [replace(file, label=new_labels[file.label]) for file in files]
