"""Each CPU kernel against plain torch in float64, at sizes that leave vectors partly filled."""

import os
import subprocess
import sys
from copy import deepcopy

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from shapenas_spaces.backends.cpu.matmul import multiply_matrices
from shapenas_spaces.backends.cpu.winograd_plan import make_plan
from shapenas_spaces.layers.conv2d import GroupedConv2d, Pool2d, ReluDepthwiseConv2d, ScaledBatchNorm2d
from shapenas_spaces.layers.conv3d import ActivatedConv3d, OccupancyConv3d
from shapenas_spaces.layers.kernel_spec import KernelSpec
from tests.spaces.backends.comparison import Conv3dRunner, assert_values_and_gradients_close, build_sequence

IMAGES = st.integers(2, 40) | st.sampled_from([191, 193, 400])
SHAPES = st.tuples(IMAGES, st.integers(1, 7), st.integers(1, 9), st.integers(1, 9))
KERNEL_SPECS = st.builds(KernelSpec, st.sampled_from([3, 5]), st.integers(1, 2), st.integers(1, 2))


def assert_fused_layers_match_torch(layers, features):
    """`nn.Sequential` calls each layer's own `forward`, which is plain torch."""
    assert_values_and_gradients_close(
        build_sequence("cpu", *layers), nn.Sequential(*deepcopy(layers)).double(), [features]
    )


@given(shape=SHAPES, kernel_spec=KERNEL_SPECS, copies=st.integers(1, 3))
def test_depthwise_matches_torch(shape, kernel_spec, copies):
    layer, features = (
        ReluDepthwiseConv2d(shape[1], kernel_spec, copies),
        torch.randn(shape, requires_grad=True),
    )
    padding, out_channels = kernel_spec.size // 2 * kernel_spec.dilation, copies * shape[1]
    expected = torch.conv2d(
        features.relu().repeat(1, copies, 1, 1),
        layer.weight,
        None,
        kernel_spec.stride,
        padding,
        kernel_spec.dilation,
        out_channels,
    )
    assert_close(build_sequence("cpu", layer)(features), expected)
    assert_fused_layers_match_torch([layer], features)


@given(shape=SHAPES, kernel_spec=KERNEL_SPECS, training=st.booleans(), requires_grad=st.booleans())
def test_depthwise_matches_torch_with_fused_norm(shape, kernel_spec, training, requires_grad):
    layers = nn.ModuleList([ScaledBatchNorm2d(shape[1]), ReluDepthwiseConv2d(shape[1], kernel_spec)])
    for tensor in (*layers.parameters(), layers[0].running_mean):
        tensor.data.normal_()
    layers.train(training).requires_grad_(requires_grad)
    assert_fused_layers_match_torch(list(layers), torch.randn(shape, requires_grad=True))


@given(
    shape=SHAPES,
    kernel_spec=KERNEL_SPECS | st.builds(KernelSpec, st.just(1), st.integers(1, 2), start=st.integers(0, 1)),
    outputs=st.integers(1, 9),
    groups=st.integers(1, 3),
    apply_relu=st.booleans(),
    differentiated=st.sampled_from(["maps", "filters", "maps and filters"]),
)
def test_grouped_conv_matches_torch(shape, kernel_spec, outputs, groups, apply_relu, differentiated):
    images, inputs, *size = shape
    layer = GroupedConv2d(inputs, outputs, groups, kernel_spec).requires_grad_("filters" in differentiated)
    features = torch.randn(images, groups * inputs, *size, requires_grad="maps" in differentiated)
    assert_fused_layers_match_torch([nn.ReLU(), layer] if apply_relu else [layer], features)


@given(shape=SHAPES, stride=st.integers(1, 2), maximum=st.booleans(), circular=st.booleans())
def test_pool_matches_torch_with_ties(shape, stride, maximum, circular):
    pool = Pool2d(KernelSpec(3, stride, along_views=circular, circular=circular), maximum=maximum)
    assert_fused_layers_match_torch([pool], torch.randn(shape).round().requires_grad_())


@given(shape=SHAPES, training=st.booleans())
def test_norm_matches_torch_with_scale_and_residual(shape, training):
    chain = build_sequence("cpu", ScaledBatchNorm2d(shape[1], affine=False)).train(training)
    inputs = [torch.randn(value, requires_grad=True) for value in (shape, shape[1], shape)]
    assert_values_and_gradients_close(chain, deepcopy(chain).double(), inputs, tolerance=1e-3)


def build_reference_layer(layer):
    """Biases are far from zero, so that rounding cannot change the sign of a ReLU's input."""
    layer.bias.data = torch.where(torch.arange(layer.out_channels) % 3 == 1, -8.0, 8.0)
    reference = nn.Conv3d(
        layer.in_channels, layer.out_channels, layer.kernel_size, layer.stride, layer.padding
    )
    reference.load_state_dict(layer.state_dict())
    return nn.Sequential(reference, nn.ReLU()).double()


