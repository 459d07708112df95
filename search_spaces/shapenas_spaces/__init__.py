"""Search spaces: architectures as data, their torch modules, and the backends that run them.

The public names are imported on first use, so that `kernel_cache`, `multiview.config` and
`multiview.operation_registry` can be imported without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from shapenas_spaces.architecture import Architecture, InputSpec, Outputs
    from shapenas_spaces.multiview.architecture import MultiViewArchitecture
    from shapenas_spaces.multiview.operation_registry import (
        EdgeSpec,
        get_registered_operations,
        list_operations,
        register_operation,
    )
    from shapenas_spaces.pooled.architecture import PooledArchitecture
    from shapenas_spaces.registry import load_architecture
    from shapenas_spaces.voxel.architecture import VoxelArchitecture

__all__ = [
    "Architecture",
    "EdgeSpec",
    "InputSpec",
    "MultiViewArchitecture",
    "Outputs",
    "PooledArchitecture",
    "VoxelArchitecture",
    "get_registered_operations",
    "list_operations",
    "load_architecture",
    "register_operation",
]

_MODULE_NAMES = {
    "Architecture": "architecture",
    "EdgeSpec": "multiview.operation_registry",
    "InputSpec": "architecture",
    "MultiViewArchitecture": "multiview.architecture",
    "Outputs": "architecture",
    "PooledArchitecture": "pooled.architecture",
    "VoxelArchitecture": "voxel.architecture",
    "get_registered_operations": "multiview.operation_registry",
    "list_operations": "multiview.operation_registry",
    "load_architecture": "registry",
    "register_operation": "multiview.operation_registry",
}


def __getattr__(name: str) -> object:
    if name not in _MODULE_NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_NAMES[name]}"), name)
