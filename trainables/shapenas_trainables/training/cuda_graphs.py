"""Capture of CUDA graphs, and their destruction, while other threads use the same GPU."""

import gc
import logging
import threading
import weakref
from collections import deque
from collections.abc import Callable

import torch

from shapenas_trainables.device import get_memory_capacity, is_device_usable, is_out_of_memory
from shapenas_trainables.training.streams import lease_stream, return_stream

logger = logging.getLogger(__name__)

# A capture cannot reclaim cached memory, and reclaiming it stalls every stream. It is therefore
# reclaimed before a capture only if less than this fraction of the GPU is free.
_MIN_FREE_FRACTION = 0.6

# Held while capturing or destroying a graph and while releasing cached memory. None of them may overlap.
_capture_lock = threading.RLock()
# The garbage collector can run during a capture, so unreferenced graphs wait here to be destroyed.
_retired_graphs: deque[tuple[torch.cuda.CUDAGraph, torch.cuda.Stream]] = deque()
# After a failed capture, the allocator may still refer to the graph, so it is never destroyed.
_failed_graphs: list[torch.cuda.CUDAGraph] = []


class CapturedGraph:
    """Owns `graph` and its capture `stream`.

    The stream stays leased, because graphs captured on one stream share a cuBLAS workspace.
    """

    def __init__(self, graph: torch.cuda.CUDAGraph, stream: torch.cuda.Stream) -> None:
        self._graph = graph
        weakref.finalize(self, _retired_graphs.append, (graph, stream))

    def replay(self) -> None:
        """Launch the captured kernels on the current stream."""
        self._graph.replay()


def run_and_capture(
    function: Callable[[], None], device: torch.device, generator: torch.Generator
) -> CapturedGraph | None:
    """Execute `function` once, and then capture a second call without executing it.

    The first call creates what a capture cannot: optimizer state, compiled kernels and cuDNN plans.

    Args:
        function: Work with fixed shapes, whose inputs and results are in persistent tensors.
        device: The GPU.
        generator: The only random generator that `function` uses.

    Returns:
        The graph, or None if `function` cannot be captured, for example because it reads a tensor's value.
    """
    with _capture_lock:
        destroy_retired_graphs()
        caller_stream, stream = torch.cuda.current_stream(device), lease_stream(device)
        stream.wait_stream(caller_stream)
        with torch.cuda.stream(stream):
            try:
                function()
            except BaseException:
                return_stream(stream)
                raise
            finally:
                caller_stream.wait_stream(stream)
            if _is_memory_scarce(device):
                torch.cuda.empty_cache()
            return _capture_graph(function, stream, generator)


def _capture_graph(
    function: Callable[[], None], stream: torch.cuda.Stream, generator: torch.Generator
) -> CapturedGraph | None:
    graph = torch.cuda.CUDAGraph()
    if torch.__version__ < "2.16":  # Stock GPU images. Later versions register generators on first use.
        graph.register_generator_state(generator)
    # `torch.cuda.graph` would synchronize the device and empty the cache, which stalls the other trials.
    graph.capture_begin(capture_error_mode="thread_local")
    try:
        try:
            function()
        finally:
            graph.capture_end()
    except RuntimeError as error:
        if is_out_of_memory(error):  # The capture ended normally, so its memory can be reclaimed.
            _retired_graphs.append((graph, stream))
            raise
        _failed_graphs.append(graph)
        if not is_device_usable(stream.device):
            raise
        generator.graphsafe_set_state(generator.clone_state())  # Leaves capture mode.
        cause = str(error.__context__ or error).splitlines()[0]
        logger.warning("This network's training step cannot be captured, so it runs eagerly: %s", cause)
        return None
    return CapturedGraph(graph, stream)


def release_device_memory(device: torch.device) -> None:
    """Destroy unreferenced graphs and return the cached memory of `device` to the driver. No-op on a CPU."""
    if device.type == "cuda":
        gc.collect()
        with _capture_lock:
            destroy_retired_graphs()
            torch.cuda.empty_cache()


def destroy_retired_graphs() -> None:
    """Destroy the unreferenced graphs, so that the allocator can reclaim their memory."""
    with _capture_lock:
        while _retired_graphs:
            graph, stream = _retired_graphs.popleft()
            graph.reset()
            return_stream(stream)


def _is_memory_scarce(device: torch.device) -> bool:
    capacity = get_memory_capacity(device) or 0
    free_bytes = min(torch.cuda.mem_get_info(device)[0], capacity - torch.cuda.memory_reserved(device))
    return free_bytes < _MIN_FREE_FRACTION * capacity
