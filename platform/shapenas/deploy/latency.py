"""An architecture's inference time for one whole shape, in the runtime that exported models use."""

import time
from functools import lru_cache

from shapenas.deploy.runtime.inference_module import InferenceModule
from shapenas.deploy.runtime.onnx_conversion import compile_for_one_shape, make_example_input
from shapenas_spaces.architecture import Architecture

_MIN_RUN_COUNT = 3
_MAX_RUN_COUNT = 20
_TIME_BUDGET_SECONDS = 0.1  # No run beyond _MIN_RUN_COUNT starts after this much time.


@lru_cache(maxsize=1024)
def measure_shape_latency(architecture: Architecture, samples_per_shape: int) -> float:
    """Return the seconds that ONNX Runtime takes for one shape on one thread of this machine's CPU.

    The result is the minimum CPU time of several runs, since other processes can only add to it. It
    excludes reading the file, and rendering or voxelizing it.

    Args:
        architecture: The network to time.
        samples_per_shape: The number of voxel grids of one shape, or 1 for a network that reads views.
    """
    module = InferenceModule(architecture, samples_per_shape)
    run_inference, example = compile_for_one_shape(module), make_example_input(module, 1)
    durations: list[float] = []
    while len(durations) < (_MAX_RUN_COUNT if sum(durations) < _TIME_BUDGET_SECONDS else _MIN_RUN_COUNT):
        start = time.thread_time()
        run_inference(example)
        durations.append(time.thread_time() - start)
    return min(durations)
