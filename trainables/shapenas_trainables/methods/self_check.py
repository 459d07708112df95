"""The child process of `training.selection`: trains small networks with each candidate implementation.

It covers a supernet search, retraining of a multi-view network and training of a voxel network.
"""

import json
import sys
import time
from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from shapenas_spaces.architecture import Architecture
from shapenas_spaces.multiview.architecture import MultiViewArchitecture
from shapenas_spaces.multiview.config import MacroConfig
from shapenas_spaces.multiview.genotype import Edge
from shapenas_spaces.voxel.architecture import VoxelArchitecture
from shapenas_spaces.voxel.morphisms import Deepen
from shapenas_trainables.data.cached_dataset import CachedDataset
from shapenas_trainables.data.loaders import BatchLoader, ViewLoader, VoxelLoader
from shapenas_trainables.device import initialize_device, is_device_fault, is_device_usable, is_out_of_memory
from shapenas_trainables.implementation import Implementation
from shapenas_trainables.methods.supernet.bilevel_trainer import BilevelTrainer
from shapenas_trainables.methods.supernet.settings import PRESETS
from shapenas_trainables.seeding import make_generator, make_numpy_generator
from shapenas_trainables.storage.files import write_text
from shapenas_trainables.training.losses import CLASSIFICATION_LOSS, LossTerm, make_multiview_terms
from shapenas_trainables.training.selection import REFERENCE, CheckResult
from shapenas_trainables.training.trainer import Trainer
from shapenas_trainables.training_config import TrainingConfig

_COMPARED_STEP_COUNT = 3  # The first one runs before the capture.
_CLASS_COUNT = 4
_FLOAT32_TOLERANCE = 0.02  # Relative error.
# In bfloat16, this multiple of the reference's own error is added. That error reaches 0.3 in gradients and
# would hide a wrong kernel, which is why each candidate also runs in float32.
_ROUNDING_MULTIPLE = 2
_CELL = ((Edge("sep_3", 0), Edge("avg_pool", 1)), (Edge("dil_5", 2), Edge("skip", 0)))
_REDUCTION_CELL = ((Edge("sep_5", 0), Edge("skip", 1)), (Edge("max_pool", 1), Edge("dil_3", 2)))


class _WorkloadSize(NamedTuple):
    batch_size: int
    view_count: int
    image_size: int
    channels: int
    timed_step_count: int


_SIZES = {"cuda": _WorkloadSize(32, 12, 64, 16, 10), "cpu": _WorkloadSize(4, 3, 8, 8, 1)}


class Measurement(NamedTuple):
    """What a few steps produced, by name, and the time of one step of every workload."""

    values: dict[str, Tensor]
    step_seconds: float


class Workloads:
    """Small training runs on `device`, with random data that is written to `data_directory`."""

    def __init__(self, device: torch.device, data_directory: Path) -> None:
        self._size = size = _SIZES[device.type]
        view_shape = size.view_count, size.image_size, size.image_size
        self._views = ViewLoader(_write_random_dataset(data_directory / "views", view_shape), device)
        self._voxels = VoxelLoader(_write_random_dataset(data_directory / "voxels", (2, 3375)), device)

    def measure_implementation(self, implementation: Implementation) -> Measurement:
        """Train every workload with `implementation`. Only mixed precision, which trials use, is timed.

        Raises:
            RuntimeError: If `implementation` asks for a graph and a step cannot be captured.
        """
        values: dict[str, Tensor] = {}
        step_seconds = 0.0
        for workload, trainer in self._iterate_trainers(implementation):
            values |= {f"{workload} {name}": value for name, value in _measure_steps(trainer).items()}
            if implementation.step_mode == "cuda_graph" and not trainer.is_captured:
                raise RuntimeError(f"the {workload} step could not be captured")
            if implementation.mixed_precision:
                start = time.perf_counter()
                trainer.run_steps(self._size.timed_step_count)
                step_seconds += (time.perf_counter() - start) / self._size.timed_step_count
        return Measurement(values, step_seconds)

    def _iterate_trainers(self, implementation: Implementation) -> Iterator[tuple[str, Trainer]]:
        size = self._size
        implementation = replace(implementation, micro_batch_size=size.batch_size)  # Skips the memory probe.
        # The learning rate is low so that rounding errors do not compound, and rises at every step.
        config = TrainingConfig(
            epochs=1, min_steps=100, batch_size=size.batch_size, learning_rate=1e-4, stretch=0.1, mirror=True
        )
        macro_config = MacroConfig(
            classes=_CLASS_COUNT,
            views=size.view_count,
            image_size=size.image_size,
            channels=size.channels,
            node_count=len(_CELL),
            backbone_cells=("reduction", "normal"),
            top_cell_count=1,
        )
        settings = replace(PRESETS["quick"], search=config, frozen_share=0, alpha_learning_rate=1e-4)
        yield "supernet", BilevelTrainer(macro_config, settings, self._views, 0, implementation)

        def make_trainer(
            architecture: Architecture, terms: list[LossTerm], loader: BatchLoader, **changes: Any
        ) -> Trainer:
            network = architecture.build(implementation.backend, make_generator("self-check"))
            return Trainer(
                network, terms, loader, replace(config, **changes), 0, implementation=implementation
            )

        derived = MultiViewArchitecture(
            **asdict(macro_config), normal=_CELL, reduction=_REDUCTION_CELL, fusion=_CELL
        )
        terms = make_multiview_terms((1, 1, 1))
        yield "multi-view", make_trainer(derived, terms, self._views, clustering=1, orientation=1)
        # Dropout masks depend on the precision, so they would hide other differences.
        root = VoxelArchitecture.make_normalized_root(_CLASS_COUNT, size.channels, 64, dropout=0)
        voxel = Deepen(3).grow_architecture(root)
        yield "voxel", make_trainer(voxel, [CLASSIFICATION_LOSS], self._voxels, optimizer="sgd")


