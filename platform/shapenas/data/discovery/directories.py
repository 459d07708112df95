"""Discovery of shape files, their classes and their splits from a directory layout."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from shapenas.data.discovery.file_types import (
    NON_SHAPE_SUFFIXES,
    SIDECAR_SUFFIXES,
    TABLE_SUFFIXES,
    VERSION_1_SUFFIXES,
    explain_unsupported_type,
    is_3d_file,
)
from shapenas.data.discovery.samples import merge_exports, merge_numbered_files, merge_object_directories
from shapenas.data.discovery.shape_file import SPLIT_ALIASES, Discovery, ShapeFile, fold_name
from shapenas.data.split_config import SplitVersion
from shapenas.errors import DataError, ShapeError
from shapenas.readers.images import IMAGE_SUFFIXES
from shapenas.readers.registry import SHAPE_SUFFIXES

_EXPECTED_LAYOUT = (
    f"expected CLASS/train/* and CLASS/test/*, train/CLASS/*, or CLASS/*, of type {', '.join(SHAPE_SUFFIXES)}"
)
_MAX_SPLIT_DEPTH = 2  # That of 3D ShapeNets' CLASS/30/train.


class FoundFile(NamedTuple):
    """A file's `path`, and the names of the directories (`parts`) between the dataset's root and the file."""

    path: Path
    parts: tuple[str, ...]


class _Layout(NamedTuple):
    wrappers: tuple[str, ...]  # Directories above the classes and splits, such as an archive's top level.
    split_depth: int | None  # Of the directories that name the splits, below the wrappers.

    def locate(self, parts: tuple[str, ...]) -> tuple[str, str, int] | None:
        """Return the label, the split and the depth below them of the directory `parts`, or None."""
        if parts[: len(self.wrappers)] != self.wrappers:
            return None
        parts = parts[len(self.wrappers) :]
        if self.split_depth is None:
            return (parts[0], "", len(parts) - 1) if parts else None
        depth = len(parts) - max(self.split_depth, 1) - 1
        if depth < 0 or not (split := SPLIT_ALIASES.get(parts[self.split_depth].lower())):
            return None
        return parts[0 if self.split_depth else 1], split, depth


def find_shape_files(
    directory: Path, found_files: Sequence[FoundFile] | None = None, version: SplitVersion = 2
) -> Discovery:
    """Label the shapes in `directory` by their class and split directories. Without shapes, images are views.

    Args:
        directory: The dataset's root.
        found_files: The files to consider. By default, all those below `directory`.
        version: The version of the discovery rules.

    Raises:
        DataError: If no file is in a class directory, or a class lacks the others' split directories.
    """
    if found_files is None:
        found_files = list(walk_files(directory))
    candidates = select_shapes(found_files, version)
    if all(
        not parts and (path.suffix.lower() in SIDECAR_SUFFIXES or explain_unsupported_type(path))
        for path, parts in candidates
    ):
        candidates = select_images(found_files) or candidates
    layout = _detect_layout(candidates)
    files, depths, misplaced_paths = [], {}, []
    for path, parts in candidates:
        if location := layout.locate(parts):
            label, split, depths[path.parent] = location
            files.append(ShapeFile(path, label, split))
        elif path.suffix.lower() not in SIDECAR_SUFFIXES + IMAGE_SUFFIXES:
            misplaced_paths.append(path)
    if not files:
        raise DataError(
            f"{directory} is not laid out as a dataset: {_explain_layout_error(directory, candidates)}"
        )

    stems = {fold_name(file.path.stem) for file in files} if misplaced_paths else set()
    expected = {0: "train/CLASS or test/CLASS", None: "class"}.get(
        layout.split_depth, "CLASS/train or CLASS/test"
    )
    errors = [
        ShapeError(path, f"it is not in a {expected} directory")
        for path in misplaced_paths
        if not (explain_unsupported_type(path) and fold_name(path.stem) in stems)
    ]
    if version == 1:
        return Discovery(merge_numbered_files(files), errors)
    if layout.split_depth:
        _check_classes_have_splits(directory.joinpath(*layout.wrappers), errors, files)
    files = merge_object_directories(merge_numbered_files(merge_exports(files)), depths)
    return Discovery(files + _find_unrecognized_classes(found_files, layout, files), errors)


def select_shapes(found_files: Sequence[FoundFile], version: SplitVersion = 2) -> list[FoundFile]:
    """Return the 3D files among `found_files`, except sidecars, under the rules of `version`."""
    shapes = [
        found
        for found in found_files
        if (found.path.suffix.lower() in VERSION_1_SUFFIXES if version == 1 else is_3d_file(found.path))
    ]
    sidecars = {path for path, _ in shapes if path.suffix.lower() in SIDECAR_SUFFIXES}
    if not sidecars:
        return shapes
    meshes = {
        path.with_suffix("")
        for path, _ in shapes
        if path not in sidecars and not explain_unsupported_type(path)
    }
    # ShapeNet has NAME.solid.binvox beside NAME.obj.
    return [
        found
        for found in shapes
        if found.path not in sidecars
        or meshes.isdisjoint([found.path.with_suffix(""), found.path.with_suffix("").with_suffix("")])
    ]


def select_images(found_files: Sequence[FoundFile]) -> list[FoundFile]:
    """Return the images among `found_files`."""
    return [found for found in found_files if found.path.suffix.lower() in IMAGE_SUFFIXES]


def walk_files(
    directory: Path, parts: tuple[str, ...] = (), ancestors: frozenset[Path] = frozenset()
) -> Iterator[FoundFile]:
    """Yield the files below `directory` in sorted order, except hidden ones.

    Symbolic links are followed, as datasets are often assembled from them, but cycles are not. `parts` and
    `ancestors` carry the state of the recursion.
    """
    if (resolved_directory := directory.resolve()) in ancestors:
        return
    for entry in sorted(os.scandir(directory), key=lambda entry: entry.name):
        if is_ignored_name(entry.name):
            continue
        path = directory / entry.name
        # An entry knows its type without a system call, but raises for a cyclic link.
        if path.is_dir() if entry.is_symlink() else entry.is_dir():
            yield from walk_files(path, (*parts, entry.name), ancestors | {resolved_directory})
        else:
            yield FoundFile(path, parts)


def is_ignored_name(name: str) -> bool:
    """Return whether a file or directory `name` is hidden, or is macOS's archive metadata."""
    return name.startswith(".") or name == "__MACOSX"


