"""The network that contains every candidate cell."""

import torch
from torch import Tensor

from shapenas_spaces.backends import assign_backend
from shapenas_spaces.multiview.config import MacroConfig
from shapenas_spaces.multiview.genotype import CELL_KINDS
from shapenas_spaces.multiview.mixed import MixedCell
from shapenas_spaces.multiview.network import MultiViewNetwork
from shapenas_spaces.randomness import use_generator


class Supernet(MultiViewNetwork):
    """The network of `macro_config` with mixed cells.

    `channel_parts` is that of `MixedCell`, and `backend` and `generator` are those of `Architecture.build`.

    Attributes:
        alpha: The architecture logits, (kind of cell, edge, operation). They are a buffer, so the state dict
            includes them and `parameters()` does not.
    """

    alpha: Tensor

    def __init__(
        self,
        macro_config: MacroConfig,
        channel_parts: int = 1,
        backend: str | None = None,
        generator: torch.Generator | None = None,
    ) -> None:
        with use_generator(generator):
            super().__init__(macro_config, lambda _, spec: MixedCell(macro_config, spec, channel_parts))
            logits = torch.randn(len(CELL_KINDS), len(macro_config.edges), len(macro_config.operations))
        self.register_buffer("alpha", 1e-3 * logits)
        assign_backend(self, backend)

    def _get_cell_arguments(self, kind: str) -> tuple[Tensor, ...]:
        return (self.alpha[CELL_KINDS.index(kind)].softmax(dim=1),)
