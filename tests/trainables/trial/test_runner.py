import json
import shutil
from dataclasses import replace

import pytest
import torch

from shapenas_spaces import load_architecture
from shapenas_spaces.cost import Budget
from shapenas_spaces.multiview.genotype import count_skips
from shapenas_trainables.implementation import Implementation
from shapenas_trainables.storage.checkpoints import CorruptCheckpointError, load_checkpoint
from shapenas_trainables.storage.files import LocalStorage
from shapenas_trainables.storage.workspace import TrialWorkspace
from shapenas_trainables.trial import runner as runner_module
from shapenas_trainables.trial.checkpointer import CheckpointMismatchError
from shapenas_trainables.trial.memory_probe import run_memory_probe
from shapenas_trainables.trial.runner import TrialRunner
from shapenas_trainables.trial.spec import Variant
from tests.support.commands import STORED_DIRECTORY
from tests.support.tiny_settings import make_shallow_settings, make_tiny_settings
from tests.support.trials import CPU, get_scores, make_spec, open_runner, run_trial


def make_beam_spec(dataset, **overrides):
    return make_spec("beam", dataset, settings=make_tiny_settings("beam", **{"hidden": 8} | overrides))


def with_settings(spec, variant_slug="", **overrides):
    return replace(spec, settings=replace(spec.settings, **overrides), variant=Variant(slug=variant_slug))


def test_stored_search_serves_other_derivations_and_budgets(dataset, tmp_path):
    spec = make_spec("supernet", dataset, settings=make_shallow_settings("supernet"), channels=8)
    first = run_trial(spec, tmp_path / "shared")
    alpha = load_checkpoint(tmp_path / "shared" / spec.search_checkpoint_name)["found"]["tensors"]["alpha"]
    assert alpha.shape == (3, 5, 8)

    budget = Budget(parameters=get_scores(first)["parameters"] - 1)
    other = replace(with_settings(spec, "other", derivation="edge", max_skips=0), budget=budget)
    derived = open_runner(other, tmp_path / "shared")
    assert derived.stage == "retrain"
    derived.run_to_completion()

    architecture = load_architecture(derived.architecture_json)
    assert architecture.channels < 8 and not any(map(count_skips, architecture.cells.values()))
    assert get_scores(derived) == get_scores(run_trial(other, tmp_path / "alone"))


def test_checkpoint_of_other_settings_is_refused(dataset, tmp_path):
    spec = make_beam_spec(dataset)
    run_trial(spec, tmp_path)

    with pytest.raises(CheckpointMismatchError, match=r"beam\.retrain\.learning_rate was 0\.003, now 0\.1"):
        open_runner(with_settings(spec, retrain=replace(spec.settings.retrain, learning_rate=0.1)), tmp_path)
    with pytest.raises(CheckpointMismatchError, match=r"searches/.*beam\.hidden was 8, now 9"):
        open_runner(with_settings(spec, "other", hidden=9), tmp_path)


def test_trial_trains_again_after_its_weights_are_deleted(dataset, tmp_path):
    spec = make_beam_spec(dataset)
    expected = get_scores(run_trial(spec, tmp_path))
    weights_path = tmp_path / "trials" / spec.name / "weights.pt"
    weights_path.unlink()

    assert open_runner(spec, tmp_path).stage == "retrain"
    assert get_scores(run_trial(spec, tmp_path)) == expected and weights_path.exists()


@pytest.mark.parametrize("method", ["supernet", "beam"])
def test_resumed_trial_keeps_its_implementation(method, dataset, tmp_path, monkeypatch):
    spec = make_spec(method, dataset, settings=make_shallow_settings(method, step_count=4))
    spec = with_settings(spec, retrain=replace(spec.settings.retrain, min_steps=50, max_steps=50))
    original = Implementation(micro_batch_size=4)
    with monkeypatch.context() as patch:
        patch.setattr(runner_module, "select_implementation", lambda _: original)
        open_runner(spec, tmp_path).run_step()

    resumed = run_trial(spec, tmp_path)
    assert resumed.implementation == original and get_scores(resumed)["micro_batch_size"] == 4


def test_parallel_beam_matches_serial_beam_when_restored_at_every_step(dataset, tmp_path):
    def run_three_jobs(function, context, jobs):
        keys = list(jobs)[:3]
        job_counts.append(len(keys))
        return {key: function(context, *jobs[key]) for key in reversed(keys)}

    spec, job_counts = make_beam_spec(dataset, width=2, depth=2, max_growth=3), []
    serial = run_trial(spec, tmp_path / "a")
    while (parallel := open_runner(spec, tmp_path / "b", run_jobs=run_three_jobs)).final_metrics is None:
        parallel.run_step()

    assert get_scores(parallel) == get_scores(serial)
    assert max(job_counts) == 3 and sum(job_counts) == get_scores(serial)["nodes"]
    assert parallel.history.candidates == serial.history.candidates


def test_truncated_checkpoint_is_renamed_and_search_is_reused(dataset, tmp_path):
    spec = make_beam_spec(dataset, step_count=50, depth=1)
    workspace = TrialWorkspace(LocalStorage(tmp_path / "study"), LocalStorage(tmp_path / "scratch"))
    runner, checkpoint = TrialRunner(spec, CPU, workspace), tmp_path / "scratch" / spec.checkpoint_name
    while not checkpoint.exists():
        runner.run_step()
    checkpoint.write_bytes(checkpoint.read_bytes()[:-100])

    with pytest.raises(CorruptCheckpointError, match=f"{spec.checkpoint_name} is damaged"):
        TrialRunner(spec, CPU, workspace)
    retried = TrialRunner(spec, CPU, workspace)
    assert retried.stage == "retrain"
    retried.run_to_completion()
    runner.run_to_completion()
    assert get_scores(retried) == get_scores(runner)
    assert [path.name for path in (tmp_path / "scratch").rglob("*.pt*")] == ["checkpoint.pt.damaged"]


@pytest.mark.parametrize("method", ["supernet", "beam"])
@pytest.mark.parametrize("stage", ["search", "retrain"])
def test_unfinished_checkpoint_of_format_1_resumes(method, stage, dataset, tmp_path):
    stored = STORED_DIRECTORY / "checkpoint-1" / f"{method}-{stage}"
    shutil.copytree(stored, tmp_path, dirs_exist_ok=True)
    overrides = json.loads((stored / "overrides.json").read_text())
    spec = make_spec(method, dataset, settings=make_tiny_settings(method, **overrides), channels=2)
    runner = open_runner(spec, tmp_path)
    stored_records = list(runner.records)

    assert runner.stage == stage and 0 < runner.progress < 1
    assert runner.run_to_completion()["metrics"]["shapes_tested"] == 20
    assert runner.records[: len(stored_records)] == stored_records


def test_memory_probe_needs_no_real_data(dataset, tmp_path):
    spec, batch_sizes = make_beam_spec(dataset, step_count=10_000, depth=1), []
    missing = replace(spec.data.train, path=tmp_path / "missing")

    def record_batch_size(module, _inputs, outputs):
        if hasattr(outputs, "logits") and module.training:
            batch_sizes.append(len(outputs.logits))

    with torch.nn.modules.module.register_module_forward_hook(record_batch_size):
        run_memory_probe([replace(spec, data=spec.data._make([missing] * 3))], use_gpu=False)
    assert set(batch_sizes) == {8} and len(batch_sizes) < 100
