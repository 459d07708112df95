"""Grids, retraining, pretraining and evaluation, on real Ray, Optuna and MLflow."""

import json
import shutil
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import shapenas
from shapenas.cli.main import main
from shapenas.readers.images import parse_image
from shapenas_spaces import load_architecture
from tests.support.commands import read_mlflow_runs, read_optuna_trials, read_results
from tests.support.tiny_settings import STUDY

# Only `evaluate` computes these for every trial.
REJECTION_METRICS = ("test_accepted_accuracy", "test_rejection_rate")
GRID = """
[grid]
supernet.loss_weights = [[1, 0, 0], "learned"]
voxels.protocol = ["shapenets"]
"""


def run_command(*arguments):
    """Run the CLI in this process, which has the imports and the Ray session already."""
    assert main(list(map(str, arguments))) == 0


@pytest.fixture(scope="module")
def study(shrec_parts, tmp_path_factory):
    root = tmp_path_factory.mktemp("grid")
    (root / "tiny.toml").write_text(STUDY)
    (root / "grid.toml").write_text(STUDY + GRID)
    options = ["--study", root / "grid.toml", "--shrec", "perturbed", "--set", "channels=4"]
    with shapenas.start_ray():
        run_command("run", shrec_parts, *options, "--out", root / "out")
        yield root / "out"


def test_grid_shares_search_and_is_recorded_in_every_store(study):
    table = read_results(study)
    variants = ["voxels.protocol=shapenets", "loss_weights=[1.0,0.0,0.0]", "loss_weights=learned"]
    assert table.variant.tolist() == variants and table.search_seconds[1] == table.search_seconds[2]
    assert table.test_accuracy[0] == table.test_rotation_accuracy[0] and "each alone" in table.protocol[0]
    assert {trial.user_attrs["variant"] for trial in read_optuna_trials(study)} == set(variants)
    run = read_mlflow_runs(study)[0].get_run(table.mlflow_run_id[1]).data
    assert run.params["supernet.loss_weights"] == "[1.0, 0.0, 0.0]" and run.tags["variant"] == variants[1]
    page = (study / "report.html").read_text(encoding="utf-8")
    assert "Over the grid" in page and f"{100 * table.test_shrec_macro_2016_ndcg[2]:.1f}" in page
    assert (pd.read_csv(study / "candidates.csv").latency_seconds > 0).all()


def test_run_rejects_changed_variant_under_same_name(study, shrec_parts):
    variants = {"loss_weights learned": {"supernet.max_skips": 1}}
    with pytest.raises(shapenas.StudyError, match="Rename it"):
        shapenas.run(
            shrec_parts, out=study, study=study.parent / "tiny.toml", shrec="perturbed", variants=variants
        )


def test_evaluate_reproduces_study_scores_and_ranked_lists(study, shrec_parts, tmp_path):
    for _, row in read_results(study).iterrows():
        trial, out = study / "trials" / row.trial, tmp_path / row.trial
        scores = shapenas.evaluate(trial, shrec_parts, shrec="perturbed", reorient=False, out=out)
        names = [name for name in scores if name.startswith("test_") and name not in REJECTION_METRICS]
        assert len(names) >= 19 and [scores[name] for name in names] == pytest.approx(row[names].tolist())
        lists = [
            {path.name: path.read_text() for path in (directory / "test_perturbed").iterdir()}
            for directory in (trial, out)
        ]
        assert lists[0] == lists[1] and len(lists[0]) == 20 and lists[0]["000007"].startswith("000007 0.0")


def test_evaluate_matches_classes_by_name_and_scores_only_retrieval_for_unknown_classes(
    study, parts, tmp_path, capsys
):
    run_command("evaluate", study, parts, "--no-reorient", "--json")
    scores = json.loads(capsys.readouterr().out)
    assert "test_accuracy" not in scores and 0 < scores["test_map"] <= 1
    assert scores["model"] == shapenas.Results.load(study).chosen.trial
    evaluate = partial(shapenas.evaluate, shapenas.load_model(study), reorient=False)
    accuracies = []
    for label, class_directory in enumerate(sorted(parts.iterdir()), 1):
        for dataset_name in (str(label), "all"):
            shutil.copytree(class_directory / "test", tmp_path / dataset_name / f"{100 * label:08}" / "test")
        accuracies.append(evaluate(tmp_path / str(label))["test_accuracy"])
    assert evaluate(tmp_path / "all")["test_accuracy"] == pytest.approx(np.mean(accuracies))


