"""Predictions and metrics of a trained network on one split."""

import math
from collections.abc import Callable, Hashable
from functools import partial
from pathlib import Path
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from shapenas_trainables.data.loaders import BatchLoader, Indices
from shapenas_trainables.device import autocast, get_memory_capacity, is_out_of_memory
from shapenas_trainables.evaluation import metrics
from shapenas_trainables.evaluation.calibration import fit_temperature
from shapenas_trainables.evaluation.shrec import compute_shrec_metrics
from shapenas_trainables.memory import measure_peak_bytes
from shapenas_trainables.storage.files import PRECISION_RECALL_FILENAME, write_text

_CPU_BATCH_BYTES = 1 << 20  # Of cached rows: about twenty shapes, as small views or as voxels.
_GPU_BATCH_MEMORY_FRACTION = 1 / 32  # Up to 16 trials share a GPU, and each keeps its training memory.
_MAX_GPU_BATCH_SIZE = 256

# By network, and then by row shape and precision.
_bytes_per_shape: WeakKeyDictionary[nn.Module, dict[Hashable, int]] = WeakKeyDictionary()

_BatchPredictor = Callable[[Indices], tuple[Tensor, Tensor]]


@torch.no_grad()
def compute_predictions(
    network: nn.Module, loader: BatchLoader, *, mixed_precision: bool = True
) -> tuple[Tensor, Tensor]:
    """Run `network` in evaluation mode on all shapes of `loader`, on a GPU in bfloat16 if `mixed_precision`.

    Returns:
        Class probabilities (shape, rotation, class) and mean descriptors (shape, feature), on the CPU.
    """
    network.eval()
    predict_batch = partial(_predict_batch, network, loader, mixed_precision)
    row_shape = loader.dataset.row_shape
    if (capacity := get_memory_capacity(loader.device)) is None:
        batch_size = _CPU_BATCH_BYTES // math.prod(row_shape)
    else:  # Batch size affects rounding, so it depends on the GPU's capacity and not on its free memory.
        measurements, key = _bytes_per_shape.setdefault(network, {}), (row_shape, mixed_precision)
        if key not in measurements:
            loader.upload_data()  # Must not count in the measurement.
            measurements[key] = measure_peak_bytes(partial(predict_batch, np.arange(1)))
        batch_size = min(int(_GPU_BATCH_MEMORY_FRACTION * capacity / measurements[key]), _MAX_GPU_BATCH_SIZE)
    while True:
        try:
            return _predict_in_batches(predict_batch, len(loader.dataset), max(1, batch_size))
        except RuntimeError as error:
            if batch_size <= 1 or not is_out_of_memory(error):
                raise
        batch_size //= 2


def _predict_in_batches(
    predict_batch: _BatchPredictor, shape_count: int, batch_size: int
) -> tuple[Tensor, Tensor]:
    results: list[Tensor] = []
    for start in range(0, shape_count, batch_size):
        parts = predict_batch(np.arange(start, min(start + batch_size, shape_count)))
        # Keeping each batch's small results would fragment the heap, which would then grow with the data.
        results = results or [part.new_empty(shape_count, *part.shape[1:]) for part in parts]
        for result, part in zip(results, parts, strict=True):
            result[start : start + batch_size] = part
    return results[0].cpu(), results[1].cpu()


def _predict_batch(
    network: nn.Module, loader: BatchLoader, mixed_precision: bool, shape_indices: Indices
) -> tuple[Tensor, Tensor]:
    inputs = loader.load_evaluation_inputs(shape_indices)
    with autocast(loader.device, mixed_precision):
        outputs = network(**inputs)
    by_shape = len(shape_indices), loader.samples_per_shape
    probabilities = outputs.logits.float().softmax(dim=1).unflatten(0, by_shape)
    return probabilities, outputs.descriptor.float().unflatten(0, by_shape).mean(dim=1)


def evaluate_network(
    network: nn.Module, loader: BatchLoader, prefix: str, output_directory: Path | None = None
) -> dict[str, float]:
    """Return the metrics of `network` on `loader`. `evaluate_predictions` describes the other parameters."""
    return evaluate_predictions(*compute_predictions(network, loader), loader, prefix, output_directory)


