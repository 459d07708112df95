"""Batches on the device, from the bytes of a cached data set.

A training batch is made in two stages. `draw_batch` makes every random choice on the host, and
`assemble_batch` reads, decodes and augments the samples on the device.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import ClassVar, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shapenas_trainables.data.augmentation import (
    Augmentation,
    HostArrays,
    ViewAugmentation,
    VoxelAugmentation,
)
from shapenas_trainables.data.cached_dataset import CachedDataset
from shapenas_trainables.data.device_cache import load_resident_rows
from shapenas_trainables.device import copy_to_device
from shapenas_trainables.training_config import TrainingConfig

Indices = NDArray[np.int64]


class Batch(NamedTuple):
    """Training samples on the device.

    Attributes:
        inputs: The network's keyword arguments.
        labels: Class index of each sample.
        sample_indices: Index of each sample in its loader.
        rotation_indices: (sample, view or grid): azimuth index, which is meaningful for upright data.
    """

    inputs: dict[str, Tensor]
    labels: Tensor
    sample_indices: Tensor
    rotation_indices: Tensor

    def split_evenly(self, part_count: int) -> list["Batch"]:
        """Return `part_count` consecutive parts whose sizes differ by at most one."""
        inputs = {name: tensor.tensor_split(part_count) for name, tensor in self.inputs.items()}
        tensors = self.labels, self.sample_indices, self.rotation_indices
        targets = zip(*(tensor.tensor_split(part_count) for tensor in tensors), strict=True)
        return [
            Batch({name: parts[index] for name, parts in inputs.items()}, *part)
            for index, part in enumerate(targets)
        ]


class BatchLoader(ABC):
    """Loads the samples of `dataset` onto `device`.

    A shape has `samples_per_shape` consecutive samples: one ring of views, or one grid per rotation.
    Samples stay in GPU memory if they fit, and are otherwise read from the cache file for each batch.
    """

    input_name: ClassVar[str]
    _full_scale: ClassVar[int]  # The stored value that represents 1.0.
    _augmentation: Augmentation

    def __init__(self, dataset: CachedDataset, device: torch.device, samples_per_shape: int) -> None:
        self.dataset, self.device, self.samples_per_shape = dataset, device, samples_per_shape
        self.labels = np.array(dataset.labels)
        self.rotation_count = dataset.row_shape[0]
        self.sample_count = len(dataset) * samples_per_shape
        # A half of a data set reads the device copy of the whole, at these shape indices.
        self._resident_dataset, self._resident_indices = dataset, np.arange(len(dataset))

    @abstractmethod
    def _decode(self, stored: Tensor) -> Tensor:
        """Convert (sample, byte) to samples with values from 0 to `_full_scale`."""

    def upload_data(self) -> None:
        """Decide now, rather than at first use, whether the samples stay on the device, and copy them."""
        _ = self._resident_rows

    def split_in_half(self, seed: int) -> list[Self]:
        """Return loaders for `dataset.split_in_half(seed)`, which share this loader's device copy."""
        index_of_row = dict(zip(self.dataset.rows, self._resident_indices.tolist(), strict=True))
        make_loader: Callable[..., Self] = type(self)
        halves = [make_loader(half, self.device) for half in self.dataset.split_in_half(seed)]
        for half in halves:
            half._resident_dataset = self._resident_dataset
            half._resident_indices = np.array([index_of_row[row] for row in half.dataset.rows])
        return halves

    def iterate_draws(self, config: TrainingConfig, rng: np.random.Generator) -> Iterator[HostArrays]:
        """Yield `draw_batch` results for endless shuffled passes, with the class balance of `config`."""
        labels = self.labels.repeat(self.samples_per_shape)
        weights = np.bincount(labels)[labels] ** -float(config.class_balance)
        pending_indices = np.empty(0, np.int64)
        while True:
            while len(pending_indices) < config.batch_size:
                # Systematic sampling draws each sample its expected number of times, to within one.
                order = rng.permutation(len(labels))
                bounds = np.cumsum(weights[order]) * (len(labels) / weights.sum())
                drawn = order[np.searchsorted(bounds[:-1], np.arange(len(labels)) + rng.random())]
                pending_indices = np.concatenate([pending_indices, rng.permutation(drawn)])
            yield self.draw_batch(pending_indices[: config.batch_size], config, rng)
            pending_indices = pending_indices[config.batch_size :]

    def iterate_batches(self, config: TrainingConfig, rng: np.random.Generator) -> Iterator[Batch]:
        """Yield the batches of `iterate_draws(config, rng)`."""
        return (self.load_batch(draws, config) for draws in self.iterate_draws(config, rng))

    def draw_batch(
        self, sample_indices: Indices, config: TrainingConfig, rng: np.random.Generator
    ) -> HostArrays:
        """Return the arrays that define a batch of `sample_indices`, augmented by `config` with `rng`."""
        draws = self._augmentation.draw_parameters(len(sample_indices), config, rng)
        shape_indices, offsets = np.divmod(sample_indices, self.samples_per_shape)
        rotation_indices = np.arange(self.rotation_count).reshape(self.samples_per_shape, -1)[offsets]
        if (is_mirrored := draws.get("mirror")) is not None:
            rotation_indices[is_mirrored] = -rotation_indices[is_mirrored, ::-1] % self.rotation_count
        return draws | {
            "source": self._locate_samples(sample_indices),
            "labels": self.labels[shape_indices],
            "sample_indices": sample_indices,
            "rotation_indices": rotation_indices,
        }

    def assemble_batch(self, draws: Mapping[str, Tensor], config: TrainingConfig) -> Batch:
        """Build the batch that `draws`, a `draw_batch` result for `config` on the device, defines."""
        samples = self._read_samples(draws["source"])
        if self.dataset.white_background:  # Augmentation pads with zeros, so it needs a black background.
            inverted = self._augmentation.apply_parameters(self._full_scale - samples, draws, config)
            samples = self._full_scale - inverted
        else:
            samples = self._augmentation.apply_parameters(samples, draws, config)
        return Batch(
            self._to_inputs(samples), draws["labels"], draws["sample_indices"], draws["rotation_indices"]
        )

    def load_batch(self, draws: HostArrays, config: TrainingConfig) -> Batch:
        """Copy `draws`, a `draw_batch` result for `config`, to the device and assemble its batch."""
        tensors = {name: copy_to_device(array, self.device) for name, array in draws.items()}
        return self.assemble_batch(tensors, config)

    def load_evaluation_inputs(self, shape_indices: Indices) -> dict[str, Tensor]:
        """Return the network's keyword arguments for all samples of `shape_indices`, without augmentation."""
        sample_indices = self.samples_per_shape * shape_indices[:, None] + np.arange(self.samples_per_shape)
        source = copy_to_device(self._locate_samples(sample_indices.ravel()), self.device)
        return self._to_inputs(self._read_samples(source))

    @cached_property
    def _resident_rows(self) -> Tensor | None:
        return load_resident_rows(self._resident_dataset, self.device)

    def _locate_samples(self, sample_indices: Indices) -> NDArray[np.int64] | NDArray[np.uint8]:
        """Return the samples' indices in the device copy or, without one, their bytes."""
        if self._resident_rows is None:
            return self.dataset.read_samples(sample_indices, self.samples_per_shape)
        shape_indices, offsets = np.divmod(sample_indices, self.samples_per_shape)
        return np.asarray(self._resident_indices[shape_indices] * self.samples_per_shape + offsets)

    def _read_samples(self, source: Tensor) -> Tensor:
        if (rows := self._resident_rows) is not None:
            source = rows.view(len(rows) * self.samples_per_shape, -1).index_select(0, source)
        return self._decode(source)

    def _to_inputs(self, samples: Tensor) -> dict[str, Tensor]:
        return {self.input_name: samples.float().div_(self._full_scale)}


