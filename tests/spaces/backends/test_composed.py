"""The backend that composes depthwise and pointwise convolutions."""

from copy import deepcopy
from dataclasses import replace
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from shapenas_spaces.backends import assign_backend
from shapenas_spaces.multiview.operation_registry import EdgeSpec
from shapenas_spaces.multiview.operations import build_operation
from shapenas_spaces.multiview.supernet import Supernet
from shapenas_spaces.traffic import measure_traffic
from tests.spaces.examples import SHALLOW_MULTIVIEW


def compute_outputs_and_gradients(module, inputs):
    outputs = module(inputs)
    outputs = [outputs] if isinstance(outputs, torch.Tensor) else list(outputs)
    differentiated = [
        tensor for tensor in (inputs, *module.parameters(), *module.buffers()) if tensor.requires_grad
    ]
    return outputs, torch.autograd.grad(sum(output.sin().sum() for output in outputs), differentiated)


def assert_composed_matches_reference(module, inputs):
    composed = deepcopy(module.double())
    assign_backend(composed, "composed")
    actual, expected = (compute_outputs_and_gradients(copy, inputs.double()) for copy in (composed, module))
    assert_close(actual, expected, rtol=1e-7, atol=1e-8)


@given(
    name=st.sampled_from(["sep_3", "sep_5", "dil_3", "dil_5"]),
    spec=st.builds(EdgeSpec, st.integers(1, 5), st.integers(1, 2))
    | st.builds(EdgeSpec, st.integers(1, 5), along_views=st.just(True), circular=st.booleans()),
    edge_count=st.integers(1, 4),
    side=st.integers(1, 7),
)
def test_composed_convolution_matches_reference(name, spec, edge_count, side):
    features = torch.randn(5, spec.channels, side, 1 if spec.along_views else side + 1, requires_grad=True)
    assert_composed_matches_reference(build_operation(name, spec, edge_count), features)


@pytest.mark.parametrize("channel_parts", [1, 2])
def test_composed_supernet_matches_reference(channel_parts):
    network = Supernet(replace(SHALLOW_MULTIVIEW, channels=4), channel_parts, "torch").double()
    network.alpha.normal_().requires_grad_()
    assert_composed_matches_reference(network, torch.rand(4, 3, 16, 16))


def test_cuda_backends_reduce_traffic():
    def run_step(network):
        network(torch.empty(32, 12, 224, 224)).logits.sum().backward()

    with torch.device("meta"):
        plain, composed, fused = (
            measure_traffic(partial(run_step, SHALLOW_MULTIVIEW.build(backend)))
            for backend in ("torch", "composed", "composed-triton")
        )
    assert fused.byte_count < composed.byte_count < plain.byte_count
    assert fused.operator_count < composed.operator_count
