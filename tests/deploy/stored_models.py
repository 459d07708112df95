"""The stored study and models, which were trained on the `parts` fixture."""

from pathlib import Path

import numpy as np

from tests.support.commands import STORED_DIRECTORY

STUDY_DIRECTORY = STORED_DIRECTORY / "format-6"
MODEL_DIRECTORY = STORED_DIRECTORY / "model-2"  # Without a reference set.
REFERENCE_MODEL_DIRECTORY = STORED_DIRECTORY / "model-3"
ALL_MODEL_DIRECTORIES = sorted(STORED_DIRECTORY.glob("model-*"))


def compute_test_accuracy(model, data_directory, **options):
    predictions = model.predict(data_directory.glob("*/test"), **options)
    assert len(predictions) == 20
    return np.mean([prediction.label == Path(prediction.file).parts[-3] for prediction in predictions])