def _detect_layout(found_files: Sequence[FoundFile]) -> _Layout:
    counts = Counter(parts for _, parts in found_files if parts)
    wrappers: list[str] = []
    while (
        len(top_names := {parts[0] for parts in counts}) == 1 and min(top_names).lower() not in SPLIT_ALIASES
    ):
        inner_counts = Counter({parts[1:]: count for parts, count in counts.items() if parts[1:]})
        # A single class's directory holds only splits or files.
        if all(len(parts) == 1 and parts[0].lower() in SPLIT_ALIASES for parts in inner_counts):
            break
        wrappers.append(min(top_names))
        counts = inner_counts

    file_counts = {}
    for depth in range(_MAX_SPLIT_DEPTH + 1):
        split_counts: Counter[str] = Counter()
        for parts, count in counts.items():
            if len(parts) > max(depth, 1) and parts[depth].lower() in SPLIT_ALIASES:
                split_counts[SPLIT_ALIASES[parts[depth].lower()]] += count
        # `valid` beside `invalid`, and `train` beside `car`, are classes.
        has_sibling_splits = len(split_counts) > 1 or (depth > 0 and split_counts.keys() - {"validation"})
        if split_counts and (has_sibling_splits or split_counts.total() == counts.total()):
            file_counts[depth] = split_counts.total()
    if not file_counts and counts and all(parts[0].lower() in SPLIT_ALIASES for parts in counts):
        return _Layout(tuple(wrappers), 0)  # Splits without classes, in which no file can be located.
    return _Layout(
        tuple(wrappers), max(file_counts, key=lambda depth: (file_counts[depth], depth == 1), default=None)
    )


def _check_classes_have_splits(
    directory: Path, errors: Sequence[ShapeError], files: Sequence[ShapeFile]
) -> None:
    """Raise `DataError` if a class in `directory` has several misplaced `errors` and no `files`."""
    relative_paths = (
        error.path.relative_to(directory) for error in errors if error.path.is_relative_to(directory)
    )
    counts = Counter(path.parts[0] for path in relative_paths if len(path.parts) > 1)
    labels = {file.label for file in files}
    if lost_labels := [label for label, count in counts.items() if count > 1 and label not in labels]:
        raise DataError(
            f"{directory}: the shapes in {', '.join(map(repr, lost_labels))} are in no train or test "
            "directory, "
            "unlike those of the other classes; split them too, or move them out of the dataset"
        )


def _find_unrecognized_classes(
    found_files: Sequence[FoundFile], layout: _Layout, files: Sequence[ShapeFile]
) -> list[ShapeFile]:
    """Return the files of class directories of mostly unknown types, so that they fail visibly."""
    labels = {file.label for file in files}
    locations = {parts: layout.locate(parts) for parts in {parts for _, parts in found_files}}
    files_by_label = defaultdict(list)
    for path, parts in found_files:
        if (location := locations[parts]) and location[0] not in labels:
            files_by_label[location[0]].append(ShapeFile(path, *location[:2]))
    unrecognized_files = []
    for members in files_by_label.values():
        unknown_files = [file for file in members if file.path.suffix.lower() not in NON_SHAPE_SUFFIXES]
        if len(unknown_files) > 1 and 2 * len(unknown_files) >= len(members):
            unrecognized_files += unknown_files
    return unrecognized_files


def _explain_layout_error(directory: Path, found_files: Sequence[FoundFile]) -> str:
    if found_files and not any(parts for _, parts in found_files):
        cause = (
            f"its {len(found_files)} shapes are in no class directory. If it is one class, give its parent"
        )
    else:
        cause = _EXPECTED_LAYOUT + (
            f", but found {found_files[0].path.relative_to(directory)}" if found_files else ""
        )
    tables = [
        path.name
        for path in sorted(directory.glob("[!.]*"))
        if path.suffix.lower() in set(TABLE_SUFFIXES) - {".txt"}
    ]
    return cause + (f". If {' or '.join(tables[:5])} has the labels, give that file" if tables else "")
