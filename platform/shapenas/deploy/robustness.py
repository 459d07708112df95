"""Calibrates and scores a trial as `predict` runs it: from files, with the orientation search."""

import json
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.spatial.transform import Rotation

from shapenas.data.cache.preprocessing import load_source
from shapenas.data.dataset import Dataset
from shapenas.data.discovery.shape_file import ShapeFile
from shapenas.deploy.model import Model
from shapenas.deploy.recognition.classifier import Recognition
from shapenas.deploy.recognition.orientation import list_axis_rotations
from shapenas.deploy.trial_loader import load_trial_model
from shapenas.geometry.shape import Shape
from shapenas.model_metadata import REFERENCE_FILENAME
from shapenas.readers.registry import read_content
from shapenas.study.directory import ROBUSTNESS_FILENAME
from shapenas.study.results import Results
from shapenas_trainables.storage.files import get_trial_directory, write_text

logger = logging.getLogger(__name__)

# The search takes about 5 forward passes for a shape as given, and 10 for a rotated one, all on a CPU.
_MAX_SHAPE_COUNT = 200
_LARGE_NETWORK_MACS = 1e9
_MAX_SHAPE_COUNT_FOR_LARGE_NETWORK = 100
_MAX_TIPPED_SHAPE_COUNT = 100
# The preset `smoke` checks a set-up in about a minute, and its scores are not for quoting.
_SMOKE_VALIDATION_COUNT = 10
_SMOKE_TEST_COUNT = 20


def calibrate_search(model: Model, dataset: Dataset, max_shape_count: int = _MAX_SHAPE_COUNT) -> Model:
    """Return `model` with the two settings that need validation files, and not just their descriptors.

    The uprightness score is fitted on tipped shapes. The rejection threshold is fitted on the distances
    that remain after the orientation search, from the given and from a random orientation. Before the
    search, a few shapes in an unusual orientation can make it so high that it rejects nothing.

    Args:
        model: A model that was trained on `dataset`.
        dataset: Supplies the validation files.
        max_shape_count: The limit on the number of files to use.
    """
    if not (model.metadata.can_reorient and (thresholds := model.metadata.thresholds)):
        return model
    files = _sample_files(model, dataset.members["validation"], max_shape_count)
    reference = model.classifier.reference_set
    if model.metadata.pose == "upright":
        reference = reference.fit_uprightness(_compute_tipped_descriptors(model, files))
        model = Model(model.metadata, {**model.files, REFERENCE_FILENAME: reference.serialize()})
    fitted = []
    for rotate in (False, True):
        recognitions = _recognize_files(model, files, rotate=rotate)
        distances = np.array([recognition.distance for recognition in recognitions])
        fitted.append(
            reference.fit_rejection(
                thresholds, distances, np.array(_check_labels(model, files, recognitions))
            )
        )
    thresholds = max(fitted, key=lambda candidate: candidate.rejection)
    return Model(model.metadata.model_copy(update={"thresholds": thresholds}), model.files)


def evaluate_robustness(results: Results, trial_name: str, dataset: Dataset) -> dict[str, float]:
    """Return the metrics in the trial's `robustness.json`, and compute that file if it does not exist.

    The file also has the `novelty` of each scored shape as given and whether it `is_correct`, which are empty
    for a model without a reference set, and the `thresholds` and `upright_weights` from `calibrate_search`.

    Args:
        results: The study's results.
        trial_name: A complete trial.
        dataset: The data of that trial. Of a large test split, evenly spaced shapes are scored.

    Returns:
        The metrics, or none if the files are prepared views or grids, which cannot be rotated.
    """
    output_path = get_trial_directory(results.folder, trial_name) / ROBUSTNESS_FILENAME
    if output_path.exists():
        return dict(json.loads(output_path.read_bytes())["metrics"])
    if dataset.source != "shapes":
        return {}
    model = Model(*load_trial_model(results.folder, results.manifest, results.trial_results[trial_name]))
    is_smoke = results.manifest.settings["preset"] == "smoke"
    files = _sample_files(model, dataset.members["test"], _SMOKE_TEST_COUNT if is_smoke else _MAX_SHAPE_COUNT)
    logger.info("Scoring %s on %d randomly rotated test shapes", trial_name, len(files))
    model = calibrate_search(model, dataset, _SMOKE_VALIDATION_COUNT if is_smoke else _MAX_SHAPE_COUNT)
    given, rotated = (_recognize_files(model, files, rotate=rotate) for rotate in (False, True))
    is_correct = _check_labels(model, files, given)
    metrics: dict[str, float] = {
        "test_unrotated_accuracy": float(np.mean(is_correct)),
        "test_rotated_accuracy": float(np.mean(_check_labels(model, files, rotated))),
        "test_rotated_shape_count": len(files),
    }
    document: dict[str, Any] = {"metrics": metrics, "novelty": [], "is_correct": []}
    if thresholds := model.metadata.thresholds:
        for name, recognitions in (("test_rejection_rate", given), ("test_rotated_rejection_rate", rotated)):
            metrics[name] = float(np.mean([recognition.is_unknown for recognition in recognitions]))
        novelties = [recognition.novelty for recognition in given]
        document |= {"thresholds": thresholds.model_dump(), "novelty": novelties, "is_correct": is_correct}
        document["upright_weights"] = model.classifier.reference_set.upright_weights.tolist()
    write_text(output_path, json.dumps(document))
    return metrics


def _sample_files(model: Model, files: Sequence[ShapeFile], max_count: int) -> list[ShapeFile]:
    is_large = model.metadata.scores.get("shape_macs", 0) > _LARGE_NETWORK_MACS
    count = min(len(files), max_count, _MAX_SHAPE_COUNT_FOR_LARGE_NETWORK if is_large else max_count)
    return [files[index * len(files) // count] for index in range(count)]


def _compute_tipped_descriptors(model: Model, files: Sequence[ShapeFile]) -> NDArray[np.float32]:
    """Return the descriptors of a sample of `files` with each of their five other directions up."""

    def describe_file(file: ShapeFile) -> list[NDArray[np.float32]]:
        shape = load_source(file.paths, read_content, model.metadata.up)
        assert isinstance(shape, Shape)
        return [
            model.classifier.compute_outputs(shape.transform(matrix))[1]
            for matrix in list_axis_rotations(np.eye(3))[1:]
        ]

    with model.open_thread_pool() as pool:
        return np.concatenate(
            list(pool.map(describe_file, _sample_files(model, files, _MAX_TIPPED_SHAPE_COUNT)))
        )


def _recognize_files(model: Model, files: Sequence[ShapeFile], *, rotate: bool) -> list[Recognition]:
    def recognize_file(index: int) -> Recognition:
        shape = load_source(files[index].paths, read_content, model.metadata.up)
        if rotate and isinstance(shape, Shape):
            shape = shape.transform(Rotation.random(rng=np.random.default_rng(index)).as_matrix())
        return model.classifier.recognize(shape)

    with model.open_thread_pool() as pool:
        return list(pool.map(recognize_file, range(len(files))))


def _check_labels(
    model: Model, files: Sequence[ShapeFile], recognitions: Sequence[Recognition]
) -> list[bool]:
    labels = (model.classes[int(recognition.probabilities.argmax())] for recognition in recognitions)
    return [label == file.label for label, file in zip(labels, files, strict=True)]
