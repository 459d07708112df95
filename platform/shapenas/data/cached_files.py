"""Labelled files and their rows in the caches."""

import hashlib
import logging
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from shapenas.data.auxiliary import Summary
from shapenas.data.cache.preprocessing import Executor, encode_files
from shapenas.data.cache.row_cache import RowCache, open_cache
from shapenas.data.discovery.listing import Listing
from shapenas.data.discovery.shape_file import ShapeFile
from shapenas.data.discovery.shrec import make_shrec_labels
from shapenas.data.duplicates import find_duplicate_pairs, find_invariant_pairs, label_components
from shapenas.data.representations import Encoder, InputRepresentation
from shapenas.data.split_config import (
    ShrecVersion,
    SplitConfig,
    SplitVersion,
    UpSetting,
)
from shapenas.errors import DataError, ShapeError
from shapenas.geometry.shape import Floats, Indices
from shapenas.readers.registry import Up
from shapenas_trainables.data.cached_dataset import CachedDataset

logger = logging.getLogger(__name__)

_MAX_SKIPPED_FRACTION = 0.1  # Beyond this, scores would not describe the user's dataset.
_MAX_LISTED_ERRORS = 20


@dataclass(frozen=True, eq=False)
class CachedFiles:
    """The result of `cache_files`.

    Attributes:
        listing: All the discovered files.
        up: The up axis with which they were read.
        keys: The content key of each readable file.
        skipped: The error of each file that could not be labelled or read.
        caches: The cache of each encoder, which has a row for every readable file.
    """

    listing: Listing
    up: Up
    keys: Mapping[ShapeFile, bytes]
    skipped: Sequence[ShapeError]
    caches: Mapping[Encoder, RowCache]
    _pairs_by_version: dict[SplitVersion, Indices] = field(default_factory=dict, init=False)

    @cached_property
    def usable(self) -> list[ShapeFile]:
        """The readable files, ordered by content so that renaming them changes no result."""
        return sorted(self.keys, key=lambda file: (file.label, file.split, self.keys[file]))

    @property
    def fingerprint(self) -> str:
        """A hash of every usable shape's content, class, group and given split."""
        description = b"".join(
            os.fsencode(f"{file.label}/{file.split}/{file.shrec or ''}{file.group}") + self.keys[file]
            for file in self.usable
        )
        return hashlib.sha256(description).hexdigest()[:16]

    def check_skipped_fraction(self) -> None:
        """Raise `DataError` if no file is usable, or if more than one and more than a tenth are unusable."""
        skipped_count = len(self.skipped)
        file_count = len(self.usable) + skipped_count
        if skipped_count > max(1, _MAX_SKIPPED_FRACTION * file_count) or not self.usable:
            raise DataError(
                f"{skipped_count} of {file_count} files cannot be used, too many to skip"
                + format_errors(self.skipped)
            )

    def log_skipped_files(self) -> None:
        """Log each unusable file, the counts of unused files, and the noise that readers dropped."""
        for error in self.skipped:
            logger.warning("Skipped %s", error)
        if self.listing.unused_counts:
            logger.info("Files not used: %s", format_counts(self.listing.unused_counts))
        if noise := self.describe_dropped_noise():
            logger.info("Files with noise: %d, which `check` lists. First: %s", len(noise), noise[0])

    def describe_dropped_noise(self) -> list[str]:
        """Return a line for each usable file from which its reader dropped noise."""
        descriptions = self._read_summaries(self.usable)["dropped_noise"].tolist()
        return sorted(
            f"{self.listing.get_display_name(file.path)}: {description.decode(errors='ignore')}"
            for file, description in zip(self.usable, descriptions, strict=True)
            if description
        )

    def assign_group_ids(
        self, config: SplitConfig, *, include_groups: bool = False
    ) -> dict[ShapeFile, bytes]:
        """Return for each usable file the lowest content key among its duplicates.

        Args:
            config: Its `duplicates` and `split_version` define a duplicate.
            include_groups: Whether the files of one `ShapeFile.group` also share an id.
        """
        indices_by_link: dict[bytes | str, list[int]] = defaultdict(list)
        for index, file in enumerate(self.usable):
            indices_by_link[self.keys[file]].append(index)
            if include_groups and file.group:
                indices_by_link[file.group].append(index)
        links = [pair for indices in indices_by_link.values() for pair in pairwise(indices)]
        pairs = np.array(links, np.int64).reshape(-1, 2)
        if config.duplicates == "geometry":
            pairs = np.concatenate([pairs, self._find_duplicate_pairs(config.split_version)])
        components = dict(zip(self.usable, label_components(len(self.usable), pairs).tolist(), strict=True))
        lowest_keys: dict[int, bytes] = {}
        for file, component in components.items():
            lowest_keys[component] = min(self.keys[file], lowest_keys.get(component, self.keys[file]))
        return {file: lowest_keys[component] for file, component in components.items()}

    def find_duplicate_sets(self, config: SplitConfig) -> list[list[ShapeFile]]:
        """Return the sets of two or more files with the same geometry under `config.split_version`."""
        files_by_id = defaultdict(list)
        for file, group_id in self.assign_group_ids(config._replace(duplicates="geometry")).items():
            files_by_id[group_id].append(file)
        return [files for files in files_by_id.values() if len(files) > 1]

    def get_display_names(self, file_sets: Iterable[Sequence[ShapeFile]]) -> list[list[str]]:
        """Return the sorted display names of each of `file_sets`."""
        return sorted(
            sorted(self.listing.get_display_name(file.path) for file in files) for files in file_sets
        )

    def read_rows(self, encoder: Encoder, files: Sequence[ShapeFile]) -> NDArray[np.uint8]:
        """Return the rows of `files`, with dimensions (file, *`encoder.row_shape`)."""
        cache = self.caches[encoder]
        row_indices = [cache.row_indices[self.keys[file]] for file in files]
        return cache.read_rows(row_indices).reshape(-1, *encoder.row_shape)

    def read_signatures(self, files: Sequence[ShapeFile]) -> Floats:
        """Return the signatures of `files` (see `shapenas.data.duplicates`), one per row."""
        return np.array(self._read_summaries(files)["signature"])

    def read_dimensions(self, files: Sequence[ShapeFile]) -> Floats:
        """Return the `Shape.dimensions` of `files`, with dimensions (file, axis)."""
        return np.array(self._read_summaries(files)["dimensions"])

    def read_sizes(self, files: Sequence[ShapeFile]) -> Floats:
        """Return the square root of the surface area of each of `files`, in the units of its dimensions."""
        return np.array(self._read_summaries(files)["size"])

    def read_proportions(self, files: Sequence[ShapeFile]) -> Floats:
        """Return the result of `compute_proportions` for each of `files`, one per row."""
        return np.array(self._read_summaries(files)["proportions"])

    def make_dataset(
        self,
        representation: InputRepresentation,
        files: Sequence[ShapeFile],
        classes: Sequence[str],
        shrec: ShrecVersion | None = None,
    ) -> CachedDataset:
        """Return the `representation` of `files`, labelled by index in `classes`, with any `shrec` labels."""
        cache = self.caches[representation]
        class_indices = {label: index for index, label in enumerate(classes)}
        dataset = CachedDataset(
            cache.path,
            representation.row_shape,
            tuple(cache.row_indices[self.keys[file]] for file in files),
            tuple(class_indices[file.label] for file in files),
            len(classes),
            **representation.dataset_options,
        )
        if not shrec:
            return dataset
        return replace(dataset, shrec=make_shrec_labels(self.listing.root_directory, files, shrec))

    def _read_summaries(self, files: Sequence[ShapeFile]) -> NDArray[np.void]:
        return self.read_rows(Summary(), files).view(Summary.dtype)[:, 0]

    def _find_duplicate_pairs(self, version: SplitVersion) -> Indices:
        if version not in self._pairs_by_version:
            find_pairs = find_invariant_pairs if version == 1 else find_duplicate_pairs
            self._pairs_by_version[version] = find_pairs(self.read_signatures(self.usable))
        return self._pairs_by_version[version]


