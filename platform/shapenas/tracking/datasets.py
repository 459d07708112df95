"""Describes a study's data set to MLflow."""

import json
from pathlib import Path

import numpy as np
from mlflow.entities import Dataset, DatasetInput, InputTag

from shapenas.data.previews import save_contact_sheet
from shapenas.data.split_config import SplitConfig
from shapenas.study.manifest import Manifest
from shapenas.study.results import Results
from shapenas.study.samples import load_samples
from shapenas_trainables.evaluation.predictions import TestPredictions
from shapenas_trainables.storage.files import get_trial_directory

_MAX_PICTURED_CLASSES = 100
_SHAPES_PER_CLASS = 8


def make_dataset_input(manifest: Manifest) -> DatasetInput:
    """Return the data set of `manifest` as a run's input."""
    profile = {"num_rows": sum(manifest.counts.values()), "classes": len(manifest.classes)} | manifest.counts
    source = json.dumps({"uri": manifest.data_name})
    dataset = Dataset(
        manifest.data_name, manifest.data_fingerprint, "local", source, None, json.dumps(profile)
    )
    return DatasetInput(dataset, [InputTag("mlflow.data.context", "training")])


def save_dataset_picture(results: Results, trial: str, path: Path) -> None:
    """Write a contact sheet of the test shapes of `trial` in `results` to `path`, if they were stored."""
    predictions = TestPredictions.load(get_trial_directory(results.folder, trial))
    samples = load_samples(results.folder, SplitConfig.from_settings(results.get_trial_settings(trial)))
    if predictions is None or samples is None:
        return
    rows = []
    for label, name in enumerate(results.manifest.classes[:_MAX_PICTURED_CLASSES]):
        indices = np.flatnonzero(predictions.labels == label)
        cells = [(samples.thumbnails[i], Path(samples.names[i]).name) for i in indices[:_SHAPES_PER_CLASS]]
        rows.append((f"{name} ({len(indices)} test shapes)", cells))
    save_contact_sheet(rows, path)
