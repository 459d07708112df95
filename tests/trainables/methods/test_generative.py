from dataclasses import replace
from itertools import product

import pytest
import torch
from torch.nn import functional

from shapenas_spaces.layers.conv3d import space_to_depth
from shapenas_spaces.voxel.architecture import VoxelArchitecture
from shapenas_spaces.voxel.morphisms import Deepen
from shapenas_trainables.data.loaders import VoxelLoader
from shapenas_trainables.methods.base import SearchContext
from shapenas_trainables.methods.generative import stack
from shapenas_trainables.methods.generative.boltzmann import (
    FastPersistentChains,
    Rbm,
    compute_contrastive_divergence,
)
from shapenas_trainables.methods.generative.settings import GenerativeSettings
from tests.support.tiny_settings import make_tiny_settings

# Twelve visible units, few enough to sum over. A filter of 2³ has two positions in them.
ALL_STATES = torch.tensor(list(product((0.0, 1.0), repeat=12))).view(-1, 1, 3, 2, 2)
DATA = ALL_STATES[[0b111100001111, 0b000011110000, 0b111111110000, 0b111100001111]]


def make_tiny_rbm(scale):
    return Rbm(scale * torch.randn(3, 1, 2, 2, 2), scale * torch.randn(3), scale * torch.randn(1, 3, 2, 2))


def compute_log_likelihood(rbm):
    def compute_negative_free_energy(states):
        hidden = functional.softplus(functional.conv3d(states, rbm.filters, rbm.hidden_bias))
        return hidden.flatten(1).sum(1) + (states * rbm.visible_bias).flatten(1).sum(1)

    return compute_negative_free_energy(DATA).mean() - compute_negative_free_energy(ALL_STATES).logsumexp(0)


def compute_exact_gradient(rbm):
    rbm = Rbm(*(tensor.clone().requires_grad_() for tensor in rbm.parameters))
    filters, hidden, visible = torch.autograd.grad(compute_log_likelihood(rbm), rbm.parameters)
    return [filters / 2, hidden / 2, visible]  # shared parameters are averaged over their positions


def test_persistent_chains_converge_to_exact_gradient():
    rbm, data = make_tiny_rbm(0.6), DATA.repeat(5000, 1, 1, 1, 1)
    chains = FastPersistentChains(rbm, data, fast_rate=0, generator=torch.default_generator)
    *_, last = (chains.compute_gradient(data) for _ in range(12))
    torch.testing.assert_close(last, compute_exact_gradient(rbm), atol=0.015, rtol=0)


def test_contrastive_divergence_aligns_with_exact_gradient():
    rbm = make_tiny_rbm(0.4)
    gradient, _ = compute_contrastive_divergence(rbm, DATA.repeat(5000, 1, 1, 1, 1), torch.default_generator)
    for estimate, exact in zip(gradient, compute_exact_gradient(rbm), strict=True):
        assert functional.cosine_similarity(estimate.flatten(), exact.flatten(), dim=0) > 0.95


@pytest.mark.parametrize("layer_type", ["convolution", "hidden_layer"])
def test_rbm_training_beats_independent_units_model(layer_type):
    rbm, source = make_tiny_rbm(0.1), iter([DATA.repeat(8, 1, 1, 1, 1)] * 1001)
    options = {"is_first": False} if layer_type == "convolution" else {}
    getattr(stack, f"_train_{layer_type}")(rbm, source, 1000, 0.01, torch.default_generator, **options)
    independent = -functional.binary_cross_entropy(DATA.mean(0).expand_as(DATA), DATA, reduction="sum") / len(
        DATA
    )
    assert compute_log_likelihood(rbm) > independent + 4


def test_masked_contrastive_divergence_ignores_empty_receptive_fields():
    (filters, biases, _), _ = compute_contrastive_divergence(
        make_tiny_rbm(0.5), torch.zeros_like(DATA), torch.default_generator, masked=True
    )
    assert not filters.any() and not biases.any()


def test_initial_weights_reproduce_rbm_activations(dataset, monkeypatch):
    rbms, initialize_rbm = [], stack._initialize_rbm
    monkeypatch.setattr(
        stack, "_initialize_rbm", lambda *a, **k: rbms.append(initialize_rbm(*a, **k)) or rbms[-1]
    )
    loader = VoxelLoader(dataset.inputs["voxels"].train, torch.device("cpu"))
    context = SearchContext(train=loader, validation=loader, seed=0, channels=2)
    settings = make_tiny_settings(
        "beam", sigmoid=True, normalised=False, generative=GenerativeSettings(layers="all", max_steps=2)
    )
    root = VoxelArchitecture.make_root(10, channels=2, hidden=6).with_sigmoids()
    network = root.build()
    missing, unexpected = network.load_state_dict(
        stack.make_initial_weights(settings, context, root), strict=False
    )
    assert missing == ["classifier.weight", "classifier.bias"] and not unexpected
    grids = (torch.rand(2, 30, 30, 30) < 0.3).float()
    expected = rbms[2].infer_hidden(rbms[1].infer_hidden(rbms[0].infer_hidden(space_to_depth(grids))))
    torch.testing.assert_close(network(grids).descriptor, expected.flatten(1))

    literal = replace(settings, generative=replace(settings.generative, layers="convolutions"))
    for case in ((literal, context, root), (settings, context, Deepen(3).grow_architecture(root))):
        assert {name.split(".")[1] for name in stack.make_initial_weights(*case)} == {"0", "1"}
