"""One bilevel search step at 16 channels, against plain DARTS. A case is shapes × views × pixels.

shapenas's time includes loading and augmenting its batches. The baseline's batches are already on the device.
"""

import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks.measure import run_comparison
from benchmarks.plain_darts import PlainSearch
from benchmarks.workloads import initialize_benchmark_device, write_random_dataset
from shapenas_trainables.data.loaders import ViewLoader
from shapenas_trainables.methods.base import SearchContext
from shapenas_trainables.methods.supernet.architectures import make_macro_config
from shapenas_trainables.methods.supernet.search import SupernetSearch
from shapenas_trainables.methods.supernet.settings import PRESETS
from shapenas_trainables.training.selection import select_implementation

CASES = ("16x12x64", "8x12x224")
GPU_CASE = "36x12x224"
QUICK_CASE = "32x12x64"  # The default search, which mixes a quarter of the channels. DARTS mixes all.


def run():
    """Yield one row for each case."""
    if not (has_gpu := torch.cuda.is_available()):
        print(f"Skipped without a GPU: {GPU_CASE}", file=sys.stderr)
    cases = [(case, case, "full") for case in CASES + (GPU_CASE,) * has_gpu]
    for label, case, preset in [*cases, (f"{QUICK_CASE}, partial channels", QUICK_CASE, "quick")]:
        with tempfile.TemporaryDirectory() as directory:
            workload = make_workload(case, preset, Path(directory))
            setups = partial(set_up_shapenas, *workload), partial(set_up_baseline, *workload)
            yield run_comparison(label, setups[0], "plain DARTS", setups[1], repeats=21 if has_gpu else 3)


def make_workload(case, preset, data_directory):
    """Return the settings of `preset` at the sizes of `case`, and random data in `data_directory`."""
    batch_size, view_count, image_size = map(int, case.split("x"))
    search_config = replace(PRESETS[preset].search, batch_size=batch_size, min_steps=10_000)
    row_shape = view_count, image_size, image_size
    dataset = write_random_dataset(data_directory / case, 2 * batch_size, row_shape, class_count=4)
    return replace(PRESETS[preset], search=search_config, frozen_share=0), dataset


def make_search(settings, dataset, device, implementation):
    """Return a search with `settings` that trains and validates on `dataset`."""
    loader = ViewLoader(dataset, device)
    context = SearchContext(
        train=loader, validation=loader, seed=0, channels=None, implementation=implementation
    )
    return SupernetSearch(settings, context)


def set_up_shapenas(settings, dataset, step_count=1):
    """Return a job that runs `step_count` search steps with `settings` on `dataset`."""
    device = initialize_benchmark_device()
    trainer = make_search(settings, dataset, device, select_implementation(device)).trainer

    def run_steps():
        trainer.run_steps(step_count)

    return run_steps


def set_up_baseline(settings, dataset, step_count=1):
    """Return the same job as `set_up_shapenas`, in plain DARTS."""
    device = initialize_benchmark_device(deterministic=False)
    batches = ViewLoader(dataset, device).iterate_batches(settings.search, np.random.default_rng(0))
    pairs = [(batch.inputs["views"], batch.labels) for batch in (next(batches), next(batches))]
    search = PlainSearch(make_macro_config(settings, dataset), device)

    def run_steps():
        for _ in range(step_count):
            search.step(*pairs)

    return run_steps
