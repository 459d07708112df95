"""A whole beam search of two rounds at K = 2 and D = 2, against plain layers with no cached lookahead.

Cases are a preset's networks and batches, on a sample of the data. Near ties could send the two searches
to networks of different cost, so the baseline scores its own nodes but follows shapenas's beams.
"""

import pickle
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.measure import run_comparison
from benchmarks.plain_beam import PlainBeam
from benchmarks.workloads import initialize_benchmark_device, prepare_real_splits, sample_subset
from shapenas_trainables.data.loaders import VoxelLoader
from shapenas_trainables.methods.base import SearchContext
from shapenas_trainables.methods.beam.search import BeamSearch
from shapenas_trainables.methods.beam.settings import PRESETS
from shapenas_trainables.training.selection import select_implementation

CHANNELS = 16
CASES = {"quick": (300, 1.5, 0.1), "full": (64, 1, 0.2)}  # (shapes, root epochs, child epochs)


def run():
    return measure_searches(*prepare_real_splits("beam"))


def measure_searches(dataset_name, splits):
    for preset, (shape_count, root_epochs, child_epochs) in CASES.items():
        settings = PRESETS[preset]
        settings = replace(
            settings,
            max_rounds=2,
            root=replace(settings.root, epochs=root_epochs, min_steps=1),
            child=replace(settings.child, epochs=child_epochs, min_steps=1),
        )
        training = sample_subset(splits.train, shape_count)
        validation = sample_subset(splits.validation, shape_count // 9)
        with tempfile.TemporaryDirectory() as directory:
            arguments = settings, training, validation, Path(directory, "beams")
            case = f"{preset}: {len(training)} shapes of {dataset_name}"
            yield run_comparison(
                case,
                partial(_set_up_search, *arguments),
                "a plain search",
                partial(_set_up_plain_search, *arguments),
                repeats=1,
            )


def search_and_list_beams(search):
    beams = {}
    while not search.done:
        beams[search.tree.rounds] = search.tree.beam
        search.step()
    return list(beams.values())


def _set_up_search(settings, training, validation, beams_file):
    device = initialize_benchmark_device()
    implementation = select_implementation(device)
    loaders = {"train": VoxelLoader(training, device), "validation": VoxelLoader(validation, device)}

    def search():
        beams = search_and_list_beams(
            BeamSearch(
                settings, SearchContext(**loaders, seed=0, channels=CHANNELS, implementation=implementation)
            )
        )
        beams_file.write_bytes(pickle.dumps(beams))

    return search


def _set_up_plain_search(settings, training, validation, beams_file):
    plain = PlainBeam(
        settings, training, validation, CHANNELS, initialize_benchmark_device(deterministic=False)
    )

    def search():
        plain.search(pickle.loads(beams_file.read_bytes()))

    return search
