"""Studies of earlier releases still open. Never edit a directory of `stored`; add one for a new format."""

import json
import shutil
from functools import partial

import pytest
import ray
import torch

import shapenas
from shapenas.config.plan import load_plan
from shapenas.study.backends import BackendConfig
from shapenas.study.datasets import StudyDatasets
from shapenas.study.directory import load_compatible_manifest
from shapenas.study.manifest import Manifest, get_comparable_settings, read_outdated_settings
from shapenas.study.migrations import STUDY_FORMAT
from shapenas_spaces import load_architecture
from shapenas_trainables.storage.checkpoints import load_checkpoint
from tests.support.commands import STORED_DIRECTORY, read_optuna_trials

STUDIES = sorted(STORED_DIRECTORY.glob("format-*"))


@pytest.mark.parametrize("stored", STUDIES, ids=lambda path: path.name)
def test_stored_study_loads_results_and_networks(stored, tmp_path):
    directory = shutil.copytree(stored, tmp_path / "study")
    results = shapenas.write_report(directory)
    assert sorted(results.complete.method) == ["beam", "supernet"] and len(results.candidates) > 1
    for row in results.complete.itertuples():
        trial = directory / "trials" / row.trial
        architecture = load_architecture((trial / "architecture.json").read_text())
        network = architecture.build().eval()
        network.load_state_dict(torch.load(trial / "weights.pt", weights_only=True))
        inputs = (torch.arange(torch.Size(architecture.input_shape).numel()) % 7 < 3).float()
        logits = network(inputs.view(1, *architecture.input_shape)).logits[0]
        assert logits.tolist() == pytest.approx(
            json.loads((trial / "logits.json").read_text()), rel=1e-3, abs=1e-3
        )
        assert (
            load_checkpoint(trial / "checkpoint.pt")["outcome"]["metrics"]["test_accuracy"]
            == row.test_accuracy
        )


@pytest.mark.parametrize("stored", STUDIES, ids=lambda path: path.name)
def test_stored_study_has_value_for_every_setting(stored):
    assert Manifest.load(stored).settings.keys() == get_comparable_settings(load_plan(None, {})).keys()


def test_newer_study_format_is_rejected(tmp_path):
    (tmp_path / "study.json").write_text('{"format": 99}')
    with pytest.raises(shapenas.StudyError, match="study format 99"):
        shapenas.write_report(tmp_path)


def test_oldest_study_gains_seed_and_baseline_under_stored_settings(parts, tmp_path, monkeypatch):
    monkeypatch.setattr(ray, "init", partial(ray.init, num_cpus=1))  # One worker then runs all trials.
    directory = shutil.copytree(STUDIES[0], tmp_path / "study")
    stored_settings = Manifest.load(directory).settings
    stored_parameters = [trial.params for trial in read_optuna_trials(directory)]

    settings = {"methods": ["beam", "darts"], "seeds": [0, 1], "channels": 4, "darts.retrain.max_steps": 2}
    results = shapenas.run(parts, out=directory, preset="smoke", **settings)

    extended_settings = results.manifest.settings
    assert {
        name: extended_settings[name] for name in extended_settings if not name.startswith("darts.")
    } == stored_settings
    added_names = ["beam-seed1-c4", "darts-seed0-c4", "darts-seed1-c4"]
    assert results.complete.trial.tolist() == ["beam-seed0-c4", *added_names, "supernet-seed0-c4"]
    roots = results.candidates.query("candidate == 'root'")
    assert len(roots) == 2 and roots.parameters.nunique() == 1

    trials = read_optuna_trials(directory)
    assert [trial.params for trial in trials[: len(stored_parameters)]] == stored_parameters
    added_trials = {trial.user_attrs["trial"]: trial for trial in trials[len(stored_parameters) :]}
    assert sorted(added_trials) == added_names
    assert added_trials["darts-seed0-c4"].params == {"seed": 0, "channels": 4, "control": False}
    assert added_trials["darts-seed0-c4"].user_attrs["method"] == "darts"

    with pytest.raises(shapenas.StudyError, match=r"beam\.normalised was False, now True"):
        shapenas.run(parts, out=directory, preset="smoke", beam={"normalised": True})


def test_study_from_before_variants_accepts_one(parts):
    """`test_optuna_store.py` records a trial of a new variant in the same study."""
    directory = STORED_DIRECTORY / "format-3"
    settings = {"preset": "smoke", "methods": "darts", "variants": {"short": {"darts.retrain.max_steps": 2}}}
    plan = load_plan(None, settings, read_outdated_settings(directory))
    request = Manifest.from_plan("study", plan, StudyDatasets(plan, parts), ["added"], BackendConfig())

    manifest = load_compatible_manifest(directory, plan).merge(request)
    assert manifest.variants["darts.short"]["darts.retrain.max_steps"] == 2
    assert sorted(manifest.trials) == ["added", "beam-seed0-c4", "supernet-seed0-c4"]


def test_current_format_has_stored_example():
    assert json.loads((STUDIES[-1] / "study.json").read_text())["format"] == STUDY_FORMAT
