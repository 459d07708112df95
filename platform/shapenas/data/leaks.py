"""Held-out shapes that have a duplicate, or a member of their group, in a split that a model learns from."""

from typing import Literal, NamedTuple

from shapenas.data.cached_files import CachedFiles
from shapenas.data.discovery.listing import Listing
from shapenas.data.discovery.shape_file import ShapeFile
from shapenas.data.split_config import SplitConfig
from shapenas.data.splits import SplitFiles


class Leak(NamedTuple):
    """The `file` of the held-out `split` shares its geometry or its group (`kind`) with `training_file`."""

    file: ShapeFile
    split: str
    training_file: ShapeFile
    kind: Literal["geometry", "group"]

    @property
    def has_label_conflict(self) -> bool:
        """Whether the same geometry has two labels."""
        return self.kind == "geometry" and self.file.label != self.training_file.label

    def describe(self, listing: Listing) -> str:
        """Return one line that names both files as `listing` does."""
        name, training_name = (
            listing.get_display_name(file.path) for file in (self.file, self.training_file)
        )
        relation = "has the geometry of" if self.kind == "geometry" else "is in the group of"
        conflict = f", but is labelled {self.file.label}, not {self.training_file.label}"
        return (
            f"{name} ({self.split}) {relation} {training_name}{conflict if self.has_label_conflict else ''}"
        )


def find_leaks(cached_files: CachedFiles, members: SplitFiles, config: SplitConfig) -> list[Leak]:
    """Return the leaks among the splits `members` of `cached_files`: label conflicts first, then by path."""
    copy_ids = cached_files.assign_group_ids(config._replace(duplicates="geometry"))
    leaks = []
    for split, training_files in (
        ("test", members["validation"] + members["train"]),
        ("validation", members["train"]),
    ):
        by_label_and_geometry = {(file.label, copy_ids[file]): file for file in training_files}
        by_geometry = {copy_ids[file]: file for file in training_files}
        by_group = {file.group: file for file in training_files if file.group}
        for file in members[split]:
            copy_id = copy_ids[file]
            if duplicate := by_label_and_geometry.get((file.label, copy_id)) or by_geometry.get(copy_id):
                leaks.append(Leak(file, split, duplicate, "geometry"))
            elif group_member := by_group.get(file.group):
                leaks.append(Leak(file, split, group_member, "group"))
    return sorted(leaks, key=lambda leak: (not leak.has_label_conflict, leak.file.path))
