"""Frames that rotate with a shape, and the orientation search."""

import numpy as np
import pytest
import trimesh
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from shapenas.deploy.recognition.classifier import PredictionOptions
from shapenas.deploy.recognition.orientation import search_orientation
from shapenas.geometry.frames import (
    compute_proportions,
    drop_equivalent_frames,
    find_face_frames,
    find_principal_frame,
)
from shapenas.geometry.shape import Shape
from tests.deploy.solid_models import make_solid_model, make_solids
from tests.support.solids import make_box, make_triangle_soup

rotations = st.integers(0, 2**32).map(lambda seed: Rotation.random(rng=seed).as_matrix())
NO_SEARCH = PredictionOptions(reorient=False)
Y_UP = np.array([[1.0, 0, 0], [0, 0, 1], [0, -1, 0]])


@given(rotations, st.sampled_from([*make_solids(), make_box(1, 1, 1), make_box(1, 1, 200)]))
def test_face_frame_recovers_rotation(rotation, shape):
    frame = find_face_frames(shape.transform(rotation))[0]
    assert np.linalg.det(frame) == pytest.approx(1)
    assert np.abs(frame @ rotation).max(axis=1) == pytest.approx(1, abs=1e-9)


@given(rotations)
def test_face_frame_contains_axis_of_thin_rod(rotation):
    mesh = trimesh.creation.cylinder(radius=1, height=400, sections=48)
    frame = find_face_frames(Shape.from_mesh(mesh.vertices, mesh.faces).transform(rotation))[0]
    assert np.abs(frame @ rotation[:, 2]).max() == pytest.approx(1, abs=1e-6)


@given(rotations, st.integers(0, 99))
def test_principal_frame_and_proportions_follow_rotation(rotation, seed):
    shape = make_triangle_soup(seed)
    rotated = shape.transform(3 * rotation)
    frames = [find_principal_frame(shape), find_principal_frame(rotated) @ rotation]
    assert len(drop_equivalent_frames(frames)) == 1
    assert compute_proportions(rotated) == pytest.approx(compute_proportions(shape), abs=1e-6)


def test_flat_shape_has_principal_frame_only():
    triangle = Shape.from_mesh(np.eye(3), [[0, 1, 2]])
    assert find_face_frames(triangle) == []
    assert np.linalg.det(find_principal_frame(triangle)) == pytest.approx(1)


@pytest.mark.parametrize("rotation", [Y_UP, *Rotation.random(3, rng=0).as_matrix()])
def test_recognize_matches_upright_answer_after_rotation(solid_model, rotation):
    for shape in make_solids():
        expected, actual = (
            solid_model.classifier.recognize(pose) for pose in (shape, shape.transform(rotation))
        )
        assert not actual.is_unknown
        assert actual.probabilities == pytest.approx(expected.probabilities, abs=0.02)
        assert (
            solid_model.classifier.recognize(shape.transform(rotation), NO_SEARCH).distance > actual.distance
        )


def test_any_pose_model_aligns_shape_with_equal_principal_axes():
    model, bar = make_solid_model("beam-seed0-c4", pose="any"), make_solids()[2]
    rotated = [bar.transform(rotation) for rotation in Rotation.random(6, rng=0).as_matrix()]
    assert max(model.classifier.recognize(shape, NO_SEARCH).distance for shape in rotated) > 0.01
    assert max(model.classifier.recognize(shape).distance for shape in rotated) < 0.002


def test_search_is_skipped_for_training_shape(solid_model):
    candidate = solid_model.classifier.orient_shape(make_solids()[0], NO_SEARCH)
    assert search_orientation(candidate, pytest.fail, solid_model.metadata) is candidate


@pytest.mark.parametrize(
    ("up", "distance", "uprightness", "is_chosen"),
    [
        ((0, 1, 0), 0.7, 0, True),
        ((0, 1, 0), 0.8, 0, False),
        ((0, 1, 0), 0.8, 0.5, True),
        ((1, 0, 0), 0.7, 0, False),
        ((0, 0, -1), 0.7, 0, False),
        ((1, 0, 0), 0.3, 0, True),
    ],
)
def test_search_prefers_given_axis_then_y_up(solid_model, up, distance, uprightness, is_chosen):
    shape = make_solids()[0]
    given = solid_model.classifier.orient_shape(shape, NO_SEARCH)._replace(distance=1.0)

    def evaluate(rotated):
        is_target = np.allclose(rotated.vertices[:, 2], shape.vertices @ up)
        return given._replace(distance=distance if is_target else 9.0, uprightness=is_target * uprightness)

    assert (search_orientation(given, evaluate, solid_model.metadata) is not given) == is_chosen


def test_uprightness_separates_tipped_shapes(solid_model):
    upright, tipped = (
        np.array(
            [solid_model.classifier.compute_outputs(shape.transform(matrix))[1] for shape in make_solids()]
        )
        for matrix in (np.eye(3), Y_UP)
    )
    reference = solid_model.classifier.reference_set.fit_uprightness(tipped)
    assert reference.compute_uprightness(upright).min() > 0.7
    assert reference.compute_uprightness(tipped).max() < 0.3
