"""The captured step, on a CPU model of a CUDA graph. `benchmarks.gpu_check` covers the real one."""

import copy

import pytest
import torch

from shapenas_trainables.implementation import Implementation
from shapenas_trainables.training import step_runner
from tests.support.recorded_graph import run_and_record
from tests.support.trainers import TRAINER_KINDS, make_trainer, train_to_completion

GRAPH = Implementation(backend="torch", step_mode="cuda_graph")


@pytest.fixture
def graphs(monkeypatch):
    """The graphs that trainers record. The table is small, so that an epoch refills it."""
    recorded = []

    def record(*arguments):
        recorded.append(run_and_record(*arguments))
        return recorded[-1]

    def upload_full_table(table, rows):
        upload_rows(table, [*rows, *rows][: table.capacity])  # Recording reads one row past the warm-up's.

    upload_rows = step_runner.StepTable.upload_rows
    monkeypatch.setattr(step_runner.StepTable, "upload_rows", upload_full_table)
    monkeypatch.setattr(step_runner, "run_and_capture", record)
    monkeypatch.setattr(step_runner, "_MAX_TABLE_ROWS", 2)
    return recorded


def train_eagerly(trainer):
    """Keeps the trainer's fused optimizers, so that results are comparable bit for bit."""
    trainer._step_runner = step_runner.EagerStepRunner(trainer.loader.device)
    return train_to_completion(trainer)


@pytest.mark.parametrize("kind", TRAINER_KINDS)
@pytest.mark.parametrize("is_default", [True, False], ids=["resident-adamw", "streamed-sgd-split-any-pose"])
def test_replayed_steps_equal_eager_steps(dataset, kind, is_default, graphs, set_data_resident):
    set_data_resident(is_default)
    implementation = Implementation(
        backend="torch", step_mode="cuda_graph", micro_batch_size=None if is_default else 3
    )
    options = {} if is_default else {"upright": False, "optimizer": "sgd"}
    expected = train_eagerly(make_trainer(dataset, kind, implementation, **options))

    actual = train_to_completion(make_trainer(dataset, kind, implementation, **options))

    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    # Only the step before each capture runs eagerly. A search is captured again when α starts to train.
    assert [graph.replay_count for graph in graphs] == ([1, 5] if kind == "supernet" else [7])


def test_graph_is_replaced_after_loading_state(dataset, graphs):
    trainer = make_trainer(dataset, "voxels", GRAPH)
    trainer.run_steps(3)
    state = copy.deepcopy(trainer.state_dict())
    expected = trainer.run_steps(3), copy.deepcopy(trainer.state_dict())

    trainer.load_state_dict(state)

    torch.testing.assert_close(trainer.run_steps(3), expected[0], rtol=0, atol=0)
    torch.testing.assert_close(trainer.state_dict()["optimizer"], expected[1]["optimizer"], rtol=0, atol=0)
    assert len(graphs) == 2


def test_steps_run_eagerly_when_capture_fails(dataset, monkeypatch):
    monkeypatch.setattr(step_runner, "run_and_capture", lambda function, *_: function())
    expected = train_eagerly(make_trainer(dataset, "voxels", GRAPH))
    torch.testing.assert_close(train_to_completion(make_trainer(dataset, "voxels", GRAPH)), expected)


def test_recorded_graph_rejects_host_reads():
    with pytest.raises(AssertionError, match="reads a tensor on the host"):
        run_and_record(lambda: torch.ones(1).item(), None, torch.Generator())
