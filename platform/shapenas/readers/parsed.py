"""What a parser returns: geometry in the file's own coordinates."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from shapenas.geometry.limits import check_face_count, check_vertex_count
from shapenas.geometry.shape import Floats, Indices

Up = Literal["x", "y", "z", "-x", "-y", "-z"]

_MIN_SPLAT_OPACITY = 0.1


@dataclass(frozen=True, eq=False)
class ParsedGeometry:
    """A triangle mesh, or a point cloud if it has no faces.

    Attributes:
        vertices: Positions (n, 3).
        faces: Vertex indices (m, 3).
        millimeters_per_unit: None if the file states no units.
        up: The vertical axis, if the file states one.
        dropped: What the parser left out, such as "40 invisible splats".
        is_scan: False for CAD formats, whose every part is intended.
    """

    vertices: Floats
    faces: Indices = field(default_factory=lambda: np.empty((0, 3), np.int64))
    millimeters_per_unit: float | None = None
    up: Up | None = None
    dropped: tuple[str, ...] = ()
    is_scan: bool = True


def join_geometry(parts: Sequence[ParsedGeometry]) -> ParsedGeometry:
    """Return `parts`, which share a coordinate frame, as one geometry with the first one's metadata."""
    if len(parts) <= 1:
        return parts[0] if parts else ParsedGeometry(np.empty((0, 3)))
    check_face_count(sum(len(part.faces) for part in parts))
    offsets = np.cumsum([0, *(len(part.vertices) for part in parts)])
    check_vertex_count(offsets[-1])
    return replace(
        parts[0],
        vertices=np.concatenate([part.vertices for part in parts]),
        faces=np.concatenate([part.faces + offset for part, offset in zip(parts, offsets, strict=False)]),
        dropped=tuple(note for part in parts for note in part.dropped),
    )


def make_cloud(columns: Mapping[str, NDArray[Any]]) -> ParsedGeometry:
    """Return the cloud in the `columns` x, y and z, without the invisible ones of Gaussian splats."""
    with np.errstate(all="ignore"):
        points = np.stack([columns[axis] for axis in "xyz"], axis=1).astype(np.float64)
        if "opacity" not in columns or "scale_0" not in columns:
            return ParsedGeometry(points)
        return drop_invisible_splats(points, 1 / (1 + np.exp(-columns["opacity"])))  # Stored as a logit.


def drop_invisible_splats(points: Floats, opacities: Floats) -> ParsedGeometry:
    """Return the cloud of those `points` whose `opacities`, from 0 to 1, are not negligible."""
    visible = points[opacities >= _MIN_SPLAT_OPACITY]
    count = len(points) - len(visible)
    return ParsedGeometry(
        visible, dropped=(f"{count:,} invisible splat{'s' * (count > 1)}",) if count else ()
    )
