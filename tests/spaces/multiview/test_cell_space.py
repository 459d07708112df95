"""Configurable operations, node counts and cell layouts, and users' own operations."""

import json
import pickle
from dataclasses import asdict, replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from shapenas_spaces import (
    EdgeSpec,
    MultiViewArchitecture,
    get_registered_operations,
    list_operations,
    load_architecture,
    register_operation,
)
from shapenas_spaces.backends import assign_backend
from shapenas_spaces.cost import measure_cost
from shapenas_spaces.multiview import operation_registry
from shapenas_spaces.multiview.config import MacroConfig
from shapenas_spaces.multiview.genotype import CELL_KINDS, Edge, derive_cell
from shapenas_spaces.multiview.mixed import MixedEdges
from shapenas_spaces.multiview.operation_registry import DEFAULT_OPERATIONS
from shapenas_spaces.multiview.supernet import Supernet
from tests.spaces.examples import MULTIVIEW, ONE_NODE_MULTIVIEW, make_inputs

USER_CELL = ((Edge("conv_3", 0), Edge("conv_3", 1)),)
USER_ARCHITECTURE = replace(
    ONE_NODE_MULTIVIEW, operations=("conv_3", "skip"), **dict.fromkeys(CELL_KINDS, USER_CELL)
)


def build_conv_3(spec):
    return nn.Sequential(
        nn.ReLU(inplace=True),
        nn.Conv2d(spec.channels, spec.channels, 3, spec.stride, padding=1, bias=False),
        nn.BatchNorm2d(spec.channels, affine=spec.affine),
    )


@pytest.fixture(autouse=True)
def empty_registry(monkeypatch):
    monkeypatch.setattr(operation_registry, "_user_operations", {})


@settings(max_examples=8)
@given(
    operations=st.lists(st.sampled_from(DEFAULT_OPERATIONS), min_size=1, max_size=4, unique=True).filter(
        lambda names: set(names) - {"skip", "zero"}
    ),
    node_count=st.integers(1, 3),
    backbone_cells=st.lists(st.sampled_from(["normal", "reduction"]), min_size=1, max_size=3),
    top_cells=st.sampled_from(["fusion", "normal", "none"]),
    top_cell_count=st.integers(0, 2),
    per=st.sampled_from(["node", "edge"]),
)
def test_any_cell_space_can_be_searched_derived_and_stored(operations, backbone_cells, per, **fields):
    config = MacroConfig(
        classes=3,
        views=3,
        image_size=10,
        channels=4,
        operations=tuple(operations),
        backbone_cells=tuple(backbone_cells),
        **fields,
    )
    supernet, views = Supernet(config, channel_parts=2, backend="torch"), torch.rand(4, 3, 10, 10)
    supernet.alpha.requires_grad_()
    supernet(views).logits.square().sum().backward()
    used_kinds = [kind in config.cell_layout and len(operations) > 1 for kind in CELL_KINDS]
    assert supernet.alpha.grad.flatten(1).any(dim=1).tolist() == used_kinds

    cells = {
        kind: derive_cell(supernet.alpha[index], 1, per, operations) for index, kind in enumerate(CELL_KINDS)
    }
    architecture = MultiViewArchitecture(**asdict(config), **cells)
    assert load_architecture(architecture.to_json()) == architecture
    assert len(architecture.make_diagrams()) == len(set(config.cell_layout))
    feature_count = config.node_count * 4 << backbone_cells.count("reduction")
    assert architecture.build("torch")(views).descriptor.shape == (4, feature_count)


@pytest.mark.parametrize("stride", [1, 2])
def test_mixed_edges_follow_order_of_operations(stride):
    operations = ("skip", "dil_3", "zero", "max_pool", "sep_3", "avg_pool")
    default, reordered = MixedEdges(EdgeSpec(3, stride), 2), MixedEdges(EdgeSpec(3, stride), 2, operations)
    assert not reordered.load_state_dict(default.state_dict(), strict=False).missing_keys
    features, weights = torch.randn(4, 3, 5, 5), torch.rand(2, len(operations))
    default_weights = torch.zeros(2, len(DEFAULT_OPERATIONS))
    default_weights[:, [DEFAULT_OPERATIONS.index(name) for name in operations]] = weights

    assert_close(reordered(features, weights), default(features, default_weights))


