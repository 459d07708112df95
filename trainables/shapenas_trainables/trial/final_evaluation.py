"""The evaluation of a finished network. No other module of a trial reads the test split."""

import io
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import nn

from shapenas_trainables.data.loaders import BatchLoader
from shapenas_trainables.evaluation.calibration import compute_shape_probabilities, fit_temperature
from shapenas_trainables.evaluation.evaluator import compute_predictions, evaluate_predictions
from shapenas_trainables.evaluation.predictions import PREDICTIONS_FILENAME, TestPredictions
from shapenas_trainables.methods.base import SearchContext
from shapenas_trainables.storage.files import DESCRIPTORS_FILENAME


def evaluate_final_network(
    network: nn.Module, context: SearchContext, test_loader: BatchLoader
) -> tuple[dict[str, float], dict[str, bytes]]:
    """Calibrate `network` on the validation split of `context`, and score it on `test_loader`.

    Returns:
        The test metrics with the temperature, and the trial's files by relative name.
    """
    # In float32, as exported models compute the descriptors that are compared with these.
    by_rotation, validation_descriptors = compute_predictions(
        network, context.validation, mixed_precision=False
    )
    temperature = fit_temperature(by_rotation.mean(dim=1), torch.from_numpy(context.validation.labels))
    np.savez(
        descriptors_file := io.BytesIO(),
        train_descriptors=compute_predictions(network, context.train, mixed_precision=False)[1].numpy(),
        train_labels=context.train.labels,
        validation_descriptors=validation_descriptors.numpy(),
        validation_labels=context.validation.labels,
        validation_probabilities=compute_shape_probabilities(by_rotation, temperature).numpy(),
    )

    by_rotation, descriptors = compute_predictions(network, test_loader)
    probabilities = compute_shape_probabilities(by_rotation, temperature)
    predictions = TestPredictions.from_outputs(probabilities, descriptors, test_loader.labels)
    with tempfile.TemporaryDirectory() as directory:
        metrics = evaluate_predictions(by_rotation, descriptors, test_loader, "test", Path(directory))
        paths = filter(Path.is_file, Path(directory).rglob("*"))
        files = {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}
    files |= {
        PREDICTIONS_FILENAME: predictions.serialize(),
        DESCRIPTORS_FILENAME: descriptors_file.getvalue(),
    }
    return metrics | {"shapes_tested": len(test_loader.dataset), "temperature": temperature}, files
