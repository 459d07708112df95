"""Coordinate frames that rotate with a shape. A frame is a rotation matrix whose rows are its axes."""

from collections.abc import Iterable
from itertools import combinations

import numpy as np

from shapenas.geometry.elongation import compute_covariances, shorten_long_shape
from shapenas.geometry.shape import Floats, Shape

PROPORTION_COUNT = 6

_NORMAL_SAMPLE_COUNT = 256
_MAX_DIRECTION_COUNT = 6
_MAX_FACE_FRAME_COUNT = 2
_PARALLEL_COSINE = np.cos(np.radians(2))
_PERPENDICULAR_COSINE = np.sin(np.radians(2))
_EQUIVALENT_COSINE = np.cos(np.radians(5))
_SUPPRESSION_COSINE = np.cos(np.radians(15))  # A cross product of closer directions is inaccurate.


def sample_surface(shape: Shape, sample_count: int) -> tuple[Floats, Floats]:
    """Return `sample_count` points of the surface of `shape`, uniform by area, and their unit normals.

    The samples are deterministic, and rotate with the shape.
    """
    corners = shape.vertices[shape.faces]
    products = np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])
    double_areas = np.linalg.norm(products, axis=1)
    cumulative_areas = np.cumsum(double_areas)
    # One random position in each stratum. Equal steps could resonate with a regular tessellation.
    rng = np.random.default_rng(0)
    positions = (rng.permutation(sample_count) + rng.random(sample_count)) / sample_count
    face_indices = np.searchsorted(cumulative_areas, positions * cumulative_areas[-1])
    barycentric = rng.dirichlet(np.ones(3), sample_count)
    normals = products[face_indices] / double_areas[face_indices, None]
    return np.einsum("nc,nca->na", barycentric, corners[face_indices]), normals


def compute_surface_tensors(shape: Shape) -> Floats:
    """Return the covariances (2, 3, 3) of the surface points and of the normals of `shape`, with trace 1."""
    lower = np.stack(compute_covariances(shape.vertices, shape.faces))
    return np.asarray((lower + np.tril(lower, -1).mT) / np.linalg.trace(lower)[:, None, None])


def compute_proportions(shape: Shape) -> Floats:
    """Return six numbers that no rotation or scaling of `shape` changes, or NaNs if it was read as voxels.

    They are the principal standard deviations of its surface points and of its normals. A long shape is
    shortened first, as it is for the networks, so that the length to which a profile is cut has no effect.
    """
    if shape.grids is not None:
        return np.full(PROPORTION_COUNT, np.nan)
    variances = np.linalg.eigvalsh(compute_surface_tensors(shorten_long_shape(shape)))
    return np.asarray(np.sqrt(variances.clip(min=0)).ravel())


def find_face_frames(shape: Shape) -> list[Floats]:
    """Return up to two frames to whose axes most faces of `shape` are parallel or perpendicular, best first.

    They are exact for machined parts, including those whose principal axes are undefined, as a square bar's.
    """
    normals = sample_surface(shape, _NORMAL_SAMPLE_COUNT)[1]
    frames = [_make_frame(*pair) for pair in combinations(_find_dominant_directions(normals), 2)]

    def count_aligned_normals(frame: Floats) -> int:
        cosines = np.abs(normals @ frame.T)
        return int((cosines > _PARALLEL_COSINE).sum() + (cosines < _PERPENDICULAR_COSINE).sum())

    frames.sort(key=count_aligned_normals, reverse=True)
    return drop_equivalent_frames(frames)[:_MAX_FACE_FRAME_COUNT]


def find_principal_frame(shape: Shape) -> Floats:
    """Return the principal axes of the surface of `shape`, which suit curved and scanned shapes."""
    axes = np.linalg.eigh(compute_surface_tensors(shape)[0])[1].T
    return _make_frame(axes[2], axes[1])


def have_common_axis(first: Floats, second: Floats) -> bool:
    """Return whether an axis of the frame `first` is within 5 degrees of an axis of `second`."""
    return bool(np.abs(first @ second.T).max() > _EQUIVALENT_COSINE)


def drop_equivalent_frames(frames: Iterable[Floats]) -> list[Floats]:
    """Return `frames` without those that equal an earlier one up to the order and signs of the axes."""
    kept: list[Floats] = []
    for frame in frames:
        if not any(np.abs(frame @ other.T).max(axis=1).min() > _EQUIVALENT_COSINE for other in kept):
            kept.append(frame)
    return kept


def _find_dominant_directions(normals: Floats) -> list[Floats]:
    """Return the most frequent directions among `normals`, ignoring their signs."""
    cosines = normals @ normals.T
    is_parallel = np.abs(cosines) > _PARALLEL_COSINE
    votes = is_parallel.sum(axis=1)
    directions: list[Floats] = []
    while len(directions) < _MAX_DIRECTION_COUNT and votes.max() > 0:
        index = votes.argmax()
        members = normals[is_parallel[index]]
        # The medoid: unlike a mean, it is exactly the normal of a plane that has slightly tilted neighbors.
        directions.append(members[np.abs(members @ members.T).sum(axis=1).argmax()])
        votes[np.abs(cosines[index]) > _SUPPRESSION_COSINE] = 0
    return directions


def _make_frame(first: Floats, second: Floats) -> Floats:
    third = np.cross(first, second)
    third /= np.linalg.norm(third)
    return np.stack([first, np.cross(third, first), third])
