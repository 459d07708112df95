"""A labelled sample on disk, and the rules for its label and split."""

import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from shapenas.errors import DataError, ShapeError
from shapenas.readers.registry import Up

SPLIT_ALIASES = {
    "train": "train",
    "training": "train",
    "val": "validation",
    "valid": "validation",
    "validation": "validation",
    "test": "test",
    "testing": "test",
}


@dataclass(frozen=True, eq=False)  # Hashed by identity, which is fast.
class ShapeFile:
    """One sample.

    Attributes:
        path: Its file, or the first of its files.
        label: Its class.
        split: "train", "validation" or "test"; empty if the dataset gives no splits.
        shrec: Its id and subclass, if a SHREC table gives them.
        group: The samples of one group stay on one side of any split that is not given.
        extra_paths: Its other views, rotations or parts.
        alternatives: The same shape in other formats, which are read if `path` is unreadable.
        object_name: Name of the directory that holds only this sample, if there is one.
    """

    path: Path
    label: str
    split: str
    shrec: tuple[str, str] | None = None
    group: str = ""
    extra_paths: tuple[Path, ...] = ()
    alternatives: tuple[Path, ...] = ()
    object_name: str = ""

    @property
    def paths(self) -> tuple[Path, ...]:
        """All the files that are read."""
        return self.path, *self.extra_paths

    @property
    def name(self) -> str:
        """A short name for captions."""
        return self.object_name or self.path.name


class Discovery(NamedTuple):
    """The result of recognizing a layout.

    Attributes:
        files: The labelled samples, in a fixed order.
        errors: An error for each shape that could not be labelled.
        up: The layout's own up axis.
        source_paths: Files that were read for labels, splits or samples, and are not samples themselves.
        root_directory: The cache directory that holds `files`, if they were extracted from containers.
    """

    files: list[ShapeFile]
    errors: Sequence[ShapeError] = ()
    up: Up = "z"
    source_paths: Sequence[Path] = ()
    root_directory: Path | None = None


def fold_name(name: str) -> str:
    """Return `name` in lower case and one Unicode form. macOS decomposes accents in file names."""
    return unicodedata.normalize("NFC", unicodedata.normalize("NFD", name).casefold())


def normalize_label(text: str) -> str:
    """Return `text` without differences of case, Unicode form, spacing and leading zeros."""
    return (text.lstrip("0") or "0") if text.isdecimal() else " ".join(fold_name(text).split())


def unify_labels(files: Sequence[ShapeFile], data_path: Path) -> list[ShapeFile]:
    """Return `files` with their labels in Unicode form NFC.

    Raises:
        DataError: If two labels in `data_path` differ only in case, spacing or leading zeros, and so may be
            one class or two.
    """
    composed_labels = {label: unicodedata.normalize("NFC", label) for label in {file.label for file in files}}
    spellings = defaultdict(set)
    for label in composed_labels.values():
        spellings[normalize_label(label)].add(label)
    if ambiguous := sorted(sorted(labels) for labels in spellings.values() if len(labels) > 1):
        names = "; ".join(" and ".join(map(repr, labels)) for labels in ambiguous)
        raise DataError(
            f"{data_path} has the classes {names}, which differ only in case, spaces or leading zeros; "
            "spell one class one way, or give two classes distinct names"
        )
    return [
        file
        if file.label == composed_labels[file.label]
        else replace(file, label=composed_labels[file.label])
        for file in files
    ]