def test_pretrain_learns_resumes_and_initializes_fine_tuning(study, parts, tmp_path):
    images, out, tiny = tmp_path / "images", tmp_path / "backbone", study.parent / "tiny.toml"
    for split, label, number in np.ndindex(2, 2, 32):
        stripes = np.tile(
            np.random.default_rng([split, label, number]).integers(0, 256, (20, 1, 3), np.uint8), (1, 24, 1)
        )
        path = images / ("train", "val")[split] / f"n{label}" / f"{number}.JPEG"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(stripes.swapaxes(0, label)).save(path)
    source = study / "trials/supernet.loss_weights_learned-seed0-c4/architecture.json"
    scores = shapenas.pretrain(source, images, out=out, study=tiny, channels=6)
    assert scores["val_accuracy"] > 0.85 and scores["validation_images"] == 64
    assert shapenas.pretrain(source, images, out=out, study=tiny, channels=6) == scores
    with pytest.raises(shapenas.StudyError, match="with another seed"):
        shapenas.pretrain(source, images, out=out, study=tiny, channels=6, seeds=1)
    with pytest.raises(shapenas.StudyError, match="that pretraining would change"):
        shapenas.pretrain(source, images, out=source.parent, study=tiny)
    with pytest.raises(shapenas.SettingsError, match="has 6 channels, not 4"):
        shapenas.train(source, parts, out=tmp_path / "tuned", study=tiny, pretrained=out)

    options = ["--study", tiny, "--pretrained", out, "--set", "supernet.retrain.learning_rate=1e-9"]
    options += ["--set", "supernet.retrain.max_steps=2", "--subset", "3,1", "--pose", "upright"]
    run_command("train", out / "architecture.json", parts, *options, "--out", tmp_path / "tuned")
    tuned = tmp_path / "tuned/trials/supernet-seed0-c6"
    assert load_architecture((tuned / "architecture.json").read_text()) == load_architecture(
        source.read_text()
    ).with_channels(6)
    name = "stem.0.weight"
    torch.testing.assert_close(torch.load(tuned / "weights.pt")[name], torch.load(out / "weights.pt")[name])
    assert str(tmp_path) not in (tmp_path / "tuned/report.html").read_text(encoding="utf-8")


def test_train_adapts_voxel_architecture_to_other_widths_and_classes(study, parts, tmp_path):
    data = shutil.copytree(parts, tmp_path / "data", ignore=shutil.ignore_patterns("b*"))
    source = study / "trials" / read_results(study).trial[0]
    settings = {"channels": [6, 8], "subset": [3, 1], "beam.retrain.max_steps": 2}
    trained = shapenas.train(source, data, out=tmp_path / "out", study=study.parent / "tiny.toml", **settings)
    searched, wider = (
        load_architecture((directory / "architecture.json").read_text())
        for directory in (source, tmp_path / "out/trials/beam-seed0-c8")
    )
    assert [layer.filters for layer in wider.layers] == [2 * layer.filters for layer in searched.layers]
    assert wider.classes == 7 and len(trained.complete) == 2 and trained.candidates.empty


def test_parse_image_applies_orientation_bit_depth_and_alpha(tmp_path):
    grey = np.arange(6, dtype=np.uint8).reshape(2, 3) * 40
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(grey)).save(tmp_path / "rotated.png", exif=exif)
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    Image.fromarray(np.dstack([np.full_like(grey, 255), grey])).save(tmp_path / "clear.png")
    assert all(np.array_equal(parse_image(path, path.read_bytes()), grey) for path in tmp_path.iterdir())
