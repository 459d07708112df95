"""Whole trials on random data, without Ray."""

from dataclasses import replace

from benchmarks.workloads import write_random_dataset
from shapenas_trainables.data.cached_dataset import Splits
from shapenas_trainables.storage.files import LocalStorage
from shapenas_trainables.storage.workspace import TrialWorkspace
from shapenas_trainables.training.streams import use_private_stream
from shapenas_trainables.trial.runner import TrialRunner

VOXEL_ROW_SHAPE = (12, 3375)


def write_random_splits(path, split_sizes, row_shape, class_count=4):
    """Write random rows of `row_shape` to `path`, and return splits with the three `split_sizes`."""
    dataset = write_random_dataset(path, sum(split_sizes), row_shape, class_count)
    starts = [sum(split_sizes[:index]) for index in range(4)]
    return Splits(*(dataset.select_subset(range(*starts[index : index + 2])) for index in range(3)))


def limit_steps(settings, max_steps):
    """Return `settings` with every training stage limited to `max_steps`."""
    stages = {name: stage for name, stage in vars(settings).items() if hasattr(stage, "max_steps")}
    return replace(settings, **{name: replace(stage, max_steps=max_steps) for name, stage in stages.items()})


def run_trial(spec, device, study_directory, restart=False):
    """Run `spec` on its own stream; return its metrics without times. `restart` restores it at every step."""
    workspace = TrialWorkspace(LocalStorage(study_directory))
    with use_private_stream(device):
        runner = TrialRunner(spec, device, workspace)
        while runner.final_metrics is None:
            runner.run_step()
            if restart:
                runner = TrialRunner(spec, device, workspace)
    return {name: value for name, value in runner.final_metrics["metrics"].items() if "seconds" not in name}
