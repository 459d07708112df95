import numpy as np
import pytest
import torch

from shapenas_trainables.data.loaders import ViewLoader
from shapenas_trainables.methods.base import SearchContext
from shapenas_trainables.methods.supernet.loss_weights import LossWeights
from shapenas_trainables.methods.supernet.search import SupernetSearch
from shapenas_trainables.seeding import make_generator
from tests.support.tiny_settings import make_tiny_settings

CPU = torch.device("cpu")


def make_search(dataset, **changes):
    train, validation, _ = (ViewLoader(part, CPU) for part in dataset.inputs["views"])
    context = SearchContext(train=train, validation=validation, seed=0, channels=None)
    return SupernetSearch(make_tiny_settings("supernet", **changes), context)


def test_search_trains_alpha_and_weights_on_disjoint_halves(dataset):
    search = make_search(dataset)
    for_weights, for_alpha = (
        set(search.trainer.loader.dataset.rows),
        set(search.trainer.alpha_loader.dataset.rows),
    )
    assert not for_weights & for_alpha and for_weights | for_alpha == set(dataset.inputs["views"].train.rows)


def test_half_steps_update_only_own_parameters(dataset):
    search = make_search(dataset, frozen_share=0.9)
    trainer = search.trainer
    batches = trainer.alpha_loader.iterate_batches(trainer.config, np.random.default_rng(0))

    def copy_parameters():
        weights = torch.cat([parameter.flatten() for parameter in search.network.parameters()])
        return search.network.alpha.clone(), search.loss_weights.weights.clone(), weights

    def detect_changes(step):
        before = copy_parameters()
        step()
        return [not torch.equal(*pair) for pair in zip(before, copy_parameters(), strict=True)]

    assert detect_changes(lambda: trainer.run_steps(1)) == [False, False, True]
    trainer._update_architecture(next(batches))  # λ needs two losses to compute a ratio.
    assert detect_changes(lambda: trainer._update_architecture(next(batches))) == [True, True, False]
    assert all(parameter.grad is None for parameter in search.network.parameters())


@pytest.mark.parametrize(("frozen_share", "moves"), [(0.2, True), (0.9, False)])
def test_alpha_is_constant_during_frozen_share(dataset, frozen_share, moves):
    search = make_search(dataset, frozen_share=frozen_share)
    before = search.network.alpha.clone()
    search.step()
    assert torch.equal(before, search.network.alpha) != moves


@pytest.mark.parametrize("centred", [True, False])
def test_uniform_alpha_offset_changes_cells_only_without_centering(dataset, centred):
    search = make_search(dataset, centre_alpha=centred)
    search.network.alpha.normal_(std=0.05)
    before = search.get_result().architecture
    search.network.alpha[:, :, search.macro_config.operations.index("sep_5")] += 1
    after = search.get_result().architecture
    assert (after == before) == centred
    assert ({edge.operation for node in after.normal for edge in node} == {"sep_5"}) != centred


def train_loss_weights(rule, losses):
    weights = LossWeights(rule, 0.05, CPU, make_generator(0))
    for step_losses in losses:
        weights.update_weights(step_losses)
    return weights


def test_loss_weights_are_biased_by_noise_only_under_literal_rule():
    flat = 1 + torch.randn(2000, 3).clamp(-3, 3) * torch.tensor([0.2, 0.1, 0.05])
    assert train_loss_weights("log", flat).weights.tolist() == pytest.approx([1 / 3] * 3, abs=0.05)
    literal = train_loss_weights("literal", flat)
    assert literal.weights[2] > 0.95
    assert max(literal.get_retraining_weights()) <= 20  # the floor under the shape loss's weight


def test_loss_weights_decrease_for_fastest_loss_and_ignore_zero_loss():
    losses = torch.tensor([0.95, 0.99, 1.0]) ** torch.arange(100)[:, None]
    losses[50, 2] = 0
    fast, slow, flat = train_loss_weights("log", losses).weights
    assert 0 < fast < slow < flat
