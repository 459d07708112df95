"""The classification errors and nearest neighbours of one trial on the test split."""

import io
from base64 import b64encode
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from PIL import Image

from shapenas.report.formats import Number
from shapenas.study.samples import Samples
from shapenas_trainables.evaluation.predictions import TestPredictions

_MAX_ERROR_COUNT = 16


class Tile(NamedTuple):
    """A thumbnail of one test shape, with its caption."""

    image_url: str  # A data URL.
    filename: str
    caption: str
    is_wrong: bool


def make_class_table(predictions: TestPredictions, classes: Sequence[str]) -> pd.DataFrame:
    """Return the accuracy and the most frequent error for each of `classes` in `predictions`."""
    rows = []
    for label, name in enumerate(classes):
        predicted = predictions.predicted[predictions.labels == label]
        error_counts = np.bincount(predicted[predicted != label], minlength=1)
        most_confused = (
            f"{classes[int(error_counts.argmax())]} ({error_counts.max()})" if error_counts.any() else ""
        )
        accuracy = Number.from_fraction((predicted == label).mean() if len(predicted) else np.nan)
        rows.append((name, len(predicted), accuracy, most_confused))
    return pd.DataFrame(rows, columns=["Class", "Test shapes", "Accuracy", "Most often taken for"])


def list_confident_errors(
    predictions: TestPredictions, samples: Samples, classes: Sequence[str]
) -> list[Tile]:
    """Return tiles of the misclassified `samples`, in descending order of confidence."""
    wrong_indices = np.flatnonzero(predictions.labels != predictions.predicted)
    return [
        _make_tile(
            samples,
            i,
            f"{classes[predictions.labels[i]]} → {classes[predictions.predicted[i]]}, "
            f"{predictions.confidence[i]:.0%}",
        )
        for i in wrong_indices[np.argsort(-predictions.confidence[wrong_indices], kind="stable")][
            :_MAX_ERROR_COUNT
        ]
    ]


def list_neighbors(
    predictions: TestPredictions, samples: Samples, classes: Sequence[str]
) -> list[list[Tile]]:
    """Return one row of tiles per stored query: the query, then its nearest test `samples`."""
    labels = predictions.labels
    return [
        [_make_tile(samples, i, classes[labels[i]], labels[i] != labels[row[0]]) for i in row]
        for row in predictions.neighbours
    ]


def _make_tile(samples: Samples, index: int, caption: str, is_wrong: bool = False) -> Tile:
    Image.fromarray(samples.thumbnails[index]).save(content := io.BytesIO(), "PNG")
    return Tile(
        f"data:image/png;base64,{b64encode(content.getvalue()).decode()}",
        samples.names[index],
        caption,
        is_wrong,
    )
