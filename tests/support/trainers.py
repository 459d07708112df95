"""Small trainers of each kind, with every augmentation and auxiliary loss enabled."""

from dataclasses import replace

import torch

from shapenas_spaces import MultiViewArchitecture, VoxelArchitecture
from shapenas_spaces.multiview.config import MacroConfig
from shapenas_spaces.multiview.genotype import Edge
from shapenas_trainables.data.loaders import ViewLoader, VoxelLoader
from shapenas_trainables.methods.supernet.bilevel_trainer import BilevelTrainer
from shapenas_trainables.methods.supernet.settings import PRESETS
from shapenas_trainables.seeding import make_generator
from shapenas_trainables.training.losses import CLASSIFICATION_LOSS, build_multiview_loss
from shapenas_trainables.training.trainer import Trainer
from shapenas_trainables.training_config import TrainingConfig

CPU = torch.device("cpu")
TRAINER_KINDS = ("supernet", "views", "voxels")
CONFIG = TrainingConfig(
    epochs=1, min_steps=8, max_steps=8, batch_size=6, clustering=1, orientation=1, stretch=0.1, mirror=True
)
_MACRO_FIELDS = {
    "classes": 10,
    "views": 4,
    "image_size": 16,
    "channels": 4,
    "backbone_cells": ("reduction",),
    "top_cell_count": 1,
    "node_count": 2,
}
_CELL = ((Edge("sep_3", 0), Edge("avg_pool", 1)), (Edge("dil_5", 2), Edge("skip", 0)))


def make_trainer(dataset, kind, implementation, seed=0, upright=True, **config_changes):
    """Return a trainer of `kind` on the training split of the `dataset` fixture."""
    config, generator = replace(CONFIG, **config_changes), make_generator(seed)
    train = replace(dataset.inputs["voxels" if kind == "voxels" else "views"].train, upright=upright)
    if kind == "supernet":
        settings = replace(PRESETS["full"], search=config, frozen_share=0.25)
        macro_config = MacroConfig(**_MACRO_FIELDS | {"node_count": 1})
        return BilevelTrainer(macro_config, settings, ViewLoader(train, CPU), seed, implementation)
    if kind == "views":
        architecture = MultiViewArchitecture(**_MACRO_FIELDS, normal=_CELL, reduction=_CELL, fusion=_CELL)
        terms, loader = build_multiview_loss(architecture), ViewLoader(train, CPU)
    else:
        architecture = VoxelArchitecture.make_normalized_root(10, 2, 16, dropout=0.3)
        terms, loader = [CLASSIFICATION_LOSS], VoxelLoader(train, CPU)
    network = architecture.build(implementation.backend, generator)
    return Trainer(network, terms, loader, config, seed, implementation=implementation, generator=generator)


def train_to_completion(trainer):
    """Train in two epochs, and return their metrics and the final weights."""
    metrics = [trainer.run_steps(3), trainer.run_steps(trainer.total_steps - 3)]
    return metrics, trainer.network.state_dict()
