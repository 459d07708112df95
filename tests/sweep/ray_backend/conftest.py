from functools import partial

import pytest
import ray

from shapenas.sweep.ray_backend import gpu_inspection
from shapenas.sweep.ray_backend.cluster import start_ray
from shapenas.sweep.ray_backend.gpu_inspection import GpuInfo

GIB = 1 << 30


@pytest.fixture(scope="module")
def gpu_cluster():
    """A private cluster that declares 8 CPUs and 3 GPUs of 16 GiB, of which torch cannot use GPU 1."""
    gpus = [GpuInfo("0", None, 16 * GIB), GpuInfo("1", "install another torch"), GpuInfo("2", None, 16 * GIB)]
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(ray, "init", partial(ray.init, num_cpus=8))
        monkeypatch.setattr(gpu_inspection, "inspect_local_gpus", lambda: gpus)
        with start_ray():
            yield
