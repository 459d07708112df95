"""Gradient accumulation over micro-batches, for batches that exceed GPU memory."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from shapenas_trainables.data.loaders import Batch
from shapenas_trainables.device import get_memory_capacity, is_out_of_memory
from shapenas_trainables.memory import measure_peak_bytes
from shapenas_trainables.training.cuda_graphs import release_device_memory

MICRO_BATCH_SIZE = "micro_batch_size"  # A metric, reported only if batches are split.
_MIN_MICRO_BATCH_SIZE = 2  # Batch normalization needs two samples.
# The remainder is for the data, the optimizer, library workspaces, evaluation and fragmentation.
_MAX_STEP_MEMORY_FRACTION = 0.5

# Backpropagates a batch's loss times a scale, and returns a vector of metrics.
BackwardFunction = Callable[[Batch, float], Tensor]


def count_parts(batch_size: int, micro_batch_size: int) -> int:
    """Return how many micro-batches of at most `micro_batch_size`, but at least two, hold `batch_size`."""
    return min(math.ceil(batch_size / micro_batch_size), batch_size // _MIN_MICRO_BATCH_SIZE)


def accumulate_gradients(backward: BackwardFunction, batch: Batch, part_count: int) -> Tensor:
    """Call `backward` on `part_count` parts of `batch`, and return the mean of its metrics.

    The gradients sum to the whole batch's, except that normalization and pairwise losses see one part.
    """
    if part_count == 1:
        return backward(batch, 1.0)
    metrics = []
    for part in batch.split_evenly(part_count):
        loss_scale = len(part.labels) / len(batch.labels)
        metrics.append(loss_scale * backward(part, loss_scale))
    return torch.stack(metrics).sum(dim=0)


def choose_part_count(
    run_probe: Callable[[int], object], batch_size: int, device: torch.device
) -> tuple[int, int | None]:
    """Double the number of micro-batches until a step fits in the memory of `device`.

    Args:
        run_probe: Computes the gradients of one batch in a given number of parts.
        batch_size: Samples in that batch.
        device: A CPU is not probed.

    Returns:
        The part count, and the step's peak bytes, which is None on a CPU.

    Raises:
        torch.OutOfMemoryError: If the smallest micro-batch does not fit.
    """
    if (capacity := get_memory_capacity(device)) is None:
        return 1, None
    part_count, max_part_count = 1, batch_size // _MIN_MICRO_BATCH_SIZE
    while True:
        try:
            peak_bytes = measure_peak_bytes(lambda: run_probe(part_count))  # noqa: B023
            if peak_bytes <= _MAX_STEP_MEMORY_FRACTION * capacity or part_count == max_part_count:
                return part_count, peak_bytes
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            if part_count == max_part_count:
                raise torch.OutOfMemoryError(
                    f"a micro-batch of {math.ceil(batch_size / part_count)} samples does not fit in GPU "
                    "memory; use fewer channels, smaller views, or --gpus-per-trial 1"
                ) from error
        release_device_memory(device)  # Outside the handler, whose traceback holds the activations.
        part_count = min(2 * part_count, max_part_count)
