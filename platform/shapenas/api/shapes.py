"""Views and voxels of a single shape."""

from typing import TYPE_CHECKING

from shapenas.api.paths import PathLike

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from shapenas.geometry.poses import Pose
    from shapenas.geometry.protocols import ViewProtocol, VoxelProtocol
    from shapenas.geometry.shape import Shape


def render_views(
    shape: "Shape | PathLike",
    count: int = 12,
    size: int = 224,
    pose: "Pose" = "upright",
    protocol: "ViewProtocol" = "adaptive",
) -> "NDArray[np.uint8]":
    """Render grey views of a shape, as an array of shape (count, size, size).

    Args:
        shape: A `Shape`, or the path of a shape file.
        count: The number of cameras, evenly spaced around +Z, starting at -Y.
        size: The side of a view, in pixels.
        pose: With "any", the shape is aligned to its principal axes and the cameras cover the sphere.
        protocol: "su2018" and "su2015" are as published. "adaptive" is su2018, except that long and thin
            shapes stay visible.
    """
    from shapenas.geometry import render
    from shapenas.readers.registry import ensure_shape

    return render.render_views(ensure_shape(shape), count, size, pose, protocol)


def voxelize(
    shape: "Shape | PathLike",
    rotations: int = 12,
    pose: "Pose" = "upright",
    protocol: "VoxelProtocol" = "adaptive",
) -> "NDArray[np.bool_]":
    """Return solid occupancy grids of a shape, as an array of shape (rotations, 30, 30, 30), indexed x, y, z.

    Args:
        shape: A `Shape`, or the path of a shape file.
        rotations: The number of evenly spaced rotations about +Z.
        pose: With "any", the shape is first aligned to its principal axes.
        protocol: "voxnet" and "shapenets" give the published grids. "adaptive" shortens long shapes first.
    """
    from shapenas.geometry import voxelizer
    from shapenas.readers.registry import ensure_shape

    return voxelizer.voxelize(ensure_shape(shape), rotations, pose, protocol)
