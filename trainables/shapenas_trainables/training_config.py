"""Settings of one training run."""

import math
from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class TrainingConfig:
    """Optimizer, schedule, loss and augmentation settings.

    Attributes:
        epochs: Passes over the training samples.
        min_steps: Lower bound on the step count. Small data sets need more passes than `epochs`.
        max_steps: Upper bound on the step count, which keeps a smoke run short on a large data set.
        batch_size: Samples per step.
        optimizer: AdamW, or SGD with momentum 0.9.
        schedule: Shape of the learning rate's decay to zero after the warm-up.
        learning_rate: Peak learning rate.
        weight_decay: Applied to parameters with more than one dimension.
        warm_up: Fraction of the steps over which the learning rate rises linearly from zero.
        clip: Maximum gradient norm.
        label_smoothing: Applied to every cross-entropy term.
        clustering: Weight of the clustering loss.
        orientation: Weight of the orientation loss, which applies only to upright data.
        class_balance: Exponent of inverse class frequency in sampling; 1 samples all classes equally.
        shift: Maximum random translation, in pixels or voxels.
        stretch: Maximum absolute logarithm of the random scale factor of each axis.
        mirror: Whether half of the samples are mirrored.
    """

    epochs: float = field(metadata={"gt": 0})
    min_steps: int = field(default=1, metadata={"ge": 1})
    max_steps: int = field(default=10**9, metadata={"ge": 1})
    batch_size: int = field(default=32, metadata={"ge": 2})
    optimizer: Literal["adamw", "sgd"] = "adamw"
    schedule: Literal["linear", "cosine"] = "linear"
    learning_rate: float = field(default=2e-3, metadata={"gt": 0})
    weight_decay: float = field(default=0.05, metadata={"ge": 0})
    warm_up: float = field(default=0.15, metadata={"ge": 0, "lt": 1})
    clip: float = field(default=5.0, metadata={"gt": 0})
    label_smoothing: float = field(default=0.1, metadata={"ge": 0, "lt": 1})
    clustering: float = field(default=0.0, metadata={"ge": 0})
    orientation: float = field(default=0.0, metadata={"ge": 0})
    class_balance: float = field(default=0.5, metadata={"ge": 0, "le": 1})
    shift: int = field(default=2, metadata={"ge": 0, "le": 64})
    stretch: float = field(default=0.0, metadata={"ge": 0, "le": 0.2})
    mirror: bool = False

    def compute_step_count(self, sample_count: int) -> int:
        """Return the number of optimizer steps on a training set of `sample_count` samples."""
        step_count = math.ceil(self.epochs * sample_count / self.batch_size)
        return min(max(step_count, self.min_steps), self.max_steps)

    def compute_learning_rate(self, progress: float) -> float:
        """Return the learning rate at `progress`, the completed fraction of the steps."""
        if progress < self.warm_up:
            return self.learning_rate * progress / self.warm_up
        if self.schedule == "cosine":
            return self.learning_rate * math.sin(math.pi / 2 * (1 - progress) / (1 - self.warm_up)) ** 2
        return self.learning_rate * (1 - progress) / (1 - self.warm_up)


def make_plain_sgd_config(
    *, epochs: float, batch_size: int, learning_rate: float, weight_decay: float
) -> TrainingConfig:
    """Return the papers' protocol: cosine SGD without augmentation, smoothing, balancing or auxiliary losses.

    The parameters are the `TrainingConfig` fields of the same names.
    """
    return TrainingConfig(
        epochs=epochs,
        batch_size=batch_size,
        optimizer="sgd",
        schedule="cosine",
        learning_rate=learning_rate,
        weight_decay=weight_decay,
        warm_up=0,
        label_smoothing=0,
        class_balance=0,
        shift=0,
    )
