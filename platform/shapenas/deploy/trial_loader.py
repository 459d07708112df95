"""Selects a study's trial and loads it as a model's metadata and files."""

import json
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from shapenas.config.nested_dicts import unflatten_dict
from shapenas.data.split_config import SplitConfig
from shapenas.deploy.recognition.fitting import add_reference_set
from shapenas.deploy.recognition.reference_set import Features, ReferenceSet
from shapenas.errors import ModelError
from shapenas.geometry.frames import PROPORTION_COUNT
from shapenas.model_metadata import (
    FINGERPRINTS_FILENAME,
    REFERENCE_FILENAME,
    DistanceThresholds,
    ModelMetadata,
)
from shapenas.plugins import load_stored_plugins
from shapenas.study.directory import ROBUSTNESS_FILENAME
from shapenas.study.manifest import MANIFEST_FILENAME, Manifest
from shapenas.study.results import Results, select_best_trial
from shapenas.study.samples import Samples, load_samples
from shapenas.study.trial_results import TrialResult, list_missing_trials
from shapenas_trainables.storage.files import (
    ARCHITECTURE_FILENAME,
    DESCRIPTORS_FILENAME,
    SAFETENSORS_FILENAME,
    WEIGHTS_FILENAME,
    get_trial_directory,
)

logger = logging.getLogger(__name__)

_SCORE_PREFIXES = ("val_", "test_", "parameters", "macs", "shape_macs", "latency_seconds")


def find_trial(path: Path, name: str | None = None, **limits: float | None) -> tuple[Results, str]:
    """Select the complete trial with the highest validation accuracy, and load its study's trusted plugins.

    Args:
        path: A study's directory, a trial's directory, or a file in either.
        name: Restricts the selection to the trial or MLflow run of this name.
        limits: The maximum of each given column of `results.csv`. None sets no limit.

    Returns:
        The study's results and the trial's name.

    Raises:
        ModelError: If `path` is not in a study, or no trial satisfies `name` and `limits`.
    """
    directory = path.parent if path.is_file() else path
    if not (directory / MANIFEST_FILENAME).exists():
        if not (directory.parent.parent / MANIFEST_FILENAME).exists():
            raise ModelError(
                f"{path} is not the directory of a model, of a study, or of one of its trials/NAME"
            )
        directory, name = directory.parent.parent, name or directory.name
    results = Results.load(directory)
    rows = _select_rows(results, name)
    load_stored_plugins(results.manifest.plugins)
    for column, limit in limits.items():
        if limit is None:
            continue
        values = _get_latencies(results, rows) if column == "latency_seconds" else rows[column]
        if (rows := rows[values <= limit]).empty:
            raise ModelError(f"no trial has {column} within {limit:g}; the minimum is {values.min():g}")
    return results, select_best_trial(rows)["trial"]


def _select_rows(results: Results, name: str | None) -> pd.DataFrame:
    missing_names = list_missing_trials(results.folder)
    if name in missing_names:
        raise ModelError(f"the files of {name} were deleted; the study's `run` command trains it again")
    if name:
        rows = results.complete[results.complete[["trial", "mlflow_run_id"]].eq(name).any(axis=1)]
    else:
        rows = results.non_control_trials
        if missing_names:
            logger.warning(
                "Left out %s, whose files were deleted; the study's `run` command trains them again",
                ", ".join(missing_names),
            )
    if rows.empty:
        detail = f" or MLflow run called {name}; results.csv lists them" if name else ""
        raise ModelError(f"{results.folder} has no complete trial{detail}")
    return rows


def _get_latencies(results: Results, rows: pd.DataFrame) -> pd.Series:
    """Return the latency of each of `rows`, and measure it for trials whose release did not."""

    def get_latency(trial_name: str) -> float:
        if (latency := results.trial_results[trial_name].metrics.get("latency_seconds")) is not None:
            return latency
        from shapenas.deploy.latency import measure_shape_latency

        architecture = results.load_architecture(trial_name)
        reads_voxels = "voxels" in architecture.input_specs
        samples_per_shape = results.get_trial_settings(trial_name)["voxels.rotations"] if reads_voxels else 1
        latency = measure_shape_latency(architecture, samples_per_shape)
        logger.info("%s takes %.2f ms for a shape", trial_name, 1000 * latency)
        return latency

    return rows["trial"].map(get_latency)


