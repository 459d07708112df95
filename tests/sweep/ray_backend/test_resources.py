"""Resource requests and GPU exclusion, on a real Ray node with declared CPUs and GPUs."""

import pytest
import ray

from shapenas import StudyError
from shapenas.config.plan import load_plan
from shapenas.sweep.ray_backend import gpu_inspection
from shapenas.sweep.ray_backend.gpu_exclusion import GpuExclusions
from shapenas.sweep.ray_backend.gpu_inspection import GpuInfo, MemoryUsage
from shapenas.sweep.ray_backend.resources import (
    WorkerResources,
    count_concurrent_trials,
    count_fitting_trials,
    resolve_worker_resources,
)
from tests.support.commands import wait_until
from tests.sweep.ray_backend.conftest import GIB

pytestmark = pytest.mark.usefixtures("gpu_cluster")


def start_workers(count, gpus):
    """Return each worker with the id of its GPU."""

    @ray.remote
    class Worker:
        def get_gpu_id(self):
            return ray.get_runtime_context().get_accelerator_ids()["GPU"][0]

    workers = [Worker.options(num_cpus=0, num_gpus=gpus).remote() for _ in range(count)]
    return [(ray.get(worker.get_gpu_id.remote(), timeout=120), worker) for worker in workers]


def resolve(search_count, *, is_local=True, measure_memory=None, **settings):
    plan = load_plan(None, settings)
    return resolve_worker_resources(plan, search_count, is_local=is_local, measure_memory=measure_memory)


def wait_for_free_gpus(count):
    wait_until(lambda: ray.available_resources().get("GPU", 0) == count)


@pytest.mark.parametrize(
    ("search_count", "settings", "expected_bundle"),
    [
        (1, {}, {"CPU": 4, "GPU": 1}),
        (50, {}, {"CPU": 1, "GPU": 1}),
        (1, {"gpus_per_trial": 0.25}, {"CPU": 1, "GPU": 0.25}),
        (3, {"gpus_per_trial": 0}, {"CPU": 2, "GPU": 0}),
        (20, {"gpus_per_trial": 0}, {"CPU": 1, "GPU": 0}),
    ],
)
def test_default_request_is_even_share_of_node(search_count, settings, expected_bundle):
    resources = resolve(search_count, **settings)
    assert resources.bundle == resources.trial_bundle == expected_bundle


def test_impossible_request_is_rejected_with_node_resources():
    with pytest.raises(StudyError, match="nodes have 8 CPUs and 2 GPUs"):
        resolve(1, cpus_per_trial=9)


@pytest.mark.parametrize(
    ("search_count", "settings", "expected_trial_count"),
    [(2, {}, 1), (6, {}, 3), (100, {}, 16), (100, {"cpus_per_trial": 2}, 2), (100, {"gpus_per_trial": 1}, 1)],
)
def test_waiting_trials_share_gpu_without_cpu_each(search_count, settings, expected_trial_count, monkeypatch):
    monkeypatch.setattr(
        "shapenas.sweep.ray_backend.resources._measure_on_gpu", lambda _: MemoryUsage(GIB // 4, GIB)
    )
    resources = resolve(search_count, measure_memory=print, **settings)
    assert resources.trials_per_worker == expected_trial_count
    assert count_concurrent_trials(resources.trial_bundle) == 2 * expected_trial_count


def test_memory_is_measured_in_task_on_gpu(monkeypatch):
    monkeypatch.setattr(gpu_inspection, "measure_memory_usage", lambda workload: workload())

    def measure_memory():
        assert ray.get_runtime_context().get_accelerator_ids()["GPU"]
        return MemoryUsage(peak_bytes=GIB, overhead_bytes=GIB)

    assert resolve(100, measure_memory=measure_memory).trials_per_worker == 7


def test_failed_memory_measurement_disables_sharing(monkeypatch, capsys):
    monkeypatch.setattr(gpu_inspection, "measure_memory_usage", lambda workload: workload())
    assert resolve(100, measure_memory=lambda: 1 / 0).trials_per_worker == 1
    assert "ZeroDivisionError" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("peak_gib", "can_autoscale", "expected_count"),
    [(1, False, 16), (4.5, False, 8), (70, False, 1), (1, True, 16), (4.5, True, 1)],
)
def test_trial_count_follows_measured_memory(peak_gib, can_autoscale, expected_count):
    usage = MemoryUsage(int(peak_gib * GIB), overhead_bytes=GIB)
    assert count_fitting_trials(usage, 80 * GIB, can_autoscale) == expected_count


def test_private_cluster_offers_only_usable_gpus():
    assert {gpu_id for gpu_id, _ in start_workers(2, gpus=1)} == {"0", "2"}
    assert ray.cluster_resources()["GPU"] == 2


def test_cluster_without_usable_gpu_is_rejected_with_remedy(monkeypatch):
    gpus = [GpuInfo(gpu_id, "install another torch") for gpu_id in ("0", "2")]
    monkeypatch.setattr(gpu_inspection, "inspect_local_gpus", lambda: gpus)
    with pytest.raises(StudyError, match=r"--gpus-per-trial 0.*install another torch"):
        resolve(1, is_local=False)
    assert resolve(1, is_local=False, gpus_per_trial=0).gpus == 0


def test_unusable_gpu_of_cluster_is_excluded_before_any_trial(monkeypatch):
    gpus = [GpuInfo("0", None, 16 * GIB), GpuInfo("2", "install another torch")]
    monkeypatch.setattr(gpu_inspection, "inspect_local_gpus", lambda: gpus)
    with GpuExclusions(resolve(1, is_local=False)):
        wait_for_free_gpus(1)
        assert [gpu_id for gpu_id, _ in start_workers(1, gpus=1)] == ["0"]
    wait_for_free_gpus(2)


def test_faulty_gpu_is_excluded_once_its_trials_release_it():
    node_id = ray.get_runtime_context().get_node_id()
    workers = start_workers(3, gpus=0.5)
    gpu_ids = [gpu_id for gpu_id, _ in workers]
    faulty_id, healthy_id = sorted(set(gpu_ids), key=gpu_ids.count, reverse=True)

    with GpuExclusions(WorkerResources(cpus=1, gpus=1, trials_per_worker=2)) as exclusions:
        assert exclusions.exclude(node_id, faulty_id)
        assert not exclusions.exclude(node_id, faulty_id)
        wait_for_free_gpus(0)  # A placeholder has taken the free share of the healthy GPU.
        for gpu_id, worker in workers:
            if gpu_id == faulty_id:
                ray.kill(worker)
        assert exclusions.wait_until_reserved(timeout_seconds=120)

        wait_for_free_gpus(0.5)
        assert [gpu_id for gpu_id, _ in start_workers(1, gpus=0.5)] == [healthy_id]
        with pytest.raises(StudyError, match="every GPU has had a device fault"):
            exclusions.exclude(node_id, healthy_id)
    wait_for_free_gpus(1.5)
