"""A depth-buffered scanline rasterizer for flat-shaded triangles.

Drawing one triangle at a time spends most of its time on mispredicted branches. So a batch of triangles
goes through three loops with almost none: set up each triangle, find its span in each row, fill each span.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shapenas.geometry.jit import Vector, inlined, kernel, unsigned
from shapenas.geometry.shape import Floats, Indices

FRAME_FILL_FRACTION = 0.9  # of the frame, taken by the longer side of each view
_AMBIENT = 0.2  # keeps a face that is nearly edge-on apart from the background
_EDGE_TOLERANCE = 1e-7  # a sample on an edge belongs to both faces, so rounding opens no crack
_BATCH_SIZE = 64  # triangles, few enough to stay in the L1 cache
_LANE_COUNT = 8  # spans are padded to whole vectors, so that no sample is left to a scalar loop

# One record holds a batch, with a column for each field: with one base and one type, LLVM can see that they
# do not overlap. Offsets are in samples from the top left of a triangle's bounding box. An edge bounds
# rows on one side, and its bound on the other is infinite.
_TRIANGLES = np.dtype(
    [("corners", np.float64, (3, 3, _BATCH_SIZE))]
    + [(name, np.float64, _BATCH_SIZE) for name in ("origin", "last_column", "rows", "first_row", "shade")]
    + [(name, np.float64, _BATCH_SIZE) for name in ("depth", "depth_dx", "depth_dy")]
    + [(name, np.float64, (3, _BATCH_SIZE)) for name in ("edge_low", "edge_high", "edge_slope")]
)
_SPAN = np.dtype(
    [
        ("start", np.int64),
        ("depth", np.float64),
        ("step", np.float64),
        ("width", np.int32),
        ("shade", np.int32),
    ]
)

Shades = NDArray[np.uint8]
Camera = tuple[Vector, Vector, Vector]


@kernel
def draw_views(
    vertices: Floats,
    faces: Indices,
    cameras: Floats,
    samples: int,
    face_shades: Floats,
    background: int,
    views: Shades,
) -> None:
    """Rasterize the mesh of `vertices` and `faces` into `views` (count, size, size).

    Args:
        vertices: Positions (n, 3).
        faces: Vertex indices (m, 3).
        cameras: One rotation (3, 3) per view, whose rows point right, down and away.
        samples: Each pixel averages samples × samples points.
        face_shades: Gray level of each face. If empty, faces are lit from the camera.
        background: Gray level of samples that no face covers.
        views: The output array.
    """
    side = views.shape[1] * samples
    depths = np.empty(side * side + _LANE_COUNT, np.float32)
    shades = np.empty(side * side + _LANE_COUNT, np.uint8)
    triangles = np.empty(1, _TRIANGLES)
    row_triangles = np.zeros(_BATCH_SIZE * side + 1, np.int32)
    spans = np.empty(_BATCH_SIZE * side, _SPAN)
    for view in range(len(views)):
        depths[:], shades[:] = np.inf, background
        camera = _get_row(cameras[view], 0), _get_row(cameras[view], 1), _get_row(cameras[view], 2)
        fit = _fit_to_frame(vertices, camera, side)
        for first in range(0, len(faces), _BATCH_SIZE):
            count = min(_BATCH_SIZE, len(faces) - first)
            _gather_corners(vertices, faces, first, count, triangles[0])
            _set_up_triangles(triangles[0], count, camera, fit, side)
            if len(face_shades):
                for i in range(count):
                    triangles[0].shade[i] = face_shades[first + i]
            _fill_spans(spans, _find_spans(triangles[0], count, side, row_triangles, spans), depths, shades)
        _average_samples(shades, samples, views[view])


@kernel
def _fit_to_frame(vertices: Floats, camera: Camera, side: int) -> Vector:
    """Return the center of the projected bounding box, and the zoom at which it fills the frame."""
    left = top = np.inf
    right = bottom = -np.inf
    for i in range(len(vertices)):
        x, y = _dot(camera[0], _get_row(vertices, i)), _dot(camera[1], _get_row(vertices, i))
        left, right, top, bottom = min(left, x), max(right, x), min(top, y), max(bottom, y)
    return (
        (left + right) / 2,
        (top + bottom) / 2,
        FRAME_FILL_FRACTION * side / max(right - left, bottom - top),
    )


@kernel
def _gather_corners(vertices: Floats, faces: Indices, first: int, count: int, out: Any) -> None:
    for i in range(count):
        for corner in range(3):
            vertex = unsigned(faces[unsigned(first + i), corner])
            for axis in range(3):
                out.corners[corner, axis, i] = vertices[vertex, axis]


@kernel
def _set_up_triangles(out: Any, count: int, camera: Camera, fit: Vector, side: int) -> None:
    for i in range(count):
        ax, ay, az = _project_corner(out, 0, i, camera, fit, side)
        bx, by, bz = _project_corner(out, 1, i, camera, fit, side)
        cx, cy, cz = _project_corner(out, 2, i, camera, fit, side)
        left, right = np.ceil(min(ax, bx, cx) - _EDGE_TOLERANCE), np.floor(max(ax, bx, cx) + _EDGE_TOLERANCE)
        top, bottom = np.ceil(min(ay, by, cy) - _EDGE_TOLERANCE), np.floor(max(ay, by, cy) + _EDGE_TOLERANCE)
        ux, uy, uz, vx, vy, vz = bx - ax, by - ay, bz - az, cx - ax, cy - ay, cz - az
        nx, ny, nz = uy * vz - uz * vy, uz * vx - ux * vz, ux * vy - uy * vx
        visible = (left <= right) & (abs(nz) >= 1e-9)  # not between two columns, nor edge-on
        out.origin[i], out.last_column[i] = top * side + left, right - left
        out.rows[i] = bottom - top + 1 if visible else 0.0
        # The light is at the camera; the absolute value shades both sides of the face.
        light = _AMBIENT + (1 - _AMBIENT) * abs(nz) / np.sqrt(nx * nx + ny * ny + nz * nz)
        out.shade[i] = 255 * light + 0.5
        scale = 1 / nz
        b_weight = ((left - ax) * vy - (top - ay) * vx) * scale
        c_weight = ((top - ay) * ux - (left - ax) * uy) * scale
        _set_edge(out, 0, i, b_weight, vy * scale, -vx * scale)
        _set_edge(out, 1, i, c_weight, -uy * scale, ux * scale)
        _set_edge(out, 2, i, 1 - b_weight - c_weight, (uy - vy) * scale, (vx - ux) * scale)
        out.depth[i] = az + b_weight * uz + c_weight * vz
        out.depth_dx[i], out.depth_dy[i] = -nx * scale, -ny * scale


@inlined
def _project_corner(triangles: Any, corner: int, i: int, camera: Camera, fit: Vector, side: int) -> Vector:
    """Return a corner in frame coordinates, with sample centers at integers."""
    point = triangles.corners[corner, 0, i], triangles.corners[corner, 1, i], triangles.corners[corner, 2, i]
    center_x, center_y, zoom = fit
    return (
        (_dot(camera[0], point) - center_x) * zoom + (side - 1) / 2,
        (_dot(camera[1], point) - center_y) * zoom + (side - 1) / 2,
        _dot(camera[2], point) * zoom,
    )


@inlined
def _set_edge(out: Any, edge: int, i: int, weight: float, dx: float, dy: float) -> None:
    """Store the line where a barycentric weight, weight + dx × column + dy × row, becomes negative."""
    columns_per_weight = -1 / (dx if dx else 1e-30)  # a level edge keeps or drops whole rows
    column = (weight + _EDGE_TOLERANCE) * columns_per_weight
    out.edge_low[edge, i] = column if dx >= 0 else -np.inf
    out.edge_high[edge, i] = column if dx < 0 else np.inf
    out.edge_slope[edge, i] = dy * columns_per_weight


@kernel
def _find_spans(
    triangles: Any, count: int, side: int, row_triangles: NDArray[np.int32], spans: NDArray[Any]
) -> int:
    """Write the rows that hold a sample to `spans`, and return their count.

    One loop visits the rows of all triangles. `row_triangles` holds the triangle that starts at each row,
    and is zero before and after.
    """
    rows = 0
    for i in range(count):
        row_triangles[unsigned(rows)], triangles.first_row[i] = i, rows
        rows += int(triangles.rows[i])
    row_triangles[rows] = 0
    span_count = triangle_index = 0
    for row in range(rows):
        triangle_index, row_triangles[row] = max(triangle_index, row_triangles[row]), 0
        t = unsigned(triangle_index)
        y = row - triangles.first_row[t]
        low, high = 0.0, triangles.last_column[t]
        for edge in range(3):
            shift = y * triangles.edge_slope[edge, t]
            low = max(low, triangles.edge_low[edge, t] + shift)
            high = min(high, triangles.edge_high[edge, t] + shift)
        low, high = np.ceil(low), np.floor(high)
        span = spans[unsigned(span_count)]
        span.start, span.width = triangles.origin[t] + y * side + low, high - low + 1
        span.depth = triangles.depth[t] + y * triangles.depth_dy[t] + low * triangles.depth_dx[t]
        span.step, span.shade = triangles.depth_dx[t], triangles.shade[t]
        span_count += low <= high
    return span_count


@kernel
def _fill_spans(spans: NDArray[Any], count: int, depths: NDArray[np.float32], shades: Shades) -> None:
    for index in range(count):
        span = spans[index]
        start, width, first_depth, step, shade = span.start, span.width, span.depth, span.step, span.shade
        for offset in range((width + _LANE_COUNT - 1) & -_LANE_COUNT):
            sample_index, lane = unsigned(start + offset), np.int32(offset)
            depth = np.float32(first_depth + lane * step) if lane < width else np.float32(np.inf)
            old_depth, old_shade = depths[sample_index], shades[sample_index]
            # Without the added zero this compiles to a masked store, which is slow on AMD.
            depths[sample_index] = min(depth, old_depth) + np.float32(0)
            shades[sample_index] = np.uint8(shade) if depth < old_depth else old_shade


@kernel
def _average_samples(shades: Shades, samples: int, view: Shades) -> None:
    size, area = len(view), samples * samples
    side = size * samples
    columns, totals = np.empty(side, np.int32), np.empty(size, np.int32)
    for row in range(size):
        columns[:], totals[:] = 0, area // 2
        for y in range(row * samples, (row + 1) * samples):
            for x in range(side):
                columns[x] += shades[unsigned(y * side + x)]
        for offset in range(samples):
            for x in range(size):
                totals[x] += columns[unsigned(x * samples + offset)]
        for x in range(size):
            view[row, x] = np.int32(totals[x] / area)  # CPUs divide vectors of floats only


@inlined
def _get_row(matrix: Floats, index: int) -> Vector:
    return matrix[index, 0], matrix[index, 1], matrix[index, 2]


@inlined
def _dot(a: Vector, b: Vector) -> float:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]
