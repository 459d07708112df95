"""An auxiliary task that predicts a shape's rotation about the up axis (Sedaghat et al., 2017)."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from shapenas_spaces.architecture import Outputs
from shapenas_spaces.randomness import use_generator
from shapenas_trainables.data.loaders import Batch, BatchLoader
from shapenas_trainables.device import autocast


class OrientationLoss(nn.Module):
    """Cross-entropy over (class, rotation) for each view or grid. Its head is not part of the network.

    Args:
        network: Determines the head's input width.
        loader: Determines the class and rotation counts.
        generator: Initializes the head.
    """

    def __init__(self, network: nn.Module, loader: BatchLoader, generator: torch.Generator) -> None:
        super().__init__()
        inputs = loader.load_evaluation_inputs(np.arange(1))
        with torch.no_grad(), autocast(loader.device):
            feature_count = _select_features(network.eval()(**inputs)).shape[-1]
        network.train()
        self.rotation_count = loader.rotation_count
        with use_generator(generator):
            self.head = nn.Linear(feature_count, loader.dataset.class_count * loader.rotation_count)

    def forward(self, outputs: Outputs, batch: Batch, label_smoothing: float) -> Tensor:
        """Return the loss of the features in `outputs` against `batch`, with `label_smoothing`."""
        targets = batch.labels[:, None] * self.rotation_count + batch.rotation_indices
        logits = self.head(_select_features(outputs).float())
        return functional.cross_entropy(logits, targets.flatten(), label_smoothing=label_smoothing)


def _select_features(outputs: Outputs) -> Tensor:
    return outputs.descriptor if outputs.view_features is None else outputs.view_features.flatten(0, 1)
