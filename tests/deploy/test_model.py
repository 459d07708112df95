"""Loading exported models, and prediction."""

import io
import json
import shutil
import subprocess
import sys

import pandas as pd
import pytest

import shapenas
from shapenas.config.loading import load_config
from shapenas.model_metadata import read_model, serialize_model
from shapenas_trainables.storage.files import LocalStorage
from tests.deploy.stored_models import (
    ALL_MODEL_DIRECTORIES,
    MODEL_DIRECTORY,
    REFERENCE_MODEL_DIRECTORY,
    compute_test_accuracy,
)
from tests.support.commands import (
    ISOLATED_NETWORK_PREFIX,
    SHAPENAS_COMMAND,
    make_strace_prefix,
    parse_traced_addresses,
    run_shapenas,
    start_process,
)


@pytest.mark.parametrize("model_directory", ALL_MODEL_DIRECTORIES, ids=lambda path: path.name)
def test_stored_model_reproduces_test_accuracy(model_directory, parts):
    model = shapenas.load_model(model_directory)
    options = {"reject": False, "reorient": False} if model.metadata.thresholds else {}
    assert compute_test_accuracy(model, parts, **options) == pytest.approx(
        model.metadata.scores["test_accuracy"]
    )
    assert model.recogniser.architecture.classes == len(model.classes)


def test_stored_model_with_reference_set_reproduces_its_answers(parts):
    paths = [sorted(parts.glob(f"{label}/test/*")) for label in ("bolt", "bracket", "bushing", "flange")]
    predictions = shapenas.load_model(REFERENCE_MODEL_DIRECTORY).predict(*paths)
    expected_labels = ["shaft", "shaft", None, "bracket", None, None, None, "gear"]
    assert [prediction.label for prediction in predictions] == expected_labels
    expected_novelties = [0.372, 0.48, 1.246, 0.196, 1.082, 1.151, 1.475, 0.741]
    assert [prediction.novelty for prediction in predictions] == pytest.approx(expected_novelties, abs=0.005)


@pytest.mark.parametrize(
    ("filename", "edit", "message"),
    [
        ("model.onnx", lambda content: content[:-9], "model.onnx has changed"),
        ("model.safetensors", None, "model.safetensors is missing"),
        ("model.json", None, "model.json is missing"),
        ("model.json", lambda content: content[:50], "model.json cannot be read"),
        ("model.json", lambda content: content.replace(b'"gear"', b'"cog"'), "model.json has changed"),
        ("model.json", lambda content: content.replace(b'"format": 2', b'"format": 99'), "model format 99"),
    ],
)
def test_load_model_refuses_corrupt_or_newer_model(filename, edit, message, tmp_path):
    path = shutil.copytree(MODEL_DIRECTORY, tmp_path / "model") / filename
    path.write_bytes(edit(path.read_bytes())) if edit else path.unlink()
    with pytest.raises(shapenas.ModelError, match=message):
        shapenas.load_model(path.parent)


def test_predict_continues_after_unreadable_file(gear_path, tmp_path):
    (tmp_path / "empty.stl").touch()
    paths = tmp_path, tmp_path / "missing.off", gear_path
    process = run_shapenas("predict", MODEL_DIRECTORY, *paths, "--json", expected_status=1)
    empty, missing, valid = json.loads(process.stdout)
    assert "empty" in empty["error"]
    assert "cannot be opened" in missing["error"]
    assert missing["label"] is None
    assert valid["top"][valid["label"]] == valid["confidence"]
    assert len(valid["top"]) == 3
    assert f"empty.stl: {empty['error']}" in process.stderr


def test_predict_csv_escapes_formula_in_filename(gear_path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(gear_path, filename := f"=A1{gear_path.suffix}")
    table = pd.read_csv(io.StringIO(run_shapenas("predict", MODEL_DIRECTORY, filename, "--csv").stdout))
    (prediction,) = shapenas.load_model(MODEL_DIRECTORY).predict(gear_path)
    assert (table.file[0], table.label[0]) == (f"'{filename}", prediction.label)


def test_predict_exits_silently_on_broken_pipe(parts):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with start_process(*SHAPENAS_COMMAND, "predict", MODEL_DIRECTORY, parts, **pipes) as process:
        process.stdout.close()
        assert process.wait() == 141
        assert not process.stderr.read()


def test_train_inherits_pose_and_up_axis_from_model(tmp_path):
    metadata, files = read_model(MODEL_DIRECTORY)
    LocalStorage(tmp_path).write(
        serialize_model(metadata.model_copy(update={"pose": "any", "up": "y"}), files)
    )
    config = load_config(None, {"architecture": tmp_path})
    assert (config.pose, config.up, config.views.count) == ("any", "y", 20)
    assert load_config(None, {"architecture": tmp_path, "up": "x"}).up == "x"


def test_predict_imports_no_torch_ray_or_mlflow(gear_path):
    code = "import sys, shapenas; shapenas.load_model(sys.argv[1]).predict(sys.argv[2]); print(*sys.modules)"
    output = subprocess.check_output(
        [sys.executable, "-c", code, REFERENCE_MODEL_DIRECTORY, gear_path], text=True
    )
    assert "onnxruntime" in output
    assert not {"torch", "ray", "mlflow", "optuna"} & set(output.split())


@pytest.mark.slow
def test_predict_opens_no_network_connection(gear_path, tmp_path):
    prefix = [*ISOLATED_NETWORK_PREFIX, *make_strace_prefix(tmp_path / "trace")]
    run_shapenas("predict", MODEL_DIRECTORY, gear_path, prefix=prefix)
    assert not parse_traced_addresses(tmp_path / "trace")
