"""A network's predictions on the test split, stored for the report."""

import io
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

PREDICTIONS_FILENAME = "answers.npz"
_MAX_QUERY_COUNT = 10
_NEIGHBOR_COUNT = 7


class TestPredictions(NamedTuple):
    """The label, predicted class and confidence of each test shape, and a few retrieval examples."""

    labels: NDArray[np.int64]
    predicted: NDArray[np.int64]
    confidence: NDArray[np.float32]
    neighbours: NDArray[np.int64]  # Each row is a query's index, followed by its nearest neighbors'.

    @classmethod
    def from_outputs(cls, probabilities: Tensor, descriptors: Tensor, labels: NDArray[np.int64]) -> Self:
        """Summarize `probabilities` (shape, class) and `descriptors` (shape, feature) against `labels`.

        A query is the first shape of its class. Shapes are ordered by hash, so the choice is unbiased.
        """
        first_indices = np.unique(labels, return_index=True)[1]
        query_count = min(len(first_indices), _MAX_QUERY_COUNT)
        queries = first_indices[np.linspace(0, len(first_indices) - 1, query_count).astype(int)]
        normalized = functional.normalize(descriptors, dim=1).numpy()
        cosines = normalized[queries] @ normalized.T
        cosines[np.arange(len(queries)), queries] = np.inf
        confidence, predicted = probabilities.max(dim=1)
        neighbors = np.argsort(-cosines)[:, : 1 + _NEIGHBOR_COUNT]
        return cls(labels, predicted.numpy(), confidence.numpy(), neighbors)

    @classmethod
    def load(cls, trial_directory: Path) -> Self | None:
        """Read the predictions in `trial_directory`; return None for a trial from before study format 5."""
        if not (trial_directory / PREDICTIONS_FILENAME).exists():
            return None
        with np.load(trial_directory / PREDICTIONS_FILENAME) as arrays:
            return cls(**arrays)

    def serialize(self) -> bytes:
        """Return the content of the file that `load` reads."""
        np.savez_compressed(buffer := io.BytesIO(), **self._asdict())
        return buffer.getvalue()
