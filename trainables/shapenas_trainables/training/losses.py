"""Training objectives, as lists of weighted terms."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from shapenas_spaces.architecture import Architecture, Outputs
from shapenas_spaces.multiview.architecture import MultiViewArchitecture
from shapenas_trainables.data.loaders import Batch

LossFunction = Callable[[Outputs, Batch, float], Tensor]  # The last argument is the label smoothing.

_SEPARATION_WEIGHT = 3


class LossTerm(NamedTuple):
    """One summand of a training loss.

    Attributes:
        name: Unique within a list of terms.
        function: Returns a scalar. If it is an `nn.Module`, the trainer trains and checkpoints it too.
        weight: A constant, or a scalar tensor that its owner updates in place.
    """

    name: str
    function: LossFunction
    weight: float | Tensor = 1.0


def classification_loss(outputs: Outputs, batch: Batch, label_smoothing: float) -> Tensor:
    """Return the cross-entropy of the logits of `outputs` against `batch`, with `label_smoothing`."""
    return functional.cross_entropy(outputs.logits.float(), batch.labels, label_smoothing=label_smoothing)


def view_loss(outputs: Outputs, batch: Batch, label_smoothing: float) -> Tensor:
    """Return the mean cross-entropy of each view in `outputs` against `batch`, with `label_smoothing`."""
    assert outputs.view_logits is not None
    labels = batch.labels[:, None].expand(outputs.view_logits.shape[:2]).flatten()
    logits = outputs.view_logits.flatten(0, 1).float()
    return functional.cross_entropy(logits, labels, label_smoothing=label_smoothing)


def retrieval_loss(outputs: Outputs, batch: Batch, _label_smoothing: float) -> Tensor:
    """Return the mean positive cosine between descriptors in `outputs` whose classes in `batch` differ.

    The paper's raw sum of inner products starts five orders of magnitude above the other losses.
    """
    return _compute_masked_mean(_compute_cosines(outputs).relu(), batch.labels[:, None] != batch.labels)


def clustering_loss(outputs: Outputs, batch: Batch, label_smoothing: float) -> Tensor:
    """Return the mean cosine distance in `outputs` within the classes of `batch`, plus a separation term."""
    is_same_class = (batch.labels[:, None] == batch.labels).fill_diagonal_(False)
    compactness = _compute_masked_mean(1 - _compute_cosines(outputs), is_same_class)
    return compactness + _SEPARATION_WEIGHT * retrieval_loss(outputs, batch, label_smoothing)


CLASSIFICATION_LOSS = LossTerm("shape", classification_loss)
_MULTIVIEW_TERMS = (CLASSIFICATION_LOSS, LossTerm("view", view_loss), LossTerm("retrieval", retrieval_loss))
LOSS_NAMES = tuple(term.name for term in _MULTIVIEW_TERMS)


def build_classification_loss(_architecture: Architecture) -> list[LossTerm]:
    """Return cross-entropy alone, for any architecture."""
    return [CLASSIFICATION_LOSS]


def build_multiview_loss(architecture: MultiViewArchitecture) -> list[LossTerm]:
    """Return the shape, view and retrieval terms, with the loss weights of `architecture`."""
    return make_multiview_terms(architecture.loss_weights)


def make_multiview_terms(weights: Iterable[float | Tensor]) -> list[LossTerm]:
    """Return the terms of `LOSS_NAMES` with `weights`."""
    return [term._replace(weight=weight) for term, weight in zip(_MULTIVIEW_TERMS, weights, strict=True)]


def compute_loss(
    terms: Sequence[LossTerm], outputs: Outputs, batch: Batch, label_smoothing: float
) -> tuple[Tensor, list[Tensor]]:
    """Apply `terms` to `outputs`, `batch` and `label_smoothing`; return the weighted sum and each value."""
    values = [term.function(outputs, batch, label_smoothing) for term in terms]
    weighted_values = [term.weight * value for term, value in zip(terms, values, strict=True)]
    return torch.stack(weighted_values).sum(), values


def _compute_cosines(outputs: Outputs) -> Tensor:
    normalized = functional.normalize(outputs.descriptor.float(), dim=1)
    return normalized @ normalized.T


def _compute_masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    return (values * mask).sum() / mask.sum().clamp(min=1)
