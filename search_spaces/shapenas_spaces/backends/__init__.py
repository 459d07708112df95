"""Backends: interchangeable implementations of the networks' layers, selected by name."""

from functools import cache

import torch
from torch import nn

from shapenas_spaces.backends.base import Backend, BackendModule
from shapenas_spaces.compile_time import COMPILE_TIMER

REFERENCE_BACKEND = "torch"

# By device type, in the expected order of speed.
_BACKEND_NAMES = {"cpu": ("cpu",), "cuda": ("composed-triton", "composed", "triton")}


def list_backends(device: torch.device | str) -> list[str]:
    """Return the names of the backends for `device`, the expected fastest first and the reference last."""
    return [*_BACKEND_NAMES.get(torch.device(device).type, ()), REFERENCE_BACKEND]


def assign_backend(network: nn.Module, name: str | None) -> None:
    """Make every module of `network` use the backend `name`, or the default for None.

    The default is "cpu" if torch's default device is the CPU, and the reference otherwise.
    """
    modules = [module for module in network.modules() if isinstance(module, BackendModule)]
    if name is None:
        name = "cpu" if modules and torch.get_default_device().type == "cpu" else REFERENCE_BACKEND
    backend = load_backend(name)
    for module in modules:
        module.backend = backend


@cache
def load_backend(name: str) -> Backend:
    """Return the backend `name`, and import its compiler if it has one.

    Raises:
        ValueError: If no backend has that name.
    """
    if name == REFERENCE_BACKEND:
        return Backend()
    if name == "cpu":
        with COMPILE_TIMER:
            from shapenas_spaces.backends.cpu.backend import CpuBackend
        return CpuBackend()
    if name == "composed":
        from shapenas_spaces.backends.cuda.backend import CudaBackend

        return CudaBackend(compose_convolutions=True)
    if name in _BACKEND_NAMES["cuda"]:
        from shapenas_spaces.backends.cuda.triton_backend import TritonBackend

        return TritonBackend(compose_convolutions=name == "composed-triton")
    known_names = [*_BACKEND_NAMES["cpu"], *list_backends("cuda")]
    raise ValueError(f"backend must be one of {', '.join(known_names)}; got {name!r}")
