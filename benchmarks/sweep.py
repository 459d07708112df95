"""`shapenas run` from start to exit, against the same trials in bare processes.

The study is `quick` on the built-in parts, with its steps cut until a trial takes about a minute of
one core. The warm-up is a smoke study, which leaves the data cached and the kernels compiled.
"""

import pickle
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.measure import run_comparison
from benchmarks.processes import run_with_peak_memory
from shapenas.config.plan import load_plan
from shapenas.study.datasets import StudyDatasets
from shapenas.sweep.trial_specs import make_trial_specs

WARM_UP = 'preset = "smoke"'
STUDY = """
supernet.search = { max_steps = 30 }
supernet.retrain = { max_steps = 280 }
beam.root = { max_steps = 400 }
beam.child = { max_steps = 40 }
beam.retrain = { max_steps = 800 }
"""


def run():
    """Yield the comparison of `shapenas run` with bare processes."""
    StudyDatasets(load_plan(None, {}), None)
    setup, baseline_setup = (
        partial(_set_up_study, command) for command in (_make_shapenas_command, _make_bare_command)
    )
    yield run_comparison("2 methods x 3 seeds", setup, "bare processes", baseline_setup, repeats=1)


def _set_up_study(make_command):
    studies = iter([WARM_UP, STUDY])

    def run_study():
        with tempfile.TemporaryDirectory() as directory:
            study_path = Path(directory, "study.toml")
            study_path.write_text(next(studies))
            return {
                "peak_megabytes": run_with_peak_memory(
                    [sys.executable, "-m", *make_command(study_path, Path(directory, "out"))]
                )
            }

    return run_study


def _make_shapenas_command(study_path, out):
    return ["shapenas", "run", "--study", str(study_path), "--out", str(out)]


def _make_bare_command(study_path, out):
    plan, specs_path = load_plan(study_path, {}), study_path.with_suffix(".pickle")
    specs_path.write_bytes(pickle.dumps(make_trial_specs(plan, StudyDatasets(plan, None))))
    return ["benchmarks.bare_trials", str(specs_path), str(out)]
