"""Adds the reference set, its thresholds and any use of size to a trained model."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from shapenas.deploy.recognition.reference_set import Features, ReferenceSet
from shapenas.deploy.recognition.size_model import fit_size_bandwidths
from shapenas.geometry.shape import Indices
from shapenas.model_metadata import REFERENCE_FILENAME, ModelMetadata


def add_reference_set(
    metadata: ModelMetadata,
    files: Mapping[str, bytes],
    train: Features,
    train_labels: Indices,
    validation: Features,
    validation_labels: Indices,
    validation_probabilities: NDArray[np.floating],
) -> tuple[ModelMetadata, dict[str, bytes]]:
    """Return `metadata` and `files` with the reference set, and with the settings fitted on validation data.

    Args:
        metadata: The model's metadata.
        files: The model's files, by filename.
        train: The features of the training shapes.
        train_labels: Their class indices.
        validation: The features of the validation shapes.
        validation_labels: Their class indices.
        validation_probabilities: The network's calibrated probabilities for them.
    """
    if not (np.isfinite(train.descriptors).all() and np.isfinite(validation.descriptors).all()):
        return metadata, dict(files)  # Training diverged, so distances are undefined.
    reference = ReferenceSet.fit(train, train_labels, validation)
    is_correct = validation_probabilities.argmax(axis=1) == validation_labels
    thresholds = reference.fit_thresholds(reference.compute_nearest_distances(validation), is_correct)
    size_bandwidths = fit_size_bandwidths(
        reference, validation, validation_probabilities, validation_labels, thresholds.skip_search
    )
    metadata = metadata.model_copy(update={"thresholds": thresholds, "size_bandwidths": size_bandwidths})
    return metadata, {**files, REFERENCE_FILENAME: reference.serialize()}
