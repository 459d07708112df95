"""How a network is executed, as opposed to what it computes."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Implementation:
    """JSON-serializable execution choices. They affect rounding, so a resumed trial reuses its own.

    Attributes:
        backend: A name from `shapenas_spaces.backends.list_backends`. None selects the default.
        step_mode: Whether each training step is launched operator by operator or replayed from a CUDA graph.
        micro_batch_size: Maximum samples per forward pass. With None, each trainer derives it from
            measured memory before its first step, and stores the result in its state dict.
        mixed_precision: Whether training uses bfloat16 autocast on GPUs that support it.
    """

    backend: str | None = None
    step_mode: Literal["eager", "cuda_graph"] = "eager"
    micro_batch_size: int | None = None
    mixed_precision: bool = True
