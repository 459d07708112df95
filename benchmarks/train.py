"""One epoch of retraining a derived multi-view network, against a plain eager loop.

A case is a preset's batch size, image size and width. The time does not depend on the images' content.
"""

import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks import plain_training
from benchmarks.measure import run_comparison
from benchmarks.plain_darts import PlainNetwork
from benchmarks.workloads import initialize_benchmark_device, read_all_rows, write_random_dataset
from shapenas_spaces.multiview.architecture import MultiViewArchitecture
from shapenas_spaces.multiview.genotype import Edge
from shapenas_trainables.data.loaders import ViewLoader
from shapenas_trainables.methods.supernet.settings import PRESETS
from shapenas_trainables.training.losses import build_multiview_loss
from shapenas_trainables.training.selection import select_implementation
from shapenas_trainables.training.trainer import Trainer

CASES = {"quick": (400, 64, 16), "full": (96, 224, 24)}  # Shape count, image size and channels.

# Has every operation, and mostly separable convolutions, like the cells that searches find.
CELL = (
    (Edge("sep_3", 0), Edge("sep_5", 1)),
    (Edge("skip", 0), Edge("sep_5", 2)),
    (Edge("max_pool", 1), Edge("dil_3", 3)),
    (Edge("avg_pool", 2), Edge("dil_5", 4)),
)


def make_derived_architecture(**macro_fields):
    """Return an architecture with `macro_fields` in which every cell is `CELL`."""
    return MultiViewArchitecture(normal=CELL, reduction=CELL, fusion=CELL, **macro_fields)


def run():
    """Yield one row for each case."""
    for preset, (shape_count, image_size, channels) in CASES.items():
        with tempfile.TemporaryDirectory() as directory:
            workload = make_workload(preset, Path(directory))
            case = f"{preset}: {shape_count}x12x{image_size}, {channels} channels"
            yield run_comparison(
                case,
                partial(set_up_shapenas, *workload),
                "a plain loop",
                partial(set_up_baseline, *workload),
            )


def make_workload(preset, data_directory):
    """Return the architecture and one-epoch config of `preset`, and random data in `data_directory`."""
    shape_count, image_size, channels = CASES[preset]
    architecture = make_derived_architecture(classes=10, views=12, image_size=image_size, channels=channels)
    dataset = write_random_dataset(data_directory / preset, shape_count, architecture.input_shape, 10)
    return architecture, replace(PRESETS[preset].retrain, epochs=1, min_steps=1), dataset


def make_trainer(network, architecture, config, loader, implementation):
    """Return a trainer for `network`, which was built from `architecture` with `implementation`."""
    terms = build_multiview_loss(architecture)
    return Trainer(network, terms, loader, config, seed=0, implementation=implementation)


def set_up_shapenas(architecture, config, dataset):
    """Return a job that trains `architecture` on `dataset` for the steps of `config`."""
    loader = ViewLoader(dataset, initialize_benchmark_device())
    implementation = select_implementation(loader.device)
    network = architecture.build(implementation.backend)

    def run_training():
        trainer = make_trainer(network, architecture, config, loader, implementation)
        trainer.run_steps(trainer.total_steps)

    return run_training


def set_up_baseline(architecture, config, dataset):
    """Return the same job as `set_up_shapenas`, with plain layers and a plain loop."""
    device = initialize_benchmark_device(deterministic=False)
    network = PlainNetwork(architecture, cells=architecture.cells).to(device)
    samples = plain_training.ShiftedDataset(read_all_rows(dataset), dataset.labels, 2, config.shift)
    terms = build_multiview_loss(architecture)
    return partial(plain_training.train_network, network, terms, samples, config, device, 255)