def _write_random_dataset(path: Path, row_shape: tuple[int, ...]) -> CachedDataset:
    rows = tuple(range(64))
    make_numpy_generator("self-check").integers(0, 256, (len(rows), *row_shape), np.uint8).tofile(path)
    return CachedDataset(path, row_shape, rows, tuple(row % _CLASS_COUNT for row in rows), _CLASS_COUNT)


def _measure_steps(trainer: Trainer) -> dict[str, Tensor]:
    network = trainer.network
    initial_parameters, initial_buffers = _flatten(network.parameters()), _flatten(network.buffers())
    loss = trainer.run_steps(_COMPARED_STEP_COUNT)["train_loss"]
    states = trainer.state_dict()["optimizer"]["state"]
    values = {
        "loss": torch.tensor(loss),
        "gradients": _flatten(_get_first_moment(states[index]) for index in sorted(states)),
        "update norm": (_flatten(network.parameters()) - initial_parameters).norm(),
        "running statistics": _flatten(network.buffers()) - initial_buffers,
    }
    if isinstance(trainer, BilevelTrainer):
        values["alpha gradient"] = _flatten(map(_get_first_moment, trainer.alpha_optimizer.state.values()))
    return values


def _get_first_moment(state: dict[str, Tensor]) -> Tensor:
    return state["exp_avg" if "exp_avg" in state else "momentum_buffer"]


def _flatten(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().flatten() for tensor in tensors if tensor.is_floating_point()]).cpu()


def _compute_relative_errors(measurement: Measurement, expected: Measurement) -> dict[str, float]:
    """Return the relative L2 error of each value in `measurement` against `expected`."""
    return {
        name: ((measurement.values[name] - value).norm() / value.norm()).item()
        for name, value in expected.values.items()
    }


def run_checks(request: dict[str, Any], results_path: Path) -> None:
    """Check the candidates of `request` until its deadline, and keep `results_path` up to date."""
    device = initialize_device(1, request["use_gpu"], request["deterministic"])
    torch.backends.cudnn.conv.fp32_precision = "ieee"  # type: ignore[attr-defined]  # Disables TF32.
    workloads = Workloads(device, results_path.parent)
    expected = workloads.measure_implementation(replace(REFERENCE, mixed_precision=False))
    rounding_errors = _compute_relative_errors(workloads.measure_implementation(REFERENCE), expected)
    results: list[CheckResult] = []
    for fields in request["candidates"]:
        # This result stands if the candidate ends the process.
        result = CheckResult(
            implementation=fields, step_seconds=None, error="it crashed or timed out", is_transient=False
        )
        results.append(result)
        write_text(results_path, json.dumps(results))
        try:
            step_seconds = _check_candidate(Implementation(**fields), workloads, expected, rounding_errors)
            result["step_seconds"], result["error"] = step_seconds, None
        except Exception as error:  # Compilers and kernels raise many types.
            result["error"] = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
            result["is_transient"] = is_out_of_memory(error) or is_device_fault(error)
        write_text(results_path, json.dumps(results))
        if time.time() > request["deadline"] or not is_device_usable(device):
            return


def _check_candidate(
    candidate: Implementation, workloads: Workloads, expected: Measurement, rounding_errors: dict[str, float]
) -> float:
    """Return the step time of `candidate`, or raise ValueError if it differs too much from `expected`."""
    for mixed_precision in (False, True):
        measurement = workloads.measure_implementation(replace(candidate, mixed_precision=mixed_precision))
        for name, error in _compute_relative_errors(measurement, expected).items():
            tolerance = _FLOAT32_TOLERANCE + mixed_precision * _ROUNDING_MULTIPLE * rounding_errors[name]
            if not error <= tolerance:  # Also true for NaN.
                raise ValueError(
                    f"it disagrees with the reference in {name} with mixed_precision={mixed_precision}: "
                    f"relative error {error:.3g}, tolerance {tolerance:.3g}"
                )
    return measurement.step_seconds


if __name__ == "__main__":
    run_checks(json.loads(sys.argv[1]), Path(sys.argv[2]))
