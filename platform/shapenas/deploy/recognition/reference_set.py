"""A model's training shapes, and the distance of a new shape to them.

The distance is that to the nearest neighbor (Sun et al., 2022). It compares the network's descriptors in a
Mahalanobis metric (Lee et al., 2018), which discounts the directions in which the shapes of one class
differ, and also the shapes' proportions, which do not depend on the orientation.
"""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from shapenas.geometry.shape import Floats, Indices
from shapenas.model_metadata import DistanceThresholds

_MAX_SHAPE_COUNT = 16384  # Bounds the model's size, and the time of one query to about a millisecond.
_MAX_COVARIANCE_SAMPLE_COUNT = 2048
_MAX_COMPONENT_COUNT = 256
_QUERIES_PER_BATCH = 512
_SHRINKAGE = 0.1  # Added to each within-class variance, as a fraction of their mean.
_PROPORTION_WEIGHT = 0.5  # The median distance in proportions, as a fraction of that in descriptors.
_MIN_DISTANCE = 2e-3  # The rounding error of a float16 descriptor stays below it.
_MIN_SEPARATION = 1.0  # A smaller squared distance between upright and tipped shapes scales the score down.

# Quantiles of the validation shapes' distances. Above the median, a piece of furniture that lies on its side
# often passes for an upright one of another class.
_SKIP_SEARCH_QUANTILE = 0.5
_STOP_SEARCH_QUANTILE = 0.8
_REJECTION_QUANTILE = 0.97


class Features(NamedTuple):
    """What is compared of some shapes. Prepared views and grids have NaN as proportions and size.

    Attributes:
        descriptors: The network's descriptors, (shape, feature).
        proportions: The results of `compute_proportions`, (shape, 6).
        sizes: The results of `measure_size`, (shape,).
    """

    descriptors: NDArray[np.floating]
    proportions: Floats
    sizes: Floats

    def select_rows(self, rows: Indices | slice) -> Features:
        """Return the features of the shapes at `rows`."""
        return Features(self.descriptors[rows], self.proportions[rows], self.sizes[rows])


