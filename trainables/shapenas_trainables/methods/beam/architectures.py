"""The beam method's architectures that need no search: the root, and the control."""

from dataclasses import replace
from functools import partial

from shapenas_spaces.cost import MIN_CHANNELS, Budget, Cost, measure_cost
from shapenas_spaces.voxel.architecture import VoxelArchitecture
from shapenas_trainables.data.cached_dataset import CachedDataset
from shapenas_trainables.methods.base import SearchContext
from shapenas_trainables.methods.beam.settings import BeamSettings
from shapenas_trainables.training_config import TrainingConfig


def make_root(settings: BeamSettings, context: SearchContext) -> VoxelArchitecture:
    """Return the root that `settings` describe, within half of the budget of `context`, to leave room."""
    assert context.channels is not None
    class_count = context.train.dataset.class_count
    half_budget = Budget(*(limit / 2 for limit in context.budget))
    if half_budget.allows_architecture(root := make_default_root(settings, class_count, context.channels)):
        return root
    return half_budget.fit_width(partial(_make_small_root, settings, class_count), context.channels)


def make_default_root(settings: BeamSettings, class_count: int, channels: int) -> VoxelArchitecture:
    """Return the root that `settings` describe, for `class_count` classes and `channels` channels."""
    arguments = class_count, channels, settings.hidden, settings.dropout
    if settings.normalised:
        root = replace(VoxelArchitecture.make_normalized_root(*arguments), hidden_norm=settings.hidden_norm)
    else:
        root = VoxelArchitecture.make_root(*arguments)
    return root.with_sigmoids() if settings.sigmoid else root


def _make_small_root(settings: BeamSettings, class_count: int, channels: int) -> VoxelArchitecture:
    dropout = settings.dropout / 2  # narrow layers have little redundancy
    root = VoxelArchitecture.make_small_root(class_count, channels, dropout)
    root = replace(root, hidden_norm=settings.hidden_norm)
    return root.with_sigmoids() if settings.sigmoid else root


def compute_min_cost(settings: BeamSettings, dataset: CachedDataset) -> Cost:
    """Return the cost of the smallest root that `settings` allow for `dataset`."""
    return measure_cost(_make_small_root(settings, dataset.class_count, MIN_CHANNELS))


def plan_root_control(
    settings: BeamSettings, context: SearchContext, searched: VoxelArchitecture
) -> tuple[VoxelArchitecture, TrainingConfig]:
    """Return the root of `settings` and `context`, and one schedule with as many samples as `searched` had.

    That count covers the root's training, each growth step and the retraining.
    """
    root = make_root(settings, context)
    sample_count = len(context.train.dataset) * context.train.samples_per_shape
    # An action adds a layer, doubles the top layer's filters, or pools the top layer.
    doubling_count = (searched.layers[-1].filters // root.layers[-1].filters).bit_length() - 1
    pool_count = sum(layer.pool for layer in searched.layers)
    action_count = len(searched.layers) - len(root.layers) + doubling_count + pool_count
    stages = [settings.root, *[settings.child] * action_count, *[settings.retrain] * settings.retrain_winner]
    trained_sample_count = sum(stage.compute_step_count(sample_count) * stage.batch_size for stage in stages)
    step_count = trained_sample_count // settings.retrain.batch_size
    return root, replace(settings.retrain, min_steps=step_count, max_steps=step_count)
