"""Trial selection and export."""

import json
import resource
import shutil
import sys

import numpy as np
import pytest

import shapenas
from shapenas.data.dataset import prepare_dataset
from shapenas.data.split_config import SplitConfig
from shapenas.deploy.export import write_model_directory
from shapenas.deploy.robustness import evaluate_robustness
from shapenas.deploy.runtime.onnx_session import open_onnx_session
from shapenas.deploy.trial_loader import find_trial
from shapenas.model_metadata import read_model
from shapenas.study.samples import save_samples
from tests.deploy.stored_models import (
    MODEL_DIRECTORY,
    REFERENCE_MODEL_DIRECTORY,
    STUDY_DIRECTORY,
    compute_test_accuracy,
)
from tests.support.commands import STORED_DIRECTORY


@pytest.fixture(scope="module", params=["beam-seed0-c4", "supernet-seed0-c4"])
def exported(request, tmp_path_factory):
    model_directory = tmp_path_factory.mktemp("model")
    return shapenas.export(STUDY_DIRECTORY, model_directory, trial=request.param), model_directory


def test_export_reproduces_test_accuracy_from_raw_files(exported, parts):
    model, _ = exported
    trial_name = model.metadata.trial
    expected = shapenas.Results.load(STUDY_DIRECTORY).trials.set_index("trial").test_accuracy[trial_name]
    assert expected > 0.3
    assert compute_test_accuracy(model, parts) == pytest.approx(expected)
    trial_model = shapenas.load_model(STUDY_DIRECTORY / "trials" / trial_name)
    assert compute_test_accuracy(trial_model, parts) == pytest.approx(expected)


def test_export_writes_no_pickle_or_local_path(exported):
    _, model_directory = exported
    files = {path.name: path.read_bytes() for path in model_directory.iterdir()}
    expected_filenames = "MLmodel architecture.json model.json model.onnx model.safetensors seen.txt"
    assert sorted(files) == expected_filenames.split()
    for content in files.values():
        assert sys.prefix.encode() not in content
        assert b"shapenas_spaces/" not in content


def test_onnx_file_matches_torch_at_other_batch_size(exported):
    model, model_directory = exported
    batch = np.random.default_rng(0).integers(0, 2, (5, *model.recogniser.input_shape)).astype(np.float32)
    outputs = open_onnx_session((model_directory / "model.onnx").read_bytes())(batch)
    for actual, expected in zip(outputs, model.recogniser.run_inference(batch), strict=True):
        assert actual == pytest.approx(expected, abs=1e-3)


def test_find_trial_selects_by_validation_accuracy_within_limits():
    table = shapenas.Results.load(STUDY_DIRECTORY).trials.set_index("trial")
    assert table.val_accuracy[find_trial(STUDY_DIRECTORY)[1]] == table.val_accuracy.max()
    assert find_trial(STUDY_DIRECTORY, parameters=table.parameters.min())[1] == table.parameters.idxmin()
    assert find_trial(STUDY_DIRECTORY, table.mlflow_run_id.iloc[1])[1] == table.index[1]
    with pytest.raises(shapenas.ModelError, match="no trial has parameters within 9; the minimum is"):
        find_trial(STUDY_DIRECTORY, parameters=9)


