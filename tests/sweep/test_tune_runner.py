"""Studies on declared GPUs, with injected device faults and memory errors."""

import logging
import os
import tomllib
from dataclasses import replace
from functools import partial

import pandas as pd
import pytest
import ray
from ray.air.execution._internal.actor_manager import RayActorManager
from ray.exceptions import OutOfMemoryError

import shapenas
from shapenas.sweep import driver
from shapenas.sweep.ray_backend import gpu_inspection
from shapenas.sweep.ray_backend.gpu_inspection import GpuInfo
from shapenas.sweep.ray_backend.resources import WorkerResources
from shapenas_trainables.methods.registry import METHODS
from tests.support.tiny_settings import STUDY
from tests.support.trials import get_scores, run_trial

pytestmark = pytest.mark.slow

SETTINGS = tomllib.loads(STUDY) | {"methods": "beam", "seeds": [0, 1, 2, 3], "channels": 4, "retries": 0}


@pytest.fixture(scope="module", autouse=True)
def cluster_with_two_gpus():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ray, "init", partial(ray.init, num_cpus=2))
        patch.setattr(
            gpu_inspection, "inspect_local_gpus", lambda: [GpuInfo(gpu_id, None, 1 << 30) for gpu_id in "01"]
        )
        with shapenas.start_ray():
            yield


@pytest.fixture
def run_study(parts, tmp_path):
    """Runs four beam trials with the given resources, and `on_search` called in each worker."""

    def run(resources, on_search=lambda: None):
        def start_search(settings, context):
            on_search()
            return search(settings, context)

        search = METHODS["beam"].search
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(METHODS, "beam", replace(METHODS["beam"], search=start_search))
            patch.setattr(driver, "resolve_worker_resources", lambda *_, **__: resources)
            return shapenas.run(parts, out=tmp_path / "study", **SETTINGS)

    return run


def test_faulty_gpu_is_excluded_without_using_retries(run_study, capsys):
    def fail_on_first_gpu():
        if os.environ["CUDA_VISIBLE_DEVICES"] == "0":
            raise RuntimeError("CUDA error: uncorrectable ECC error encountered")

    results = run_study(WorkerResources(1, 1), fail_on_first_gpu)

    log = capsys.readouterr().err
    assert results.trials.status.tolist() == ["complete"] * 4
    assert "No longer using GPU 0" in log and "No longer using GPU 1" not in log


def test_trials_of_one_gpu_share_one_process_and_keep_their_scores(run_study, parts, tmp_path, capsys):
    def record_process():
        logging.getLogger("shapenas_trainables.example").warning("a backend is not used")
        with (tmp_path / "processes").open("a") as file:
            print(os.environ["CUDA_VISIBLE_DEVICES"], os.getpid(), file=file)

    results = run_study(WorkerResources(1, 1, trials_per_worker=2), record_process)

    assert capsys.readouterr().err.count("a backend is not used") == 1
    processes = pd.read_csv(tmp_path / "processes", sep=" ", names=["gpu_id", "pid"])
    assert len(processes) == 4 and processes.groupby("gpu_id").pid.nunique().max() == 1
    make_spec = shapenas.make_trainable("beam", parts, **SETTINGS).options.make_spec
    for row in results.trials.itertuples():
        alone = get_scores(run_trial(make_spec({"seed": row.seed}), tmp_path / "alone"))
        assert (row.val_loss, row.test_map) == (alone["val_loss"], alone["test_map"])


def test_node_memory_error_restarts_trials_with_lower_concurrency(run_study, monkeypatch, capsys):
    resolve_task, update_counts = RayActorManager._actor_task_resolved, []

    def fail_third_step(manager, tracked_actor_task, result):
        if isinstance(result, dict) and "update" in result:
            update_counts.append(1)
            if len(update_counts) == 3:
                return manager._actor_task_failed(
                    tracked_actor_task, OutOfMemoryError("95% of RAM is in use")
                )
        return resolve_task(manager, tracked_actor_task, result)

    monkeypatch.setattr(RayActorManager, "_actor_task_resolved", fail_third_step)
    results = run_study(WorkerResources(1, 0))

    assert results.trials.status.tolist() == ["complete"] * 4
    assert "out of memory, so the limit on concurrent trials is now 1" in capsys.readouterr().err