def test_architecture_without_cell_space_fields_loads_with_defaults():
    fields = json.loads(MULTIVIEW.to_json()) | {"format": 4}
    for name in ("operations", "node_count", "backbone_cells", "top_cell_count"):
        del fields[name]
    assert load_architecture(json.dumps(fields)) == MULTIVIEW


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"operations": ("skip", "zero")}, "operations must include one other than skip and zero"),
        ({"operations": ("sep_3", "sep_3")}, "operations must not repeat"),
        ({"operations": ("sep_3",)}, r"must be listed in operations \(sep_3\); got 'sep_5'"),
        ({"node_count": 13}, "node_count must be an integer from 1 to 12; got 13"),
        ({"node_count": 3}, "must have node_count=3 nodes"),
        ({"backbone_cells": ()}, "backbone_cells must list 1 to 32 cells; got 0"),
        ({"backbone_cells": ("fusion",)}, r"got \['fusion'\]"),
        ({"backbone_cells": ("reduction",) * 6}, "at most 5 reduction cells; got 6"),
        ({"top_cell_count": -1}, "top_cell_count must be an integer from 0 to 32; got -1"),
    ],
)
def test_invalid_cell_space_is_rejected(fields, message):
    with pytest.raises(ValueError, match=message):
        replace(MULTIVIEW, **fields)


@pytest.mark.parametrize("backend", ["cpu", "composed", "torch"])
@pytest.mark.parametrize("stride", [1, 2])
def test_user_operation_is_mixed_per_edge(backend, stride):
    register_operation("values", build_conv_3)  # Also the name of a method of nn.ModuleDict.
    mixed = MixedEdges(EdgeSpec(3, stride), 2, ("values", "avg_pool"))
    assign_backend(mixed, backend)
    features, weights = torch.randn(4, 3, 5, 5), torch.rand(2, 2, requires_grad=True)
    original = features.clone()

    actual = torch.stack(mixed(features, weights))

    assert torch.equal(features, original)  # The operation's ReLU works in place.
    pooled = mixed.shared["avg_pool"](features)
    edges = zip(mixed.wide["user_values"].edges, weights, strict=True)
    expected = torch.stack([row[0] * module(features.clone()) + row[1] * pooled for module, row in edges])
    assert_close(actual, expected)
    gradients = [torch.autograd.grad(output.square().sum(), weights) for output in (actual, expected)]
    assert_close(*gradients, rtol=1e-4, atol=1e-4)


def test_user_operation_trains_in_derived_network():
    register_operation("conv_3", build_conv_3)
    network, inputs = USER_ARCHITECTURE.build(), make_inputs(USER_ARCHITECTURE)
    sum(output.square().sum() for output in network(**inputs)).backward()

    assert all(weight.grad is not None for weight in network.parameters())
    assert network.backbone[0].cell.operations[0].edges[0][2].affine
    assert measure_cost(USER_ARCHITECTURE).parameters == sum(map(torch.numel, network.parameters()))


def test_unregistered_operation_loads_but_does_not_build():
    architecture = load_architecture(USER_ARCHITECTURE.to_json())
    for build in (architecture.build, lambda: Supernet(architecture)):
        with pytest.raises(ValueError, match=r"unknown operation 'conv_3'.*register_operation"):
            build()


def test_registering_again_replaces_operation_and_its_cost():
    register_operation("conv_3", build_conv_3)
    first_cost = measure_cost(USER_ARCHITECTURE)
    register_operation("conv_3", lambda spec: nn.MaxPool2d(1, spec.stride))

    assert measure_cost(USER_ARCHITECTURE).parameters < first_cost.parameters
    assert list_operations() == [*DEFAULT_OPERATIONS, "conv_3"]


def test_registered_operations_are_picklable():
    register_operation("conv_3", build_conv_3)
    assert pickle.loads(pickle.dumps(get_registered_operations())) == {"conv_3": build_conv_3}


@pytest.mark.parametrize(
    ("name", "factory", "error", "message"),
    [
        ("skip", build_conv_3, ValueError, "built-in operation; got 'skip'"),
        ("conv.3", build_conv_3, ValueError, "got 'conv.3'"),
        ("conv_3", None, TypeError, "factory must be callable"),
        ("conv_3", nn.ReLU(), TypeError, "not a module"),
    ],
)
def test_register_operation_rejects_invalid_arguments(name, factory, error, message):
    with pytest.raises(error, match=message):
        register_operation(name, factory)


@pytest.mark.parametrize(
    ("factory", "error", "message"),
    [
        (lambda _: nn.Identity(), ValueError, r"'conv_3' at stride 2 must map shape \(24, 12, 8, 8\) to"),
        (lambda _: torch.relu, TypeError, "'conv_3' must return an nn.Module"),
    ],
)
def test_faulty_user_operation_is_named(factory, error, message):
    register_operation("conv_3", factory)
    with pytest.raises(error, match=message):
        USER_ARCHITECTURE.build()(**make_inputs(USER_ARCHITECTURE))
