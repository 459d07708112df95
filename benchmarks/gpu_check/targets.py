"""Speed targets. Each function takes a device and a temporary directory, and yields rows of the table."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from benchmarks import plain_training, supernet, train
from benchmarks.gpu_check.trials import run_trial, write_random_splits
from benchmarks.plain_darts import PlainNetwork
from benchmarks.workloads import initialize_benchmark_device
from shapenas_trainables.data.loaders import ViewLoader
from shapenas_trainables.device import autocast
from shapenas_trainables.methods.base import SearchContext
from shapenas_trainables.methods.registry import METHODS
from shapenas_trainables.methods.supernet.search import SupernetSearch
from shapenas_trainables.training.cuda_graphs import release_device_memory
from shapenas_trainables.training.losses import build_multiview_loss
from shapenas_trainables.training.selection import select_implementation
from shapenas_trainables.trial.spec import TrialSpec

_PRESETS = METHODS["supernet"].presets
_MODELNET40_SPLIT_SIZES = (2865, 318, 800)  # The 80/20 subset, with a tenth of its training shapes held out.
_PAPER_SHAPE_COUNT = 3183
_SHARED_TRIAL_COUNT = 16
_SEQUENTIAL_TRIAL_COUNT = 4  # The baseline's time is extrapolated from this many.


def measure_supernet_steps(device, directory):
    """Time a search step at the paper's size and at the `quick` preset's."""
    step_count = 10
    for case, preset, target in ((supernet.GPU_CASE, "full", 4), (supernet.QUICK_CASE, "quick", 8)):
        workload = supernet.make_workload(case, preset, directory)
        seconds = _time_job(supernet.set_up_shapenas(*workload, step_count)) / step_count
        release_device_memory(device)
        baseline_seconds = _time_job(supernet.set_up_baseline(*workload, step_count)) / step_count
        yield _format_row(
            f"Supernet step, {case} ({preset})", seconds, "plain DARTS", baseline_seconds, target
        )


def measure_quick_retraining(_device, directory):
    """Time 500 retraining steps of the `quick` preset, including each side's set-up."""
    architecture, config, dataset = train.make_workload("quick", directory)
    workload = architecture, replace(config, min_steps=500), dataset
    seconds = _time_job(train.set_up_shapenas(*workload), repeats=1)
    baseline_seconds = _time_job(train.set_up_baseline(*workload), repeats=1)
    yield _format_row("Retraining, quick, 500 steps", seconds, "plain eager torch", baseline_seconds, 8)


def measure_full_retraining(device, directory):
    """Extrapolate a whole `full` retraining from its first step, with compilation, and its later steps.

    The baseline's batch is already on the device, and it computes no auxiliary loss.
    """
    architecture, config, dataset = train.make_workload("full", directory)
    total_steps = _PRESETS["full"].retrain.compute_step_count(_MODELNET40_SPLIT_SIZES[0])

    def extrapolate_seconds(run_steps):
        first_seconds = _time_call(partial(run_steps, 1))
        step_seconds = _time_job(partial(run_steps, 20)) / 20
        print(f"First step {first_seconds:.1f} s, later steps {1000 * step_seconds:.1f} ms")
        return first_seconds + total_steps * step_seconds

    seconds = extrapolate_seconds(_make_retrainer(device, architecture, config, dataset).run_steps)

    initialize_benchmark_device(deterministic=False)
    network = torch.compile(PlainNetwork(architecture, cells=architecture.cells).to(device))
    optimizer = torch.optim.AdamW(network.parameters(), fused=True)
    batch = next(ViewLoader(dataset, device).iterate_batches(config, np.random.default_rng(0)))
    terms = build_multiview_loss(architecture)

    def run_baseline_steps(step_count):
        for _ in range(step_count):
            optimizer.zero_grad()
            with autocast(device):
                outputs = network(batch.inputs["views"])
            plain_training.compute_plain_loss(terms, outputs, batch.labels, config.label_smoothing).backward()
            torch.nn.utils.clip_grad_norm_(network.parameters(), config.clip)
            optimizer.step()

    work = f"Retraining, full, extrapolated to {total_steps} steps"
    yield _format_row(work, seconds, "torch.compile, bfloat16", extrapolate_seconds(run_baseline_steps), 2)


