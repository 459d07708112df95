"""Evaluates a model on the test shapes of a data set."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from shapenas.data.cached_files import cache_files
from shapenas.data.discovery.listing import list_files
from shapenas.data.discovery.shape_file import ShapeFile, normalize_label
from shapenas.data.representations import InputRepresentation
from shapenas.data.split_config import SplitConfig
from shapenas.data.training_fingerprints import find_training_overlap
from shapenas.deploy.latency import measure_shape_latency
from shapenas.deploy.model import Model
from shapenas.deploy.recognition.classifier import PredictionOptions
from shapenas.deploy.recognition.reference_set import Features
from shapenas.deploy.recognition.size_model import measure_size
from shapenas.errors import DataError
from shapenas.geometry.shape import Shape
from shapenas.model_metadata import FINGERPRINTS_FILENAME
from shapenas.report.formats import encode_spreadsheet_csv
from shapenas_spaces.cost import measure_cost
from shapenas_trainables.data.loaders import LOADERS
from shapenas_trainables.evaluation.calibration import compute_shape_probabilities
from shapenas_trainables.evaluation.evaluator import (
    compute_predictions,
    evaluate_predictions,
    evaluate_retrieval,
)
from shapenas_trainables.storage.files import write_bytes

logger = logging.getLogger(__name__)

PREDICTIONS_TABLE_FILENAME = "answers.csv"
_MAX_LOGGED_ERROR_COUNT = 5


@dataclass(frozen=True)
class _OrientedEncoder:
    """Encodes a shape in the orientation that `model` chooses for it."""

    name: ClassVar[str] = "oriented"
    version: ClassVar[int] = 1
    upright: ClassVar[bool] = True

    model: Model = field(compare=False)  # Worker processes return copies of the encoder.
    cache_name: str

    @property
    def row_shape(self) -> tuple[int, ...]:
        return self.model.metadata.representation.row_shape

    @property
    def dataset_options(self) -> dict[str, Any]:
        return self.model.metadata.representation.dataset_options

    def encode(self, shape: Shape) -> NDArray[np.uint8]:
        oriented: Any = self.model.classifier.orient_shape(shape).shape
        return self.model.metadata.representation.encode(oriented)


@dataclass(frozen=True)
class _SizeEncoder:
    """Encodes the size of a shape as one float64, or NaN if it has none."""

    name: ClassVar[str] = "sizes"
    version: ClassVar[int] = 1
    upright: ClassVar[bool] = True
    row_shape: ClassVar[tuple[int, ...]] = (8,)

    millimeters_per_unit: float

    @property
    def cache_name(self) -> str:
        return f"unit{self.millimeters_per_unit:g}mm"

    def encode(self, shape: Shape) -> NDArray[np.uint8]:
        return np.array([measure_size(shape, self.millimeters_per_unit)]).view(np.uint8)


def evaluate_model(
    model: Model,
    data_path: Path,
    split_config: SplitConfig,
    options: PredictionOptions,
    output_directory: Path | None,
) -> dict[str, Any]:
    """Return the metrics of `model` on the test shapes in `data_path`.

    Classes are matched by name. If the model lacks any of them, only retrieval and rejection are scored.
    Accuracies count the most probable class of every shape, whether or not it is rejected.

    Args:
        model: The model to evaluate.
        data_path: The data set. Without a given split, all of its shapes are test shapes.
        split_config: Selects the files.
        options: As for a prediction.
        output_directory: Receives each shape's prediction, the precision-recall curve and SHREC lists.
    """
    metadata = model.metadata
    architecture = model.recogniser.architecture  # Fails before any file is read if an operation is missing.
    listing = list_files(data_path, split_config)
    metadata.check_source(listing.source)
    if not (files := [file for file in listing.files if file.split in ("test", "")]):
        raise DataError(f"{data_path} has splits, but no test shape")
    listing = listing._replace(files=_match_labels(model.classes, files))
    encoder: InputRepresentation = metadata.representation
    if options.reorient and model.metadata.can_reorient:
        encoder = _OrientedEncoder(model, model.cache_name)
    size_encoders = [_SizeEncoder(options.millimeters_per_unit)] if metadata.size_bandwidths else []
    # A public data set's layout determines its axis, whatever that of the training files was.
    up = listing.up if split_config.up == "auto" and listing.up != "z" else options.up
    cached_files = cache_files(listing, [encoder, *size_encoders], up)
    cached_files.check_skipped_fraction()
    cached_files.log_skipped_files()
    overlap = find_training_overlap(model.files[FINGERPRINTS_FILENAME].decode().split(), cached_files)
    if not (files := _exclude_training_shapes(cached_files.usable, overlap)):
        raise DataError(f"the model has learned from every shape in {data_path}")
    new_classes = sorted({file.label for file in files} - set(model.classes))
    dataset = cached_files.make_dataset(encoder, files, model.classes + new_classes, split_config.shrec)
    dataset = replace(
        dataset, leaked_indices=tuple(index for index, file in enumerate(files) if file in overlap)
    )
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    loader = LOADERS[metadata.representation.name](dataset, device)
    network = model.recogniser.build_fast_network().to(device)
    by_rotation, descriptors = compute_predictions(network, loader, mixed_precision=False)

    network_probabilities = compute_shape_probabilities(by_rotation, model.recogniser.temperature).numpy()
    sizes = np.full(len(files), np.nan)
    if size_encoders:
        sizes = cached_files.read_rows(size_encoders[0], files).view(np.float64)[:, 0]
    features = Features(descriptors.numpy(), cached_files.read_proportions(files), sizes)
    recognitions = [
        model.classifier.apply_reference_set(row, features.select_rows(slice(index, index + 1)))
        for index, row in enumerate(network_probabilities)
    ]
    probabilities = torch.from_numpy(np.stack([recognition.probabilities for recognition in recognitions]))
    if size_encoders:  # Size applies to the average, so the rotations no longer have answers of their own.
        by_rotation = probabilities.float()[:, None].expand_as(by_rotation)
    confidence, predicted = probabilities.max(dim=1)
    if new_classes:
        logger.warning(
            "Scoring no accuracy, since the model has no class %s", ", ".join(map(repr, new_classes))
        )
        retrieval = evaluate_retrieval(descriptors, predicted, loader, output_directory)
        scores = {f"test_{name}": value for name, value in retrieval.items()}
    else:
        scores = evaluate_predictions(by_rotation, descriptors, loader, "test", output_directory)
    table = pd.DataFrame(
        {
            "file": [listing.get_display_name(file.path) for file in files],
            "label": [file.label for file in files],
            "answer": [model.classes[index] for index in predicted.tolist()],
            "confidence": confidence.round(decimals=4).tolist(),
            "is_unknown": [options.reject and recognition.is_unknown for recognition in recognitions],
        }
    )
    table["answer"] = table["answer"].mask(table["is_unknown"])
    if options.reject and metadata.thresholds:
        scores |= _compute_rejection_metrics(table, model.classes)
    _report_predictions(table, model.classes, output_directory)
    identity = {"model": metadata.trial, "protocol": str(metadata.representation), "shapes": len(dataset)}
    cost = measure_cost(architecture)
    return (identity | scores | cost._asdict()) | {
        "shape_macs": cost.macs * metadata.samples_per_shape,
        "latency_seconds": measure_shape_latency(architecture, metadata.samples_per_shape),
    }


def _compute_rejection_metrics(table: pd.DataFrame, classes: Sequence[str]) -> dict[str, float]:
    """Return those of the three metrics for which `table` has any row."""
    is_known = table["label"].isin(classes)
    accepted = table[~table["is_unknown"]]
    outcomes = {
        "test_rejection_rate": table["is_unknown"][is_known],
        "test_unknown_rejection_rate": table["is_unknown"][~is_known],
        "test_accepted_accuracy": accepted["answer"] == accepted["label"],
    }
    return {name: float(values.mean()) for name, values in outcomes.items() if len(values)}


def _match_labels(classes: Sequence[str], files: Sequence[ShapeFile]) -> list[ShapeFile]:
    """Relabel `files` with the one name in `classes` that normalizes alike: `washers` becomes `Washers`."""
    class_by_label = {}
    for label in {file.label for file in files}:
        matches = [name for name in classes if normalize_label(name) == normalize_label(label)]
        class_by_label[label] = matches[0] if len(matches) == 1 else label
    return [replace(file, label=class_by_label[file.label]) for file in files]


def _exclude_training_shapes(files: Sequence[ShapeFile], overlap: set[ShapeFile]) -> list[ShapeFile]:
    """Drop training shapes from unsplit data, which may be the study's. A given test split stays whole."""
    excluded = {file for file in overlap if not file.split}
    if excluded:
        logger.info("Left out %d shapes that the model was trained or validated on", len(excluded))
    elif overlap:
        logger.warning(
            "The model was trained or validated on %d of these test shapes, or on their duplicates",
            len(overlap),
        )
    return [file for file in files if file not in excluded]


def _report_predictions(
    predictions: pd.DataFrame, classes: Sequence[str], output_directory: Path | None
) -> None:
    if output_directory:
        content = encode_spreadsheet_csv(predictions.sort_values("file"))
        write_bytes(output_directory / PREDICTIONS_TABLE_FILENAME, content)
    answered = predictions[predictions["label"].isin(classes) & ~predictions["is_unknown"]]
    errors = answered[answered["label"] != answered["answer"]]
    for row in errors.nlargest(_MAX_LOGGED_ERROR_COUNT, "confidence").itertuples():
        logger.info(
            "Wrong: %s is %s, predicted as %s at %.0f%%",
            row.file,
            row.label,
            row.answer,
            100 * row.confidence,
        )
    if (omitted_count := len(errors) - _MAX_LOGGED_ERROR_COUNT) > 0:
        logger.info("Wrong: %d more, which --out lists in %s", omitted_count, PREDICTIONS_TABLE_FILENAME)