def cache_files(
    listing: Listing, encoders: Sequence[Encoder], up: UpSetting = "auto", executor: Executor | None = None
) -> CachedFiles:
    """Add the files of `listing` to the cache of each of `encoders`, and to that of `Summary`.

    Args:
        listing: The files.
        encoders: The rows to compute. Only missing rows are computed.
        up: The files' up axis. "auto" is `listing.up`.
        executor: Runs the work, for example on a cluster. By default, it runs on all local cores.
    """
    resolved_up = listing.up if up == "auto" else up
    caches = {encoder: open_cache(encoder) for encoder in (*encoders, Summary())}
    keys, errors = encode_files(listing.root_directory, listing.files, caches, resolved_up, executor)
    return CachedFiles(listing, resolved_up, keys, [*listing.errors, *errors], caches)


def format_errors(errors: Sequence[ShapeError]) -> str:
    """Return the first of `errors` as indented lines, to be appended to a message."""
    overflow = f"\n  and {len(errors) - _MAX_LISTED_ERRORS} more" if len(errors) > _MAX_LISTED_ERRORS else ""
    return "".join(f"\n  {error}" for error in errors[:_MAX_LISTED_ERRORS]) + overflow


def format_counts(counts: Mapping[str, int]) -> str:
    """Return the file `counts` by type as text, such as "12 .png, 1 .md"."""
    return ", ".join(f"{count} {file_type}" for file_type, count in counts.items())
