"""1,000 tiny trials through `shapenas run`: the time and the driver's memory for each hundred.

A trial is one step of a tiny voxel network, so nearly all of its time is the platform's. The baseline is
the second hundred, which the workers' start no longer slows.
"""

import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import psutil

import shapenas
from shapenas.data.synthetic import write_synthetic_dataset
from shapenas.study.records import TRIALS_FILENAME

TRIAL_COUNT, INTERVAL = 1000, 100
STEP = "{ min_steps = 1, max_steps = 1, batch_size = 2 }"
STUDY = f"""
preset = "smoke"
methods = "beam"
seeds = {list(range(TRIAL_COUNT))}
channels = 4
voxels.rotations = 1
beam = {{ hidden = 4, max_growth = 1, root = {STEP}, retrain = {STEP} }}
"""


def run():
    """Yield the time per trial and the driver's memory for each hundred trials."""
    with tempfile.TemporaryDirectory() as directory:
        data, study, out = (Path(directory, name) for name in ("parts", "study.toml", "out"))
        write_synthetic_dataset(data, train_count=3, test_count=1)
        study.write_text(STUDY)
        command = [sys.executable, "-m", "shapenas", "run", data, "--study", study, "--out", out]
        with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as driver:
            samples = [
                _wait_for_trials(driver, out / TRIALS_FILENAME, count)
                for count in range(INTERVAL, TRIAL_COUNT + 1, INTERVAL)
            ]
            assert driver.wait() == 0
        print(
            f"The driver ended {time.perf_counter() - samples[-1][0]:.0f} s after its last trial",
            file=sys.stderr,
        )
        start = time.perf_counter()
        assert len(shapenas.write_report(out).complete) == TRIAL_COUNT
        size = (out / "report.html").stat().st_size / 1e6
        print(f"The report takes {time.perf_counter() - start:.1f} s and {size:.1f} MB", file=sys.stderr)
    for index, ((start_time, _), (end_time, megabytes)) in enumerate(pairwise(samples), 1):
        yield {
            "case": f"a trial from {index * INTERVAL + 1} to {(index + 1) * INTERVAL}",
            "baseline": f"one from {INTERVAL + 1} to {2 * INTERVAL}",
            "seconds": (end_time - start_time) / INTERVAL,
            "baseline_seconds": (samples[1][0] - samples[0][0]) / INTERVAL,
            "driver_megabytes": megabytes,
            "baseline_driver_megabytes": samples[1][1],
        }


def _wait_for_trials(driver, results_path, count):
    while not results_path.exists() or results_path.read_bytes().count(b"\n") < count:
        assert driver.poll() is None, "the study stopped"
        time.sleep(0.2)
    return time.perf_counter(), driver.memory_info().rss / 1e6
