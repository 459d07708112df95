"""When and how Triton kernels are launched.

Every pass over a kernel is wrapped in a custom operator, so that the meta device and `torch.compile` can
trace it. None waits for the device, and all allocate through torch, so a CUDA graph can capture them.
"""

from typing import Any

import torch
import triton
from torch import Tensor

COMPILER_OPTIONS = {"num_warps": 8, "enable_fp_fusion": True}

_IS_INTERPRETED = triton.knobs.runtime.interpret


def is_supported(features: Tensor) -> bool:
    """Return whether the kernels can read `features`. An export records only torch's own operators."""
    is_on_device = features.is_cuda or features.is_meta or _IS_INTERPRETED
    return is_on_device and features.dtype != torch.float64 and not torch.compiler.is_exporting()


def launch_kernel(
    kernel: Any, grid: tuple[int, ...], tensor: Tensor, *args: object, **kwargs: object
) -> None:
    """Launch `kernel(tensor, *args, **kwargs)` on `grid`, in the current stream of `tensor`'s device."""
    with torch.cuda.device_of(tensor):
        kernel[grid](tensor, *args, **kwargs, **COMPILER_OPTIONS)
