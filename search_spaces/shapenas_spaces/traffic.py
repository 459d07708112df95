"""The operator count and memory traffic of a computation, which bound its speed on a GPU."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_FLOAT_BYTE_COUNT = 2  # bfloat16. The meta device has no autocast, so the tensors' own type is ignored.
_NO_KERNEL_OPERATORS = frozenset(
    {"_unsafe_view", "empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
)


class Traffic(NamedTuple):
    """The operators that launch kernels, and the total size of their inputs and outputs."""

    operator_count: int
    byte_count: int


def measure_traffic(function: Callable[[], object]) -> Traffic:
    """Call `function`, usually on meta tensors, and return the traffic of its forward and backward operators.

    Views and allocations are not counted. Every other operator counts once, and each of its tensors as read
    or written once, although batch normalisation reads its input twice under every backend.
    """
    with _TrafficCounter() as counter:  # type: ignore[no-untyped-call]
        function()
    return Traffic(counter.operator_count, counter.byte_count)


class _TrafficCounter(TorchDispatchMode):
    operator_count = 0
    byte_count = 0

    def __torch_dispatch__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is torch.ops.aten.convolution.default:
            result = _match_layout(result, args[0])
        elif func is torch.ops.aten.convolution_backward.default and result[0] is not None:
            result = _match_layout(result[0], args[1]), *result[1:]
        if not func.is_view and func.overloadpacket.__name__ not in _NO_KERNEL_OPERATORS:
            self.operator_count += 1
            self.byte_count += sum(
                leaf.numel() * (_FLOAT_BYTE_COUNT if leaf.is_floating_point() else leaf.element_size())
                for leaf in tree_leaves((args, kwargs, result))
                if isinstance(leaf, torch.Tensor)
            )
        return result


def _match_layout(features: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """Return `features` channels-last if `source` is, as cuDNN does but the meta device does not."""
    return features.movedim(1, -1).contiguous().movedim(-1, 1) if source.stride(1) == 1 else features
