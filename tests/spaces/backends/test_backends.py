"""The contract that every backend meets."""

import pickle
import subprocess
import sys
from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from shapenas_spaces.backends import list_backends
from shapenas_spaces.layers.conv2d import GroupedConv2d, ReluDepthwiseConv2d, ScaledBatchNorm2d
from shapenas_spaces.layers.kernel_spec import KernelSpec
from shapenas_spaces.multiview.supernet import Supernet
from tests.spaces.backends.comparison import assert_values_and_gradients_close, build_sequence
from tests.spaces.examples import ONE_NODE_MULTIVIEW, POOLED, SHALLOW_MULTIVIEW, VOXEL, make_inputs

BACKENDS = sorted({*list_backends("cpu"), *list_backends("cuda")})
ARCHITECTURES = {"multiview": SHALLOW_MULTIVIEW, "voxel": VOXEL, "pooled": POOLED}


def test_list_backends_ends_with_reference():
    assert list_backends("cpu") == ["cpu", "torch"]
    assert list_backends(torch.device("cuda", 1)) == ["composed-triton", "composed", "triton", "torch"]
    assert list_backends("meta") == ["torch"]


def test_build_rejects_unknown_backend():
    with pytest.raises(ValueError, match=r"backend must be one of cpu, .*torch; got 'cudnn'"):
        VOXEL.build("cudnn")


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("space", ["multiview", "voxel"])
def test_backend_matches_reference_in_state_and_outputs(space, backend):
    architecture = ARCHITECTURES[space]
    actual, expected = (
        architecture.build(name, torch.Generator().manual_seed(1)) for name in (backend, "torch")
    )
    assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)

    inputs = make_inputs(architecture)
    assert_close(actual(**inputs)[:2], expected(*inputs.values())[:2], rtol=1e-3, atol=1e-3)
    assert_close(actual.state_dict(), expected.state_dict(), rtol=1e-3, atol=1e-4)


def test_reference_backend_trains_narrow_network_on_cpu():
    """oneDNN crashes in a strided, channels-last 1×1 convolution of four channels."""
    features = torch.randn(12, 8, 8, 4).permute(0, 3, 1, 2).requires_grad_()
    layer = GroupedConv2d(4, 4, kernel_spec=KernelSpec(1, stride=2))
    assert_values_and_gradients_close(layer, deepcopy(layer).double(), [features])


@pytest.mark.parametrize("backend", ["cpu", "composed"])
def test_layer_without_kernel_runs_in_plain_torch(backend):
    class DoubledConv2d(GroupedConv2d):
        def forward(self, features):
            return 2 * super().forward(features)

    layers = [
        *(nn.Tanh(), ReluDepthwiseConv2d(3, KernelSpec(3), copies=2), GroupedConv2d(6, 4)),
        *(ScaledBatchNorm2d(4), nn.GELU(), nn.ReLU(), DoubledConv2d(4, 4), nn.Conv2d(4, 2, 3)),
    ]
    assert_values_and_gradients_close(
        build_sequence(backend, *layers),
        nn.Sequential(*deepcopy(layers)).double(),
        [torch.randn(5, 3, 6, 7, requires_grad=True)],
    )


@pytest.mark.parametrize("copy_network", [deepcopy, lambda network: pickle.loads(pickle.dumps(network))])
@pytest.mark.parametrize("space", [*ARCHITECTURES, "supernet"])
def test_copied_network_is_independent_of_original(space, copy_network):
    architecture = ARCHITECTURES.get(space, SHALLOW_MULTIVIEW)
    network = (Supernet(architecture) if space == "supernet" else architecture.build()).eval()
    inputs = make_inputs(architecture)
    expected, copied = network(**inputs), copy_network(network)

    for tensor in network.state_dict().values():
        tensor.add_(torch.randn(tensor.shape).to(tensor.dtype))

    assert_close(copied(**inputs), expected, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("space", [*ARCHITECTURES, "supernet"])
def test_torch_compile_captures_one_graph(space):
    architecture = ARCHITECTURES.get(space, ONE_NODE_MULTIVIEW)
    network = (Supernet(architecture, 2) if space == "supernet" else architecture.build()).eval()
    inputs = make_inputs(architecture)
    compiled = torch.compile(network, backend="eager", fullgraph=True)
    assert_close(compiled(**inputs), network(**inputs), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("space", ARCHITECTURES)
def test_exported_network_matches_eager_network(space):
    network, inputs = ARCHITECTURES[space].build().eval(), make_inputs(ARCHITECTURES[space])
    exported = torch.export.export(network, (), inputs).module()
    assert_close(exported(**inputs), network(**inputs), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("space", ["multiview", "voxel"])
def test_network_trains_on_meta_device(space, backend):
    with torch.device("meta"):
        network = ARCHITECTURES[space].build(backend)
        outputs = network(**make_inputs(ARCHITECTURES[space]))
    sum(output.sum() for output in outputs if output is not None).backward()
    assert all(weight.grad.shape == weight.shape for weight in network.parameters())


def test_reference_backend_imports_no_kernel_compiler():
    program = """
import sys
import shapenas_spaces.compile_time, shapenas_spaces.multiview.config
assert "torch" not in sys.modules
from shapenas_spaces.multiview.supernet import Supernet
from tests.spaces.examples import SHALLOW_MULTIVIEW, VOXEL, make_inputs
Supernet(SHALLOW_MULTIVIEW, backend="torch")(**make_inputs(SHALLOW_MULTIVIEW))
VOXEL.build("torch")(**make_inputs(VOXEL))
print(*{"numba", "triton"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == ""
