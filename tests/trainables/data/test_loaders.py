import weakref
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from shapenas import Shape
from shapenas.data.representations import ViewEncoder, VoxelEncoder
from shapenas_trainables.data.cached_dataset import CachedDataset
from shapenas_trainables.data.loaders import LOADERS, ViewLoader, VoxelLoader
from shapenas_trainables.training_config import TrainingConfig
from tests.support.solids import make_triangle_soup
from tests.support.trainers import CONFIG, CPU


def load_batch(loader, sample_indices, config):
    return loader.load_batch(loader.draw_batch(sample_indices, config, np.random.default_rng(0)), config)


@pytest.mark.parametrize(("balance", "fraction"), [(0, 0.1), (0.5, 0.25), (1, 0.5)])
def test_class_balance_sets_rare_class_fraction(dataset, balance, fraction):
    shapes = replace(dataset.inputs["views"].train, labels=(0,) * 45 + (1,) * 5)
    config = TrainingConfig(epochs=1, batch_size=50, class_balance=balance)
    batches = ViewLoader(shapes, CPU).iterate_batches(config, np.random.default_rng(0))
    labels = torch.cat([batch.labels for batch in islice(batches, 40)])
    assert labels.float().mean().item() == pytest.approx(fraction, abs=0.03)


def test_shift_translates_whole_grid(dataset):
    loader = VoxelLoader(dataset.inputs["voxels"].train, CPU)
    batch = load_batch(loader, np.full(60, 5), TrainingConfig(epochs=1, shift=2))
    original = loader.load_evaluation_inputs(np.array([2]))["voxels"][1]
    moves = {
        tuple((grid.nonzero() - original.nonzero()).unique(dim=0).flatten().tolist())
        for grid in batch.inputs["voxels"]
    }
    assert len(moves) > 20 and all(len(move) == 3 and max(map(abs, move)) <= 2 for move in moves)
    assert set(batch.labels.tolist()) == {loader.labels[2]}
    assert set(batch.sample_indices.tolist()) == {5}


@pytest.mark.parametrize(
    "representation",
    [ViewEncoder(count=6, size=16), VoxelEncoder(rotations=6)],
    ids=lambda representation: representation.name,
)
def test_rotation_indices_match_sample_with_mirroring(tmp_path, representation):
    def make_loader(*shapes):
        path = tmp_path / f"rows{len(shapes)}"
        np.stack([representation.encode(shape) for shape in shapes]).tofile(path)
        rows = tuple(range(len(shapes)))
        return LOADERS[representation.name](
            CachedDataset(path, representation.row_shape, rows, rows, len(rows)), CPU
        )

    shape = make_triangle_soup(0)
    both = make_loader(shape, Shape.from_mesh(shape.vertices * (-1, 1, 1), shape.faces))
    rings, loader = (
        both.load_evaluation_inputs(np.arange(2))[representation.name].reshape(2, 6, -1),
        make_loader(shape),
    )
    config = TrainingConfig(epochs=1, shift=0, mirror=True)
    batch = load_batch(loader, np.arange(24) % loader.samples_per_shape, config)
    errors = (
        (rings[:, batch.rotation_indices].flatten(2) - batch.inputs[representation.name].flatten(1))
        .abs()
        .amax(dim=2)
    )
    assert errors.amin(dim=0).max() < 1.5 / 255 and set(errors.argmin(dim=0).tolist()) == {0, 1}