@dataclass(frozen=True, eq=False)
class ReferenceSet:
    """The training shapes of a model, as `reference.safetensors` stores them.

    Attributes:
        mean: The mean unit descriptor, (feature,).
        components: The scaled principal directions of variation within classes, (feature, component).
        points: The descriptors in the Mahalanobis metric, (shape, feature).
        proportions: The proportions, (shape, 6).
        proportion_scale: The factor of a distance in proportions, (1,). Zero if any shape has none.
        sizes: The size of each shape.
        labels: The class index of each shape.
        upright_weights: The linear function of `compute_uprightness`, with its offset last, (feature + 1,).
            Zero until `fit_uprightness` has run.
    """

    mean: NDArray[np.float32]
    components: NDArray[np.float32]
    points: NDArray[np.float16]
    proportions: Floats
    proportion_scale: Floats
    sizes: Floats
    labels: Indices
    upright_weights: Floats

    @classmethod
    def fit(cls, train: Features, labels: Indices, validation: Features) -> Self:
        """Return the set of the `train` shapes with `labels`. `validation` sets the weight of proportions."""
        indices = _select_balanced(labels, _MAX_SHAPE_COUNT)
        train, labels = train.select_rows(indices), labels[indices].astype(np.int64)
        unit = _normalize(train.descriptors)
        mean, components = unit.mean(axis=0), _fit_components(unit, labels)
        points = _project(unit, mean, components).astype(np.float16)
        weights = np.zeros(len(mean) + 1)
        reference = cls(
            mean, components, points, train.proportions, np.zeros(1), train.sizes, labels, weights
        )
        if not (np.isfinite(train.proportions).all() and np.isfinite(validation.proportions).all()):
            return reference
        sample = validation.select_rows(slice(None, None, -(-len(validation.sizes) // _QUERIES_PER_BATCH)))
        descriptor_distance, proportion_distance = (
            max(float(np.median(distances.min(axis=1))), _MIN_DISTANCE)
            for distances in (
                reference.compute_distances(sample),
                np.sqrt(_compute_squared_distances(sample.proportions, train.proportions)),
            )
        )
        scale = _PROPORTION_WEIGHT * descriptor_distance / proportion_distance
        return replace(reference, proportion_scale=np.array([scale]))

    @classmethod
    def deserialize(cls, content: bytes) -> Self:
        """Return the reference set that `serialize` wrote as `content`."""
        arrays: dict[str, Any] = safetensors.numpy.load(content)
        return cls(**arrays)

    def serialize(self) -> bytes:
        """Return the content of `reference.safetensors`."""
        arrays = {field.name: np.ascontiguousarray(getattr(self, field.name)) for field in fields(self)}
        return safetensors.numpy.save(arrays)

    def compute_distances(self, queries: Features) -> Floats:
        """Return the distance from each of `queries` to each training shape, (query, shape)."""
        points = _project(_normalize(queries.descriptors), self.mean, self.components)
        return self._combine_distances(points, queries.proportions)

    def compute_nearest_distances(self, queries: Features) -> Floats:
        """Return the distance from each of `queries` to its nearest training shape."""
        starts = range(0, len(queries.sizes), _QUERIES_PER_BATCH)
        batches = (queries.select_rows(slice(start, start + _QUERIES_PER_BATCH)) for start in starts)
        return np.concatenate([self.compute_distances(batch).min(axis=1) for batch in batches])

    def compute_leave_one_out_distances(self) -> tuple[Indices, Floats]:
        """Return the indices of a sample of training shapes, and their distances to all other ones."""
        indices = _select_balanced(self.labels, _QUERIES_PER_BATCH)
        distances = self._combine_distances(self._float_points[indices], self.proportions[indices])
        distances[np.arange(len(indices)), indices] = np.inf
        return indices, distances

    def fit_uprightness(self, tipped_descriptors: NDArray[np.floating]) -> Self:
        """Return the set with Fisher's discriminant between its shapes and `tipped_descriptors`.

        An unusual shape is far from the training shapes in every orientation, and its distance is then a poor
        guide. Its descriptor still shows whether it stands as they do.
        """
        tipped = _project(_normalize(tipped_descriptors), self.mean, self.components).astype(np.float64)
        covariance = np.cov(np.concatenate([self._float_points, tipped]), rowvar=False)
        floor = _SHRINKAGE * np.trace(covariance) / len(covariance) + 1e-12
        difference = self._float_points.mean(axis=0) - tipped.mean(axis=0)
        weights = np.linalg.solve(covariance + floor * np.eye(len(covariance)), difference)
        weights /= max(weights @ difference, _MIN_SEPARATION)
        return replace(self, upright_weights=np.append(weights, -weights @ tipped.mean(axis=0)))

    def compute_uprightness(self, descriptors: NDArray[np.floating]) -> Floats:
        """Return a score for each of `descriptors`: about 0 for a tipped shape, and at most 1 if upright."""
        points = _project(_normalize(descriptors), self.mean, self.components)
        return np.asarray(np.minimum(1, points @ self.upright_weights[:-1] + self.upright_weights[-1]))

    def fit_thresholds(self, distances: Floats, is_correct: NDArray[np.bool_]) -> DistanceThresholds:
        """Return the thresholds for validation shapes at `distances`, each of which `is_correct` or not."""
        quantiles = np.quantile(distances, [_SKIP_SEARCH_QUANTILE, _STOP_SEARCH_QUANTILE])
        skip_search, stop_search = quantiles.clip(min=_MIN_DISTANCE).tolist()
        thresholds = DistanceThresholds(
            skip_search=skip_search, stop_search=stop_search, rejection=stop_search
        )
        return self.fit_rejection(thresholds, distances, is_correct)

    def fit_rejection(
        self, thresholds: DistanceThresholds, distances: Floats, is_correct: NDArray[np.bool_]
    ) -> DistanceThresholds:
        """Return `thresholds` with the rejection that accepts 97% of the correctly labelled shapes.

        Mislabelled shapes do not count: they are often far from all others, and rejecting them is no loss.

        Args:
            thresholds: The thresholds of the orientation search.
            distances: From each validation shape to its nearest training shape.
            is_correct: Whether each validation shape gets its own label.
        """
        distances = distances[is_correct] if is_correct.any() else distances
        # Weibull's estimate is the one under which a new shape is accepted with the quantile's probability.
        limits = [thresholds.stop_search, np.quantile(distances, _REJECTION_QUANTILE, method="weibull")]
        if (len(distances) + 1) * _REJECTION_QUANTILE > len(distances):  # Even the largest is too small.
            limits.append(
                np.quantile(self.compute_leave_one_out_distances()[1].min(axis=1), _REJECTION_QUANTILE)
            )
        return thresholds.model_copy(update={"rejection": float(max(limits))})

    @cached_property
    def _float_points(self) -> NDArray[np.float32]:
        return self.points.astype(np.float32)

    def _combine_distances(self, points: NDArray[np.float32], proportions: Floats) -> Floats:
        squared = _compute_squared_distances(points, self._float_points)
        proportion_terms = np.nan_to_num(_compute_squared_distances(proportions, self.proportions))
        return np.asarray(np.sqrt(squared + self.proportion_scale**2 * proportion_terms))


def _compute_squared_distances(queries: NDArray[np.floating], points: NDArray[np.floating]) -> Floats:
    norms = np.einsum("ij,ij->i", queries, queries)[:, None] + np.einsum("ij,ij->i", points, points)
    return np.asarray((norms - 2 * queries @ points.T).clip(min=0), np.float64)


def _fit_components(unit: NDArray[np.float32], labels: Indices) -> NDArray[np.float32]:
    """Return components with which `_project` scales a direction by sqrt(floor / (variance + floor))."""
    residuals = unit.copy()
    for label in np.unique(labels):
        residuals[labels == label] -= unit[labels == label].mean(axis=0)
    residuals = residuals[_select_balanced(labels, _MAX_COVARIANCE_SAMPLE_COUNT)]
    _, singular_values, directions = np.linalg.svd(residuals, full_matrices=False)
    variances = singular_values**2
    floor = _SHRINKAGE * variances.sum() / unit.shape[1] + 1e-12
    components = directions.T * np.sqrt(1 - np.sqrt(floor / (variances + floor)))
    return np.asarray(components[:, :_MAX_COMPONENT_COUNT], np.float32)


def _normalize(descriptors: NDArray[np.floating]) -> NDArray[np.float32]:
    values = descriptors.astype(np.float32)
    return np.asarray(values / np.linalg.norm(values, axis=1, keepdims=True).clip(min=1e-12))


def _project(
    unit: NDArray[np.float32], mean: NDArray[np.float32], components: NDArray[np.float32]
) -> NDArray[np.float32]:
    centered = unit - mean
    return centered - centered @ components @ components.T


def _select_balanced(labels: Indices, max_count: int) -> Indices:
    """Return at most `max_count` indices into `labels`, taken from the classes in turn."""
    ranks = np.empty(len(labels), np.int64)
    for label in np.unique(labels):
        ranks[labels == label] = np.arange((labels == label).sum())
    return np.sort(np.argsort(ranks, kind="stable")[:max_count])
