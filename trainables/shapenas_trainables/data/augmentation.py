"""Random augmentation, split into drawing parameters on the host and applying them on the device.

Applying them uses fixed shapes and no host data, so that a CUDA graph can capture it.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from shapenas_trainables.training_config import TrainingConfig

HostArrays = dict[str, NDArray[Any]]

# The other samples keep their proportions, which are all that separates some classes.
_STRETCHED_FRACTION = 2 / 3
# For each face of a cube: the number of quarter turns, and their plane, that bring it to the top.
_FACE_ROTATIONS = ((0, (1, 2)), (1, (1, 2)), (2, (1, 2)), (3, (1, 2)), (1, (0, 2)), (3, (0, 2)))


class Augmentation(ABC):
    """Rotation, mirroring, stretching and translation of samples with shape `sample_shape`."""

    _spatial_axis_count: int
    _mirror_axes: tuple[int, ...]

    def __init__(self, sample_shape: tuple[int, ...], upright: bool) -> None:
        self._sample_shape, self._upright = sample_shape, upright
        self._spatial_shape = sample_shape[-self._spatial_axis_count :]

    def draw_parameters(
        self, batch_size: int, config: TrainingConfig, rng: np.random.Generator
    ) -> HostArrays:
        """Draw from `rng`, for `batch_size` samples, the parameters of the transforms in `config`."""
        parameters: HostArrays = {}
        if not self._upright:
            parameters["pose"] = self._draw_poses(batch_size, rng)
        if config.mirror:
            parameters["mirror"] = rng.random(batch_size) < 0.5
        if config.stretch:
            parameters["stretch"] = self._draw_source_coordinates(batch_size, config.stretch, rng)
        if config.shift:
            parameters["shift"] = self._draw_crop_offsets(batch_size, config.shift, rng)
        return parameters

    def apply_parameters(
        self, samples: Tensor, parameters: Mapping[str, Tensor], config: TrainingConfig
    ) -> Tensor:
        """Transform `samples` with `parameters`, which `draw_parameters` drew for `config`."""
        if not self._upright:
            samples = self._apply_poses(samples, parameters["pose"])
        if config.mirror:
            is_mirrored = parameters["mirror"].view(-1, 1, 1, 1)
            samples = torch.where(is_mirrored, samples.flip(self._mirror_axes), samples)
        if config.stretch:
            samples = self._resample(samples, parameters["stretch"])
        if config.shift:
            samples = self._crop_padded(samples, parameters["shift"], config.shift)
        return samples

    @abstractmethod
    def _draw_poses(self, batch_size: int, rng: np.random.Generator) -> NDArray[np.int64]: ...

    @abstractmethod
    def _apply_poses(self, samples: Tensor, poses: Tensor) -> Tensor: ...

    @abstractmethod
    def _resample(self, samples: Tensor, source_coordinates: Tensor) -> Tensor: ...

    def _draw_source_coordinates(
        self, batch_size: int, max_log_scale: float, rng: np.random.Generator
    ) -> NDArray[Any]:
        """Return (axis, sample, index): the input coordinate that each output index reads."""
        log_scales = rng.uniform(-max_log_scale, max_log_scale, (self._spatial_axis_count, batch_size, 1))
        log_scales *= rng.random((batch_size, 1)) < _STRETCHED_FRACTION
        indices = np.arange(self._sample_shape[-1])
        return np.asarray((indices - indices.mean()) * np.exp(log_scales) + indices.mean(), np.float32)

    def _draw_crop_offsets(
        self, batch_size: int, max_shift: int, rng: np.random.Generator
    ) -> NDArray[np.int64]:
        """Return the flat offset of each image's or grid's crop within the padded batch."""
        crop_count = batch_size * int(np.prod(self._sample_shape[: -self._spatial_axis_count]))
        shifts = rng.integers(0, 2 * max_shift + 1, (self._spatial_axis_count, crop_count))
        padded_shape = crop_count, *(size + 2 * max_shift for size in self._spatial_shape)
        return np.asarray(np.ravel_multi_index((np.arange(crop_count), *shifts), padded_shape))

    def _crop_padded(self, samples: Tensor, offsets: Tensor, max_shift: int) -> Tensor:
        shape = self._spatial_shape
        padded = functional.pad(samples.reshape(-1, *shape), (max_shift, max_shift) * len(shape))
        # A crop lies within one contiguous span, and whole spans copy fastest.
        length = 1 + int(np.ravel_multi_index([size - 1 for size in shape], padded.shape[1:]))
        spans = padded.view(-1).unfold(0, length, 1).index_select(0, offsets)
        return spans.as_strided((len(spans), *shape), (length, *padded.stride()[1:])).view(samples.shape)


class ViewAugmentation(Augmentation):
    """For samples of shape (view, height, width)."""

    _spatial_axis_count = 2
    _mirror_axes = (1, 3)  # Mirroring a shape also reverses the order of the cameras.

    def _draw_poses(self, batch_size: int, rng: np.random.Generator) -> NDArray[np.int64]:
        """Cameras surround a shape that is not upright, so a rotation permutes and rolls its views."""
        view_count = self._sample_shape[0]
        order = np.argsort(rng.random((batch_size, view_count))) + view_count * np.arange(batch_size)[:, None]
        return order + order.size * rng.integers(0, 4, order.shape)

    def _apply_poses(self, samples: Tensor, poses: Tensor) -> Tensor:
        images = samples.flatten(0, 1)
        rolled = torch.cat([images.rot90(quarter_turns, (1, 2)) for quarter_turns in range(4)])
        return rolled.index_select(0, poses.flatten()).view(samples.shape)

    def _resample(self, samples: Tensor, source_coordinates: Tensor) -> Tensor:
        """Linear interpolation along an axis is a matrix product, which all views of a shape share."""
        indices = torch.arange(samples.shape[-1], dtype=torch.float32, device=samples.device)
        distances = (source_coordinates[:, :, None, :, None] - indices).abs_()
        vertical, horizontal = (1 - distances).relu_().unbind()
        return vertical @ samples.float() @ horizontal.mT


class VoxelAugmentation(Augmentation):
    """For samples of shape (x, y, z) on `device`."""

    _spatial_axis_count = 3
    _mirror_axes = (1,)

    def __init__(self, sample_shape: tuple[int, ...], upright: bool, device: torch.device) -> None:
        super().__init__(sample_shape, upright)
        if not upright:
            indices = torch.arange(int(np.prod(sample_shape))).view(sample_shape)
            rotated = [indices.rot90(*face).rot90(turns) for face in _FACE_ROTATIONS for turns in range(4)]
            # (rotation, voxel): the source of each voxel under each of a cube's 24 rotations.
            self._rotation_table = torch.stack(rotated).flatten(1).to(device)

    def _draw_poses(self, batch_size: int, rng: np.random.Generator) -> NDArray[np.int64]:
        faces, quarter_turns = rng.integers(0, (len(_FACE_ROTATIONS), 4), (batch_size, 2)).T
        return np.asarray(4 * faces + quarter_turns)

    def _apply_poses(self, samples: Tensor, poses: Tensor) -> Tensor:
        return samples.flatten(1).gather(1, self._rotation_table.index_select(0, poses)).view(samples.shape)

    def _draw_source_coordinates(
        self, batch_size: int, max_log_scale: float, rng: np.random.Generator
    ) -> NDArray[Any]:
        """Return (axis, plane of the batch). Nearest-neighbor sampling keeps voxels binary.

        Coordinates beyond the grid read its outer planes, which are empty.
        """
        size = self._sample_shape[-1]
        coordinates = super()._draw_source_coordinates(batch_size, max_log_scale, rng)
        planes = np.rint(coordinates).clip(0, size - 1).astype(np.int64)
        return np.reshape(planes + size * np.arange(batch_size)[:, None], (3, -1))

    def _resample(self, samples: Tensor, source_coordinates: Tensor) -> Tensor:
        size = samples.shape[-1]
        for plane_indices in source_coordinates:
            # Whole planes copy fastest, so each axis is moved to the front in turn.
            planes = samples.reshape(-1, size, size).index_select(0, plane_indices)
            samples = planes.view(samples.shape).permute(0, 2, 3, 1)
        return samples
