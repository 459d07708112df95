"""Greedy layer-wise RBM training. Each layer trains on the probabilities of the layer below."""

from collections.abc import Iterator
from functools import reduce
from itertools import islice, takewhile
from typing import Protocol

import torch
from torch import Tensor

from shapenas_spaces.layers.conv3d import depth_to_space, space_to_depth
from shapenas_spaces.voxel.architecture import VoxelArchitecture
from shapenas_trainables.methods.base import SearchContext
from shapenas_trainables.methods.generative.boltzmann import (
    FastPersistentChains,
    Gradient,
    Rbm,
    compute_contrastive_divergence,
)
from shapenas_trainables.methods.generative.settings import GenerativeSettings
from shapenas_trainables.seeding import make_generator, make_numpy_generator
from shapenas_trainables.training_config import TrainingConfig

_FIRST_SPARSITY_TARGET = 0.01
_UPPER_SPARSITY_TARGET = 0.02
_SPARSITY_WEIGHT = 0.03
_WEIGHT_DECAY = 1e-5
_MOMENTUM_WARMUP_FRACTION = 0.2  # Momentum is 0.5 for this fraction of the steps, and then 0.9.
_BIAS_BATCH_COUNT = 10  # Batches whose mean initializes the visible bias.


class _MethodSettings(Protocol):
    @property
    def generative(self) -> GenerativeSettings: ...


@torch.no_grad()
def make_initial_weights(
    method_settings: _MethodSettings, context: SearchContext, architecture: VoxelArchitecture
) -> dict[str, Tensor]:
    """Pretrain the layers of `architecture` from the input up to the first one that is not an RBM.

    Args:
        method_settings: Settings with a `generative` field.
        context: Provides the training data and the seed.
        architecture: The network to initialize.

    Returns:
        A partial state dict, which is empty if pretraining is disabled.
    """
    settings, loader = method_settings.generative, context.train
    if settings.layers == "none":
        return {}
    layers = list(
        takewhile(
            lambda layer: layer.sigmoid and not (layer.norm or layer.pool or layer.padding),
            architecture.layers,
        )
    )
    rng = make_numpy_generator(context.seed, "generative")
    generator = make_generator(context.seed, "generative", device=context.device)
    weights: dict[str, Tensor] = {}
    lower_rbms: list[Rbm] = []
    # torch is several times faster on eight channels at stride 1 than on one channel at stride 2.
    use_space_to_depth = architecture.layers[0].supports_space_to_depth(architecture.grid)

    def make_layer_inputs(epochs: float) -> tuple[Iterator[Tensor], int]:
        config = TrainingConfig(epochs=epochs, max_steps=settings.max_steps, class_balance=0, shift=0)
        grids = (batch.inputs["voxels"] for batch in loader.iterate_batches(config, rng))
        inputs = (space_to_depth(grid) if use_space_to_depth else grid[:, None] for grid in grids)
        features = (reduce(lambda below, rbm: rbm.infer_hidden(below), lower_rbms, batch) for batch in inputs)
        return features, config.compute_step_count(loader.sample_count)

    for index, layer in enumerate(layers):
        inputs, step_count = make_layer_inputs(settings.upper_epochs if index else settings.first_epochs)
        is_rearranged = use_space_to_depth and not index
        size, stride = (layer.size // 2, 1) if is_rearranged else (layer.size, layer.stride)
        rbm = _initialize_rbm(inputs, layer.filters, size, stride, generator)
        _train_convolution(rbm, inputs, step_count, settings.cd_rate, generator, is_first=not index)
        weights |= {
            f"convolutions.{index}.weight": depth_to_space(rbm.filters) if is_rearranged else rbm.filters,
            f"convolutions.{index}.bias": rbm.hidden_bias,
        }
        lower_rbms.append(rbm)
    if settings.layers == "all" and len(layers) == len(architecture.layers):
        inputs, step_count = make_layer_inputs(settings.upper_epochs)
        rbm = _initialize_rbm(inputs, architecture.hidden, next(inputs).shape[-1], 1, generator)
        _train_hidden_layer(rbm, inputs, step_count, settings.fpcd_rate, generator)
        weights |= {"hidden.weight": rbm.filters.movedim(1, -1).flatten(1), "hidden.bias": rbm.hidden_bias}
    return weights


def _initialize_rbm(
    inputs: Iterator[Tensor], filter_count: int, size: int, stride: int, generator: torch.Generator
) -> Rbm:
    mean = torch.cat(list(islice(inputs, _BIAS_BATCH_COUNT))).mean(dim=0)
    filters = 0.01 * mean.new_empty(filter_count, len(mean), size, size, size).normal_(generator=generator)
    return Rbm(filters, mean.new_zeros(filter_count), mean.logit(1e-3), stride)


def _train_convolution(
    rbm: Rbm,
    inputs: Iterator[Tensor],
    step_count: int,
    learning_rate: float,
    generator: torch.Generator,
    *,
    is_first: bool,
) -> None:
    optimizer = _make_optimizer(rbm, learning_rate)
    sparsity_target = _FIRST_SPARSITY_TARGET if is_first else _UPPER_SPARSITY_TARGET
    for step, data in enumerate(islice(inputs, step_count)):
        gradient, activation = compute_contrastive_divergence(rbm, data, generator, masked=is_first)
        gradient[1] += _SPARSITY_WEIGHT * (sparsity_target - activation)
        _apply_gradient(optimizer, gradient, step / step_count)


def _train_hidden_layer(
    rbm: Rbm,
    inputs: Iterator[Tensor],
    step_count: int,
    learning_rate: float,
    generator: torch.Generator,
) -> None:
    optimizer = _make_optimizer(rbm, learning_rate)
    chains = FastPersistentChains(rbm, next(inputs), learning_rate, generator)
    for step, data in enumerate(islice(inputs, step_count)):
        _apply_gradient(optimizer, chains.compute_gradient(data), step / step_count)


def _make_optimizer(rbm: Rbm, learning_rate: float) -> torch.optim.SGD:
    return torch.optim.SGD(rbm.parameters, learning_rate, weight_decay=_WEIGHT_DECAY, maximize=True)


def _apply_gradient(optimizer: torch.optim.SGD, gradient: Gradient, progress: float) -> None:
    (group,) = optimizer.param_groups
    group["momentum"] = 0.5 if progress < _MOMENTUM_WARMUP_FRACTION else 0.9
    for parameter, component in zip(group["params"], gradient, strict=True):
        parameter.grad = component
    optimizer.step()
