"""The settings that determine a dataset's files, labels and splits."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, Self

UpSetting = Literal["auto", "x", "y", "z", "-x", "-y", "-z"]
ShrecVersion = Literal["normal", "perturbed"]
DuplicateCriterion = Literal["geometry", "bytes"]
LeakPolicy = Literal["drop", "keep"]
SplitVersion = Literal[1, 2]


class SplitConfig(NamedTuple):
    """Settings that determine the splits. The field order is part of stored file names.

    Attributes:
        validation_fraction: Fraction of each class's training shapes held out if no validation split is
            given.
        subset: Numbers of training and test files to keep per class, or None for all.
        shrec: Version of a SHREC dataset, whose retrieval protocol is then scored.
        up: Up axis of the files. "auto" is a recognized public dataset's own axis, and otherwise "z".
        test_fraction: Fraction of each class held out if no splits are given.
        split_seed: Seed of the hold-out selection.
        duplicates: Which shapes count as copies: those of equal geometry, or only identical files.
        leaks: Whether training copies of held-out shapes are dropped or kept.
        split_version: Version of the rules for discovery and duplicates. Studies that began under version 1
            keep it, and with it their splits.
        encoding: Text encoding of a label table that is neither UTF-8 nor UTF-16 with a BOM.
    """

    validation_fraction: float = 0.1
    subset: tuple[int, int] | None = None
    shrec: ShrecVersion | None = None
    up: UpSetting = "auto"
    test_fraction: float = 0.2
    split_seed: int = 0
    duplicates: DuplicateCriterion = "geometry"
    leaks: LeakPolicy = "drop"
    split_version: SplitVersion = 2
    encoding: str | None = None

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Self:
        """Return the configuration in the flat mapping `settings`. Absent fields take their defaults."""
        config = cls(**{name: settings[name] for name in cls._fields if name in settings})
        return config._replace(subset=(config.subset[0], config.subset[1])) if config.subset else config

    @property
    def identity(self) -> tuple[Any, ...]:
        """The values that identify this configuration in stored file names."""
        *original_fields, leaks, split_version, _ = self
        if (leaks, split_version) == ("keep", 1):  # Stored before these two fields existed.
            return tuple(original_fields)
        return *original_fields, leaks, split_version
