"""Helpers that compare a backend with plain torch."""

import torch

from shapenas_spaces.backends import assign_backend
from shapenas_spaces.backends.base import BackendModule
from shapenas_spaces.multiview.operations import LayerSequence


class Conv3dRunner(BackendModule):
    """Runs the 3-D `layer` on the backend `backend_name`, as a voxel network does."""

    def __init__(self, backend_name, layer):
        super().__init__()
        self.layer = layer
        assign_backend(self, backend_name)

    def forward(self, features):
        return self.backend.run_conv3d(self.layer, features)


def build_sequence(backend_name, *layers):
    sequence = LayerSequence(*layers)
    assign_backend(sequence, backend_name)
    return sequence


def assert_values_and_gradients_close(actual, expected, inputs, tolerance=1e-4):
    """Compare the float32 module `actual` with the float64 module `expected` on `inputs`.

    The output, every required gradient and every buffer must agree, relative to their norms.
    """
    direction, results = None, []
    for module, dtype in ((actual, torch.float32), (expected, torch.float64)):
        arguments = [tensor.detach().to(dtype).requires_grad_(tensor.requires_grad) for tensor in inputs]
        output = module(*arguments)
        direction = torch.randn_like(output) if direction is None else direction.double()
        differentiated = [tensor for tensor in (*arguments, *module.parameters()) if tensor.requires_grad]
        results.append([output, *torch.autograd.grad(output, differentiated, direction), *module.buffers()])
    for actual_tensor, expected_tensor in zip(*results, strict=True):
        assert actual_tensor.shape == expected_tensor.shape
        error = (actual_tensor.double() - expected_tensor).norm()
        assert error <= tolerance * (1 + expected_tensor.double().norm())
