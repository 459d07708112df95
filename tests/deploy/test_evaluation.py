"""Evaluation of a model on a data set."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
import trimesh

import shapenas
from tests.deploy.stored_models import ALL_MODEL_DIRECTORIES, MODEL_DIRECTORY


def test_evaluate_excludes_training_shapes_in_other_format(parts, tmp_path):
    for path in parts.glob("[gn]*/*/*"):
        shape, class_directory = shapenas.load_shape(path), tmp_path / "data" / path.parts[-3].upper()
        class_directory.mkdir(parents=True, exist_ok=True)
        trimesh.Trimesh(25.4 * shape.vertices + 3, shape.faces).export(class_directory / f"{path.stem}.ply")
    model = shapenas.load_model(MODEL_DIRECTORY)

    scores = shapenas.evaluate(model, tmp_path / "data", out=tmp_path / "out")

    table, test_paths = pd.read_csv(tmp_path / "out/answers.csv"), sorted(parts.glob("[gn]*/test/*"))
    assert [Path(file).stem for file in table.file] == [path.stem for path in test_paths]
    assert table.answer.tolist() == [prediction.label for prediction in model.predict(test_paths)]
    assert scores["test_accuracy"] == pytest.approx((table.answer == table.label).mean())


@pytest.mark.parametrize("model_directory", ALL_MODEL_DIRECTORIES, ids=lambda path: path.name)
def test_evaluate_refuses_training_files_of_stored_model(model_directory, parts, tmp_path):
    shutil.copytree(parts / "nut/train", tmp_path / "nut")
    with pytest.raises(shapenas.DataError, match="has learned from every shape"):
        shapenas.evaluate(model_directory, tmp_path)
