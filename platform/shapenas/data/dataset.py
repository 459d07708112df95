"""A dataset that is cached, validated, labelled and split."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from shapenas.data.auxiliary import Thumbnail
from shapenas.data.cache.preprocessing import Executor
from shapenas.data.cached_files import CachedFiles, cache_files, format_errors
from shapenas.data.discovery.listing import Listing, SourceType, list_files
from shapenas.data.discovery.shape_file import ShapeFile
from shapenas.data.leaks import find_leaks
from shapenas.data.representations import InputRepresentation
from shapenas.data.split_config import SplitConfig
from shapenas.data.splits import SplitFiles, SplitResult, make_splits
from shapenas.errors import DataError, ShapeError
from shapenas.readers.registry import Up
from shapenas_trainables.data.cached_dataset import Splits

logger = logging.getLogger(__name__)

CONFLICTS_TITLE = "Shapes that are in several classes, apart from their size"


@dataclass(frozen=True)
class Dataset:
    """A prepared dataset.

    Attributes:
        name: Name of its directory, archive or table.
        source: Whether its files are shapes, or prerendered views or voxels.
        classes: Sorted class names.
        fingerprint: A hash of every shape's content, class, group and given split.
        up: The up axis with which its files were read.
        skipped: The error of each file that could not be labelled or read.
        unused_files: Counts by suffix of the files that are not samples, such as textures.
        noise: A line for each file from which noise was dropped.
        leaks: A line for each held-out shape whose duplicate or group is still in a training split.
        dropped_leaks: Names of the training copies of held-out shapes that were dropped.
        leaked_test_indices: Positions in the test split of the leaks, except those with conflicting labels.
        splits: The cached inputs of each representation.
        members: The files of each split, in the order of `splits`.
        cached_files: All the files and their cached rows.
    """

    name: str
    source: SourceType
    classes: tuple[str, ...]
    fingerprint: str
    up: Up
    skipped: tuple[ShapeError, ...]
    unused_files: dict[str, int]
    noise: tuple[str, ...]
    leaks: tuple[str, ...]
    dropped_leaks: tuple[str, ...]
    leaked_test_indices: tuple[int, ...]
    splits: dict[InputRepresentation, Splits] = field(repr=False)
    members: SplitFiles = field(repr=False)
    cached_files: CachedFiles = field(repr=False)

    @property
    def counts(self) -> dict[str, int]:
        """Number of shapes in each split."""
        return {name: len(files) for name, files in self.members.items()}

    @property
    def inputs(self) -> dict[str, Splits]:
        """`splits` by representation name."""
        return {representation.name: splits for representation, splits in self.splits.items()}


def prepare_dataset(
    data_path: Path,
    representations: Sequence[InputRepresentation],
    split_config: SplitConfig,
    executor: Executor | None = None,
) -> Dataset:
    """Discover, encode and split a dataset.

    Args:
        data_path: Its directory, archive, label table or HDF5 file.
        representations: The network inputs to cache.
        split_config: The settings that determine the splits.
        executor: Runs the encoding, for example on a cluster. By default, it runs on all local cores.

    Raises:
        DataError: If the dataset cannot be trained on.
    """
    listing = list_files(data_path, split_config)
    source = listing.source
    _check_representations(listing, source, representations)
    classes = check_classes(listing, listing.files, listing.errors, require_test=True)
    cached_files = cache_files(listing, [*representations, Thumbnail()], split_config.up, executor)
    members, dropped_files = make_checked_splits(cached_files, split_config)
    leaks = find_leaks(cached_files, members, split_config)
    leaked_files = {leak.file for leak in leaks if not leak.has_label_conflict}
    leaked_test_indices = tuple(index for index, file in enumerate(members["test"]) if file in leaked_files)

    def make_inputs(representation: InputRepresentation) -> Splits:
        test = cached_files.make_dataset(representation, members["test"], classes, split_config.shrec)
        return Splits(
            cached_files.make_dataset(representation, members["train"], classes),
            cached_files.make_dataset(representation, members["validation"], classes),
            replace(test, leaked_indices=leaked_test_indices),
        )

    dataset = Dataset(
        name=listing.name,
        source=source,
        classes=classes,
        fingerprint=cached_files.fingerprint,
        up=cached_files.up,
        skipped=tuple(cached_files.skipped),
        unused_files=dict(listing.unused_counts),
        noise=tuple(cached_files.describe_dropped_noise()),
        leaks=tuple(leak.describe(listing) for leak in leaks),
        dropped_leaks=tuple(sorted(listing.get_display_name(file.path) for file in dropped_files)),
        leaked_test_indices=leaked_test_indices,
        splits={representation: make_inputs(representation) for representation in representations},
        members=members,
        cached_files=cached_files,
    )
    _log_findings(dataset, split_config)
    return dataset


def make_checked_splits(cached_files: CachedFiles, split_config: SplitConfig) -> SplitResult:
    """Split `cached_files` by `split_config`. Raise `DataError` if a class or too many files are unusable."""
    cached_files.check_skipped_fraction()
    check_classes(cached_files.listing, cached_files.usable, cached_files.skipped, require_test=True)
    return make_splits(cached_files, split_config)


def find_conflicts(cached_files: CachedFiles, split_config: SplitConfig) -> list[list[str]]:
    """Return the names in each set of duplicates among `cached_files` that has several labels."""
    duplicate_sets = cached_files.find_duplicate_sets(split_config)
    return cached_files.get_display_names(
        files for files in duplicate_sets if len({file.label for file in files}) > 1
    )


def check_classes(
    listing: Listing, files: Sequence[ShapeFile], skipped: Sequence[ShapeError], *, require_test: bool
) -> tuple[str, ...]:
    """Return the sorted classes of `listing`.

    Args:
        listing: All the discovered files.
        files: Those that are usable.
        skipped: The errors of the others, for the message.
        require_test: Whether given splits must include a test shape.

    Raises:
        DataError: If there is one class, a class has no training shape in `files`, or a test shape is
            lacking.
    """
    classes = tuple(sorted({file.label for file in listing.files}))
    if len(classes) < 2:
        raise DataError(
            f"{listing.name} has one class, {classes[0]!r}; recognition needs at least "
            f"two{format_errors(skipped)}"
        )
    trained_labels = {file.label for file in files if file.split in ("train", "")}
    if missing_labels := [label for label in classes if label not in trained_labels]:
        raise DataError(
            "no usable training shape in class "
            f"{', '.join(map(repr, missing_labels))}{format_errors(skipped)}"
        )
    if require_test and not any(file.split in ("test", "") for file in files):
        raise DataError(f"{listing.name} has splits, but no usable test shape{format_errors(skipped)}")
    return classes


def _check_representations(
    listing: Listing, source: SourceType, representations: Sequence[InputRepresentation]
) -> None:
    for representation in representations:
        if source not in ("shapes", representation.name):
            method = "supernet" if source == "views" else "beam"
            raise DataError(
                f"{listing.name} holds prepared {source}, which a method that reads {representation.name} "
                f"cannot use; pass --method {method}, or give the meshes"
            )
    if source != "views":
        return
    median_count = sorted(len(file.paths) for file in listing.files)[len(listing.files) // 2]
    for representation in representations:
        if not representation.upright:
            raise DataError(f"{listing.name} holds views, whose cameras `--pose any` cannot move")
        if median_count % representation.row_shape[0]:
            raise DataError(
                f"{listing.name} has {median_count} views of a shape (NAME_001.png, …), which is not a "
                "multiple "
                f"of views.count={representation.row_shape[0]}; set views.count to {median_count}"
            )


def _log_findings(dataset: Dataset, split_config: SplitConfig) -> None:
    dataset.cached_files.log_skipped_files()
    if dropped := dataset.dropped_leaks:
        logger.info("Training copies of held-out shapes dropped: %d. First: %s", len(dropped), dropped[0])
    if leaks := dataset.leaks:
        logger.warning(
            "%d held-out shapes are also in training; the report lists them. First: %s", len(leaks), leaks[0]
        )
    if conflicts := find_conflicts(dataset.cached_files, split_config):
        logger.warning(
            "%s: %d, which `check` lists. First: %s",
            CONFLICTS_TITLE,
            len(conflicts),
            " = ".join(conflicts[0][:3]),
        )
    tested_labels = {file.label for file in dataset.members["test"]}
    if untested_labels := [label for label in dataset.classes if label not in tested_labels]:
        logger.warning("No score covers %s, for lack of test shapes", ", ".join(map(repr, untested_labels)))
