"""Device initialization, capability checks, transfers and error classification."""

import ctypes
import math
import os
import platform
import re
import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # From glibc's malloc.h.
_NVIDIA_DRIVER_PATH = Path("/dev/nvidiactl")
_MAX_DATASET_MEMORY_FRACTION = 1 / 4  # Activations and concurrent trials need the remainder.
_REMEDY = "(see https://pytorch.org/get-started/locally/), or use the CPU with --gpus-per-trial 0"

# cuBLAS, cuDNN and the driver allocate outside torch's allocator, and raise plain RuntimeErrors.
_OUT_OF_MEMORY_PATTERN = re.compile(
    r"(CUDA( driver)? error|\[CUDA\]): out of memory|CU(BLAS|DNN)_STATUS_\w*ALLOC(ATION)?_FAILED"
)
# Illegal addresses and device-side assertions are absent: a program error causes them on every GPU.
_DEVICE_FAULT_PATTERN = re.compile(
    r"uncorrectable (ECC|NVLink) error|unspecified launch failure|busy or unavailable|fallen off the bus"
    r"|GPU is lost|requires reset|no CUDA-capable device|No CUDA GPUs are available|not yet initialized"
    r"|CUDA error: (unknown|initialization) error|CUDA unknown error|CUDA driver initialization failed"
    r"|no kernel image is available|unsupported display driver / cuda driver combination"
)


class UnusableGpuError(RuntimeError):
    """This torch build cannot run on the GPU that the process was given."""


def initialize_device(cpu_count: float, use_gpu: bool, deterministic: bool = True) -> torch.device:
    """Configure this process for training and return its device.

    Args:
        cpu_count: Cores available to torch.
        use_gpu: Whether a GPU was allocated. A machine without an NVIDIA driver still uses the CPU.
        deterministic: Whether CUDA is restricted to deterministic algorithms. The CPU always is.

    Raises:
        UnusableGpuError: If `use_gpu` is set and `find_gpu_problem` reports a problem.
    """
    if use_gpu and (problem := find_gpu_problem()):
        raise UnusableGpuError(problem)
    torch.set_num_threads(math.ceil(cpu_count))
    torch.set_flush_denormal(True)  # Decayed weights and moments would otherwise slow a CPU many times over.
    if platform.libc_ver()[0] == "glibc":
        # By default, each step returns its large tensors to the kernel and page-faults them in again.
        for option in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(option, 1 << 30)
    if not (use_gpu and torch.cuda.is_available()):
        return torch.device("cpu")
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # Deterministic across streams.
    # A user's operation without a deterministic kernel gets a warning instead of failing the trial.
    torch.use_deterministic_algorithms(deterministic, warn_only=True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    return torch.device("cuda")


def find_gpu_problem(index: int = 0) -> str | None:
    """Return why this torch build cannot run on GPU `index`, with the remedy. No CUDA context is created.

    Returns:
        None if the GPU is usable, or if the machine has no NVIDIA driver.
    """
    with warnings.catch_warnings(record=True) as caught:  # torch reports the cause only as a warning.
        warnings.simplefilter("always")
        capability = torch.cuda.get_device_capability(index) if torch.cuda.is_available() else None
    build = f"torch {torch.__version__}"
    if capability is not None:
        architectures = torch.cuda.get_arch_list()
        if torch.version.hip or _is_capability_supported(capability, architectures):
            return None
        return (
            f"{torch.cuda.get_device_name(index)} has compute capability sm_{capability[0]}{capability[1]}, "
            f"but {build} was built for {', '.join(architectures)}; "
            f"install a torch build that supports this GPU {_REMEDY}"
        )
    if not _NVIDIA_DRIVER_PATH.exists():
        return None
    if torch.version.cuda is None:
        return f"{build} was built without CUDA; install a CUDA build {_REMEDY}"
    cause = f" ({str(caught[0].message).split('. ')[0]})" if caught else ""
    return (
        f"{build} finds no usable GPU{cause}; it needs an NVIDIA driver for CUDA {torch.version.cuda}, "
        f"so update the driver, install a torch build for an older CUDA version {_REMEDY}"
    )


def _is_capability_supported(capability: tuple[int, int], architectures: Sequence[str]) -> bool:
    """A binary ("sm_") runs on later minor versions. PTX ("compute_") runs on all later versions."""
    return any(
        (int(major), int(minor)) <= capability and (kind == "compute" or int(major) == capability[0])
        for kind, major, minor in re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(architectures))
    )


def describe_device(device: torch.device) -> str:
    """Return the model name of `device`."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{platform.machine()} CPU ({torch.backends.cpu.get_cpu_capability()})"


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` reports exhausted GPU memory, from torch, cuBLAS, cuDNN or the driver."""
    return isinstance(error, torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and bool(_OUT_OF_MEMORY_PATTERN.search(str(error)))
    )


def is_device_fault(error: BaseException) -> bool:
    """Return whether `error` was caused by the GPU or its driver, so that any trial would fail on it."""
    return isinstance(error, UnusableGpuError) or (
        isinstance(error, RuntimeError) and bool(_DEVICE_FAULT_PATTERN.search(str(error)))
    )


def is_device_usable(device: torch.device) -> bool:
    """Return whether this process can still compute on `device`. Some CUDA errors last until it exits."""
    try:
        return torch.ones(2, device=device).sum().item() == 2
    except RuntimeError as error:
        return is_out_of_memory(error)


def autocast(device: torch.device, enabled: bool = True) -> AbstractContextManager[object]:
    """Return bfloat16 autocast if `enabled` and `device` is a GPU that has it. CPU kernels need float32."""
    if not (enabled and device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)):
        return nullcontext()
    # A weight is used once per pass, so caching its cast gains nothing, and graph capture forbids it.
    return torch.autocast("cuda", torch.bfloat16, cache_enabled=False)


def get_memory_capacity(device: torch.device) -> int | None:
    """Return the bytes that this process may allocate on an otherwise idle `device`, or None for a CPU."""
    if device.type != "cuda":
        return None
    total_bytes = torch.cuda.get_device_properties(device).total_memory
    return int(total_bytes * torch.cuda.get_per_process_memory_fraction(device.index))


def fits_in_device_memory(device: torch.device, byte_count: int) -> bool:
    """Return whether a data set of `byte_count` bytes may stay in the memory of `device`."""
    if device.type != "cuda":
        return False
    free_bytes, _ = torch.cuda.mem_get_info(device)
    return byte_count <= free_bytes * _MAX_DATASET_MEMORY_FRACTION


def to_host_tensor(array: NDArray[Any], device: torch.device) -> torch.Tensor:
    """Return `array` as a tensor that can be copied to `device` without waiting for its stream."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def copy_to_device(array: NDArray[Any], device: torch.device) -> torch.Tensor:
    """Copy `array` to `device` asynchronously, on the current stream."""
    return to_host_tensor(array, device).to(device, non_blocking=True)
