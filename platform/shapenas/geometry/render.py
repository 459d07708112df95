"""Shaded views from a ring of cameras, after Su et al. (2015, 2018), with no graphics stack.

Increase `data.representations.RENDERER_VERSION` when a pixel may change, here or in `rasterizer`.
"""

from typing import get_args

import numpy as np
from numpy.typing import NDArray

from shapenas.geometry.elongation import shorten_long_shape
from shapenas.geometry.poses import Pose, align_pose, make_sphere_directions
from shapenas.geometry.protocols import ViewProtocol
from shapenas.geometry.rasterizer import FRAME_FILL_FRACTION, draw_views
from shapenas.geometry.shape import Floats, Shape, make_z_rotation

_ELEVATION = np.radians(30)
_EDGE_SHADE = 128  # A surface that fills a pixel is brighter, unless it is nearly edge-on.
_AMBIENT, _DIFFUSE, _DISTANCE = 0.3, 0.6, 5 * 3**0.5  # of su2015; the distance is in longest sides


def render_views(
    shape: Shape,
    count: int = 12,
    size: int = 224,
    pose: Pose = "upright",
    protocol: ViewProtocol = "adaptive",
) -> NDArray[np.uint8]:
    """Render grayscale views (count, size, size) of `shape`.

    Args:
        shape: The shape to render.
        count: Number of cameras, evenly spaced around +Z and starting from -Y.
        size: Width and height in pixels.
        pose: With "any", the shape is aligned to its principal axes and the cameras cover the sphere.
        protocol: "su2018" is orthographic on black; "su2015" is perspective on white. "adaptive" is
            su2018, except that long shapes are shortened and hairline shapes are drawn as their edges.
    """
    if count < 1 or size < 1:
        raise ValueError(f"count and size must be at least 1; got count={count}, size={size}")
    if protocol not in get_args(ViewProtocol):
        raise ValueError(f"protocol must be one of {', '.join(get_args(ViewProtocol))}; got {protocol!r}")
    if (pose, protocol, count) == ("any", "su2015", 80):  # four rolls of each of 20 cameras
        unrolled = render_views(shape, 20, size, pose, protocol)
        return np.concatenate([np.rot90(unrolled, quarter_turns, (1, 2)) for quarter_turns in range(4)])
    shape = align_pose(shape, pose)
    if protocol == "adaptive":
        shape = shorten_long_shape(shape)
    if pose == "upright":
        camera_angles = [(2 * np.pi * view / count, _ELEVATION) for view in range(count)]
    else:
        camera_angles = [(np.arctan2(x, -y), np.arcsin(z)) for x, y, z in make_sphere_directions(count)]
    cameras = np.stack([_make_camera(*angles) for angles in camera_angles])
    # Small views need more samples per pixel, or thin legs and wires fall between them.
    samples_per_axis = max(2, -(-192 // size))
    views = np.empty((count, size, size), np.uint8)
    if protocol == "su2015":
        _draw_in_perspective(shape, cameras, samples_per_axis, views)
    else:
        draw_views(shape.vertices, shape.faces, cameras, samples_per_axis, np.empty(0), 0, views)
    if protocol == "adaptive":
        _draw_edges_if_faint(shape, cameras, views)
    return views


def render_thumbnail(shape: Shape, size: int) -> NDArray[np.uint8]:
    """Render one view (1, size, size) of `shape` from 30° azimuth, which shows three sides of a box."""
    views = np.empty((1, size, size), np.uint8)
    cameras = _make_camera(np.pi / 6, _ELEVATION)[None]
    draw_views(shape.vertices, shape.faces, cameras, 2, np.empty(0), 0, views)
    _draw_edges_if_faint(shape, cameras, views)
    return views


def _draw_edges_if_faint(shape: Shape, cameras: Floats, views: NDArray[np.uint8]) -> None:
    """Draw the edges of `shape` one pixel wide, if it is too thin to fill a pixel in any of `views`."""
    if views.max() >= _EDGE_SHADE:
        return
    size = views.shape[1]
    starts, ends = shape.faces.ravel(), np.roll(shape.faces, 1, axis=1).ravel()
    for camera, view in zip(cameras, views, strict=True):
        points = shape.vertices @ camera[:2].T
        low, high = points.min(axis=0), points.max(axis=0)
        points = (points - (low + high) / 2) * (FRAME_FILL_FRACTION * size / (high - low).max()) + size / 2
        # Edges between the same two pixels are drawn once.
        columns, rows = points.astype(np.int64).T
        pixels = rows * size + columns
        first, last = np.divmod(np.unique(pixels[starts] * size**2 + pixels[ends]), size**2)
        first, last = np.stack(np.divmod(first, size)), np.stack(np.divmod(last, size))
        for fraction in np.linspace(0, 1, np.abs(last - first).max() + 1):
            view[*np.rint(first + fraction * (last - first)).astype(np.int64)] = _EDGE_SHADE


def _draw_in_perspective(
    shape: Shape, cameras: Floats, samples_per_axis: int, views: NDArray[np.uint8]
) -> None:
    """Draw projected vertices. Projection preserves planarity and depth order, but not normals."""
    first, second, third = shape.vertices[shape.faces].swapaxes(0, 1)
    normals = np.cross(second - first, third - first)
    normals /= np.linalg.norm(normals, axis=1, keepdims=True).clip(min=1e-30)
    for camera, view in zip(cameras, views, strict=True):
        projected = shape.vertices @ camera.T
        projected /= 1 + projected[:, 2:] / _DISTANCE
        shades = 255 * (_AMBIENT + _DIFFUSE * np.abs(normals @ camera[2])) + 0.5
        draw_views(projected, shape.faces, np.eye(3)[None], samples_per_axis, shades, 255, view[None])


def _make_camera(azimuth: float, elevation: float) -> Floats:
    """Return the rotation whose rows point right, down and away from the camera."""
    cos, sin = np.cos(elevation), np.sin(elevation)
    camera_axes: Floats = np.array([[1, 0, 0], [0, -sin, -cos], [0, cos, -sin]])
    return camera_axes @ make_z_rotation(-azimuth)
