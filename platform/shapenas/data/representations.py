"""Network input representations: their settings, and the encoding of a shape as a cached row of bytes.

The kernels are imported on first use, since a cached dataset opens without them.
"""

from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

import numpy as np
from numpy.typing import NDArray

from shapenas.geometry.poses import Pose
from shapenas.geometry.protocols import GRID_SIZE, ViewProtocol, VoxelProtocol
from shapenas.geometry.shape import Grids, Shape
from shapenas.readers.images import PrerenderedViews

# These are part of the cache directory names. Increment one when any pixel, or any voxel, may change.
RENDERER_VERSION = 1
VOXELIZER_VERSION = 1


class Encoder(Protocol):
    """Converts a shape to a fixed-size row of bytes that can be cached.

    Attributes:
        name: Prefix of the cache directory's name.
        version: Version of the encoding.
        upright: False if shapes are aligned to their principal axes before encoding.
    """

    name: ClassVar[str]
    version: ClassVar[int]
    upright: ClassVar[bool]

    @property
    def row_shape(self) -> tuple[int, ...]:
        """Dimensions of one row, as an array of uint8."""

    @property
    def cache_name(self) -> str:
        """Identifier of the settings that affect a row."""

    def encode(self, shape: Any, /) -> NDArray[np.uint8]:
        """Return the row of `shape`."""


class InputRepresentation(Encoder, Protocol):
    """An encoder whose rows are network inputs."""

    @property
    def dataset_options(self) -> dict[str, Any]:
        """Keyword arguments of `CachedDataset` that this representation determines."""


@dataclass(frozen=True, kw_only=True)
class ViewEncoder:
    """Renders a shape as grayscale views.

    Attributes:
        count: Number of views.
        size: Width and height of a view, in pixels.
        protocol: Cameras and shading. "adaptive" is "su2018", except that long and thin shapes stay visible.
    """

    name: ClassVar[str] = "views"
    version: ClassVar[int] = RENDERER_VERSION
    upright: ClassVar[bool] = True

    count: int = field(default=12, metadata={"ge": 1, "le": 80})
    size: int = field(default=64, metadata={"ge": 8, "le": 512})
    protocol: ViewProtocol = "adaptive"

    def __str__(self) -> str:
        return f"{self.protocol}: {self.count} views of {self.size} pixels"

    @property
    def cache_name(self) -> str:
        protocol_suffix = "" if self.protocol == "su2018" else f"-{self.protocol}"
        return f"count{self.count}-size{self.size}{protocol_suffix}"

    @property
    def dataset_options(self) -> dict[str, Any]:
        return {"upright": self.upright, "white_background": self.protocol == "su2015"}

    @property
    def row_shape(self) -> tuple[int, ...]:
        return self.count, self.size, self.size

    def encode(self, shape: Shape | PrerenderedViews) -> NDArray[np.uint8]:
        """Return the views of `shape`, with dimensions (view, height, width)."""
        if isinstance(shape, PrerenderedViews):
            return shape.to_array(self.count, self.size, self.dataset_options["white_background"])
        from shapenas.geometry.render import render_views

        return render_views(shape, self.count, self.size, "upright" if self.upright else "any", self.protocol)

    def to_network_input(self, shape: Shape | PrerenderedViews) -> NDArray[np.float32]:
        """Return the views of `shape`, scaled to [0, 1]."""
        return self.encode(shape).astype(np.float32) / np.float32(255)


@dataclass(frozen=True, kw_only=True)
class VoxelEncoder:
    """Voxelizes a shape as binary occupancy grids.

    Attributes:
        rotations: Number of rotations about the up axis.
        protocol: "voxnet" averages the predictions over the rotations; "shapenets" scores each separately.
            "adaptive" is "voxnet", except that the section of a long shape stays visible.
    """

    name: ClassVar[str] = "voxels"
    version: ClassVar[int] = VOXELIZER_VERSION
    upright: ClassVar[bool] = True

    rotations: int = field(default=12, metadata={"ge": 1, "le": 80})
    protocol: VoxelProtocol = "adaptive"

    def __str__(self) -> str:
        scoring = "by vote" if self.dataset_options["average_rotations"] else "each alone"
        return f"{self.protocol}: {self.rotations} rotations, {scoring}"

    @property
    def cache_name(self) -> str:
        return f"rotations{self.rotations}" + ("-adaptive" if self.protocol == "adaptive" else "")

    @property
    def dataset_options(self) -> dict[str, Any]:
        return {"upright": self.upright, "average_rotations": self.protocol != "shapenets"}

    @property
    def row_shape(self) -> tuple[int, ...]:
        return self.rotations, GRID_SIZE**3 // 8  # One bit per voxel.

    def encode(self, shape: Shape) -> NDArray[np.uint8]:
        """Return the bit-packed grids of `shape`, one per rotation."""
        return np.packbits(self._voxelize(shape).reshape(self.rotations, -1), axis=1)

    def to_network_input(self, shape: Shape) -> NDArray[np.float32]:
        """Return the grids of `shape`, with dimensions (rotation, x, y, z)."""
        return self._voxelize(shape).astype(np.float32)

    def _voxelize(self, shape: Shape) -> Grids:
        from shapenas.geometry.voxelizer import voxelize

        return voxelize(shape, self.rotations, "upright" if self.upright else "any", self.protocol)


class AnyPoseViewEncoder(ViewEncoder):
    """A `ViewEncoder` for shapes with no known up axis."""

    upright = False


class AnyPoseVoxelEncoder(VoxelEncoder):
    """A `VoxelEncoder` for shapes with no known up axis."""

    upright = False


def with_pose(representation: ViewEncoder | VoxelEncoder, pose: Pose) -> ViewEncoder | VoxelEncoder:
    """Return an encoder with the settings of the upright `representation`, for shapes in `pose`."""
    if pose == "upright":
        return representation
    encoder_type = AnyPoseViewEncoder if isinstance(representation, ViewEncoder) else AnyPoseVoxelEncoder
    return encoder_type(**vars(representation))