@pytest.mark.parametrize(("representation", "axes"), [("views", 2), ("voxels", 3)])
def test_stretch_scales_axes_about_center_for_some_samples(tmp_path, representation, axes):
    block = np.pad(np.ones((20,) * axes, np.uint8), 5)
    row = 255 * block[None] if representation == "views" else np.packbits(block)[None]
    row.tofile(tmp_path / "rows")
    loader = LOADERS[representation](CachedDataset(tmp_path / "rows", row.shape, (0,), (0,), 1), CPU)
    config = TrainingConfig(epochs=1, shift=0, stretch=0.2)
    batch = load_batch(loader, np.zeros(90, int), config).inputs[representation].squeeze()
    sides = torch.stack([batch.movedim(axis + 1, 1).flatten(2).amax(2).sum(1) for axis in range(axes)], 1)
    assert 15.9 < sides.min() < 17 and 23 < sides.max() < 24.6 and (sides.std(dim=1) > 1).any()
    assert 20 < (sides == 20).all(dim=1).sum() < 45
    torch.testing.assert_close(batch, batch.flip(list(range(1, 1 + axes))))


def test_voxel_augmentation_covers_24_rotations_when_not_upright(tmp_path):
    grid = np.zeros((30, 30, 30), bool)
    grid[4, 7, 9] = True
    np.packbits(grid).tofile(tmp_path / "rows")
    loader = VoxelLoader(CachedDataset(tmp_path / "rows", (1, 3375), (0,), (0,), 1, upright=False), CPU)
    (batch,) = load_batch(loader, np.zeros(300, int), TrainingConfig(epochs=1, shift=0)).inputs.values()
    expected = Rotation.create_group("O").apply(np.array([4, 7, 9]) - 14.5) + 14.5
    assert set(map(tuple, batch.nonzero()[:, 1:].tolist())) == set(map(tuple, expected.round().tolist()))


def test_view_augmentation_permutes_and_rotates_views_when_not_upright(tmp_path):
    stored = np.random.default_rng(0).permutation(160).astype(np.uint8).reshape(2, 20, 2, 2)
    stored.tofile(tmp_path / "rows")
    loader = ViewLoader(CachedDataset(tmp_path / "rows", (20, 2, 2), (0, 1), (0, 1), 2, upright=False), CPU)
    (batch,) = load_batch(loader, np.arange(2), TrainingConfig(epochs=1, shift=0)).inputs.values()
    for views, originals in zip((255 * batch).round().byte().numpy(), stored, strict=True):
        known = {np.rot90(view, k).tobytes(): (i, k) for i, view in enumerate(originals) for k in range(4)}
        order, rolls = zip(*(known[view.tobytes()] for view in views), strict=True)
        assert list(order) != sorted(order) == list(range(20)) and len(set(rolls)) == 4


@pytest.mark.parametrize("input_name", LOADERS)
def test_resident_and_streamed_halves_give_equal_batches(dataset, input_name, set_data_resident):
    def load_batches(is_resident):
        set_data_resident(is_resident)
        _, half = LOADERS[input_name](dataset.inputs[input_name].train, CPU).split_in_half(0)
        batch = load_batch(half, np.array([7, 0, 24, 7]), CONFIG)
        assert (half._resident_rows is not None) == is_resident
        return batch, half.load_evaluation_inputs(np.array([24, 3]))

    torch.testing.assert_close(load_batches(False), load_batches(True), rtol=0, atol=0)


def test_loaders_share_one_device_copy_until_released(dataset, set_data_resident):
    set_data_resident(True)
    train = dataset.inputs["views"].train
    loaders = [ViewLoader(train, CPU), *ViewLoader(replace(train), CPU).split_in_half(0)]
    assert len({loader._resident_rows.data_ptr() for loader in loaders}) == 1
    rows = weakref.ref(loaders[0]._resident_rows)
    del loaders
    assert rows() is None


@pytest.mark.parametrize("input_name", LOADERS)
@pytest.mark.parametrize("upright", [True, False])
def test_batch_is_assembled_on_device_without_data(dataset, input_name, upright):
    """The meta device raises an error if a value is read, or if a CPU tensor takes part."""
    train = replace(dataset.inputs[input_name].train, upright=upright)
    batch = load_batch(LOADERS[input_name](train, torch.device("meta")), np.arange(4), CONFIG)
    assert batch.inputs[input_name].is_meta
    assert len(batch.inputs[input_name]) == 4
