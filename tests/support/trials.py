"""Runs trials without Ray."""

import torch

from shapenas_trainables.methods.registry import METHODS
from shapenas_trainables.storage.files import LocalStorage, get_trial_directory
from shapenas_trainables.storage.workspace import TrialWorkspace
from shapenas_trainables.trial.runner import TrialRunner
from shapenas_trainables.trial.spec import TrialSpec
from tests.support.tiny_settings import make_tiny_settings

CPU = torch.device("cpu")


def make_spec(method_name, dataset, **spec_fields):
    """Return a tiny trial of `method_name` on the `dataset` fixture, with `spec_fields` overridden."""
    method = METHODS[method_name]
    defaults = {"settings": make_tiny_settings(method_name), "seed": 0, "channels": 4}
    return TrialSpec(**{"method": method, "data": dataset.inputs[method.input], **defaults, **spec_fields})


def open_runner(spec, study_directory, **options):
    """Return a runner of `spec` that continues from any checkpoint in `study_directory`."""
    return TrialRunner(spec, CPU, TrialWorkspace(LocalStorage(study_directory)), **options)


def run_trial(spec, study_directory):
    """Run `spec` to its end in `study_directory`, and return its runner."""
    runner = open_runner(spec, study_directory)
    runner.run_to_completion()
    return runner


def get_scores(runner):
    """Return the final metrics of `runner` that do not depend on time."""
    return {name: value for name, value in runner.final_metrics["metrics"].items() if "seconds" not in name}


def load_saved_network(spec, study_directory):
    """Return the architecture's JSON text and the weights that `spec` left in `study_directory`."""
    directory = get_trial_directory(study_directory, spec.name)
    return (directory / "architecture.json").read_text(), torch.load(
        directory / "weights.pt", weights_only=True
    )
