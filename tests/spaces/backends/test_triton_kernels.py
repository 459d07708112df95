"""The Triton kernels, run by Triton's interpreter and compiled for GPUs. Neither needs a GPU."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from copy import deepcopy
from dataclasses import replace

import pytest
import torch
import triton
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from shapenas_spaces.backends.cuda import composition, fused_norm, norm_kernels
from shapenas_spaces.backends.cuda.launch import COMPILER_OPTIONS, is_supported
from shapenas_spaces.layers.conv2d import GroupedConv2d, ReluDepthwiseConv2d, ScaledBatchNorm2d
from shapenas_spaces.layers.conv3d import ActivatedConv3d
from shapenas_spaces.layers.kernel_spec import KernelSpec
from shapenas_spaces.multiview.supernet import Supernet
from tests.spaces.backends.comparison import Conv3dRunner, assert_values_and_gradients_close, build_sequence
from tests.spaces.examples import ONE_NODE_MULTIVIEW

NORM_KERNEL_NAMES = ["sum_moments", "normalize_rows", "sum_gradients", "backpropagate_rows"]
# These have the activations' type. All other pointers are float32.
ACTIVATION_POINTERS = {
    *("features", "residual", "output", "output_gradient", "feature_gradient", "filters", "filter_gradient")
}


@pytest.fixture(scope="module")
def interpret():
    """Return a function that runs a check under the interpreter, which must be enabled before the import."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TRITON_INTERPRET", "1")
            executor.submit(int).result()  # Starts the process.
        yield lambda check, *arguments: executor.submit(run_check, check, *arguments).result()


def run_check(check, *arguments):
    assert is_supported(torch.empty(0))  # Otherwise torch would be compared with itself.
    torch.manual_seed(0)
    check(*arguments)


def randomize_norms(module):
    for name, tensor in module.state_dict().items():
        if tensor.ndim == 1:
            tensor.uniform_(0.5, 2) if name.endswith("running_var") else tensor.normal_()
    return module


def make_features(shape, layout):
    """Return features whose layout is "channels_last", "contiguous", or a "slice" of more channels."""
    if layout == "contiguous":
        return torch.randn(shape)
    extra_channels = 8 if layout == "slice" else 0
    return torch.randn(shape[0], *shape[2:], shape[1] + extra_channels)[..., extra_channels:].movedim(-1, 1)


class SliceInputs(nn.Module):
    """Passes `module` channel slices and receives a sliced gradient, as a mixed cell does."""

    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, *inputs):
        output = self.module(*(self.embed(x)[:, 8:] if x.ndim == 4 else x for x in inputs))
        return self.embed(output)

    @staticmethod
    def embed(features):
        return nn.functional.pad(features.movedim(1, -1), (8, 0)).movedim(-1, 1)


def check_norm(shape, layout, training, ending):
    norm = randomize_norms(ScaledBatchNorm2d(shape[1], affine=ending != "scale_and_add")).train(training)
    layers = [norm, nn.ReLU()] if ending == "relu" else [norm]
    inputs = [make_features(shape, layout)]
    if ending == "scale_and_add":
        inputs += [torch.randn(shape[1]), make_features(shape, layout)]
    modules = [build_sequence("triton", *layers), build_sequence("torch", *deepcopy(layers)).double()]
    if layout == "slice":
        modules = [SliceInputs(module) for module in modules]
    assert_values_and_gradients_close(*modules, [tensor.requires_grad_() for tensor in inputs])


@settings(max_examples=12)
@given(
    shape=st.tuples(
        st.integers(3, 9), st.integers(1, 20) | st.sampled_from([24, 64, 72]), *[st.integers(1, 7)] * 2
    ),
    layout=st.sampled_from(["channels_last", "contiguous", "slice"]),
    training=st.booleans(),
    ending=st.sampled_from(["none", "relu", "scale_and_add"]),
)
@example(shape=(5, 16, 11, 13), layout="slice", training=True, ending="scale_and_add")
@example(shape=(5, 40, 11, 13), layout="channels_last", training=True, ending="relu")
def test_norm_matches_torch(interpret, shape, layout, training, ending):
    interpret(check_norm, shape, layout, training, ending)


def check_norm_with_small_tiles():
    with pytest.MonkeyPatch.context() as patch:
        # 40 rows then give four partitions of five tiles, and a tile holds the sums of only two partitions.
        patch.setattr(fused_norm, "TILE_SIZE", 32)
        check_norm((2, 3, 4, 5), "channels_last", True, "relu")


def test_norm_matches_torch_when_every_loop_repeats(interpret):
    interpret(check_norm_with_small_tiles)


def check_extreme_values():
    norm, features = ScaledBatchNorm2d(3), 1000 + torch.randn(20, 3, 9, 7)
    expected = deepcopy(norm).double()(features.double())
    assert_close(build_sequence("triton", norm)(features).double(), expected, atol=1e-3, rtol=0)

    features[3, 1, 2, 2] = torch.nan
    output = build_sequence("triton", norm, nn.ReLU())(features)
    assert output[:, 1].isnan().all()
    assert output[:, [0, 2]].isfinite().all()


def test_norm_handles_large_mean_and_propagates_nan(interpret):
    interpret(check_extreme_values)


