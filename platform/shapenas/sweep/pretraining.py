"""Pretrains the backbone of a multi-view architecture on a directory of images."""

import json
import logging
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from shapenas.config.file_settings import read_architecture
from shapenas.config.study_config import StudyConfig
from shapenas.data.cached_files import cache_files
from shapenas.data.dataset import check_classes
from shapenas.data.discovery.image_dataset import ImageEncoder, find_image_files
from shapenas.data.discovery.listing import Listing
from shapenas.data.split_config import SplitConfig
from shapenas.data.splits import make_splits
from shapenas.errors import SettingsError, StudyError
from shapenas.study.backends import lock_study_directory
from shapenas_spaces import MultiViewArchitecture
from shapenas_trainables.data.loaders import ViewLoader
from shapenas_trainables.device import initialize_device
from shapenas_trainables.storage.files import (
    ARCHITECTURE_FILENAME,
    CHECKPOINT_FILENAME,
    WEIGHTS_FILENAME,
    write_text,
)
from shapenas_trainables.training.pretraining import pretrain_backbone

logger = logging.getLogger(__name__)

PRETRAINING_FORMAT = 1
_MANIFEST_FILENAME = "pretraining.json"
_SPLITS = ("train", "validation")


def run_pretraining(config: StudyConfig, image_directory: Path, output_directory: Path) -> dict[str, Any]:
    """Train or resume `config.architecture` on `image_directory`, and write it to `output_directory`.

    Returns:
        The class and image counts, and the final validation metrics.
    """
    assert config.architecture is not None
    architecture = read_architecture(config.architecture)
    if not isinstance(architecture, MultiViewArchitecture):
        raise SettingsError(
            "architecture: only a multi-view architecture can be pretrained on images; "
            f"got one of the space {architecture.space!r}"
        )
    if len(config.seeds) > 1 or len(config.channels) > 1:
        raise SettingsError(
            "pretraining takes one seed and one width; "
            f"got seeds={list(config.seeds)}, channels={list(config.channels)}"
        )
    architecture, seed = architecture.with_channels(config.channels[0]), config.seeds[0]
    encoder = ImageEncoder(config.views.size)

    logger.info("Reading %s", image_directory)
    listing = Listing(image_directory, image_directory.name, find_image_files(image_directory), [])
    classes = check_classes(listing, listing.files, [], require_test=False)
    cached_files = cache_files(listing, [encoder])
    cached_files.check_skipped_fraction()
    cached_files.log_skipped_files()
    split_config = SplitConfig(config.validation_fraction, duplicates="bytes", leaks="keep")
    files_by_split = make_splits(cached_files, split_config, require_test=False).members
    counts = {f"{split}_images": len(files_by_split[split]) for split in _SPLITS}
    logger.info("%d classes: %d train, %d validation", len(classes), *counts.values())
    manifest = {
        "format": PRETRAINING_FORMAT,
        "architecture": asdict(architecture),
        "size": encoder.size,
        "seed": seed,
        "data_fingerprint": cached_files.fingerprint,
        **counts,
        **asdict(config.pretraining),
    }
    with lock_study_directory(output_directory):
        _write_or_check_manifest(output_directory, json.loads(json.dumps(manifest)))
        device = initialize_device(
            config.cpus_per_trial or torch.get_num_threads(), torch.cuda.is_available()
        )
        train_loader, validation_loader = (
            ViewLoader(cached_files.make_dataset(encoder, files_by_split[split], classes), device)
            for split in _SPLITS
        )
        try:
            for metrics in pretrain_backbone(
                architecture, train_loader, validation_loader, config.pretraining, seed, output_directory
            ):
                percent, accuracy = 100 * metrics.pop("progress"), 100 * metrics["val_accuracy"]
                logger.info("[%3.0f%%] validation accuracy %.1f%%", percent, accuracy)
        except (FloatingPointError, ValueError) as error:
            raise StudyError(str(error)) from error
    return {"classes": len(classes), **counts, **metrics}


def _write_or_check_manifest(output_directory: Path, manifest: dict[str, Any]) -> None:
    """Store `manifest` in a new `output_directory`, or require that it equals the stored one."""
    path = output_directory / _MANIFEST_FILENAME
    if not path.exists():
        for filename in (ARCHITECTURE_FILENAME, WEIGHTS_FILENAME, CHECKPOINT_FILENAME):
            if (output_directory / filename).exists():
                raise StudyError(
                    f"{output_directory} has a {filename} that pretraining would change; choose another --out"
                )
        write_text(path, json.dumps(manifest, indent=1))
    stored = json.loads(path.read_text(encoding="utf-8"))
    if changed_names := [name for name, value in manifest.items() if stored.get(name, value) != value]:
        raise StudyError(
            f"{output_directory} holds a pretraining with another {', '.join(changed_names)}; "
            "choose another --out"
        )
