"""Pretraining of a multi-view network's backbone on single images."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch

from shapenas_spaces.multiview.architecture import MultiViewArchitecture
from shapenas_trainables.data.loaders import ViewLoader
from shapenas_trainables.evaluation.evaluator import compute_predictions
from shapenas_trainables.evaluation.metrics import compute_accuracy
from shapenas_trainables.seeding import derive_seed, make_generator
from shapenas_trainables.storage.checkpoints import load_checkpoint, save_checkpoint, serialize_state
from shapenas_trainables.storage.files import (
    ARCHITECTURE_FILENAME,
    CHECKPOINT_FILENAME,
    WEIGHTS_FILENAME,
    write_bytes,
    write_text,
)
from shapenas_trainables.training.losses import CLASSIFICATION_LOSS
from shapenas_trainables.training.selection import select_implementation
from shapenas_trainables.training.trainer import Trainer
from shapenas_trainables.training_config import TrainingConfig

_BACKBONE_MODULES = ("stem", "stem_top", "backbone")


def pretrain_backbone(
    architecture: MultiViewArchitecture,
    train_loader: ViewLoader,
    validation_loader: ViewLoader,
    config: TrainingConfig,
    seed: int,
    output_directory: Path,
) -> Iterator[dict[str, float]]:
    """Train the backbone of `architecture` as an image classifier, and yield each epoch's metrics.

    A checkpoint in `output_directory` is resumed, and its last metrics are yielded first.

    Args:
        architecture: Provides the cells and the width.
        train_loader: Training images, as shapes with one view.
        validation_loader: Validation images.
        config: Training settings.
        seed: Determines initialization and training.
        output_directory: Receives the checkpoint, the architecture and the backbone's weights.
    """
    dataset, checkpoint_path = train_loader.dataset, output_directory / CHECKPOINT_FILENAME
    architecture = replace(architecture, image_size=dataset.row_shape[1])
    classifier = replace(architecture, classes=dataset.class_count, views=1, top_cells="none")
    implementation, generator = select_implementation(train_loader.device), make_generator(seed, "pretrain")
    network = classifier.build(implementation.backend, generator)
    trainer = Trainer(
        network,
        [CLASSIFICATION_LOSS],
        train_loader,
        config,
        derive_seed(seed, "pretrain"),
        implementation=implementation,
        generator=generator,
    )
    if checkpoint := load_checkpoint(checkpoint_path):
        trainer.load_state_dict(checkpoint["trainer"])
        yield checkpoint["metrics"]
    while not trainer.done:
        metrics = trainer.run_epoch()
        predicted = compute_predictions(network, validation_loader)[0][:, 0].argmax(dim=1)
        metrics["val_accuracy"] = compute_accuracy(predicted, torch.from_numpy(validation_loader.labels))
        metrics["progress"] = trainer.progress
        save_checkpoint(checkpoint_path, {"trainer": trainer.state_dict(), "metrics": metrics})
        yield metrics
    weights = network.cpu().state_dict()
    backbone = {name: tensor for name, tensor in weights.items() if name.split(".")[0] in _BACKBONE_MODULES}
    write_text(output_directory / ARCHITECTURE_FILENAME, architecture.to_json())
    write_bytes(output_directory / WEIGHTS_FILENAME, serialize_state(backbone))