def test_export_refuses_non_empty_directory(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(shapenas.ModelError, match="not empty"):
        shapenas.export(STUDY_DIRECTORY, tmp_path, replace=True)


def test_export_refuses_other_model_without_replace(tmp_path):
    model_directory = shutil.copytree(MODEL_DIRECTORY, tmp_path / "model")
    with pytest.raises(shapenas.ModelError, match="holds another model; pass --replace"):
        shapenas.export(STUDY_DIRECTORY, model_directory, trial="supernet-seed0-c4")


def test_export_calibrates_uncalibrated_trial_from_data(parts, gear_path, tmp_path):
    with pytest.raises(shapenas.ModelError, match="as --data"):
        shapenas.export(STORED_DIRECTORY / "format-1", tmp_path)
    model = shapenas.export(STORED_DIRECTORY / "format-1", tmp_path, trial="beam-seed0-c4", data=parts)
    assert model.metadata.thresholds is not None
    assert sum(model.predict(gear_path, top=10)[0].top.values()) == pytest.approx(1, abs=1e-5)


def test_export_states_leak_policy_of_stored_study(exported):
    fields = json.loads((exported[1] / "model.json").read_text())
    assert (fields["format"], fields["leaks"], fields["leaked_test_count"]) == (3, "keep", None)


def test_export_selects_among_remaining_trials_after_deletion(tmp_path, capsys):
    study_directory = shutil.copytree(STUDY_DIRECTORY, tmp_path / "study")
    deleted_name = find_trial(study_directory)[1]
    shutil.rmtree(study_directory / "trials" / deleted_name)
    assert shapenas.load_model(study_directory).metadata.trial != deleted_name
    assert f"Left out {deleted_name}" in capsys.readouterr().err
    with pytest.raises(shapenas.ModelError, match=f"{deleted_name} were deleted; .* trains it again"):
        shapenas.export(study_directory, tmp_path / "model", trial=deleted_name)


def read_directory(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_replace_keeps_old_model_if_write_fails(tmp_path):
    directory = shutil.copytree(REFERENCE_MODEL_DIRECTORY, tmp_path / "model")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(
        resource.RLIMIT_FSIZE, (50_000, limits[1])
    )  # Fails the large files, as a full disk does.
    try:
        with pytest.raises(shapenas.ModelError, match=r"cannot write .* Its files are unchanged"):
            write_model_directory(directory, dict(sorted(read_directory(MODEL_DIRECTORY).items())))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert read_directory(directory) == read_directory(REFERENCE_MODEL_DIRECTORY)


@pytest.mark.parametrize("moved_count", range(7))
def test_replace_leaves_new_model_if_interrupted_after_commit(moved_count, tmp_path):
    directory = shutil.copytree(REFERENCE_MODEL_DIRECTORY, tmp_path / "model")
    (directory / "notes.txt").write_bytes(b"mine")
    pending_directory = shutil.copytree(MODEL_DIRECTORY, directory / ".pending")
    for path in sorted(pending_directory.iterdir())[:moved_count]:
        path.replace(directory / path.name)
    assert read_model(directory) == read_model(MODEL_DIRECTORY)

    write_model_directory(directory, read_directory(MODEL_DIRECTORY))
    assert read_directory(directory) == read_directory(MODEL_DIRECTORY) | {"notes.txt": b"mine"}


def test_evaluate_robustness_stores_scores_and_thresholds(parts, tmp_path, monkeypatch, capsys):
    study_directory, trial_name = shutil.copytree(STUDY_DIRECTORY, tmp_path / "study"), "beam-seed0-c4"
    results, model = (
        shapenas.Results.load(study_directory),
        shapenas.load_model(study_directory / "trials" / trial_name),
    )
    split_config = SplitConfig.from_settings(results.get_trial_settings(trial_name))
    dataset, arrays = prepare_dataset(parts, [], split_config), {}
    for name in ("train", "validation"):
        files = dataset.members[name]
        outputs = zip(
            *(model.classifier.compute_outputs(shapenas.load_shape(file.path)) for file in files), strict=True
        )
        arrays |= dict(zip((f"{name}_probabilities", f"{name}_descriptors"), outputs, strict=True))
        arrays[f"{name}_labels"] = [model.classes.index(file.label) for file in files]
    np.savez(study_directory / "trials" / trial_name / "descriptors.npz", **arrays)
    save_samples(study_directory, split_config, dataset)

    onnx_content = (REFERENCE_MODEL_DIRECTORY / "model.onnx").read_bytes()
    monkeypatch.setattr("shapenas.deploy.export.export_onnx", lambda _: onnx_content)  # Saves ten seconds.
    shapenas.export(study_directory, tmp_path / "model", trial=trial_name)
    assert "To calibrate it, give its data" in capsys.readouterr().err

    metrics = evaluate_robustness(results, trial_name, dataset)

    model = shapenas.export(study_directory, tmp_path / "model", trial=trial_name)
    assert "--data" not in capsys.readouterr().err
    stored = shapenas.load_model(REFERENCE_MODEL_DIRECTORY)  # The same trial, exported with its data.
    assert dict(model.metadata.thresholds) == pytest.approx(dict(stored.metadata.thresholds), rel=0.02)
    assert model.classifier.reference_set.upright_weights.any()
    assert metrics.items() <= model.metadata.scores.items()
    assert metrics["test_unrotated_accuracy"] == compute_test_accuracy(model, parts, reject=False)
    assert metrics["test_rotated_shape_count"] == 20
    assert metrics["test_rotated_accuracy"] > 0.2
