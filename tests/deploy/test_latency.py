"""The direct translation to ONNX, and the latency that is measured with it."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import shapenas
from shapenas.deploy import latency
from shapenas.deploy.runtime import onnx_conversion
from shapenas.deploy.runtime.inference_module import InferenceModule
from shapenas.deploy.runtime.onnx_conversion import compile_for_one_shape, make_example_input
from shapenas.deploy.runtime.onnx_session import INPUT_NAME, OUTPUT_NAMES, open_onnx_session
from shapenas.deploy.runtime.onnx_tracer import UnsupportedOperatorError, trace_to_onnx
from shapenas.deploy.trial_loader import find_trial
from shapenas.errors import ModelError
from shapenas_spaces.multiview.genotype import Edge
from shapenas_spaces.multiview.operation_registry import DEFAULT_OPERATIONS
from shapenas_spaces.pooled.architecture import PooledArchitecture
from shapenas_spaces.voxel.architecture import VoxelArchitecture
from tests.deploy.stored_models import STUDY_DIRECTORY


def make_multiview_architecture(**fields):
    """Return a network whose cells hold every built-in operation."""
    operations = iter(2 * [name for name in DEFAULT_OPERATIONS if name != "zero"])
    cell = tuple((Edge(next(operations), 0), Edge(next(operations), 1)) for _ in range(4))
    stored = shapenas.Results.load(STUDY_DIRECTORY).load_architecture("supernet-seed0-c4")
    return replace(stored, normal=cell, reduction=cell, fusion=cell, **fields)


def make_grown_voxel_architecture():
    root = VoxelArchitecture.make_normalized_root(3, 4, 8, 0.1)
    extra = replace(root.layers[-1], size=3, stride=1, padding=1, residual=True, pool=True)
    return replace(root, layers=(*root.layers, extra))


@pytest.mark.parametrize(
    ("make_architecture", "samples_per_shape"),
    [
        (make_multiview_architecture, 1),
        (lambda: make_multiview_architecture(top_cells="normal", circular=False), 1),
        (make_grown_voxel_architecture, 2),
        (lambda: VoxelArchitecture.make_root(3, 4, 8).with_sigmoids(), 2),
        (lambda: PooledArchitecture(classes=3, network="resnet18", views=2, image_size=32), 1),
    ],
    ids=["fusion", "no fusion", "grown", "sigmoid", "resnet"],
)
def test_tracer_matches_torch_for_built_in_networks(make_architecture, samples_per_shape):
    module = InferenceModule(make_architecture(), samples_per_shape, temperature=0.7)
    for name, buffer in module.named_buffers():
        if "running" in name:
            buffer.uniform_(0.5, 1)
    traced, other = make_example_input(module, 2)[:, None]
    run_onnx = open_onnx_session(trace_to_onnx(module, torch.from_numpy(traced), INPUT_NAME, OUTPUT_NAMES))
    for actual, expected in zip(run_onnx(other), module.run_inference(other), strict=True):
        assert actual == pytest.approx(expected, abs=1e-5)


class WriteThroughView(nn.Module):
    def forward(self, values):
        values = values + 1
        values[:, :1].mul_(9)
        return values


@pytest.mark.parametrize("layer", [nn.Softplus(), WriteThroughView()], ids=["unknown operator", "aliasing"])
def test_compile_uses_exporter_if_tracer_cannot_translate(layer, monkeypatch):
    def refuse_export(module):
        exported.append(module)
        raise ModelError("not exportable")

    module, exported = InferenceModule(VoxelArchitecture.make_root(3, 4, 8), 1), []
    module.network.classifier = nn.Sequential(module.network.classifier, layer)
    monkeypatch.setattr(onnx_conversion, "export_onnx", refuse_export)
    assert compile_for_one_shape(module) == module.run_inference
    assert exported == [module]


def test_tracer_names_unsupported_operator():
    with pytest.raises(UnsupportedOperatorError, match="softplus"):
        trace_to_onnx(nn.Softplus(), torch.ones(2), INPUT_NAME, OUTPUT_NAMES)


def test_latency_is_memoized_and_draws_no_global_random_numbers():
    architecture, state = VoxelArchitecture.make_root(3, 4, 8), torch.get_rng_state()
    assert (
        latency.measure_shape_latency(architecture, 2) == latency.measure_shape_latency(architecture, 2) > 0
    )
    assert torch.equal(torch.get_rng_state(), state)


def test_latency_limit_measures_whole_shapes_for_stored_study(monkeypatch):
    """Each forward pass counts as one millisecond, so that the test does not depend on a clock."""
    monkeypatch.setattr(latency, "measure_shape_latency", lambda _, sample_count: sample_count / 1000)
    assert find_trial(STUDY_DIRECTORY, latency_seconds=0.0015)[1] == "supernet-seed0-c4"
    with pytest.raises(ModelError, match=r"no trial has latency_seconds within 0.0015; the minimum is 0.002"):
        find_trial(STUDY_DIRECTORY, "beam-seed0-c4", latency_seconds=0.0015)


def test_unregistered_operation_error_names_plugin_flag():
    architecture = make_multiview_architecture(operations=(*DEFAULT_OPERATIONS, "absent"))
    cell = ((Edge("absent", 0), Edge("skip", 1)), *architecture.normal[1:])
    with pytest.raises(ModelError, match="unregistered operations 'absent'; add --plugin MODULE"):
        InferenceModule(replace(architecture, normal=cell), 1)