def fit_network_temperature(network: nn.Module, validation_loader: BatchLoader) -> float:
    """Return the temperature that calibrates the confidence of `network` on `validation_loader`."""
    probabilities = compute_predictions(network, validation_loader)[0].mean(dim=1)
    return fit_temperature(probabilities, torch.from_numpy(validation_loader.labels))


def evaluate_predictions(
    by_rotation: Tensor, descriptors: Tensor, loader: BatchLoader, prefix: str, output_directory: Path | None
) -> dict[str, float]:
    """Return classification and retrieval metrics.

    Args:
        by_rotation: Class probabilities, (shape, rotation, class).
        descriptors: One row for each shape.
        loader: Provides the labels and the evaluation protocol.
        prefix: Prepended to each metric's name, with an underscore.
        output_directory: If given, receives the precision-recall curve and any SHREC lists.
    """
    probabilities = by_rotation.mean(dim=1)  # Soft voting.
    labels, predicted = torch.from_numpy(loader.labels), probabilities.argmax(dim=1)
    voted = _compute_accuracies(predicted, labels)
    scores = voted | {"loss": functional.nll_loss(probabilities.clamp(min=1e-12).log(), labels).item()}
    if loader.samples_per_shape > 1:
        sample_labels = labels.repeat_interleave(loader.samples_per_shape)
        per_rotation = _compute_accuracies(by_rotation.argmax(dim=2).flatten(), sample_labels)
        scores |= {f"rotation_{name}": value for name, value in per_rotation.items()}
        if not loader.dataset.average_rotations:
            scores |= per_rotation | {f"vote_{name}": value for name, value in voted.items()}
    scores |= _evaluate_unleaked(by_rotation, loader)
    scores |= evaluate_retrieval(descriptors, predicted, loader, output_directory)
    return {f"{prefix}_{name}": value for name, value in scores.items()}


def evaluate_retrieval(
    descriptors: Tensor, predicted: Tensor, loader: BatchLoader, output_directory: Path | None
) -> dict[str, float]:
    """Return the retrieval metrics of `descriptors` against the labels of `loader`.

    The SHREC metrics also use the `predicted` classes. `output_directory` is as in `evaluate_predictions`.
    """
    scores = {}
    if retrieval := metrics.compute_retrieval_metrics(descriptors, torch.from_numpy(loader.labels)):
        scores = {"map": retrieval.map, "auc": retrieval.auc}
        if output_directory:
            points = zip(metrics.RECALL_LEVELS, retrieval.precisions, strict=True)
            rows = "".join(f"{recall},{precision}\n" for recall, precision in points)
            write_text(output_directory / PRECISION_RECALL_FILENAME, "recall,precision\n" + rows)
    if shrec_labels := loader.dataset.shrec:
        scores |= compute_shrec_metrics(
            descriptors.numpy(), predicted.numpy(), shrec_labels, output_directory
        )
    return scores


def _evaluate_unleaked(by_rotation: Tensor, loader: BatchLoader) -> dict[str, float]:
    """Return the accuracies without the shapes that have a copy in training, if some do and some do not."""
    dataset = loader.dataset
    indices = np.delete(np.arange(len(dataset)), np.array(dataset.leaked_indices, np.int64))
    if len(indices) in (0, len(dataset)):
        return {}
    probabilities = by_rotation.mean(dim=1, keepdim=True) if dataset.average_rotations else by_rotation
    predicted = probabilities[indices].argmax(dim=2)
    labels = torch.from_numpy(loader.labels[indices]).repeat_interleave(predicted.shape[1])
    accuracies = _compute_accuracies(predicted.flatten(), labels)
    return {f"unleaked_{name}": value for name, value in accuracies.items()}


def _compute_accuracies(predicted: Tensor, labels: Tensor) -> dict[str, float]:
    return {
        "accuracy": metrics.compute_accuracy(predicted, labels),
        "class_accuracy": metrics.compute_class_accuracy(predicted, labels),
    }