def measure_paper_search(device, directory):
    """Extrapolate the `paper` search from three epochs with validation, and with α never frozen."""
    split_sizes = _PAPER_SHAPE_COUNT, _MODELNET40_SPLIT_SIZES[1], 1
    splits = write_random_splits(directory / "views", split_sizes, (12, 224, 224), class_count=40)
    context = SearchContext(
        train=ViewLoader(splits.train, device),
        validation=ViewLoader(splits.validation, device),
        seed=0,
        channels=None,
        implementation=select_implementation(device),
    )
    search = SupernetSearch(replace(_PRESETS["paper"], frozen_share=0), context)
    first_seconds = _time_call(search.step)
    first_progress = search.progress
    later_seconds = _time_call(search.step) + _time_call(search.step)
    seconds = first_seconds + later_seconds * (1 - first_progress) / (search.progress - first_progress)
    work = f"The paper's search, extrapolated to {search.trainer.total_steps} steps"
    verdict = "met" if seconds <= 300 else "MISSED"
    yield work, f"{seconds:.0f} s", "4 GPU-hours, published", f"{seconds / 60:.1f} min", f"5 min: {verdict}"


def measure_shared_trials(device, directory):
    """Time whole `quick` supernet trials in threads, and require the results that they give alone."""
    data = write_random_splits(directory / "views", _MODELNET40_SPLIT_SIZES, (12, 64, 64), class_count=40)

    def run_seed(study_name, seed):
        spec = TrialSpec(
            method=METHODS["supernet"], settings=_PRESETS["quick"], seed=seed, channels=16, data=data
        )
        return run_trial(spec, device, directory / study_name)

    run_seed("warm-up", _SHARED_TRIAL_COUNT)
    start = time.perf_counter()
    expected = [run_seed("sequential", seed) for seed in range(_SEQUENTIAL_TRIAL_COUNT)]
    baseline_seconds = (time.perf_counter() - start) * _SHARED_TRIAL_COUNT / _SEQUENTIAL_TRIAL_COUNT
    start = time.perf_counter()
    with ThreadPoolExecutor(_SHARED_TRIAL_COUNT) as executor:
        results = list(executor.map(partial(run_seed, "shared"), range(_SHARED_TRIAL_COUNT)))
    seconds = time.perf_counter() - start
    print(f"Reserved {torch.cuda.max_memory_reserved() / 1e9:.1f} GB at most")
    baseline_name = f"one after another, extrapolated from {_SEQUENTIAL_TRIAL_COUNT}"
    yield _format_row(f"{_SHARED_TRIAL_COUNT} quick trials", seconds, baseline_name, baseline_seconds, 3)
    assert results[:_SEQUENTIAL_TRIAL_COUNT] == expected, "results depend on what runs beside a trial"


def measure_determinism_cost(device, directory):
    """Time retraining steps with and without deterministic algorithms, on the same implementation."""
    implementation = select_implementation(device)
    for preset in train.CASES:
        workload, seconds = train.make_workload(preset, directory), {}
        for deterministic in (True, False):
            initialize_benchmark_device(deterministic)
            trainer = _make_retrainer(device, *workload, implementation)
            seconds[deterministic] = _time_job(partial(trainer.run_steps, 20)) / 20
        yield _format_row(
            f"Retraining step, {preset}", seconds[True], "deterministic = false", seconds[False]
        )


def _make_retrainer(device, architecture, config, dataset, implementation=None):
    implementation = implementation or select_implementation(device)
    network, config = architecture.build(implementation.backend), replace(config, min_steps=10_000)
    return train.make_trainer(network, architecture, config, ViewLoader(dataset, device), implementation)


def _time_call(function):
    start = time.perf_counter()
    function()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def _time_job(job, repeats=3):
    """Return the median time of `repeats` calls of `job`, after one warm-up call."""
    _, *seconds = (_time_call(job) for _ in range(1 + repeats))
    return statistics.median(seconds)


def _format_row(work, seconds, baseline_name, baseline_seconds, target_ratio=None):
    ratio = baseline_seconds / seconds
    verdict = f"{target_ratio}×: {'met' if ratio >= target_ratio else 'MISSED'}" if target_ratio else ""
    return work, f"{seconds:.3g} s", f"{baseline_seconds:.3g} s, {baseline_name}", f"{ratio:.2f}×", verdict
