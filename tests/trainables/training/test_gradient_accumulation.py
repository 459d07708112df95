import copy

import numpy as np
import pytest
import torch
from torch.nn import functional

from shapenas_trainables.data.loaders import VoxelLoader
from shapenas_trainables.implementation import Implementation
from shapenas_trainables.training import gradient_accumulation
from shapenas_trainables.training.gradient_accumulation import accumulate_gradients, choose_part_count
from tests.support.trainers import CONFIG, CPU, make_trainer, train_to_completion

PLAIN = Implementation(backend="torch")


@pytest.fixture
def set_capacity(monkeypatch):
    """Makes the CPU report a memory capacity, as a GPU does."""
    return lambda capacity: monkeypatch.setattr(
        gradient_accumulation, "get_memory_capacity", lambda _: capacity
    )


def test_accumulated_gradient_equals_whole_batch_gradient(dataset):
    loader, layer = VoxelLoader(dataset.inputs["voxels"].train, CPU), torch.nn.Linear(30**3, 10)
    batch = loader.load_batch(loader.draw_batch(np.arange(11), CONFIG, np.random.default_rng(0)), CONFIG)

    def backpropagate(part, loss_scale):
        loss = functional.cross_entropy(layer(part.inputs["voxels"].flatten(1)), part.labels)
        (loss_scale * loss).backward()
        return loss.detach()

    def compute_gradient(part_count):
        layer.zero_grad()
        return accumulate_gradients(backpropagate, batch, part_count), layer.weight.grad

    torch.testing.assert_close(compute_gradient(4), compute_gradient(1))


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError(), RuntimeError("cuDNN error: CUDNN_STATUS_ALLOC_FAILED")]
)
def test_part_count_doubles_after_out_of_memory_error(set_capacity, error):
    def run_probe(part_count):
        if part_count < 3:
            raise error

    set_capacity(10**9)
    assert choose_part_count(run_probe, 11, CPU)[0] == 4
    with pytest.raises(torch.OutOfMemoryError, match="a micro-batch of 3 samples does not fit"):
        choose_part_count(run_probe, 5, CPU)


def test_probe_propagates_other_errors(set_capacity):
    set_capacity(10**9)
    with pytest.raises(RuntimeError, match="size"):
        choose_part_count(lambda _: torch.ones(2) + torch.ones(3), 8, CPU)


@pytest.mark.parametrize("kind", ["supernet", "voxels"])
def test_probe_does_not_change_training(dataset, kind, set_capacity):
    _, expected = train_to_completion(make_trainer(dataset, kind, PLAIN))
    set_capacity(10**12)
    metrics, weights = train_to_completion(make_trainer(dataset, kind, PLAIN))
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)
    assert metrics[0]["step_memory_bytes"] > 0
    assert "micro_batch_size" not in metrics[0]


def test_micro_batch_size_follows_measured_memory_and_is_kept_on_resume(dataset, set_capacity):
    set_capacity(10**12)
    peak_bytes = make_trainer(dataset, "views", PLAIN).run_steps(1)["step_memory_bytes"]
    set_capacity(1.9 * peak_bytes)
    trainer = make_trainer(dataset, "views", PLAIN)
    assert trainer.run_steps(1)["micro_batch_size"] == 3

    set_capacity(10**12)
    resumed = make_trainer(dataset, "views", PLAIN)
    resumed.load_state_dict(copy.deepcopy(trainer.state_dict()))
    assert resumed.run_steps(2) == trainer.run_steps(2)
