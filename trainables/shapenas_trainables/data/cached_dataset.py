"""Labelled rows of a cache file."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray


class ShrecLabels(NamedTuple):
    """The identifier, class and subclass of each test shape, as the SHREC evaluators need them."""

    version: str  # "normal" or "perturbed"
    ids: tuple[str, ...]
    classes: tuple[str, ...]
    subclasses: tuple[str, ...]


@dataclass(frozen=True, repr=False)
class CachedDataset:
    """References to encoded shapes. It holds no sample data, so it is cheap to send to a worker.

    Attributes:
        path: The cache file, an array of uint8 rows.
        row_shape: Shape of one row: (views, height, width) or (rotations, packed bytes).
        rows: Row index of each shape.
        labels: Class index of each shape.
        class_count: Number of classes, including those absent from this split.
        upright: Whether all shapes share an up axis. If not, training rotates them randomly.
        white_background: Whether the views have a white background.
        average_rotations: Whether accuracy averages a shape's rotations. If not, each counts separately.
        shrec: Labels of a test set that is evaluated by the SHREC protocol.
        leaked_indices: Indices of the test shapes that have a copy in the training or validation split.
    """

    path: Path
    row_shape: tuple[int, ...]
    rows: tuple[int, ...]
    labels: tuple[int, ...]
    class_count: int
    upright: bool = True
    white_background: bool = False
    average_rotations: bool = True
    shrec: ShrecLabels | None = None
    leaked_indices: tuple[int, ...] = ()

    def __len__(self) -> int:
        return len(self.rows)

    def read_samples(
        self, sample_indices: NDArray[np.int64], samples_per_shape: int = 1
    ) -> NDArray[np.uint8]:
        """Return the bytes of `sample_indices` as (sample, byte); a row holds `samples_per_shape` samples.

        The file is not memory-mapped, because all of it would then count in every trial's memory.

        Raises:
            OSError: If the cache file is truncated.
        """
        sample_size = math.prod(self.row_shape) // samples_per_shape
        samples = np.empty((len(sample_indices), sample_size), np.uint8)
        with self.path.open("rb") as file:
            for sample_index, sample in zip(sample_indices.tolist(), samples, strict=True):
                shape_index, offset = divmod(sample_index, samples_per_shape)
                file.seek((self.rows[shape_index] * samples_per_shape + offset) * sample_size)
                if file.readinto(sample.data) < sample_size:
                    raise OSError(f"{self.path} is truncated; run the same command again to refill it")
        return samples

    def select_subset(self, indices: Iterable[int]) -> Self:
        """Return the shapes at `indices`, without SHREC labels or leak information."""
        rows, labels = zip(*((self.rows[index], self.labels[index]) for index in indices), strict=True)
        return replace(self, rows=rows, labels=labels, shrec=None, leaked_indices=())

    def split_in_half(self, seed: int) -> tuple[Self, Self]:
        """Return two disjoint halves, stratified by class and shuffled with `seed`."""
        order = np.lexsort((np.random.default_rng(seed).random(len(self)), np.array(self.labels)))
        return self.select_subset(order[0::2]), self.select_subset(order[1::2])


class Splits(NamedTuple):
    """The three splits of one input representation."""

    train: CachedDataset
    validation: CachedDataset
    test: CachedDataset
