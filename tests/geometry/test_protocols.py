import numpy as np
import pytest
import torch
import trimesh

from shapenas import Shape, render_views
from shapenas.data.dataset import SplitConfig, prepare_dataset
from shapenas.data.representations import ViewEncoder, VoxelEncoder
from shapenas_spaces.voxel.architecture import VoxelArchitecture
from shapenas_trainables.data.loaders import ViewLoader, VoxelLoader
from shapenas_trainables.evaluation.evaluator import evaluate_network
from shapenas_trainables.training_config import TrainingConfig

CPU = torch.device("cpu")
CUBE = Shape.from_mesh(trimesh.creation.box().vertices, trimesh.creation.box().faces)


def test_su2015_is_flat_shaded_on_white_and_in_perspective():
    view = render_views(CUBE, protocol="su2015")[0]
    top, front = (round(255 * (0.3 + 0.6 * f(np.radians(30)))) for f in (np.sin, np.cos))
    assert (view[0, 0], view[40, 112], view[150, 112]) == (255, top, front)
    widths = (view < 255).sum(axis=1)
    assert (widths > 0).sum() == pytest.approx(0.9 * 224, abs=2)
    # The far edge of the top face, against its near edge.
    near, far = (5 * 3**0.5 - 0.25 + side * 0.5 * np.cos(np.radians(30)) for side in (-1, 1))
    assert widths[widths > 0][1] / widths.max() == pytest.approx(near / far, abs=0.015)


def test_su2015_in_any_pose_rolls_twenty_cameras():
    views = render_views(CUBE, 80, 16, "any", "su2015")
    assert np.array_equal(views[20:40], np.rot90(render_views(CUBE, 20, 16, "any", "su2015"), 1, (1, 2)))


def test_augmenting_white_views_pads_with_white(parts):
    shapes = (
        prepare_dataset(parts, [ViewEncoder(count=4, size=16, protocol="su2015")], SplitConfig(0.2))
        .inputs["views"]
        .train
    )
    loader, config = ViewLoader(shapes, CPU), TrainingConfig(epochs=1, shift=4, stretch=0.2)
    draws = loader.draw_batch(np.arange(20), config, np.random.default_rng(0))
    views = loader.load_batch(draws, config).inputs["views"]
    assert views.min() >= 0.29
    assert views.max() == 1


def test_shapenets_protocol_scores_each_rotation_separately(parts):
    network = VoxelArchitecture.make_small_root(10, 4, 0).build()
    dataset = prepare_dataset(
        parts,
        [VoxelEncoder(rotations=2, protocol=name) for name in ("voxnet", "shapenets")],
        SplitConfig(0.2),
    )
    loaders = [VoxelLoader(splits.train, CPU) for splits in dataset.splits.values()]
    for _ in range(40):  # settles the normalisation, so that predictions differ
        network(**loaders[0].load_evaluation_inputs(np.arange(50)))
    voted, per_rotation = (evaluate_network(network, loader, "x") for loader in loaders)
    assert (
        per_rotation["x_accuracy"]
        == voted["x_rotation_accuracy"]
        != voted["x_accuracy"]
        == per_rotation["x_vote_accuracy"]
    )
