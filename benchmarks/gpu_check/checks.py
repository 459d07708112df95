"""Correctness checks. Each takes a device and a temporary directory, and raises an error if it fails."""

import json
import math
import sys
import time
from dataclasses import replace
from itertools import product
from unittest import mock

import numpy as np
import torch

from benchmarks import supernet, train
from benchmarks.agreement import check_backend
from benchmarks.gpu_check.trials import VOXEL_ROW_SHAPE, limit_steps, run_trial, write_random_splits
from benchmarks.workloads import write_random_dataset
from shapenas_spaces import PooledArchitecture, VoxelArchitecture
from shapenas_spaces.backends import list_backends
from shapenas_trainables.cache_directory import get_cache_directory
from shapenas_trainables.data import device_cache
from shapenas_trainables.data.loaders import LOADERS
from shapenas_trainables.device import get_memory_capacity, is_device_usable
from shapenas_trainables.methods.registry import METHODS
from shapenas_trainables.seeding import make_generator
from shapenas_trainables.training.cuda_graphs import release_device_memory
from shapenas_trainables.training.losses import CLASSIFICATION_LOSS, LossTerm, classification_loss
from shapenas_trainables.training.selection import select_implementation
from shapenas_trainables.training.trainer import Trainer
from shapenas_trainables.training_config import TrainingConfig
from shapenas_trainables.trial.spec import TrialSpec

_ROW_SHAPES = {"views": (12, 32, 32), "voxels": VOXEL_ROW_SHAPE}
_CONFIG = TrainingConfig(
    epochs=1, min_steps=100, batch_size=16, clustering=1, orientation=1, stretch=0.1, mirror=True
)


def check_selection(device, _directory):
    """Run the self-check, and require that every candidate passes it."""
    start = time.perf_counter()
    print(f"Selected {select_implementation(device)} in {time.perf_counter() - start:.0f} s")
    paths = sorted(get_cache_directory().glob("self-check/*.json"), key=lambda path: path.stat().st_mtime)
    results = json.loads(paths[-1].read_bytes())["results"]
    for result in results:
        outcome = result["error"] or f"{1000 * result['step_seconds']:.2f} ms"
        print(f"{result['implementation']['backend']}, {result['implementation']['step_mode']}: {outcome}")
    assert not any(result["error"] for result in results)


def check_backends(device, _directory):
    """Compare each backend with independently written networks, in values and gradients."""
    failures = []
    for backend in list_backends(device):
        errors, tolerance = check_backend(device, backend)
        print(backend, ", ".join(f"{case} {error:.1e}" for case, error in errors.items()))
        failures += [(backend, case) for case, error in errors.items() if not error <= tolerance]
    assert not failures, failures


def check_loaders(device, directory):
    """Compare resident and streamed batches with the CPU's."""

    def load_batch(input_name, dataset, device, is_resident):
        with mock.patch.object(device_cache, "fits_in_device_memory", lambda *_: is_resident):
            return next(
                LOADERS[input_name](dataset, device).iterate_batches(_CONFIG, np.random.default_rng(0))
            )

    for input_name, upright in product(LOADERS, (True, False)):
        dataset = replace(_write_dataset(directory, input_name), upright=upright)
        expected = load_batch(input_name, dataset, torch.device("cpu"), False)
        for is_resident in (False, True):
            actual = load_batch(input_name, dataset, device, is_resident)
            torch.testing.assert_close(actual, expected, check_device=False)


def check_graphs(device, directory):
    """Require that replayed steps equal eager steps bit for bit, with resident and with streamed data."""
    views, voxels = (_write_dataset(directory, name) for name in ("views", "voxels"))
    sizes = {"classes": 4, "views": 12, "image_size": 32}
    settings = replace(METHODS["supernet"].presets["quick"], search=_CONFIG, frozen_share=0.03)
    cases = {
        "supernet": None,
        "derived": (train.make_derived_architecture(**sizes, channels=8), views, "adamw"),
        "resnet18": (PooledArchitecture(**sizes, network="resnet18"), views, "adamw"),
        "voxel": (
            VoxelArchitecture.make_normalized_root(4, 16, 128, 0.2),
            replace(voxels, upright=False),
            "sgd",
        ),
    }

    def train_weights(name, step_mode, is_resident):
        implementation = replace(select_implementation(device), step_mode=step_mode)
        with mock.patch.object(device_cache, "fits_in_device_memory", lambda *_: is_resident):
            if cases[name]:
                architecture, dataset, optimizer = cases[name]
                config = replace(_CONFIG, optimizer=optimizer)
                trainer = _make_trainer(architecture, dataset, config, device, implementation)
            else:
                trainer = supernet.make_search(settings, views, device, implementation).trainer
            for _ in range(2):
                trainer.run_steps(5)
        assert trainer.is_captured == (step_mode == "cuda_graph"), f"{name} was not captured"
        return torch.cat([tensor.flatten().float() for tensor in trainer.network.state_dict().values()])

    differences = []
    for name in cases:
        expected = train_weights(name, "eager", True)
        for step_mode, is_resident in (("eager", True), ("cuda_graph", True), ("cuda_graph", False)):
            differences.append((train_weights(name, step_mode, is_resident) - expected).abs().max().item())
            print(f"{name}, {step_mode}, resident={is_resident}: differs by {differences[-1]:.1e}")
    assert not any(differences)


