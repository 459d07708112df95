"""The contract that every built-in search method meets."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from shapenas.config.presets import PRESETS
from shapenas_spaces import load_architecture
from shapenas_spaces.cost import Budget
from shapenas_trainables.data.loaders import LOADERS, BatchLoader
from shapenas_trainables.evaluation.evaluator import evaluate_network
from shapenas_trainables.methods.registry import METHODS, SEARCH_METHOD_NAMES
from shapenas_trainables.training import trainer
from tests.support.tiny_settings import make_shallow_settings
from tests.support.trials import CPU, get_scores, load_saved_network, make_spec, open_runner, run_trial


@pytest.fixture(params=SEARCH_METHOD_NAMES)
def spec(request, dataset, monkeypatch):
    monkeypatch.setattr(trainer, "_MIN_STEPS_PER_EPOCH", 1)
    settings = make_shallow_settings(request.param, step_count=8)
    settings = replace(settings, retrain=replace(settings.retrain, min_steps=24, max_steps=24))
    return make_spec(request.param, dataset, settings=settings, seed=1)


@pytest.mark.parametrize("method", METHODS)
def test_method_has_every_preset(method):
    assert set(METHODS[method].presets) == set(PRESETS)


def test_trial_trains_only_on_training_split_and_reads_test_split_last(spec, tmp_path, monkeypatch):
    reads = []

    def record_reads(method_name):
        original = getattr(BatchLoader, method_name)

        def read(loader, indices, *arguments):
            shape_indices = indices // loader.samples_per_shape if method_name == "draw_batch" else indices
            reads.extend((method_name, loader.dataset.rows[index]) for index in shape_indices)
            return original(loader, indices, *arguments)

        monkeypatch.setattr(BatchLoader, method_name, read)

    record_reads("draw_batch")
    record_reads("load_evaluation_inputs")
    run_trial(spec, tmp_path)

    train, validation, test = spec.data
    assert set() < {row for method_name, row in reads if method_name == "draw_batch"} <= set(train.rows)
    assert {row for _, row in reads[: -len(test)]} == {*train.rows, *validation.rows}
    assert [row for _, row in reads[-len(test) :]] == list(test.rows)


def test_test_shapes_affect_only_test_metrics(spec, tmp_path):
    path = shutil.copy(spec.data.test.path, tmp_path / "rows.bin")
    rows = np.memmap(path, np.uint8, "r+").reshape(-1, *spec.data.test.row_shape)
    rows[list(spec.data.test.rows)] ^= 255
    inverted = replace(spec, data=spec.data._make(replace(split, path=path) for split in spec.data))

    first, second = (
        get_scores(run_trial(spec, tmp_path / "a")),
        get_scores(run_trial(inverted, tmp_path / "b")),
    )
    changed = {name for name in first if first[name] != second[name]}
    assert changed and all(name.startswith("test_") for name in changed)
    first_network, second_network = (load_saved_network(spec, tmp_path / name) for name in "ab")
    assert first_network[0] == second_network[0]
    torch.testing.assert_close(first_network[1], second_network[1], rtol=0, atol=0)


def test_trial_restored_at_every_step_matches_uninterrupted_trial(spec, tmp_path):
    uninterrupted, stages = run_trial(spec, tmp_path / "a"), []
    while (restored := open_runner(spec, tmp_path / "b")).final_metrics is None:
        stages.append(restored.stage)
        torch.manual_seed(len(stages))
        restored.run_step()

    assert stages.count("search") > 1 and stages.count("retrain") > 1
    assert get_scores(restored) == get_scores(uninterrupted)
    assert [record["metrics"] for record in restored.records] == [
        record["metrics"] for record in uninterrupted.records
    ]


def test_saved_network_reproduces_scores_and_seeds_differ(spec, tmp_path):
    scores = get_scores(run_trial(spec, tmp_path))
    architecture_json, weights = load_saved_network(spec, tmp_path)
    network = load_architecture(architecture_json).build()
    network.load_state_dict(weights)

    test_loader = LOADERS[spec.method.input](spec.data.test, CPU)
    assert evaluate_network(network, test_loader, "test").items() <= scores.items()
    assert scores["shape_macs"] == scores["macs"] * test_loader.samples_per_shape
    assert get_scores(run_trial(replace(spec, seed=2), tmp_path)) != scores


def test_widths_share_search_only_if_method_allows(spec, tmp_path):
    narrow, wide = run_trial(spec, tmp_path), open_runner(replace(spec, channels=6), tmp_path)
    is_shared = spec.method.shares_search_across_widths

    assert wide.stage == ("retrain" if is_shared else "search")
    wide.run_to_completion()
    assert get_scores(wide)["parameters"] > get_scores(narrow)["parameters"] or not is_shared


def test_divergence_and_corrupt_search_checkpoint_are_reported(spec, tmp_path):
    settings = replace(spec.settings, retrain=replace(spec.settings.retrain, learning_rate=1e30))
    with pytest.raises(FloatingPointError, match="learning_rate"):
        run_trial(replace(spec, settings=settings), tmp_path)

    checkpoint = tmp_path / spec.search_checkpoint_name
    checkpoint.write_bytes(checkpoint.read_bytes()[:500])
    with pytest.raises(ValueError, match="is damaged"):
        open_runner(spec, tmp_path)


@pytest.mark.parametrize("cost_name", Budget._fields)
@pytest.mark.parametrize("multiple", [1, 5])
def test_networks_stay_within_budget(spec, tmp_path, cost_name, multiple):
    limit = multiple * getattr(spec.method.compute_min_cost(spec.settings, spec.data.train), cost_name)
    runner = run_trial(replace(spec, channels=32, budget=Budget(**{cost_name: limit})), tmp_path)

    costs = [network["metrics"][cost_name] for network in (runner.final_metrics, *runner.history.candidates)]
    assert limit / 4 < max(costs) <= limit


def test_control_reuses_search_and_trains_other_network(spec, tmp_path):
    searched = run_trial(spec, tmp_path)
    control = open_runner(replace(spec, control=spec.method.control), tmp_path)

    assert control.stage == "retrain" and not control.records
    control.run_to_completion()
    assert get_scores(control)["val_loss"] != get_scores(searched)["val_loss"]
    is_same_architecture = control.architecture_json == searched.architecture_json
    assert not is_same_architecture or searched.final_metrics["candidate"] == "root"
