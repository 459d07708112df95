"""Inference with ONNX Runtime, which imports in a tenth of torch's time."""

import os
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

INPUT_NAME = "shapes"
OUTPUT_NAMES = ["probabilities", "descriptors"]

# Maps a batch of encoded shapes to the arrays of OUTPUT_NAMES.
InferenceFunction = Callable[[NDArray[np.float32]], list[NDArray[np.float32]]]


def open_onnx_session(onnx_content: bytes) -> InferenceFunction:
    """Return a function that runs the serialized model `onnx_content` on the calling thread.

    Each call uses one thread, since callers process files in parallel.
    """
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Read at import. Telemetry is on by default.
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(onnx_content, options, ["CPUExecutionProvider"])
    return lambda shapes: session.run(OUTPUT_NAMES, {INPUT_NAME: shapes})
