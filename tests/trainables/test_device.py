import warnings

import pytest
import torch

from shapenas_trainables import device
from shapenas_trainables.memory import measure_peak_bytes

ARCHITECTURES = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]


@pytest.fixture
def install_gpu(monkeypatch, tmp_path):
    """Makes torch report a GPU of some compute capability. None stands for a driver that is too old."""

    def install(capability, cuda_version="13.0"):
        def is_available():
            if capability is None and cuda_version:
                warnings.warn("The NVIDIA driver is too old (found version 12020). Update it.", stacklevel=1)
            return capability is not None

        monkeypatch.setattr(device, "_NVIDIA_DRIVER_PATH", tmp_path)
        monkeypatch.setattr(torch.version, "cuda", cuda_version)
        monkeypatch.setattr(torch.cuda, "is_available", is_available)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Test GPU")
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ARCHITECTURES)

    return install


@pytest.mark.parametrize("capability", [(7, 5), (8, 9), (9, 0), (10, 3), (13, 0)])
def test_find_gpu_problem_accepts_supported_capability(install_gpu, capability):
    install_gpu(capability)
    assert device.find_gpu_problem() is None


@pytest.mark.parametrize(
    ("capability", "cuda_version", "cause"),
    [
        ((7, 0), "13.0", "Test GPU has compute capability sm_70"),
        ((11, 0), "13.0", "sm_110"),
        (None, "13.0", "too old .found version 12020.*driver for CUDA 13.0"),
        (None, None, "built without CUDA"),
    ],
)
def test_initialize_device_names_cause_and_remedy_for_unusable_gpu(
    install_gpu, capability, cuda_version, cause
):
    install_gpu(capability, cuda_version)
    with pytest.raises(device.UnusableGpuError, match=f"{cause}.*install.*--gpus-per-trial 0") as raised:
        device.initialize_device(1, use_gpu=True)
    assert device.is_device_fault(raised.value)


def test_find_gpu_problem_is_none_without_driver(install_gpu, monkeypatch, tmp_path):
    install_gpu(None)
    monkeypatch.setattr(device, "_NVIDIA_DRIVER_PATH", tmp_path / "missing")
    assert device.find_gpu_problem() is None


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("CUDA error: out of memory", "memory"),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", "memory"),
        ("cuDNN error: CUDNN_STATUS_ALLOC_FAILED", "memory"),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", "memory"),
        ("Triton Error [CUDA]: out of memory", "memory"),
        ("CUDA error: uncorrectable ECC error encountered", "fault"),
        ("CUDA error: CUDA-capable device(s) is/are busy or unavailable", "fault"),
        ("CUDA error: unspecified launch failure", "fault"),
        ("CUDA error: device-side assert triggered", "trial"),
        ("CUDA error: an illegal memory access was encountered", "trial"),
        ("mat1 and mat2 shapes cannot be multiplied", "trial"),
    ],
)
def test_errors_are_classified_by_cause(message, expected):
    error = RuntimeError(message)
    assert device.is_out_of_memory(error) == (expected == "memory")
    assert device.is_device_fault(error) == (expected == "fault")


def test_peak_bytes_count_only_new_live_tensors():
    existing = torch.ones(1000)

    def compute():
        for _ in range(5):
            (existing.mul_(1).view(10, 100) * 2 + 1).sum()

    assert measure_peak_bytes(compute) == 2 * 4000
