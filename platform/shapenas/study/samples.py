"""The record of its dataset that a study stores, so that reports and exports do not need the data."""

import hashlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shapenas.data.auxiliary import PROPORTION_COUNT, Thumbnail
from shapenas.data.dataset import Dataset
from shapenas.data.split_config import SplitConfig
from shapenas.data.training_fingerprints import encode_training_fingerprints
from shapenas.geometry.shape import Floats
from shapenas_trainables.storage.files import atomic_write_path


class Samples(NamedTuple):
    """What a study stores of its splits. Fields with a default are empty in older studies.

    Attributes:
        names: Display name of each test shape.
        thumbnails: Thumbnail of each test shape.
        seen: Fingerprints of the training and validation shapes.
        leaked: Whether each test shape is among `Dataset.leaked_test_indices`.
        train_sizes: `CachedFiles.read_sizes` of the training shapes, in their order.
        validation_sizes: The same for the validation shapes.
        train_proportions: `CachedFiles.read_proportions` of the training shapes, in their order.
        validation_proportions: The same for the validation shapes.
    """

    names: NDArray[np.str_]
    thumbnails: NDArray[np.uint8]
    seen: NDArray[np.str_]
    leaked: NDArray[np.bool_] = np.zeros(0, bool)
    train_sizes: Floats = np.zeros(0)
    validation_sizes: Floats = np.zeros(0)
    train_proportions: Floats = np.zeros((0, PROPORTION_COUNT))
    validation_proportions: Floats = np.zeros((0, PROPORTION_COUNT))


def save_samples(study_directory: Path, split_config: SplitConfig, dataset: Dataset) -> None:
    """Write the `Samples` of `dataset` under `split_config` to `study_directory`, if they changed."""
    cached_files, members = dataset.cached_files, dataset.members
    samples = Samples(
        names=np.array([cached_files.listing.get_display_name(file.path) for file in members["test"]]),
        thumbnails=cached_files.read_rows(Thumbnail(), members["test"])[:, 0],
        seen=np.array(encode_training_fingerprints(cached_files, members["train"] + members["validation"])),
        leaked=np.isin(np.arange(len(members["test"])), dataset.leaked_test_indices),
        train_sizes=cached_files.read_sizes(members["train"]),
        validation_sizes=cached_files.read_sizes(members["validation"]),
        train_proportions=cached_files.read_proportions(members["train"]),
        validation_proportions=cached_files.read_proportions(members["validation"]),
    )
    stored = load_samples(study_directory, split_config)
    if stored and all(
        np.asarray(old).tobytes() == np.asarray(new).tobytes()
        for old, new in zip(stored, samples, strict=True)
    ):
        return
    path = _get_samples_path(study_directory, split_config)
    with atomic_write_path(path) as temporary_path, temporary_path.open("wb") as file:
        np.savez_compressed(file, **samples._asdict())


def load_samples(study_directory: Path, split_config: SplitConfig) -> Samples | None:
    """Return the `Samples` of `split_config` in `study_directory`; None if it last ran before format 5."""
    if not (path := _get_samples_path(study_directory, split_config)).exists():
        return None
    with np.load(path) as arrays:
        return Samples(**arrays)


def _get_samples_path(study_directory: Path, split_config: SplitConfig) -> Path:
    digest = hashlib.sha256(repr(split_config.identity).encode()).hexdigest()
    return study_directory / "samples" / f"{digest[:8]}.npz"
