import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from shapenas_spaces import VoxelArchitecture
from shapenas_trainables.data.loaders import VoxelLoader
from shapenas_trainables.evaluation.evaluator import evaluate_network
from shapenas_trainables.implementation import Implementation
from shapenas_trainables.training.losses import CLASSIFICATION_LOSS, LossTerm
from shapenas_trainables.training.trainer import Trainer
from shapenas_trainables.training_config import TrainingConfig
from tests.support.trainers import CONFIG, CPU, TRAINER_KINDS, make_trainer, train_to_completion


def test_step_count_is_clamped_to_bounds():
    config = TrainingConfig(epochs=2, min_steps=10, max_steps=100, batch_size=10)
    assert [config.compute_step_count(samples) for samples in (5, 200, 10**6)] == [10, 40, 100]


def test_orientation_loss_learns_rotations_without_changing_state_dict(dataset):
    loader = VoxelLoader(dataset.inputs["voxels"].train.select_subset([0, 20, 40]), CPU)
    architecture = VoxelArchitecture.make_root(classes=10, channels=4, hidden=64)
    config = TrainingConfig(epochs=1, min_steps=60, batch_size=6, learning_rate=5e-3, shift=0, orientation=1)
    trainer = Trainer(architecture.build(), [CLASSIFICATION_LOSS], loader, config, seed=0)
    batch = next(loader.iterate_batches(config, np.random.default_rng(0)))
    while not trainer.done:
        trainer.run_epoch()
    # Some parts are symmetric under half a turn, which costs log 2. Chance is log 20.
    assert trainer.loss_terms[-1].function(trainer.network(**batch.inputs), batch, 0) < 1
    architecture.build().load_state_dict(trainer.network.state_dict())


def test_trainer_fits_training_set(dataset):
    loader = VoxelLoader(dataset.inputs["voxels"].train, CPU)
    network = VoxelArchitecture.make_root(classes=10, channels=4, hidden=64).build()
    trainer = Trainer(
        network,
        [CLASSIFICATION_LOSS],
        loader,
        TrainingConfig(epochs=30, batch_size=16, learning_rate=5e-3, shift=0),
        seed=0,
    )
    while not trainer.done:
        trainer.run_epoch()
    assert trainer.steps_done == trainer.total_steps
    with pytest.raises(ValueError, match="0 remaining"):
        trainer.run_epoch()
    assert evaluate_network(network, loader, "train")["train_accuracy"] > 0.9


def test_cosine_schedule_warms_up_and_decays_to_zero():
    config = TrainingConfig(epochs=1, schedule="cosine", learning_rate=2, warm_up=0.2)
    rates = [config.compute_learning_rate(progress) for progress in (0.1, 0.2, 0.4, 0.6, 1)]
    assert rates == pytest.approx([1, 2, 1 + 0.5**0.5, 1, 0])


def test_concurrent_trainers_match_sequential_ones_and_leave_global_generator_unchanged(dataset):
    def train(kind, seed):
        return train_to_completion(make_trainer(dataset, kind, Implementation(backend="torch"), seed))

    kinds, seeds = [*TRAINER_KINDS, "voxels"], [0, 0, 0, 1]
    expected = list(map(train, kinds, seeds, strict=True))
    global_state = torch.manual_seed(1).get_state()
    with ThreadPoolExecutor(4, initializer=torch.set_num_threads, initargs=[torch.get_num_threads()]) as pool:
        actual = list(pool.map(train, kinds, seeds))

    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert expected[2][0] != expected[3][0]
    assert torch.equal(torch.get_rng_state(), global_state)


def test_module_loss_term_is_trained_and_checkpointed(dataset):
    class TeacherLoss(torch.nn.Linear):
        def forward(self, outputs, batch, _label_smoothing):
            return (super().forward(outputs.descriptor) - targets[batch.sample_indices]).square().mean()

    loader = VoxelLoader(dataset.inputs["voxels"].train, CPU)
    targets, teacher_loss = torch.randn(loader.sample_count, 3), TeacherLoss(8, 3)
    initial_weight = teacher_loss.weight.detach().clone()
    network = VoxelArchitecture.make_root(classes=10, channels=2, hidden=8).build()
    trainer = Trainer(network, [LossTerm("teacher", teacher_loss, 0.5)], loader, CONFIG, seed=0)
    trainer.run_steps(2)
    assert not torch.equal(trainer.state_dict()["teacher"]["weight"], initial_weight)


def test_trainer_ignores_stored_optimizer_options(dataset):
    """Earlier releases stored the parameter groups, whose options depend on the device."""
    trainer, resumed = (make_trainer(dataset, "voxels", Implementation()) for _ in range(2))
    trainer.run_steps(2)
    state = copy.deepcopy(trainer.state_dict())
    del state["part_count"], state["step_memory_bytes"]
    state["optimizer"]["param_groups"] = [{"fused": False, "lr": 1.0}] * 2
    resumed.load_state_dict(state)
    assert resumed.run_steps(3) == trainer.run_steps(3)