@given(
    images=st.integers(1, 21),
    channels=st.tuples(st.integers(1, 7), st.integers(1, 7)),
    geometry=st.tuples(st.integers(1, 13), st.integers(1, 7), st.integers(1, 3), st.integers(0, 3)).filter(
        lambda value: value[0] + 2 * value[3] >= value[1]
    ),
)
@example(images=5, channels=(3, 4), geometry=(3, 5, 1, 2))
@example(images=5, channels=(3, 4), geometry=(4, 7, 1, 3))
@example(images=5, channels=(3, 4), geometry=(2, 4, 1, 3))
def test_winograd_matches_torch_for_any_geometry(images, channels, geometry):
    side, *kernel_spec = geometry
    layer = ActivatedConv3d(*channels, *kernel_spec)
    features = torch.randn(images, channels[0], side, side, side, requires_grad=True)
    assert_values_and_gradients_close(Conv3dRunner("cpu", layer), build_reference_layer(layer), [features])


@given(
    images=st.integers(1, 21),
    filters=st.integers(1, 37),
    size=st.sampled_from([2, 4, 6]),
    side=st.sampled_from([6, 8, 14]),
    filled=st.sampled_from([0, 0.002, 0.5, 1]),
)
def test_occupancy_lookup_matches_torch(images, filters, size, side, filled):
    layer = OccupancyConv3d(filters, size)
    assert_values_and_gradients_close(
        Conv3dRunner("cpu", layer),
        build_reference_layer(layer),
        [(torch.rand(images, 1, side, side, side) < filled).float()],
    )


@pytest.mark.parametrize("requires_grad", [False, True])
def test_occupancy_conv_matches_torch_for_non_binary_or_differentiated_input(requires_grad):
    layer, grids = OccupancyConv3d(3, 6), torch.rand(2, 1, 8, 8, 8)
    assert_values_and_gradients_close(
        Conv3dRunner("cpu", layer),
        build_reference_layer(layer),
        [grids.round().requires_grad_() if requires_grad else grids],
    )


@given(
    stack=st.sampled_from([(), (1,), (3,), (19,)]),
    sides=st.tuples(*[st.integers(1, 40) | st.sampled_from([129, 300])] * 3),
    transposed=st.tuples(st.booleans(), st.booleans()),
)
def test_matmul_matches_torch(stack, sides, transposed):
    operands = [
        (torch.randn(*stack, *size[::-1]).mT if transpose else torch.randn(*stack, *size)).requires_grad_()
        for size, transpose in zip((sides[:2], sides[1:]), transposed, strict=True)
    ]
    actual, expected = nn.Module(), nn.Module()
    actual.forward, expected.forward = multiply_matrices, torch.matmul
    assert_values_and_gradients_close(actual, expected, operands)


def test_winograd_plan_slides_input_over_longer_filter():
    assert make_plan(input_size=3, kernel_size=5, stride=1, padding=2).filter_row_count == 5**3


def test_norm_matches_torch_with_large_mean():
    actual, expected = ScaledBatchNorm2d(3), torch.nn.BatchNorm2d(3).double()
    for parameter, reference in zip(actual.parameters(), expected.parameters(), strict=True):
        reference.data.copy_(parameter.data.normal_())
    features = (100 + torch.randn(50, 3, 9, 7)).requires_grad_()
    outputs = build_sequence("cpu", actual)(features), expected(features.double()).float()
    direction = torch.randn_like(features)
    gradients = [
        [value.float() for value in torch.autograd.grad(output, (features, *layer.parameters()), direction)]
        for output, layer in zip(outputs, (actual, expected), strict=True)
    ]
    assert_close(*outputs, atol=1e-3, rtol=1e-3)
    assert_close(*gradients, atol=1e-2, rtol=1e-3)
    assert_close(actual.running_mean, expected.running_mean.float())
    assert_close(actual.running_var, expected.running_var.float())


def test_kernels_preserve_torch_thread_count():
    program = (
        "import torch; from shapenas_spaces import VoxelArchitecture; torch.set_num_threads(1);"
        "VoxelArchitecture.make_root(2, 2, 2).build('cpu')(torch.zeros(1, 30, 30, 30));"
        "print(torch.get_num_threads())"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "1"


@pytest.mark.slow
def test_cached_kernels_match_freshly_compiled_kernels_exactly(tmp_path):
    program = """
import hashlib, torch
from shapenas_spaces import VoxelArchitecture
from shapenas_spaces.multiview.config import MacroConfig
from shapenas_spaces.multiview.supernet import Supernet
torch.manual_seed(0)
network = Supernet(MacroConfig(classes=3, views=7, image_size=16, channels=4))
for shapes in (3, 16, 29):
    network(torch.rand(shapes, 7, 16, 16)).logits.square().sum().backward()
voxels = VoxelArchitecture.make_root(classes=3, channels=5, hidden=8).build()
voxels(torch.rand(7, 30, 30, 30).round()).logits.square().sum().backward()
weights = [*network.parameters(), *voxels.parameters()]
gradients = [weight.grad.flatten() for weight in weights if weight.grad is not None]
print(hashlib.sha256(torch.cat(gradients).numpy()).hexdigest())
"""
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    fresh, cached = (
        subprocess.check_output([sys.executable, "-c", program], env=environment) for _ in range(2)
    )
    assert fresh == cached and any(tmp_path.iterdir())