class ViewLoader(BatchLoader):
    """Loads rows of shape (view, height, width), one byte per pixel."""

    input_name = "views"
    _full_scale = 255

    def __init__(self, dataset: CachedDataset, device: torch.device) -> None:
        super().__init__(dataset, device, samples_per_shape=1)
        self._augmentation = ViewAugmentation(dataset.row_shape, dataset.upright)

    def _decode(self, stored: Tensor) -> Tensor:
        return stored.view(-1, *self.dataset.row_shape)


class VoxelLoader(BatchLoader):
    """Loads rows of shape (rotation, byte), one bit per voxel."""

    input_name = "voxels"
    _full_scale = 1

    def __init__(self, dataset: CachedDataset, device: torch.device) -> None:
        rotation_count, byte_count = dataset.row_shape
        super().__init__(dataset, device, samples_per_shape=rotation_count)
        self._grid_shape = (round((8 * byte_count) ** (1 / 3)),) * 3
        self._augmentation = VoxelAugmentation(self._grid_shape, dataset.upright, device)
        # Maps a byte to its eight voxels, held in one 64-bit word.
        unpacked_bytes = np.unpackbits(np.arange(256, dtype=np.uint8)).view(np.int64)
        self._unpack_table = torch.from_numpy(unpacked_bytes).to(device)

    def _decode(self, stored: Tensor) -> Tensor:
        words = self._unpack_table.index_select(0, stored.flatten().int())
        return words.view(torch.uint8).view(-1, *self._grid_shape)


LOADERS: dict[str, Callable[[CachedDataset, torch.device], BatchLoader]] = {
    ViewLoader.input_name: ViewLoader,
    VoxelLoader.input_name: VoxelLoader,
}
