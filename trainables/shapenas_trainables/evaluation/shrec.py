"""Retrieval metrics of the 2016 and 2017 SHREC tracks on ShapeNetCore55."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from shapenas_trainables.data.cached_dataset import ShrecLabels

MAX_RESULT_COUNT = 1000
SHREC_METRIC_NAMES = ("precision", "recall", "f1", "2016_map", "2016_ndcg", "2017_map", "2017_ndcg")

IntArray = NDArray[np.int64]


def compute_query_metrics(gains: IntArray, class_gains: IntArray) -> list[float]:
    """Return one query's metrics, ordered as `SHREC_METRIC_NAMES`.

    Args:
        gains: Graded relevance of each result in the ranked list.
        class_gains: Graded relevance of every shape in the query's class.
    """
    relevant_count = min(len(class_gains), MAX_RESULT_COUNT)
    ranks = 1 + np.flatnonzero(gains)
    if not (hit_count := len(ranks)):
        return [0.0] * len(SHREC_METRIC_NAMES)
    precision_sum = (np.arange(1, hit_count + 1) / ranks).sum()
    return [
        hit_count / len(gains),
        hit_count / relevant_count,
        2 * hit_count / (len(gains) + relevant_count),
        precision_sum / hit_count,
        _compute_dcg(gains) / _compute_dcg(np.sort(gains)[::-1]),
        precision_sum / relevant_count,
        _compute_dcg(gains[:relevant_count]) / _compute_dcg(np.sort(class_gains)[::-1][:relevant_count]),
    ]


def iterate_ranked_lists(
    descriptors: NDArray[np.float32], predicted: IntArray
) -> Iterator[tuple[IntArray, NDArray[np.float32]]]:
    """Yield each shape's results and their cosine distances between `descriptors`.

    A list holds the query, followed by the other shapes with the same class in `predicted`.
    """
    normalized = descriptors / np.linalg.norm(descriptors, axis=1, keepdims=True).clip(min=1e-12)
    members = {label: np.flatnonzero(predicted == label) for label in np.unique(predicted)}
    member_descriptors = {label: normalized[indices] for label, indices in members.items()}
    # Shapes are ordered by class, so their index must not break ties.
    tie_breakers = np.random.default_rng(0).permutation(len(normalized))
    for query, label in enumerate(predicted):
        indices = members[label]
        cosines = member_descriptors[label] @ normalized[query]
        distances = np.where(indices == query, 0, (1 - cosines).clip(min=0))
        order = np.lexsort((tie_breakers[indices], distances, indices != query))[:MAX_RESULT_COUNT]
        yield indices[order], distances[order]


def compute_shrec_metrics(
    descriptors: NDArray[np.float32], predicted: IntArray, labels: ShrecLabels, output_directory: Path | None
) -> dict[str, float]:
    """Return the micro and macro averages of every SHREC metric.

    Args:
        descriptors: One row for each test shape.
        predicted: Predicted class of each shape.
        labels: True classes and subclasses.
        output_directory: If given, receives the ranked lists in the submission format.
    """
    codes = np.unique([labels.classes, labels.subclasses], return_inverse=True)[1]
    classes, subclasses = codes.reshape(2, -1)
    submission_directory = output_directory / f"test_{labels.version}" if output_directory else None
    if submission_directory:
        submission_directory.mkdir(parents=True, exist_ok=True)
    rows = []
    for query, (indices, distances) in enumerate(iterate_ranked_lists(descriptors, predicted)):
        grades = np.where(subclasses == subclasses[query], 3, np.where(subclasses == classes[query], 2, 1))
        gains = grades * (classes == classes[query])
        rows.append(compute_query_metrics(gains[indices], gains[gains > 0]))
        if submission_directory:
            results = zip(indices.tolist(), distances.tolist(), strict=True)
            lines = "".join(f"{labels.ids[index]} {distance:.6f}\n" for index, distance in results)
            (submission_directory / labels.ids[query]).write_text(lines, encoding="utf-8")
    by_query = np.array(rows)
    by_class = np.array([by_query[classes == label].mean(axis=0) for label in np.unique(classes)])
    return {
        f"shrec_{average}_{name}": value
        for average, table in (("micro", by_query), ("macro", by_class))
        for name, value in zip(SHREC_METRIC_NAMES, table.mean(axis=0).tolist(), strict=True)
    }


def _compute_dcg(gains: IntArray) -> float:
    return float(gains @ (1 / np.log2(np.arange(1, len(gains) + 1).clip(min=2))))
