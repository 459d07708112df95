"""The findings of `shapenas check`."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shapenas.data.auxiliary import Thumbnail
from shapenas.data.cached_files import CachedFiles, cache_files, format_counts
from shapenas.data.dataset import CONFLICTS_TITLE, find_conflicts, make_checked_splits
from shapenas.data.discovery.listing import list_files
from shapenas.data.discovery.shape_file import ShapeFile
from shapenas.data.leaks import find_leaks
from shapenas.data.previews import save_contact_sheet
from shapenas.data.split_config import SplitConfig
from shapenas.errors import DataError

logger = logging.getLogger(__name__)

_MIN_CLASS_SIZE = 10
_THUMBNAILS_PER_CLASS = 10
_MAX_SHEET_CLASSES = 200
_MAX_LISTED_ITEMS = 20


@dataclass(frozen=True)
class DatasetReport:
    """What `run` would find in a dataset. `str` formats it for a terminal.

    Attributes:
        source: "shapes", or prerendered "views" or "voxels".
        up: The up axis with which the files were read.
        classes: The number of shapes in each split of each class.
        unreadable: The `file` and `cause` of each file that would be skipped.
        unused_files: Counts by suffix of the files that are not samples.
        noise: A line for each file from which noise was dropped.
        tiny_classes: Classes with fewer than ten usable shapes.
        duplicates: Sets of files with the same geometry.
        conflicts: The sets of duplicates that have several labels.
        dropped_leaks: Training copies of held-out shapes that would be dropped.
        leaks: A line for each held-out shape whose duplicate or group would remain in training.
        refusal: Why `run` would stop, or None.
        picture: Path of the contact sheet, if one was written.
        label_audit: The `shapenas.deploy.label_audit.LabelAudit`, if a model was given.
    """

    source: str
    up: str
    classes: dict[str, dict[str, int]]
    unreadable: list[dict[str, str]]
    unused_files: dict[str, int]
    noise: list[str]
    tiny_classes: list[str]
    duplicates: list[list[str]]
    conflicts: list[list[str]]
    dropped_leaks: list[str]
    leaks: list[str]
    refusal: str | None
    picture: str | None
    label_audit: Any = None

    def __str__(self) -> str:
        splits = list(dict.fromkeys(split for counts in self.classes.values() for split in counts))
        totals = {split: sum(counts[split] for counts in self.classes.values()) for split in splits}
        width = max(map(len, ["class", *self.classes]))
        lines = [f"{'class':{width}}" + "".join(f"{split:>12}" for split in splits)]
        for name, counts in [*self.classes.items(), ("all", totals)]:
            lines.append(f"{name:{width}}" + "".join(f"{counts[split]:12}" for split in splits))
        lines.append(f"\nFiles not used: {format_counts(self.unused_files) or 'none'}")
        for title, items in {
            "Unreadable files": [f"{entry['file']}: {entry['cause']}" for entry in self.unreadable],
            "Files with noise": self.noise,
            f"Classes with fewer than {_MIN_CLASS_SIZE} shapes": self.tiny_classes,
            "Sets of duplicates": [" = ".join(names) for names in self.duplicates],
            CONFLICTS_TITLE: [" = ".join(names) for names in self.conflicts],
            "Training copies of held-out shapes, which are dropped": self.dropped_leaks,
            "Leaks that remain between the splits": self.leaks,
        }.items():
            lines.append(f"\n{title}: {len(items) or 'none'}")
            lines += [f"  {item}" for item in items[:_MAX_LISTED_ITEMS]]
            if len(items) > _MAX_LISTED_ITEMS:
                lines.append(f"  and {len(items) - _MAX_LISTED_ITEMS} more, which --json lists")
        if self.label_audit:
            lines.append(f"\n{self.label_audit}")
        if self.picture:
            lines.append(f"\nContact sheet: {self.picture}")
        if self.refusal:
            lines.append(f"`run` would stop: {self.refusal}")
        return "\n".join(lines)


def inspect_dataset(data_path: Path, split_config: SplitConfig, image_path: Path | None) -> DatasetReport:
    """Inspect the dataset at `data_path` under `split_config`, and draw it to any `image_path`."""
    listing = list_files(data_path, split_config)
    cached_files = cache_files(listing, [Thumbnail()], split_config.up)
    try:
        members, dropped_files = make_checked_splits(cached_files, split_config)
        leaks, refusal = find_leaks(cached_files, members, split_config), None
    except DataError as error:
        members, dropped_files = {"usable": cached_files.usable}, []
        leaks, refusal = [], str(error).splitlines()[0]
    counts_by_split = {split: Counter(file.label for file in files) for split, files in members.items()}
    files_by_label: dict[str, list[ShapeFile]] = {
        label: [] for label in sorted({file.label for file in listing.files})
    }
    for file in cached_files.usable:
        files_by_label[file.label].append(file)
    picture = None
    if image_path and cached_files.usable:
        try:
            _draw_contact_sheet(cached_files, files_by_label, image_path)
            picture = str(image_path)
        except OSError as error:
            logger.warning("Cannot write %s (%s); give another path with --to", image_path, error.strerror)
    return DatasetReport(
        source=listing.source,
        up=cached_files.up,
        classes={
            label: {split: counts[label] for split, counts in counts_by_split.items()}
            for label in files_by_label
        },
        unreadable=[
            {"file": listing.get_display_name(error.path), "cause": error.cause}
            for error in cached_files.skipped
        ],
        unused_files=dict(listing.unused_counts),
        noise=cached_files.describe_dropped_noise(),
        tiny_classes=[label for label, files in files_by_label.items() if len(files) < _MIN_CLASS_SIZE],
        duplicates=cached_files.get_display_names(cached_files.find_duplicate_sets(split_config)),
        conflicts=find_conflicts(cached_files, split_config),
        dropped_leaks=sorted(listing.get_display_name(file.path) for file in dropped_files),
        leaks=[leak.describe(listing) for leak in leaks],
        refusal=refusal,
        picture=picture,
    )


def _draw_contact_sheet(
    cached_files: CachedFiles, files_by_label: Mapping[str, Sequence[ShapeFile]], image_path: Path
) -> None:
    rows = []
    for label, files in list(files_by_label.items())[:_MAX_SHEET_CLASSES]:
        shown_files = files[:: max(1, len(files) // _THUMBNAILS_PER_CLASS)][:_THUMBNAILS_PER_CLASS]
        thumbnails = cached_files.read_rows(Thumbnail(), shown_files)[:, 0]
        cells = list(zip(thumbnails, (file.name for file in shown_files), strict=True))
        count = f"{len(shown_files)} of {len(files)}" if len(shown_files) < len(files) else len(files)
        rows.append((f"{label} ({count})", cells))
    save_contact_sheet(rows, image_path)
