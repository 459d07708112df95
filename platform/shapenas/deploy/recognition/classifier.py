"""Classifies one loaded shape: the network, the orientation search, size and rejection."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shapenas.data.discovery.listing import SourceType
from shapenas.deploy.recognition.orientation import Candidate, search_orientation
from shapenas.deploy.recognition.reference_set import Features, ReferenceSet
from shapenas.deploy.recognition.size_model import (
    compute_size_likelihoods,
    compute_size_novelty,
    measure_size,
)
from shapenas.deploy.runtime.onnx_session import InferenceFunction
from shapenas.geometry.frames import PROPORTION_COUNT, compute_proportions
from shapenas.geometry.protocols import GRID_SIZE
from shapenas.geometry.shape import Floats, Shape
from shapenas.model_metadata import (
    REFERENCE_FILENAME,
    ModelMetadata,
)
from shapenas.readers.images import PrerenderedViews
from shapenas.readers.registry import Up


class PredictionOptions(NamedTuple):
    """The validated arguments of `Model.predict`, and the threads for one shape's orientation search."""

    up: Up = "z"
    top: int = 1
    reject: bool = True
    reorient: bool = True
    millimeters_per_unit: float = 1.0
    search_thread_count: int = 1


_DEFAULT_OPTIONS = PredictionOptions()


class Recognition(NamedTuple):
    """A model's result for one shape.

    Attributes:
        probabilities: The probability of each class.
        novelty: As in `Prediction`.
        distance: The distance to the nearest training shape. NaN if the model has no reference set.
    """

    probabilities: Floats
    novelty: float | None = None
    distance: float = math.nan

    @property
    def is_unknown(self) -> bool:
        """Whether the shape is beyond the threshold of rejection."""
        return self.novelty is not None and self.novelty > 1


class ShapeClassifier:
    """The computation of a model, without its file handling.

    Args:
        metadata: The model's metadata.
        files: The model's files, by filename.
        run_network: Runs the network on a batch of one encoded shape.
    """

    def __init__(
        self, metadata: ModelMetadata, files: Mapping[str, bytes], run_network: InferenceFunction
    ) -> None:
        self.metadata, self._files, self._run_network = metadata, files, run_network

    def recognize(
        self, shape: Shape | PrerenderedViews, options: PredictionOptions = _DEFAULT_OPTIONS
    ) -> Recognition:
        """Classify a loaded `shape`. Of `options`, the search and the units apply."""
        if self.metadata.thresholds is None:
            return Recognition(self.compute_outputs(shape)[0].astype(np.float64))
        best = self.orient_shape(shape, options)
        if self.metadata.size_bandwidths:
            sizes = np.array([measure_size(shape, options.millimeters_per_unit)])
            return self.apply_reference_set(best.probabilities, best.features._replace(sizes=sizes))
        return self.apply_reference_set(best.probabilities, best.features)

    def orient_shape(
        self, shape: Shape | PrerenderedViews, options: PredictionOptions = _DEFAULT_OPTIONS
    ) -> Candidate:
        """Return `shape` as the network should see it, with its outputs. This needs a reference set.

        The shape is rotated only if `options.reorient` is true and the model was trained on meshes.
        """
        proportions = (
            compute_proportions(shape) if isinstance(shape, Shape) else np.full(PROPORTION_COUNT, np.nan)
        )

        def evaluate_candidate(rotated: Shape | PrerenderedViews) -> Candidate:
            probabilities, descriptor = self.compute_outputs(rotated)
            features = Features(descriptor[None], proportions[None], np.array([np.nan]))
            distance = float(self.reference_set.compute_distances(features).min())
            uprightness = float(self.reference_set.compute_uprightness(features.descriptors)[0])
            return Candidate(rotated, probabilities, features, distance, uprightness)

        given = evaluate_candidate(shape)
        if not (options.reorient and self.metadata.can_reorient):
            return given
        return search_orientation(given, evaluate_candidate, self.metadata, options.search_thread_count)

    def apply_reference_set(self, probabilities: NDArray[np.floating], features: Features) -> Recognition:
        """Compare the network's `probabilities` and the `features` of one shape with the training set."""
        thresholds, bandwidths = self.metadata.thresholds, self.metadata.size_bandwidths
        posterior = probabilities.astype(np.float64)
        if thresholds is None:
            return Recognition(posterior)
        reference = self.reference_set
        distances = reference.compute_distances(features)
        distance, size = float(distances.min()), float(features.sizes[0])
        novelty = distance / thresholds.rejection
        if bandwidths and not math.isnan(size):
            posterior *= compute_size_likelihoods(
                reference, distances, features.sizes, bandwidths, len(posterior)
            )[0]
            posterior /= posterior.sum()
            novelty = max(novelty, compute_size_novelty(reference, size, int(posterior.argmax())))
        return Recognition(posterior, novelty, distance)

    def compute_outputs(
        self, shape: Shape | PrerenderedViews
    ) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Return the network's class probabilities and unit descriptor for `shape` in its own orientation."""
        source: SourceType = (
            "views" if isinstance(shape, PrerenderedViews) else "shapes" if shape.grids is None else "voxels"
        )
        self.metadata.check_source(source)
        network_input = self.metadata.representation.to_network_input(shape)  # type: ignore[arg-type]
        probabilities, descriptors = self._run_network(network_input[None])
        return probabilities[0], descriptors[0]

    @cached_property
    def descriptor_length(self) -> int:
        """The number of values in a descriptor."""
        metadata = self.metadata
        row_count, *image_shape = metadata.representation.row_shape
        sample_shape = image_shape if metadata.views else 3 * [GRID_SIZE]
        return int(self._run_network(np.zeros((1, row_count, *sample_shape), np.float32))[1].shape[1])

    @cached_property
    def reference_set(self) -> ReferenceSet:
        """The training shapes. Only a model with `metadata.thresholds` has them."""
        return ReferenceSet.deserialize(self._files[REFERENCE_FILENAME])
