from dataclasses import replace
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional
from torch.testing import assert_close

from benchmarks.agreement import compute_relative_errors, pair_networks
from benchmarks.plain_beam import PlainVoxelNetwork
from shapenas_spaces import VoxelArchitecture, load_architecture
from shapenas_spaces.cost import measure_cost
from shapenas_spaces.layers.conv3d import max_pool_3d
from shapenas_spaces.voxel.morphisms import Deepen, Widen

ROOTS = (
    partial(VoxelArchitecture.make_root, hidden=16),
    partial(VoxelArchitecture.make_normalized_root, hidden=16, dropout=0),
    partial(VoxelArchitecture.make_small_root, dropout=0),
    lambda **sizes: replace(VoxelArchitecture.make_small_root(**sizes, dropout=0), hidden_norm=True),
)


def make_grids(count=3):
    return (torch.rand(count, 30, 30, 30) < 0.3).float()


def build_child(architecture, network, morphism):
    child = morphism.grow_architecture(architecture)
    child_network = child.build()
    child_network.load_state_dict(morphism.transfer_weights(architecture, network.state_dict()))
    return child, child_network


def test_root_cost_matches_paper():
    macs = 13**3 * 16 * 6**3 + 5**3 * 32 * 16 * 5**3 + 4000 * 400 + 400 * 40
    assert measure_cost(VoxelArchitecture.make_root(classes=40)) == (1_683_944, macs)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-2), (torch.float64, 1e-10)])
@pytest.mark.parametrize("root", ROOTS)
def test_grown_network_matches_plain_layers(root, dtype, tolerance):
    architecture = Deepen(5).grow_architecture(
        Widen().grow_architecture(Deepen(3).grow_architecture(root(classes=2, channels=5)))
    )
    networks = pair_networks(architecture.build(), PlainVoxelNetwork(architecture), dtype=dtype)
    errors = compute_relative_errors(*networks, make_grids(7).to(dtype))
    assert max(errors["outputs"], errors["evaluation"]) < tolerance / 100
    assert max(errors.values()) < tolerance


@given(sides=st.tuples(*[st.integers(1, 6)] * 3))
def test_max_pool_3d_matches_torch_with_ties(sides):
    features = torch.randn(2, 3, *sides).round().requires_grad_()
    outputs = max_pool_3d(features), functional.max_pool3d(features, 2, ceil_mode=True)
    direction = torch.randn_like(outputs[1])
    assert_close(*[(output, torch.autograd.grad(output, features, direction)) for output in outputs])


def test_network_rejects_wrong_grid_size():
    with pytest.raises(ValueError, match="30³ grids"):
        VoxelArchitecture.make_root(classes=2).build()(torch.zeros(1, 30, 30, 28))


@given(
    morphisms=st.lists(st.sampled_from([Widen(), Deepen(3), Deepen(5)]), min_size=1, max_size=3),
    channels=st.integers(1, 5),
    root=st.sampled_from(ROOTS),
    training=st.booleans(),
)
def test_widen_and_deepen_preserve_outputs(morphisms, channels, root, training):
    architecture = root(classes=4, channels=channels)
    network, inputs = architecture.build(), make_grids()
    for morphism in morphisms:
        # Imitate training, so that a new block is not the identity and the running statistics have changed.
        with torch.no_grad():
            for weight in network.parameters():
                weight += (0.1 if weight.ndim == 1 else 0) * torch.randn_like(weight)
            network.train()(make_grids())
        expected = network.train(training)(inputs)
        before = measure_cost(architecture).parameters
        architecture, network = build_child(architecture, network, morphism)
        assert measure_cost(architecture).parameters > before
        assert_close(network.train(training)(inputs)[:2], expected[:2], rtol=1e-4, atol=1e-4)
    assert load_architecture(architecture.to_json()) == architecture


def test_widen_breaks_symmetry_only_with_noise():
    root = VoxelArchitecture.make_root(classes=3, channels=4, hidden=16)

    def measure_gradient_gap(morphism):
        _, network = build_child(root, root.build(), morphism)
        functional.cross_entropy(network(make_grids()).logits, torch.arange(3)).backward()
        originals, copies = network.convolutions[-1].weight.grad.chunk(2)
        return (originals - copies).norm() / originals.norm()

    assert measure_gradient_gap(Widen(noise=0)) < 1e-5 and measure_gradient_gap(Widen()) > 0.1
