"""Writes a study's trial as a self-contained model directory."""

import logging
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from shapenas.data.dataset import Dataset, prepare_dataset
from shapenas.data.split_config import SplitConfig
from shapenas.deploy.mlflow_flavor import add_mlflow_files
from shapenas.deploy.model import Model
from shapenas.deploy.recognition.fitting import add_reference_set
from shapenas.deploy.recognition.reference_set import Features
from shapenas.deploy.robustness import calibrate_search
from shapenas.deploy.runtime.onnx_conversion import export_onnx
from shapenas.deploy.trial_loader import load_trial_model
from shapenas.errors import ModelError
from shapenas.geometry.shape import Indices
from shapenas.model_metadata import (
    METADATA_FILENAME,
    MLFLOW_FILENAME,
    ONNX_FILENAME,
    PENDING_DIRECTORY_NAME,
    REFERENCE_FILENAME,
    read_model,
)
from shapenas.study.directory import ROBUSTNESS_FILENAME
from shapenas.study.results import Results
from shapenas_trainables.data.loaders import LOADERS
from shapenas_trainables.evaluation.calibration import compute_shape_probabilities, fit_temperature
from shapenas_trainables.evaluation.evaluator import compute_predictions
from shapenas_trainables.storage.files import SAFETENSORS_FILENAME, LocalStorage, get_trial_directory

logger = logging.getLogger(__name__)

_STAGING_DIRECTORY_NAME = ".staging"


def export_trial(
    results: Results, trial_name: str, output_directory: Path, data_path: Path | None, *, replace: bool
) -> Model:
    """Export a trial, and return the model as written.

    Args:
        results: The study's results.
        trial_name: The trial to export.
        output_directory: The model's directory.
        data_path: The study's data. It calibrates the search and rejection of a trial other than the chosen
            one, and gives a trial of an earlier release its reference set and temperature.
        replace: Whether to overwrite another model in `output_directory`.
    """
    model = Model(*load_trial_model(results.folder, results.manifest, results.trial_results[trial_name]))
    _check_output_directory(output_directory, model, replace)
    if data_path is None:
        _check_completeness(model, results)
    else:
        dataset = _prepare_trial_dataset(model, results, data_path)
        model = calibrate_search(
            model if model.metadata.thresholds else _fit_from_dataset(model, dataset), dataset
        )
    with suppress(ModelError):
        metadata, files = read_model(output_directory)
        has_same_metadata = metadata.model_copy(update={"sha256": {}}) == model.metadata
        if has_same_metadata and model.files.items() < files.items():
            logger.info("%s already holds %s", output_directory, trial_name)
            return Model(metadata, files)
    logger.info("Exporting %s to ONNX", trial_name)
    files = add_mlflow_files(model.metadata, {**model.files, ONNX_FILENAME: export_onnx(model.recogniser)})
    write_model_directory(output_directory, files)
    return Model(*read_model(output_directory))


def write_model_directory(directory: Path, files: Mapping[str, bytes]) -> None:
    """Replace the model in `directory` with `files`, by filename, either completely or not at all.

    The files are staged inside `directory`, which may be a mount point or hold files of the user. One rename
    commits them: from then on `read_model` finds each new file, whether or not it has been moved yet.
    """
    staging_directory = directory / _STAGING_DIRECTORY_NAME
    _apply_pending_files(directory)
    shutil.rmtree(staging_directory, ignore_errors=True)  # Left by a killed export.
    try:
        LocalStorage(staging_directory).write(files)
        staging_directory.rename(directory / PENDING_DIRECTORY_NAME)
    except OSError as error:
        raise ModelError(f"cannot write {directory}: {error.strerror}. Its files are unchanged") from error
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)
    _apply_pending_files(directory)
    if REFERENCE_FILENAME not in files:
        (directory / REFERENCE_FILENAME).unlink(missing_ok=True)


def _apply_pending_files(directory: Path) -> None:
    if (pending_directory := directory / PENDING_DIRECTORY_NAME).is_dir():
        for path in list(pending_directory.iterdir()):
            path.replace(directory / path.name)
        pending_directory.rmdir()


def _check_output_directory(directory: Path, model: Model, replace: bool) -> None:
    if not directory.exists():
        return
    if not directory.is_dir():
        raise ModelError(f"{directory} is a file; --to must be a directory")
    _apply_pending_files(directory)
    weights_path = directory / SAFETENSORS_FILENAME
    if weights_path.is_file() and weights_path.read_bytes() == model.files[SAFETENSORS_FILENAME]:
        return
    if (directory / METADATA_FILENAME).exists() and (directory / MLFLOW_FILENAME).exists():
        if not replace:
            raise ModelError(f"{directory} holds another model; pass --replace, or choose another --to")
    elif any(not path.name.startswith(".") for path in directory.iterdir()):
        raise ModelError(f"{directory} is not empty; choose another --to")


def _check_completeness(model: Model, results: Results) -> None:
    metadata, data_name = model.metadata, results.manifest.data_name
    robustness_path = get_trial_directory(results.folder, metadata.trial) / ROBUSTNESS_FILENAME
    if metadata.temperature is None:
        raise ModelError(
            f"{metadata.trial} is from a release that did not calibrate confidences; "
            f"give its data, {data_name}, as --data"
        )
    if metadata.thresholds is None:
        logger.warning(
            "%s has no training descriptors, so its model accepts only the training orientation and reports "
            "no unknown shapes. To add them, give its data, %s, as --data",
            metadata.trial,
            data_name,
        )
    elif model.metadata.can_reorient and not robustness_path.exists():
        logger.warning(
            "`run` calibrated the orientation search only for the chosen trial, so %s rejects fewer unknown "
            "shapes and orients fewer correctly. To calibrate it, give its data, %s, as --data",
            metadata.trial,
            data_name,
        )


def _prepare_trial_dataset(model: Model, results: Results, data_path: Path) -> Dataset:
    metadata = model.metadata
    split_config = SplitConfig.from_settings(results.get_trial_settings(metadata.trial))
    dataset = prepare_dataset(data_path, [metadata.representation], split_config)
    if dataset.fingerprint != metadata.data_fingerprint:
        raise ModelError(
            f"{data_path} is not the data that {metadata.trial} was trained on, {results.manifest.data_name}"
        )
    return dataset


def _fit_from_dataset(model: Model, dataset: Dataset) -> Model:
    """Return `model` with the reference set and the temperature that its release did not store."""
    representation, network = model.metadata.representation, model.recogniser.build_fast_network()

    def run_network(split_name: str) -> tuple[Tensor, Features, Indices]:
        loader = LOADERS[representation.name](
            getattr(dataset.splits[representation], split_name), torch.device("cpu")
        )
        by_rotation, descriptors = compute_predictions(network, loader)
        files, cached_files = dataset.members[split_name], dataset.cached_files
        features = Features(
            descriptors.numpy(), cached_files.read_proportions(files), cached_files.read_sizes(files)
        )
        return by_rotation, features, loader.labels

    _, train, train_labels = run_network("train")
    by_rotation, validation, labels = run_network("validation")
    temperature = model.metadata.temperature or fit_temperature(
        by_rotation.mean(dim=1), torch.from_numpy(labels)
    )
    probabilities = compute_shape_probabilities(by_rotation, temperature).numpy()
    metadata = model.metadata.model_copy(update={"temperature": temperature})
    return Model(
        *add_reference_set(metadata, model.files, train, train_labels, validation, labels, probabilities)
    )
