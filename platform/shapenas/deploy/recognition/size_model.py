"""Physical size as a second input, for classes that shape alone does not separate.

The network sees no size. Its probability of each class is multiplied by a kernel estimate of the query's
size among the training shapes of that class, of which the most similar ones count most.
"""

import math
from itertools import product

import numpy as np
from numpy.typing import NDArray

from shapenas.deploy.recognition.reference_set import Features, ReferenceSet
from shapenas.errors import SettingsError
from shapenas.geometry.shape import Floats, Indices, Shape
from shapenas.model_metadata import SizeBandwidths
from shapenas.readers.images import PrerenderedViews

MILLIMETERS_PER_UNIT = {"mm": 1.0, "cm": 10.0, "m": 1000.0, "in": 25.4, "ft": 304.8}

_SHAPE_BANDWIDTHS = (3.0, 1.0, 0.5)  # In median validation distances. Of equal results the first is kept.
_LOG_SIZE_BANDWIDTHS = (0.2, 0.1, 0.05, 0.02)
_MIN_DENSITY = 1e-3  # A size that fits no class leaves the network's probabilities as they are.
_MAX_SIZE_RATIO = 2  # Beyond this ratio to every training shape of its class, a shape is unknown.
_MAX_LOG_RATIO = 100  # Keeps the novelty finite for a class without training shapes.
_MAX_VALIDATION_COUNT = 1024

# Size is used only if it removes this fraction of the errors, corrects this fraction of all shapes, and
# wins a sign test by this many standard deviations. Sizes in arbitrary units then stay unused.
_MIN_ERROR_REDUCTION = 0.5
_MIN_ACCURACY_GAIN = 0.03
_MIN_Z_SCORE = 2.5


def parse_units(units: str | None) -> float:
    """Return the millimeters in one of `units`. None stands for millimeters."""
    if units is not None and units not in MILLIMETERS_PER_UNIT:
        raise SettingsError(f"units must be one of {', '.join(MILLIMETERS_PER_UNIT)}; got {units!r}")
    return MILLIMETERS_PER_UNIT[units or "mm"]


def measure_size(shape: Shape | PrerenderedViews, default_millimeters_per_unit: float) -> float:
    """Return the square root of the surface area of `shape` in millimeters, which no rotation changes.

    `default_millimeters_per_unit` applies if the file states no units. Views and grids give NaN.
    """
    if not isinstance(shape, Shape) or shape.grids is not None:
        return math.nan
    return math.sqrt(shape.area) * (shape.millimeters_per_unit or default_millimeters_per_unit)


def compute_size_likelihoods(
    reference: ReferenceSet,
    distances: Floats,
    sizes: Floats,
    bandwidths: SizeBandwidths,
    class_count: int,
) -> Floats:
    """Return the factor for each query's probability of each class, (query, class).

    Args:
        reference: The training shapes, with their sizes.
        distances: From `reference.compute_distances`, (query, training shape).
        sizes: The size of each query.
        bandwidths: The widths of the two kernels.
        class_count: The number of classes.
    """
    size_kernel = np.exp(-0.5 * (np.log(sizes[:, None] / reference.sizes) / bandwidths.log_size) ** 2)
    likelihoods = np.full((len(sizes), class_count), _MIN_DENSITY)
    for label in np.unique(reference.labels):
        is_member = reference.labels == label
        weights = _compute_kernel_weights(distances[:, is_member], bandwidths.distance)
        likelihoods[:, label] += (weights * size_kernel[:, is_member]).sum(axis=1)
    return likelihoods


def compute_size_novelty(reference: ReferenceSet, size: float, label: int) -> float:
    """Return how implausible `size` is for the class `label` of `reference`. Above 1, it is unknown."""
    log_ratios = np.abs(np.log(size / reference.sizes[reference.labels == label]))
    return float(log_ratios.min(initial=_MAX_LOG_RATIO)) / math.log(_MAX_SIZE_RATIO)


def fit_size_bandwidths(
    reference: ReferenceSet,
    validation: Features,
    probabilities: NDArray[np.floating],
    labels: Indices,
    median_distance: float,
) -> SizeBandwidths | None:
    """Return the bandwidths with which size corrects most errors, or None if the classes do not need size.

    The errors are the network's on the validation shapes. Since those are few, the errors of leave-one-out
    nearest-neighbor classification of the training shapes count as well.

    Args:
        reference: The training shapes, with their sizes.
        validation: The features of the validation shapes.
        probabilities: Their calibrated class probabilities.
        labels: Their class indices.
        median_distance: Their median distance to the nearest training shape.
    """
    if not (np.isfinite(reference.sizes).all() and np.isfinite(validation.sizes).all()):
        return None
    class_count = probabilities.shape[1]
    rows = slice(None, None, -(-len(labels) // _MAX_VALIDATION_COUNT))
    indices, training_distances = reference.compute_leave_one_out_distances()
    neighbor_weights = _compute_kernel_weights(training_distances, median_distance)
    training_probabilities = neighbor_weights @ (reference.labels[:, None] == np.arange(class_count))
    distances = np.concatenate(
        [reference.compute_distances(validation.select_rows(rows)), training_distances]
    )
    probabilities = np.concatenate([probabilities[rows], training_probabilities])
    labels = np.concatenate([labels[rows], reference.labels[indices]])
    sizes = np.concatenate([validation.sizes[rows], reference.sizes[indices]])
    was_correct = probabilities.argmax(axis=1) == labels
    min_gain = max(_MIN_ERROR_REDUCTION * (~was_correct).sum(), _MIN_ACCURACY_GAIN * len(labels))
    if (~was_correct).sum() < min_gain:
        return None

    best, best_gain = None, 0
    for distance, log_size in product(_SHAPE_BANDWIDTHS, _LOG_SIZE_BANDWIDTHS):
        bandwidths = SizeBandwidths(distance=distance * median_distance, log_size=log_size)
        likelihoods = compute_size_likelihoods(reference, distances, sizes, bandwidths, class_count)
        is_correct = (probabilities * likelihoods).argmax(axis=1) == labels
        gain, change_count = is_correct.sum() - was_correct.sum(), (is_correct != was_correct).sum()
        if gain > best_gain and gain >= max(min_gain, _MIN_Z_SCORE * math.sqrt(change_count)):
            best, best_gain = bandwidths, gain
    return best


def _compute_kernel_weights(distances: Floats, bandwidth: float) -> Floats:
    """Return Gaussian weights of `distances` (query, shape) that sum to 1 for each query."""
    exponents = -0.5 * (distances.clip(max=1e3) / bandwidth) ** 2
    weights = np.exp(exponents - exponents.max(axis=1, keepdims=True))
    return np.asarray(weights / weights.sum(axis=1, keepdims=True))
