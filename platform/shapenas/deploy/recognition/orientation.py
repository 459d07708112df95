"""Finds the orientation in which a shape is nearest to a training shape."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shapenas.deploy.recognition.reference_set import Features
from shapenas.geometry.frames import (
    drop_equivalent_frames,
    find_face_frames,
    find_principal_frame,
    have_common_axis,
)
from shapenas.geometry.shape import Floats, Shape, make_z_rotation
from shapenas.model_metadata import ModelMetadata
from shapenas.readers.images import PrerenderedViews

# Factors of a candidate's cost. Most files are upright, and most others have Y up.
_GIVEN_COST = 0.75
_UNCONVENTIONAL_COST = 1.75
_CONVENTIONAL_COSINE = np.cos(np.radians(5))
_UPRIGHTNESS_WEIGHT = 1.5
# With pose "any", the encoder aligns a shape to its principal axes, which are arbitrary where two variances
# are equal. This invisible stretch along a frame's axes makes the encoder choose those axes.
_TIE_BREAKING_SCALE = np.diag([1, 1.002, 1.004])


class Candidate(NamedTuple):
    """The network's outputs for a shape in one orientation, and their distance to the training set."""

    shape: Shape | PrerenderedViews
    probabilities: NDArray[np.float32]
    features: Features
    distance: float
    uprightness: float

    @property
    def cost(self) -> float:
        """What the search minimizes: the distance, discounted if the shape seems upright."""
        return self.distance * math.exp(-_UPRIGHTNESS_WEIGHT * max(self.uprightness, -10))


def search_orientation(
    given: Candidate, evaluate: Callable[[Shape], Candidate], metadata: ModelMetadata, thread_count: int = 1
) -> Candidate:
    """Return the rotation of `given` that is nearest to a training shape, or `given` itself.

    Args:
        given: The shape as its file has it. If it is a typical training shape, nothing else is tried.
        evaluate: Runs the network on a rotated shape.
        metadata: The model's metadata, with its `thresholds`.
        thread_count: The number of rotations to evaluate at once. It does not affect the result.
    """
    assert metadata.thresholds is not None and isinstance(given.shape, Shape)
    if given.distance <= metadata.thresholds.skip_search:
        return given
    shape, face_frames = given.shape, find_face_frames(given.shape)
    is_aligned = metadata.pose == "upright" and any(
        have_common_axis(frame, np.eye(3)) for frame in face_frames[:1]
    )
    best, best_cost, min_distance = given, given.cost * _GIVEN_COST, given.distance
    with ThreadPoolExecutor(thread_count) as pool:
        for matrices in _iterate_frame_rotations(shape, face_frames, is_aligned, metadata):
            candidates = pool.map(lambda matrix: evaluate(shape.transform(matrix)), matrices)
            for matrix, candidate in zip(matrices, candidates, strict=True):
                _, up_y, up_z = matrix[2]
                is_unconventional = is_aligned and max(abs(up_y), up_z) < _CONVENTIONAL_COSINE
                if (cost := candidate.cost * (_UNCONVENTIONAL_COST if is_unconventional else 1)) < best_cost:
                    best, best_cost = candidate, cost
                min_distance = min(min_distance, candidate.distance)
            if min_distance <= metadata.thresholds.stop_search:
                break
    return best


def list_axis_rotations(frame: Floats) -> list[Floats]:
    """Return the six rotations that bring a direction of `frame` to +Z. The first one is `frame`."""
    return [
        np.diag([1, sign, sign]) @ np.roll(frame, shift, axis=0) for shift in range(3) for sign in (1, -1)
    ]


def _iterate_frame_rotations(
    shape: Shape, face_frames: list[Floats], is_aligned: bool, metadata: ModelMetadata
) -> Iterator[list[Floats]]:
    """Yield the matrices to try for each frame of `shape`, the most promising frame first."""
    if metadata.pose == "any":
        yield from ([_TIE_BREAKING_SCALE @ frame] for frame in face_frames)
        return
    # A file is usually aligned to its axes. The axes of a randomly rotated one are the last resort.
    file_frame = np.eye(3)
    frames = [*face_frames, find_principal_frame(shape)]
    # The cameras and grids form a ring about Z. A quarter turn that maps it onto itself changes nothing.
    quarter_turn_count = 4 // math.gcd(metadata.representation.row_shape[0], 4)
    for frame in drop_equivalent_frames([file_frame, *frames] if is_aligned else [*frames, file_frame]):
        matrices = [
            make_z_rotation(turn * np.pi / 2) @ rotation
            for rotation in list_axis_rotations(frame)
            for turn in range(quarter_turn_count)
        ]
        yield matrices[1:] if frame is file_frame else matrices  # The first one is the identity.
