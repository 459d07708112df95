"""The names of the operations that an edge can have, and users' own operations. It does not import torch."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import nn

# The built-in operations, in the default order of α's columns.
DEFAULT_OPERATIONS = ("sep_3", "sep_5", "dil_3", "dil_5", "avg_pool", "max_pool", "skip", "zero")

_NAME_PATTERN = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,39}")


@dataclass(frozen=True)
class EdgeSpec:
    """The position of an edge, for which an operation is built.

    Attributes:
        channels: The channel count of the input and of the output.
        stride: 1, or 2 on the edges from a reduction cell's inputs. A side of n becomes ceil(n / stride).
        along_views: Whether the edge is in a fusion cell, where a feature map is (views, 1).
        circular: Whether the view axis should be padded circularly. True only if `along_views`.
        affine: Whether batch normalisation should learn a scale and a shift. False in the supernet, where a
            learned scale would compete with α.
    """

    channels: int
    stride: int = 1
    along_views: bool = False
    circular: bool = False
    affine: bool = True


OperationFactory = Callable[[EdgeSpec], "nn.Module"]

_user_operations: dict[str, OperationFactory] = {}


def register_operation(name: str, factory: OperationFactory) -> None:
    """Make an operation available to the supernet and to derived networks.

    Registering a name again replaces its operation.

    Args:
        name: The name in the setting `supernet.operations` and in `architecture.json`.
        factory: Called with an `EdgeSpec` once per edge. It returns a new `nn.Module` that maps
            (N, channels, H, W) to (N, channels, ceil(H / stride), ceil(W / stride)).

    Raises:
        ValueError: If `name` is invalid or is that of a built-in operation.
        TypeError: If `factory` is not callable, or is a module instance.
    """
    if not isinstance(name, str) or not _NAME_PATTERN.fullmatch(name):
        raise ValueError(
            f"name must be a letter followed by at most 39 letters, digits or underscores; got {name!r}"
        )
    if name in DEFAULT_OPERATIONS:
        raise ValueError(f"name must not be that of a built-in operation; got {name!r}")
    if not callable(factory):
        raise TypeError(f"factory must be callable with an EdgeSpec; got {factory!r}")
    if hasattr(factory, "forward") and not isinstance(factory, type):
        raise TypeError(f"factory must be a function that builds a module, not a module; got {factory!r}")
    _user_operations[name] = factory


def get_registered_operations() -> dict[str, OperationFactory]:
    """Return the factories of users' operations by name, for `register_operation` in another process."""
    return dict(_user_operations)


def list_operations() -> list[str]:
    """Return the names of the built-in and the registered operations."""
    return [*DEFAULT_OPERATIONS, *_user_operations]


def get_operation_factory(name: str) -> OperationFactory:
    """Return the factory that was registered as `name`.

    Raises:
        ValueError: If there is none.
    """
    if name not in _user_operations:
        raise ValueError(
            f"unknown operation {name!r}; known: {', '.join(list_operations())}. "
            "Import the module that calls register_operation for it, or name that module in `plugins`"
        )
    return _user_operations[name]
