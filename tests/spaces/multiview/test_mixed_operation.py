"""The multi-view networks against a conventional implementation of DARTS."""

import pytest
import torch
from torch.testing import assert_close

from benchmarks.agreement import (
    check_backend,
    compute_relative_errors,
    copy_paired_weights,
    pair_networks,
    pair_parameters,
    pair_supernets,
)
from benchmarks.plain_darts import MixedOp, PlainNetwork
from benchmarks.train import make_derived_architecture
from shapenas_spaces.backends import assign_backend
from shapenas_spaces.multiview.config import MacroConfig
from shapenas_spaces.multiview.mixed import MixedEdges
from shapenas_spaces.multiview.operation_registry import EdgeSpec

PRECISIONS = pytest.mark.parametrize(
    # float32 runs the CPU kernels, where rounding changes a few ReLUs' signs. float64 runs plain torch.
    ("dtype", "values", "gradients"),
    [(torch.float32, 1e-3, 5e-2), (torch.float64, 1e-9, 1e-8)],
)


@pytest.mark.parametrize(
    ("stride", "padding", "size"),
    [
        (1, None, (6, 6)),
        (1, None, (1, 1)),
        (2, None, (8, 8)),
        (2, None, (7, 5)),
        (2, None, (1, 1)),
        (1, "circular", (12, 1)),
        (1, "circular", (3, 1)),
        (1, "zeros", (5, 1)),
    ],
)
def test_mixed_edges_match_separate_mixed_operations(stride, padding, size):
    channels, edges = 5, 3
    fast = MixedEdges(EdgeSpec(channels, stride, padding is not None, padding == "circular"), edges)
    assign_backend(fast, "cpu")
    plain = [MixedOp(channels, stride, padding).double() for _ in range(edges)]
    pairs = copy_paired_weights(
        [
            parameter_pair
            for edge in range(edges)
            for name, operation in fast.wide.items()
            for parameter_pair in pair_parameters(plain[edge].ops[name], operation, edge)
        ]
    )
    features = torch.randn(19, channels, *size, requires_grad=True)
    weights = torch.randn(edges, 8).softmax(dim=1).requires_grad_()

    actual = torch.stack(fast(features, weights))
    expected = torch.stack(
        [op(features.double(), row.double()) for op, row in zip(plain, weights, strict=True)]
    ).float()
    assert_close(actual, expected, atol=1e-4, rtol=1e-4)

    direction = torch.randn_like(actual)
    actual.backward(direction)
    our_gradients, features.grad, weights.grad = (features.grad, weights.grad), None, None
    expected.backward(direction)
    assert_close(our_gradients, (features.grad, weights.grad), atol=1e-3, rtol=1e-3)
    for plain_parameter, fast_parameter, rows in pairs:
        assert_close(fast_parameter.grad[rows], plain_parameter.grad.float(), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("size", "views", "channels", "parts", "circular"),
    [(28, 5, 2, 1, True), (32, 3, 8, 4, True), (65, 2, 4, 2, False)],
)
@PRECISIONS
def test_supernet_matches_plain_darts(size, views, channels, parts, circular, dtype, values, gradients):
    macro_config = MacroConfig(classes=3, views=views, image_size=size, channels=channels, circular=circular)
    errors = compute_relative_errors(
        *pair_supernets(macro_config, parts, dtype=dtype), torch.rand(6, views, size, size, dtype=dtype)
    )
    assert max(errors["outputs"], errors["evaluation"]) < values
    assert max(errors["first gradient"], errors["weight gradients"]) < gradients


@pytest.mark.parametrize(("size", "views", "channels", "circular"), [(28, 5, 5, True), (65, 2, 4, False)])
@PRECISIONS
def test_derived_network_matches_plain_layers(size, views, channels, circular, dtype, values, gradients):
    architecture = make_derived_architecture(
        classes=3, views=views, image_size=size, channels=channels, circular=circular
    )
    networks = pair_networks(
        architecture.build(), PlainNetwork(architecture, cells=architecture.cells), dtype=dtype
    )
    errors = compute_relative_errors(*networks, torch.rand(6, views, size, size, dtype=dtype))
    assert max(errors["outputs"], errors["evaluation"]) < values
    assert max(errors["first gradient"], errors["weight gradients"]) < gradients


@pytest.mark.slow
def test_composed_backend_matches_plain_networks():
    errors, tolerance = check_backend("cpu", "composed")
    assert all(error < tolerance for error in errors.values()), errors
