"""Classification and retrieval metrics, as fractions."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

_MAX_PAIRS_PER_CHUNK = 1 << 22  # Bounds memory for any number of shapes.

RECALL_LEVELS = np.arange(21) / 20


class RetrievalMetrics(NamedTuple):
    """Retrieval metrics, averaged over the queries."""

    map: float
    auc: float  # Area under the interpolated curve: the best precision at each recall or any higher one.
    precisions: list[float]  # The interpolated curve at RECALL_LEVELS.


def compute_accuracy(predicted: Tensor, labels: Tensor) -> float:
    """Return the fraction of `predicted` that equals `labels`."""
    return (predicted == labels).double().mean().item()


def compute_class_accuracy(predicted: Tensor, labels: Tensor) -> float:
    """Return the mean per-class accuracy of `predicted`, over the classes that occur in `labels`."""
    class_sizes = labels.bincount()
    correct_counts = labels.bincount((predicted == labels).double())
    return (correct_counts / class_sizes)[class_sizes > 0].mean().item()


def compute_retrieval_metrics(descriptors: Tensor, labels: Tensor) -> RetrievalMetrics | None:
    """Query all other shapes with each of `descriptors`, by cosine similarity.

    Returns:
        The metrics, or None if no class in `labels` has two shapes.
    """
    normalized = functional.normalize(descriptors.float(), dim=1)
    chunk_size = max(1, _MAX_PAIRS_PER_CHUNK // len(normalized))
    query_metrics = []
    for label in labels.unique():
        (members,) = torch.nonzero(labels == label, as_tuple=True)
        for queries in members.split(chunk_size) if len(members) > 1 else ():
            distances = (normalized[queries] @ normalized.T).neg_()
            distances[torch.arange(len(queries)), queries] = torch.inf
            # NumPy sorts several times faster than torch, which also sorts the indices.
            all_distances = np.sort(distances.numpy())
            relevant_distances = np.sort(distances[:, members].numpy())[:, :-1]
            # Data sets are ordered by class, so breaking ties by index would reward identical descriptors.
            precisions = np.array(
                [
                    relevant.searchsorted(relevant, "right") / ranked.searchsorted(relevant, "right")
                    for relevant, ranked in zip(relevant_distances, all_distances, strict=True)
                ]
            )
            interpolated = np.maximum.accumulate(precisions[:, ::-1], axis=1)[:, ::-1]
            level_indices = (np.arange(1, len(members)) / (len(members) - 1)).searchsorted(RECALL_LEVELS)
            query_metrics.append(
                np.column_stack(
                    [precisions.mean(axis=1), interpolated.mean(axis=1), interpolated[:, level_indices]]
                )
            )
    if not query_metrics:
        return None
    mean_average_precision, area, *curve = np.concatenate(query_metrics).mean(axis=0).tolist()
    return RetrievalMetrics(mean_average_precision, area, curve)
