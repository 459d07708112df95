"""What torch reports about the GPUs of the machine that runs these functions.

They import torch when called, so that invalid data is rejected without it.
"""

import os
from collections.abc import Callable
from typing import NamedTuple


class GpuInfo(NamedTuple):
    """One GPU of a node.

    Attributes:
        gpu_id: The id by which Ray and `CUDA_VISIBLE_DEVICES` name it.
        problem: Why torch cannot use it and what to install, or None.
        memory_bytes: Its total memory, or 0 if it has a problem.
    """

    gpu_id: str
    problem: str | None = None
    memory_bytes: int = 0


class MemoryUsage(NamedTuple):
    """The GPU memory that a workload used.

    Attributes:
        peak_bytes: The peak of the memory that torch reserved.
        overhead_bytes: The memory that was in use outside torch, by the CUDA context and other processes.
    """

    peak_bytes: int
    overhead_bytes: int


def inspect_local_gpus() -> list[GpuInfo]:
    """Return the GPUs that are visible to this process, including those that torch cannot use."""
    import torch

    from shapenas_trainables import device

    visible_ids = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = []
    for index in range(torch.cuda.device_count()):
        gpu_id = visible_ids.split(",")[index].strip() if visible_ids else str(index)
        problem = device.find_gpu_problem(index)
        memory_bytes = 0 if problem else torch.cuda.get_device_properties(index).total_memory
        gpus.append(GpuInfo(gpu_id, problem, memory_bytes))
    return gpus


def measure_memory_usage(workload: Callable[[], object]) -> MemoryUsage:
    """Run `workload` in this new process, and return the memory that it used on the current GPU."""
    import torch

    workload()
    free_bytes, total_bytes = torch.cuda.mem_get_info()
    overhead_bytes = total_bytes - free_bytes - torch.cuda.memory_reserved()
    return MemoryUsage(torch.cuda.max_memory_reserved(), overhead_bytes)
