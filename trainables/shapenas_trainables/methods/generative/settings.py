"""Settings of generative pretraining."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class GenerativeSettings:
    """Layer-wise pretraining with restricted Boltzmann machines (RBMs).

    Attributes:
        layers: Which layers are pretrained; "all" adds the hidden layer to the convolutions.
        first_epochs: Epochs for the first convolution.
        upper_epochs: Epochs for each later layer.
        max_steps: Upper bound on the step count of each layer.
        cd_rate: Learning rate of contrastive divergence, which trains the convolutions.
        fpcd_rate: Learning rate of fast persistent contrastive divergence, which trains the hidden layer.
    """

    layers: Literal["none", "convolutions", "all"] = "none"
    first_epochs: float = field(default=15, metadata={"gt": 0})
    upper_epochs: float = field(default=30, metadata={"gt": 0})
    max_steps: int = field(default=10**9, metadata={"ge": 1})
    cd_rate: float = field(default=0.01, metadata={"gt": 0})
    fpcd_rate: float = field(default=0.003, metadata={"gt": 0})


PRESETS = {
    "smoke": GenerativeSettings(max_steps=5),
    "quick": GenerativeSettings(first_epochs=2, upper_epochs=2),
    "full": GenerativeSettings(),
    "paper": GenerativeSettings(layers="all"),
}
