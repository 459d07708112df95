"""Explicit generators give the global generator's values, and neither use nor affect it."""

import threading
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from shapenas_spaces.multiview.supernet import Supernet
from shapenas_spaces.randomness import set_dropout_generator, use_generator
from shapenas_spaces.voxel.morphisms import Deepen, Pool, Widen
from tests.spaces.examples import POOLED, SHALLOW_MULTIVIEW, VOXEL, make_inputs


def assert_generator_replaces_global_generator(draw):
    torch.manual_seed(7)
    expected = draw(None)
    global_state = torch.get_rng_state()

    assert_close(draw(torch.Generator().manual_seed(7)), expected, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), global_state)


@pytest.mark.parametrize(
    "architecture",
    [
        SHALLOW_MULTIVIEW,
        VOXEL,
        VOXEL.with_sigmoids(),
        POOLED,
        replace(POOLED, network="test_vit", pool_after=None),
    ],
)
def test_build_draws_only_from_generator(architecture):
    assert_generator_replaces_global_generator(
        lambda generator: architecture.build(generator=generator).state_dict()
    )


def test_supernet_draws_only_from_generator():
    assert_generator_replaces_global_generator(
        lambda generator: Supernet(SHALLOW_MULTIVIEW, generator=generator).state_dict()
    )


@pytest.mark.parametrize("morphism", [Widen(), Deepen(3), Pool()])
def test_morphism_draws_only_from_generator(morphism):
    weights = VOXEL.build().state_dict()
    assert_generator_replaces_global_generator(
        lambda generator: morphism.transfer_weights(VOXEL, weights, generator)
    )


def test_dropout_draws_only_from_generator():
    network, inputs = replace(VOXEL, hidden=64, dropout=0.3).build(), make_inputs(VOXEL)

    def compute_logits(generator):
        if generator is not None:
            set_dropout_generator(network, generator)
        return network(**inputs).logits

    assert_generator_replaces_global_generator(compute_logits)
    assert not torch.equal(network(**inputs).logits, network(**inputs).logits)
    assert torch.equal(network.eval()(**inputs).logits, network(**inputs).logits)


def test_use_generator_does_not_affect_other_threads():
    generator = torch.Generator()
    state = generator.get_state()
    with use_generator(generator):
        thread = threading.Thread(target=nn.Linear, args=(3, 3))
        thread.start()
        thread.join()
    assert torch.equal(generator.get_state(), state)
