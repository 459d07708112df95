"""Converts an inference module to ONNX, and checks the result against torch."""

import logging
import threading
import warnings
from contextlib import suppress

import numpy as np
import torch
from numpy.typing import NDArray

from shapenas.deploy.runtime.inference_module import InferenceModule
from shapenas.deploy.runtime.onnx_session import (
    INPUT_NAME,
    OUTPUT_NAMES,
    InferenceFunction,
    open_onnx_session,
)
from shapenas.deploy.runtime.onnx_tracer import UnsupportedOperatorError, trace_to_onnx
from shapenas.errors import ModelError

_TOLERANCE = 1e-3  # The maximum absolute error of a probability or of a unit descriptor's element.
_CONVERSION_LOCK = threading.Lock()  # torch's tracers keep process-wide state.


def export_onnx(module: InferenceModule) -> bytes:
    """Return `module` as a serialized ONNX model that takes any batch size. This takes several seconds.

    Raises:
        ModelError: If torch cannot export the network, or ONNX Runtime's outputs differ from torch's.
    """
    from onnxscript.ir.passes.common import ClearMetadataAndDocStringPass

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with _CONVERSION_LOCK, warnings.catch_warnings(action="ignore"):
        try:
            program = torch.onnx.export(
                module,
                (torch.zeros(2, *module.input_shape),),
                input_names=[INPUT_NAME],
                output_names=OUTPUT_NAMES,
                dynamic_shapes=({0: "batch"},),
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            raise ModelError(
                f"torch cannot export this network: {str(error.__cause__ or error).splitlines()[0]}"
            ) from error
    assert program is not None
    ClearMetadataAndDocStringPass()(program.model)  # Removes stack traces, which hold local paths.
    onnx_content = bytes(program.model_proto.SerializeToString())
    run_onnx = open_onnx_session(onnx_content)
    for batch_size in (1, 3):  # Both differ from the traced size.
        _check_outputs(run_onnx, module, make_example_input(module, batch_size))
    return onnx_content


def compile_for_one_shape(module: InferenceModule) -> InferenceFunction:
    """Return a function that runs `module` in ONNX Runtime on a batch of one shape.

    The built-in operations are translated directly, in a fraction of a second. A network with other
    operators goes through `export_onnx`. One that cannot be exported at all runs in torch.
    """
    example = make_example_input(module, 1)
    with suppress(UnsupportedOperatorError, ModelError):
        with _CONVERSION_LOCK:
            onnx_content = trace_to_onnx(module, torch.from_numpy(example), INPUT_NAME, OUTPUT_NAMES)
        run_onnx = open_onnx_session(onnx_content)
        _check_outputs(run_onnx, module, example)  # The tracer does not model writes through a view.
        return run_onnx
    with suppress(ModelError):
        return open_onnx_session(export_onnx(module))
    return module.run_inference


def make_example_input(module: InferenceModule, batch_size: int) -> NDArray[np.float32]:
    """Return `batch_size` inputs for `module` whose elements are 0 or 1, as valid for views and voxels."""
    return (np.random.default_rng(0).random((batch_size, *module.input_shape)) < 0.2).astype(np.float32)


def _check_outputs(run_onnx: InferenceFunction, module: InferenceModule, batch: NDArray[np.float32]) -> None:
    for name, expected, actual in zip(
        OUTPUT_NAMES, module.run_inference(batch), run_onnx(batch), strict=True
    ):
        if not (max_error := np.abs(expected - actual).max()) <= _TOLERANCE:
            raise ModelError(
                f"ONNX Runtime's {name} differ from torch's by {max_error:.2g}, "
                f"above the tolerance {_TOLERANCE:g}, so nothing was written"
            )
