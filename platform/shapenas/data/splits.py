"""Division of a dataset's files into training, validation and test splits."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from shapenas.data.cached_files import CachedFiles
from shapenas.data.discovery.shape_file import ShapeFile
from shapenas.data.split_config import SplitConfig
from shapenas.errors import DataError
from shapenas_trainables.data.cached_dataset import Splits

SplitFiles = dict[str, list[ShapeFile]]  # By split name.

_MIN_TRAINING_SHAPES = 2  # The supernet search trains weights and α on separate halves.


class SplitResult(NamedTuple):
    """The `members` of each split, and the training copies of held-out shapes that were `dropped`."""

    members: SplitFiles
    dropped: list[ShapeFile]


def make_splits(cached_files: CachedFiles, config: SplitConfig, *, require_test: bool = True) -> SplitResult:
    """Split the usable `cached_files`. Splits that are not given are held out from the training files.

    Args:
        cached_files: The files.
        config: The fractions, seed, duplicate criterion and leak policy.
        require_test: Whether to hold out a test split if no splits are given.

    Raises:
        DataError: If there are too few distinct shapes for training and validation.
    """
    members = {
        name: [file for file in cached_files.usable if (file.split or "train") == name]
        for name in Splits._fields
    }
    dropped: list[ShapeFile] = []
    group_ids = cached_files.assign_group_ids(config, include_groups=True)
    copy_ids = cached_files.assign_group_ids(config)

    def hold_out(name: str, fraction: float, salt: str) -> None:
        holdout = select_holdout_groups(((f.label, group_ids[f]) for f in members["train"]), fraction, salt)
        members[name] = [file for file in members["train"] if group_ids[file] in holdout]
        members["train"] = [file for file in members["train"] if group_ids[file] not in holdout]

    def drop_copies(name: str, held_out_files: Sequence[ShapeFile]) -> None:
        if config.leaks == "drop":
            copies = _select_copies(members[name], held_out_files, copy_ids, keep_classes=name == "train")
            dropped.extend(file for file in members[name] if file in copies)
            members[name] = [file for file in members[name] if file not in copies]

    has_given_splits = any(file.split for file in cached_files.usable)
    if require_test and not has_given_splits:
        hold_out("test", config.test_fraction, f"test {config.split_seed}")
    drop_copies("validation", members["test"])
    drop_copies("train", members["test"] + members["validation"])
    if not members["validation"]:
        hold_out(
            "validation",
            config.validation_fraction,
            f"validation {config.split_seed}" if config.split_seed else "",
        )
    if not members["validation"] or len(members["train"]) < _MIN_TRAINING_SHAPES:
        minimum = "three" if require_test and not has_given_splits else "two in training"
        cause = f", after {len(dropped)} training copies of held-out shapes were dropped" if dropped else ""
        raise DataError(
            f"{cached_files.listing.name} has too few different shapes or groups{cause}: "
            f"give each class at least {minimum}, where duplicates and the files of one group count once"
        )
    return SplitResult(members, dropped)


def select_holdout_groups(
    members: Iterable[tuple[str, bytes]], fraction: float, salt: str = ""
) -> set[bytes]:
    """Return the group ids to hold out: `fraction` of each class's, from the (label, group id) `members`.

    Group ids are hashes, so each class's lowest ids are a random sample that depends on no name or file
    order; `salt` selects another sample. Every class keeps at least one training group.
    """
    groups_by_label, labels_by_group = defaultdict(set), defaultdict(set)
    for label, group_id in members:
        groups_by_label[label].add(group_id)
        labels_by_group[group_id].add(label)
    remaining_counts = {label: len(group_ids) for label, group_ids in groups_by_label.items()}
    holdout = set()
    for label in sorted(groups_by_label):
        holdout_count = max(1, round(fraction * len(groups_by_label[label])))
        ordered_ids = sorted(
            groups_by_label[label],
            key=lambda group_id: hashlib.sha256(salt.encode() + group_id).digest() if salt else group_id,
        )
        for group_id in ordered_ids[:holdout_count]:
            group_labels = labels_by_group[group_id]
            if group_id not in holdout and all(remaining_counts[name] > 1 for name in group_labels):
                holdout.add(group_id)
                remaining_counts |= {name: remaining_counts[name] - 1 for name in group_labels}
    return holdout


def _select_copies(
    files: Sequence[ShapeFile],
    held_out_files: Sequence[ShapeFile],
    copy_ids: Mapping[ShapeFile, bytes],
    *,
    keep_classes: bool,
) -> set[ShapeFile]:
    """Return the `files` that share a held-out file's group, or its label and copy id.

    With `keep_classes`, a class that would lose all of its files keeps one.
    """
    held_out = {(file.label, copy_ids[file]) for file in held_out_files}
    held_out_groups = {file.group for file in held_out_files if file.group}
    copies = {
        file for file in files if (file.label, copy_ids[file]) in held_out or file.group in held_out_groups
    }
    if keep_classes:
        remaining_labels = {file.label for file in files if file not in copies}
        copies -= set({file.label: file for file in files if file.label not in remaining_labels}.values())
    return copies
