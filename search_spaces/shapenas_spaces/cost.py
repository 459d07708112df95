"""The size of an architecture, counted on its network, and limits on that size."""

import math
from bisect import bisect
from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import NamedTuple

import torch
from torch.utils.flop_counter import FlopCounterMode

from shapenas_spaces.architecture import Architecture
from shapenas_spaces.backends import REFERENCE_BACKEND
from shapenas_spaces.multiview.operation_registry import get_registered_operations

MIN_CHANNELS = 2


class Cost(NamedTuple):
    """The parameter count of a network, and its operation count for one sample."""

    parameters: int
    macs: int  # Multiply-accumulates of convolutions and linear layers.


def measure_cost(architecture: Architecture) -> Cost:
    """Return the cost of `architecture`."""
    return _count_cost(architecture, tuple(get_registered_operations().items()))


@lru_cache(maxsize=1024)
def _count_cost(architecture: Architecture, _operations: Hashable) -> Cost:
    """`_operations` is only part of the cache key: registering a name again replaces its operation."""
    # The meta device does no arithmetic and draws no random numbers.
    with torch.device("meta"):
        network = architecture.build(REFERENCE_BACKEND).eval()
        with FlopCounterMode(display=False) as counter:
            network(torch.empty(1, *architecture.input_shape))
    return Cost(sum(weight.numel() for weight in network.parameters()), counter.get_total_flops() // 2)


class Budget(NamedTuple):
    """Upper limits on the fields of `Cost`."""

    parameters: float = math.inf
    macs: float = math.inf

    def allows_architecture(self, architecture: Architecture) -> bool:
        """Return whether the cost of `architecture` is within both limits."""
        cost = measure_cost(architecture)
        return cost.parameters <= self.parameters and cost.macs <= self.macs

    def fit_width[ArchitectureType: Architecture](
        self, with_channels: Callable[[int], ArchitectureType], max_channels: int
    ) -> ArchitectureType:
        """Return the widest `with_channels(n)` within the limits, for n up to `max_channels`.

        If no width fits, return the architecture at `MIN_CHANNELS`.
        """
        if self.allows_architecture(with_channels(max_channels)):
            return with_channels(max_channels)
        widths = range(MIN_CHANNELS + 1, max_channels)
        return with_channels(
            MIN_CHANNELS + bisect(widths, False, key=lambda n: not self.allows_architecture(with_channels(n)))
        )