def load_trial_model(
    study_directory: Path, manifest: Manifest, trial_result: TrialResult
) -> tuple[ModelMetadata, dict[str, bytes]]:
    """Return the metadata and the files of the model of `trial_result`, a trial of `study_directory`.

    Raises:
        ModelError: If a file of the trial is missing or corrupt.
    """
    # Imported late, so that `find_trial` can refuse a path without loading torch.
    from safetensors.torch import save

    from shapenas_spaces import load_architecture
    from shapenas_trainables.storage.checkpoints import CorruptCheckpointError, deserialize_state

    trial_directory = get_trial_directory(study_directory, trial_result.name)
    scores = {name: value for name, value in trial_result.metrics.items() if name.startswith(_SCORE_PREFIXES)}
    outputs, robustness = None, {}
    try:
        weights = deserialize_state((trial_directory / WEIGHTS_FILENAME).read_bytes())
        architecture = (trial_directory / ARCHITECTURE_FILENAME).read_bytes()
        (input_name,) = load_architecture(architecture.decode()).input_specs
        if (trial_directory / DESCRIPTORS_FILENAME).exists():  # Absent below study format 7.
            with np.load(trial_directory / DESCRIPTORS_FILENAME) as arrays:
                outputs = dict(arrays)
        if (trial_directory / ROBUSTNESS_FILENAME).exists():
            robustness = json.loads((trial_directory / ROBUSTNESS_FILENAME).read_bytes())
            scores |= robustness["metrics"]
    except (FileNotFoundError, CorruptCheckpointError, BadZipFile, EOFError, ValueError) as error:
        raise ModelError(
            f"a file in {trial_directory} is missing or damaged; delete that directory, "
            "and the study's `run` command trains the trial again"
        ) from error

    settings = manifest.get_trial_settings(trial_result)
    samples = load_samples(study_directory, SplitConfig.from_settings(settings))
    encoder_settings: Any = unflatten_dict(settings)[input_name]
    metadata = ModelMetadata(
        study=manifest.name,
        trial=trial_result.name,
        data_fingerprint=manifest.data_fingerprint,
        classes=manifest.classes,
        source=manifest.source,
        pose=settings["pose"],
        up=manifest.up if settings["up"] == "auto" else settings["up"],
        input_version=encoder_settings.pop("version"),
        temperature=trial_result.metrics.get("temperature"),
        scores={name: value for name, value in scores.items() if np.isfinite(value)},
        leaks=settings["leaks"],
        leaked_test_count=manifest.leaked_test_count,
        views=encoder_settings if input_name == "views" else None,
        voxels=encoder_settings if input_name == "voxels" else None,
    )
    files = {
        SAFETENSORS_FILENAME: save({name: tensor.contiguous() for name, tensor in weights.items()}),
        ARCHITECTURE_FILENAME: architecture,
        FINGERPRINTS_FILENAME: " ".join(samples.seen if samples else ()).encode(),
    }
    if outputs is None:
        return metadata, files
    metadata, files = add_reference_set(
        metadata,
        files,
        _collect_features(outputs, samples, "train"),
        outputs["train_labels"],
        _collect_features(outputs, samples, "validation"),
        outputs["validation_labels"],
        outputs["validation_probabilities"],
    )
    if metadata.thresholds and (thresholds := robustness.get("thresholds")):
        metadata = metadata.model_copy(update={"thresholds": DistanceThresholds(**thresholds)})
        reference = ReferenceSet.deserialize(files[REFERENCE_FILENAME])
        reference = replace(reference, upright_weights=np.array(robustness["upright_weights"]))
        files[REFERENCE_FILENAME] = reference.serialize()
    return metadata, files


def _collect_features(outputs: dict[str, NDArray[Any]], samples: Samples | None, split_name: str) -> Features:
    """Join a split's descriptors in `outputs` with its geometry in `samples`, or with NaN if that is lost."""
    descriptors = outputs[f"{split_name}_descriptors"]
    proportions, sizes = (getattr(samples, f"{split_name}_{name}", ()) for name in ("proportions", "sizes"))
    if len(proportions) == len(sizes) == len(descriptors):
        return Features(descriptors, np.asarray(proportions), np.asarray(sizes))
    missing = np.full((len(descriptors), PROPORTION_COUNT), np.nan)
    return Features(descriptors, missing, missing[:, 0])
