"""The torch module from encoded shapes to calibrated probabilities. `model.onnx` is its export."""

from collections.abc import Mapping
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import load
from torch import Tensor, nn

from shapenas.errors import ModelError
from shapenas.model_metadata import ModelMetadata
from shapenas_spaces import load_architecture
from shapenas_spaces.architecture import Architecture
from shapenas_spaces.multiview.architecture import MultiViewArchitecture
from shapenas_spaces.multiview.operation_registry import list_operations
from shapenas_trainables.evaluation.calibration import compute_shape_probabilities
from shapenas_trainables.storage.files import ARCHITECTURE_FILENAME, SAFETENSORS_FILENAME


class InferenceModule(nn.Module):
    """A network in plain torch, with averaging over rotations and temperature scaling.

    Args:
        architecture: The network to build. Its weights start random.
        samples_per_shape: The number of voxel grids of one shape, or 1 for a network that reads views.
        temperature: The calibration temperature.
    """

    def __init__(self, architecture: Architecture, samples_per_shape: int, temperature: float = 1.0) -> None:
        super().__init__()
        self.architecture, self.samples_per_shape = architecture, samples_per_shape
        self.temperature = temperature
        cells = architecture.cells.values() if isinstance(architecture, MultiViewArchitecture) else ()
        operations = {edge.operation for cell in cells for edges in cell for edge in edges}
        if missing := sorted(operations - set(list_operations())):
            raise ModelError(
                f"the network has the unregistered operations {', '.join(map(repr, missing))}; "
                "add --plugin MODULE, or import the module that registers them"
            )
        self.network = architecture.build(backend="torch", generator=torch.Generator())
        (self._input_name,) = architecture.input_specs
        rotation_axis = (samples_per_shape,) if self._input_name == "voxels" else ()
        self.input_shape = rotation_axis + architecture.input_shape
        self.eval()

    @classmethod
    def from_model(cls, metadata: ModelMetadata, files: Mapping[str, bytes]) -> Self:
        """Return the trained module of the model that has `metadata` and `files`, by filename."""
        try:
            architecture = load_architecture(files[ARCHITECTURE_FILENAME].decode())
            module = cls(architecture, metadata.samples_per_shape, metadata.temperature or 1.0)
            module.network.load_state_dict(load(files[SAFETENSORS_FILENAME]))
        except (ValueError, RuntimeError) as error:
            raise ModelError(
                f"the architecture of {metadata.trial} cannot be built with its weights: {error}"
            ) from None
        return module

    def build_fast_network(self) -> nn.Module:
        """Return a copy of `network` with the default backend, which is faster on batches of shapes."""
        network = self.architecture.build(generator=torch.Generator())
        network.load_state_dict(self.network.state_dict())
        return network

    def forward(self, shapes: Tensor) -> tuple[Tensor, Tensor]:
        """Return the probabilities and unit descriptors of `shapes`, averaged over rotations."""
        outputs = self.network(**{self._input_name: shapes.reshape(-1, *self.architecture.input_shape)})
        by_rotation, descriptors = (
            values.unflatten(0, (-1, self.samples_per_shape))
            for values in (outputs.logits.softmax(dim=1), outputs.descriptor)
        )
        probabilities = compute_shape_probabilities(by_rotation, self.temperature)
        return probabilities, nn.functional.normalize(descriptors.mean(dim=1), dim=1)

    @torch.no_grad()
    def run_inference(self, shapes: NDArray[np.float32]) -> list[NDArray[np.float32]]:
        """Run `forward` on the NumPy batch `shapes`, without gradients."""
        return [output.numpy() for output in self(torch.from_numpy(shapes))]