def check_capture_failure(device, directory):
    """Require that a step which waits for the host runs eagerly, and does not affect later captures."""

    def compute_loss_with_host_read(outputs, batch, label_smoothing):
        return classification_loss(outputs, batch, label_smoothing) * (batch.labels.min().item() >= 0)

    architecture = VoxelArchitecture.make_normalized_root(4, 8, 32, dropout=0.2)
    dataset = _write_dataset(directory, "voxels")
    implementation = replace(select_implementation(device), step_mode="cuda_graph")
    results = []
    for term in (LossTerm("shape", compute_loss_with_host_read), CLASSIFICATION_LOSS):
        trainer = _make_trainer(architecture, dataset, _CONFIG, device, implementation, term)
        results.append([trainer.run_steps(5)["train_loss"] for _ in range(2)])
        assert trainer.is_captured == (term is CLASSIFICATION_LOSS)
    release_device_memory(device)
    assert is_device_usable(device)
    assert results[0] == results[1], results


def check_trials(device, directory):
    """Require that each method's short trial gives the same result when restored at every step."""
    splits = {name: write_random_splits(directory / name, (48, 8, 8), _ROW_SHAPES[name]) for name in LOADERS}
    cases = [*product(METHODS, ["smoke"]), *product(["supernet", "beam"], ["paper"])]
    differing_cases = []
    for name, preset in cases:
        method = METHODS[name]
        settings = limit_steps(method.presets[preset], 50 if preset == "smoke" else 5)
        spec = TrialSpec(method=method, settings=settings, seed=0, channels=8, data=splits[method.input])
        start = time.perf_counter()
        metrics = run_trial(spec, device, directory / preset)
        print(f"{name}, {preset}: {time.perf_counter() - start:.1f} s")
        assert math.isfinite(metrics["test_loss"])
        if metrics != run_trial(spec, device, directory / f"{preset}-restarted", restart=True):
            differing_cases.append((name, preset))
    assert not differing_cases, differing_cases
    assert device.type != "cuda" or "numba" not in sys.modules, "a GPU trial imported numba"


def check_memory_limit(device, directory):
    """Require that a trial splits its batches if it has less memory than one whole step needs."""
    method = METHODS["supernet"]
    data = write_random_splits(directory / "views", (64, 8, 8), (12, 224, 224))
    spec = TrialSpec(
        method=method, settings=limit_steps(method.presets["full"], 5), seed=0, channels=24, data=data
    )
    assert "micro_batch_size" not in run_trial(spec, device, directory / "unlimited")
    limit = torch.cuda.max_memory_allocated(device) / 2
    release_device_memory(device)
    reserved_bytes = torch.cuda.memory_reserved(device)
    print(f"Reserved {torch.cuda.max_memory_reserved() / 1e9:.1f} GB, then {reserved_bytes / 1e9:.2f} GB")
    assert reserved_bytes < limit / 2
    torch.cuda.set_per_process_memory_fraction(limit / get_memory_capacity(device))
    micro_batch_size = run_trial(spec, device, directory / "limited")["micro_batch_size"]
    print(f"With {limit / 1e9:.1f} GB, micro-batches have {micro_batch_size} samples")


def _write_dataset(directory, input_name):
    return write_random_dataset(directory / input_name, 48, _ROW_SHAPES[input_name], class_count=4)


def _make_trainer(architecture, dataset, config, device, implementation, loss_term=CLASSIFICATION_LOSS):
    network = architecture.build(implementation.backend, make_generator(0))
    loader = LOADERS[architecture.input_name](dataset, device)
    return Trainer(network, [loss_term], loader, config, seed=0, implementation=implementation)
