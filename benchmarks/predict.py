"""Prediction from shape files, against a view-pooled ResNet-18 at 224 pixels with trimesh and moderngl.

The models are those of the `quick` preset, searched and trained for a few steps, since weights do not affect
the time. SHAPENAS_MODELS lists directories of exported models to time instead, separated as in PATH. Both
sides may use all cores.

The orientation search depends on the weights, so the cases fix it at its two extremes: one forward pass, as
for a typical part in the training orientation, and the full search, which a shape of no known class gets.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import shapenas
from benchmarks.measure import run_comparison
from benchmarks.prepare import find_real_meshes, make_rippled_torus

_BASELINE_NAME = "ResNet-18, trimesh and moderngl"
_FILE_COUNT = 32
_BASELINE_BATCH_SIZE = 2  # On a CPU, larger batches make the baseline slower.


def run():
    """Yield one comparison for each model and case."""
    with tempfile.TemporaryDirectory() as scratch_directory:
        small_path, large_path = Path(scratch_directory, "20k.stl"), Path(scratch_directory, "200k.stl")
        make_rippled_torus(125, 80).export(small_path)
        make_rippled_torus(400, 250).export(large_path)
        cases = {
            "one shape of 20k faces": ([small_path], False),
            "one shape of 200k faces": ([large_path], False),
            "one shape of 20k faces, full orientation search": ([small_path], True),
        }
        real_paths = find_real_meshes(_FILE_COUNT)
        batch_case = f"{_FILE_COUNT} shapes of {'ModelNet10' if real_paths else '20k faces'}"
        cases[batch_case] = real_paths or [small_path] * _FILE_COUNT, False
        for model_directory in _prepare_models(Path(scratch_directory)):
            trial_name = shapenas.load_model(model_directory).metadata.trial
            seconds = _measure_cold_start(model_directory, small_path)
            print(f"{trial_name}: {seconds:.2f} s from a cold start", file=sys.stderr)
            for case, (paths, reorient) in cases.items():
                yield run_comparison(
                    f"{trial_name}, {case}",
                    partial(_make_job, model_directory, paths, reorient),
                    _BASELINE_NAME,
                    partial(_make_baseline_job, paths),
                    repeats=1 if len(paths) > 1 else 7,
                )


def _prepare_models(scratch_directory):
    if model_directories := os.environ.get("SHAPENAS_MODELS"):
        return model_directories.split(os.pathsep)
    step_limit = {"max_steps": 4}
    settings = {"supernet": {"search": step_limit, "retrain": step_limit}}
    settings["beam"] = dict.fromkeys(("root", "child", "retrain"), step_limit)
    study_directory = scratch_directory / "study"
    trial_names = shapenas.run(out=study_directory, seeds=0, **settings).trials.trial
    for trial_name in trial_names:
        shapenas.export(study_directory, scratch_directory / trial_name, trial=trial_name)
    return [scratch_directory / trial_name for trial_name in trial_names]


def _measure_cold_start(model_directory, path):
    def time_command():
        start = time.perf_counter()
        command = [sys.executable, "-m", "shapenas", "predict", model_directory, path]
        subprocess.run(command, check=True, capture_output=True)
        return time.perf_counter() - start

    return statistics.median(time_command() for _ in range(5))


def _make_job(model_directory, paths, reorient):
    model = shapenas.load_model(model_directory)

    def run_job():
        assert all(prediction.label for prediction in model.predict(paths, reject=False, reorient=reorient))

    return run_job


def _make_baseline_job(paths):
    import numpy as np
    import torch

    from benchmarks.plain_prepare import Renderer, load_mesh
    from shapenas_spaces.pooled.architecture import PooledArchitecture

    network = PooledArchitecture(classes=10, network="resnet18", views=12, image_size=224).build().eval()
    renderer = Renderer()

    @torch.inference_mode()
    def run_job():
        for start in range(0, len(paths), _BASELINE_BATCH_SIZE):
            batch_paths = paths[start : start + _BASELINE_BATCH_SIZE]
            views = np.stack([renderer.views(*load_mesh(path)) for path in batch_paths])
            network(torch.from_numpy(views) / 255).logits.argmax(dim=1).tolist()

    return run_job
