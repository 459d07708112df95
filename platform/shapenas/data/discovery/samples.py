"""Grouping of files into samples: views, rotations, parts, and exports of one shape."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from shapenas.data.discovery.file_types import SIDECAR_SUFFIXES, explain_unsupported_type, rank_format
from shapenas.data.discovery.shape_file import ShapeFile, fold_name
from shapenas.readers.images import IMAGE_SUFFIXES

logger = logging.getLogger(__name__)

_NUMBERED_STEM = re.compile(r"(.+?)[_.-]v?(\d+)")
_GENERIC_PART_STEM = re.compile(
    r"(?:part|original|new|piece|body|component|solid|link)[-_ ]?\d+", re.IGNORECASE
)
_PARTS_DIRECTORY_NAMES = ("objs", "parts")


def merge_numbered_files(files: Iterable[ShapeFile]) -> list[ShapeFile]:
    """Merge those of `files` that are views (NAME_001.png) or rotations (NAME_1.mat) of one shape."""
    samples: dict[object, list[tuple[int, ShapeFile]]] = defaultdict(list)
    for file in files:
        is_rotation = file.path.suffix == ".mat" and file.path.parent.parent.name.isdecimal()
        is_view = file.path.suffix.lower() in IMAGE_SUFFIXES
        if (
            (is_view or is_rotation)
            and not file.extra_paths
            and (match := _NUMBERED_STEM.fullmatch(file.path.stem))
        ):
            samples[file.path.parent, match[1]].append((int(match[2]), file))
        else:
            samples[file].append((0, file))
    merged_files = []
    for members in samples.values():
        first, *others = (file for _, file in sorted(members, key=lambda member: member[0]))
        merged_files.append(
            replace(first, extra_paths=tuple(file.path for file in others)) if others else first
        )
    return merged_files


def merge_exports(files: Sequence[ShapeFile]) -> list[ShapeFile]:
    """Keep the best format among those of `files` that have one stem, directory, label and split.

    A file without a reader is also left out if its class has a readable file of its stem in another
    directory.
    """
    exports = defaultdict(list)
    for file in files:
        exports[file.path.parent, fold_name(file.path.stem), file.label, file.split, file.group].append(file)
    readable_names = {
        (label, stem)
        for (_, stem, label, _, _), members in exports.items()
        if not all(explain_unsupported_type(file.path) for file in members)
    }
    merged_files = []
    for (_, stem, label, _, _), members in exports.items():
        if len(members) > 1:
            members.sort(key=lambda file: rank_format(file.path))
        best_suffix = members[0].path.suffix.lower()
        if explain_unsupported_type(members[0].path) and (label, stem) in readable_names:
            continue
        # `a.stl` and `A.stl` are two files of one format, not two exports.
        best_files = [file for file in members if file.path.suffix.lower() == best_suffix]
        alternatives = tuple(
            file.path
            for file in members[len(best_files) :]
            if not explain_unsupported_type(file.path) and file.path.suffix.lower() not in SIDECAR_SUFFIXES
        )
        merged_files += [
            replace(file, alternatives=alternatives) if alternatives else file for file in best_files
        ]
    return merged_files


def merge_object_directories(files: Sequence[ShapeFile], depths: dict[Path, int]) -> list[ShapeFile]:
    """Merge the `files` of each directory that holds the views, or the parts, of one object.

    Args:
        files: Samples of one file each, or of numbered views.
        depths: For each file's directory, the number of levels that it lies below its class and split.
    """
    files_by_directory = defaultdict(list)
    for file in files:
        if depths[file.path.parent]:
            files_by_directory[file.path.parent].append(file)
    name_counts = Counter(file.path.name for members in files_by_directory.values() for file in members)
    objects = {}
    for directory, members in files_by_directory.items():
        is_parts_directory = depths[directory] > 1 and directory.name.lower() in _PARTS_DIRECTORY_NAMES
        if members[0].path.suffix.lower() in IMAGE_SUFFIXES:
            is_object = sum(1 for file in members if file.extra_paths) <= 1
            # Other images beside one numbered sequence, such as a preview, are not views.
            members = [file for file in members if file.extra_paths] or members
        else:
            # Separate shapes would not have generic names whose numbering restarts in each directory.
            is_object = is_parts_directory or (
                all(_GENERIC_PART_STEM.fullmatch(file.path.stem) for file in members)
                and any(name_counts[file.path.name] > 1 for file in members)
            )
        if is_object:
            name = (directory.parent if is_parts_directory else directory).name
            objects[directory] = merge_object_files(members, name)
    if objects:
        logger.info(
            "Reading each of %d directories as one shape (a label table overrides this). First: %s",
            len(objects),
            next(iter(objects)),
        )
    return list(dict.fromkeys(objects.get(file.path.parent, file) for file in files))


def merge_object_files(files: Sequence[ShapeFile], object_name: str) -> ShapeFile:
    """Return the sample `object_name`, which has the paths of all `files` in natural order."""
    first_path, *other_paths = sorted((path for file in files for path in file.paths), key=_make_natural_key)
    return replace(
        files[0], path=first_path, extra_paths=tuple(other_paths), alternatives=(), object_name=object_name
    )


def _make_natural_key(path: Path) -> list[str | int]:
    return [int(token) if index % 2 else token for index, token in enumerate(re.split(r"(\d+)", path.name))]