def check_bfloat16():
    inputs = [make_features((6, 24, 7, 7), "channels_last").bfloat16() for _ in range(3)]
    results = []
    for backend, dtype in (("triton", torch.bfloat16), ("torch", torch.float32)):
        features, residual, direction = (tensor.to(dtype, copy=True) for tensor in inputs)
        scale = torch.linspace(-1, 2, 24)
        arguments = [tensor.requires_grad_() for tensor in (features, scale, residual)]
        sequence = build_sequence(backend, ScaledBatchNorm2d(24, affine=False))
        output = sequence(*arguments)
        assert output.dtype == dtype
        assert output.is_contiguous(memory_format=torch.channels_last)
        results.append([output, *torch.autograd.grad(output, arguments, direction), sequence[0].running_var])
    assert_close(*results, rtol=2**-7, atol=1e-3, check_dtype=False)


def test_norm_rounds_only_its_results_to_bfloat16(interpret):
    interpret(check_bfloat16)


def check_conv3d(residual, out_channels):
    layer = randomize_norms(ActivatedConv3d(3, out_channels, 3, padding=1, norm=True, residual=residual))
    features = make_features((4, 3, 3, 3, 3), "channels_last").requires_grad_()
    assert_values_and_gradients_close(Conv3dRunner("triton", layer), deepcopy(layer).double(), [features])


@pytest.mark.parametrize(("residual", "out_channels"), [(False, 5), (True, 3), (True, 6)])
def test_conv3d_matches_torch(interpret, residual, out_channels):
    interpret(check_conv3d, residual, out_channels)


def check_composition(groups, in_channels, out_channels, kernel_spec):
    layers = [
        ReluDepthwiseConv2d(groups * in_channels, kernel_spec),
        GroupedConv2d(in_channels, out_channels, groups),
    ]
    features = torch.randn(2, groups * in_channels, 6, 5, requires_grad=True)
    assert_values_and_gradients_close(
        build_sequence("composed-triton", *layers), nn.Sequential(*deepcopy(layers)).double(), [features]
    )


@pytest.mark.parametrize(
    ("groups", "in_channels", "out_channels", "kernel_spec"),
    [
        (1, 1, 1, KernelSpec(3)),
        (3, 11, 19, KernelSpec(5, stride=2)),
        (2, 8, 16, KernelSpec(5, dilation=2, along_views=True, circular=True)),
        (2, 3, 3, KernelSpec(7)),  # Too many taps for the kernel.
    ],
)
def test_composition_matches_torch(interpret, groups, in_channels, out_channels, kernel_spec):
    interpret(check_composition, groups, in_channels, out_channels, kernel_spec)


def check_supernet():
    config = replace(ONE_NODE_MULTIVIEW, channels=4, operations=("sep_3", "sep_5", "avg_pool", "skip"))
    views, results = torch.rand(4, 3, 16, 16), []
    for backend, dtype in (("composed-triton", torch.float32), ("torch", torch.float64)):
        network = Supernet(config, 2, backend, torch.Generator()).to(dtype)
        outputs = network(views.to(dtype))
        loss = outputs.logits.sin().sum() + outputs.view_logits.sin().sum()
        results.append([*outputs, *torch.autograd.grad(loss, list(network.parameters()))])
    for actual, expected in zip(*results, strict=True):
        assert (actual - expected).norm() < 1e-2 * expected.norm() + 1e-4


def test_supernet_matches_torch(interpret):
    interpret(check_supernet)


def compile_kernel(kernel, capability, activation_type, constants):
    """Compile `kernel` to machine code for the GPU `capability`, and return its PTX."""
    signature = {}
    for parameter in kernel.params:
        if parameter.is_constexpr:
            signature[parameter.name] = "constexpr"
        elif parameter.do_not_specialize:
            signature[parameter.name] = "i32"
        elif parameter.name in ("momentum", "epsilon"):
            signature[parameter.name] = "fp32"
        else:
            signature[parameter.name] = activation_type if parameter.name in ACTIVATION_POINTERS else "*fp32"
    aligned_pointers = {
        (index,): [["tt.divisibility", 16]] for index, kind in enumerate(signature.values()) if kind[0] == "*"
    }
    source = ASTSource(kernel, signature, constants, aligned_pointers)
    assembly = triton.compile(source, GPUTarget("cuda", capability, 32), COMPILER_OPTIONS).asm
    assert assembly["cubin"]
    assert f".target sm_{capability}" in assembly["ptx"]
    assert "tt.atomic" not in assembly["ttir"]
    return assembly["ptx"]


@pytest.fixture
def empty_triton_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))


@pytest.mark.usefixtures("empty_triton_cache")
@pytest.mark.parametrize("name", NORM_KERNEL_NAMES)
@pytest.mark.parametrize(
    ("capability", "activation_type", "block_channels", "alignment"),
    [
        (80, "*bf16", 16, 8),
        (90, "*bf16", 64, 8),
        pytest.param(80, "*bf16", 32, 1, marks=pytest.mark.slow),
        pytest.param(90, "*fp32", 32, 1, marks=pytest.mark.slow),
    ],
)
def test_norm_kernel_compiles_without_atomics(name, capability, activation_type, block_channels, alignment):
    block_rows = fused_norm.TILE_SIZE // block_channels
    constants = {"BLOCK_ROWS": block_rows, "BLOCK_CHANNELS": block_channels, "ALIGNMENT": alignment}
    ptx = compile_kernel(getattr(norm_kernels, name), capability, activation_type, constants)
    assert alignment == 1 or "ld.global.v4.b32" in ptx  # 128-bit loads.


@pytest.mark.usefixtures("empty_triton_cache")
@pytest.mark.parametrize("name", ["multiply_filters", "backpropagate_filters"])
@pytest.mark.parametrize("capability", [80, 90])
def test_composition_kernel_compiles_without_atomics(name, capability):
    ptx = compile_kernel(getattr(composition, name), capability, "*bf16", composition.BLOCK_SIZES)
    assert "bf16" in ptx
