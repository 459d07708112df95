"""Decides `pose = "auto"`: whether the shapes of a class share an up axis."""

import logging
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from shapenas.data.cached_files import cache_files
from shapenas.data.discovery.listing import list_files
from shapenas.data.discovery.shape_file import ShapeFile
from shapenas.data.split_config import SplitConfig
from shapenas.geometry.poses import Pose
from shapenas.geometry.shape import Floats, Shape

logger = logging.getLogger(__name__)

_MAX_SHAPE_COUNT = 200
_MAX_SHAPES_PER_CLASS = 16
_MIN_SHAPES_PER_CLASS = 4
# Both statistics are about 1 for randomly rotated shapes, and 0 for identical ones with an axis along Z.
_MAX_INCONSISTENCY = 0.6
_MAX_TILT = 0.5
# With a random one of its axes along Z, a shape has no tilt, but an inconsistency of about 2.5.
_MAX_INCONSISTENCY_WITHOUT_TILT = 1.5


@dataclass(frozen=True)
class _SurfaceTensors:
    """Encodes the two float64 tensors of `compute_surface_tensors`."""

    name: ClassVar[str] = "tensors"
    version: ClassVar[int] = 1
    upright: ClassVar[bool] = True
    row_shape: ClassVar[tuple[int, ...]] = (2 * 3 * 3 * 8,)
    cache_name: ClassVar[str] = "surface"

    def encode(self, shape: Shape) -> NDArray[np.uint8]:
        from shapenas.geometry.frames import compute_surface_tensors  # A cached sample needs no numba.

        return compute_surface_tensors(shape).ravel().view(np.uint8)


def detect_pose(data_path: Path, split_config: SplitConfig) -> Pose:
    """Return "upright" if the shapes of each class in `data_path` share an up axis, and otherwise "any".

    It reads a sample of the files that `split_config` selects, without those of a given test split.
    """
    listing = list_files(data_path, split_config)
    if listing.source != "shapes":
        return "upright"
    encoder = _SurfaceTensors()
    cached_files = cache_files(
        listing._replace(files=_sample_files(listing.files)), [encoder], split_config.up
    )
    if not (files := cached_files.usable):
        return "upright"  # Preparing the dataset reports the unreadable files.
    tensors = cached_files.read_rows(encoder, files).view(np.float64).reshape(-1, 2, 3, 3)
    if share_up_axis(tensors, np.array([file.label for file in files])):
        return "upright"
    logger.info("The shapes of a class have no common up axis, so the pose is 'any'; --pose overrides this")
    return "any"


def share_up_axis(tensors: Floats, labels: NDArray[np.str_]) -> bool:
    """Return whether the shapes of each class agree on their Z axis, however they are rotated about it.

    Two statistics compare the shapes with randomly rotated ones. The inconsistency is how much the tensors'
    ZZ components vary within a class. The tilt is how far Z is from a principal axis. Nearly isotropic
    shapes have little weight in both.

    Args:
        tensors: The results of `compute_surface_tensors`, (shape, 2, 3, 3).
        labels: The class of each shape.
    """
    # Under a uniformly random rotation, the variance of a diagonal component is 2/15 of the squared norm of
    # the tensor's traceless part, and that of any other component is 1/10 of it.
    anisotropies = np.square(tensors - np.eye(3) / 3).sum(axis=(1, 2, 3)) + 1e-9
    tilt = np.square(tensors[:, :, 2, :2]).sum() / (2 / 10 * anisotropies.sum())
    observed, expected = 0.0, 0.0
    for label in np.unique(labels):
        components = tensors[labels == label][:, :, 2, 2]
        observed += np.square(components - components.mean(axis=0)).sum()
        expected += 2 / 15 * anisotropies[labels == label].mean() * (len(components) - 1)
    max_inconsistency = _MAX_INCONSISTENCY_WITHOUT_TILT if tilt <= _MAX_TILT else _MAX_INCONSISTENCY
    return observed <= max_inconsistency * expected


def _sample_files(files: list[ShapeFile]) -> list[ShapeFile]:
    """Return evenly spaced files of each class, or of evenly spaced classes if there are many."""
    files_by_label = defaultdict(list)
    for file in sorted(files, key=lambda file: (file.label, file.path)):
        if file.split != "test":
            files_by_label[file.label].append(file)
    groups = _select_evenly(list(files_by_label.values()), _MAX_SHAPE_COUNT // _MIN_SHAPES_PER_CLASS)
    count = min(_MAX_SHAPES_PER_CLASS, _MAX_SHAPE_COUNT // max(1, len(groups)))
    return [file for group in groups for file in _select_evenly(group, count)]


def _select_evenly[Item](items: list[Item], max_count: int) -> list[Item]:
    count = min(len(items), max_count)
    return [items[index * len(items) // count] for index in range(count)]
