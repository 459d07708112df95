"""The learned weights of the shape, view and retrieval losses."""

from typing import Any, Literal

import torch
from torch import Tensor

from shapenas_trainables.training.losses import LOSS_NAMES
from shapenas_trainables.training.optimizers import get_optimizer_state, load_optimizer_state

# Retraining divides by the shape loss's weight, so a tiny one would make the others huge.
MIN_SHAPE_WEIGHT = 0.05


class LossWeights:
    """softmax(λ). A loss that falls quickly on held-out batches loses weight to the slower ones.

    Args:
        rule: Whether the gradient of λ is log r or r − 1; see `update_weights`.
        learning_rate: Of SGD on λ.
        device: Where the losses are computed.
        generator: Initializes λ.

    Attributes:
        weights: Ordered as `LOSS_NAMES`, and updated in place so that a CUDA graph sees the changes.
    """

    def __init__(
        self,
        rule: Literal["log", "literal"],
        learning_rate: float,
        device: torch.device,
        generator: torch.Generator,
    ) -> None:
        self.rule = rule
        self._lambda = (1e-3 * torch.randn(len(LOSS_NAMES), generator=generator)).to(device)
        self._previous_losses = torch.zeros_like(self._lambda)
        self._optimizer = torch.optim.SGD([self._lambda], learning_rate, momentum=0.9, weight_decay=3e-4)
        self.weights = self._lambda.softmax(dim=0)

    def update_weights(self, losses: Tensor) -> None:
        """Descend Σ λᵢ(rᵢ − 1), where rᵢ is the previous value of loss i divided by its value in `losses`.

        The mean of r − 1 is positive for any noisy loss, even a constant one. log r has no such bias.
        """
        is_measured = losses > 0  # A batch of one class has no retrieval loss.
        ratios = torch.where(is_measured & (self._previous_losses > 0), self._previous_losses / losses, 1.0)
        self._lambda.grad = ratios.log() if self.rule == "log" else ratios - 1
        self._optimizer.step()
        self._lambda.grad = None
        self._previous_losses.copy_(torch.where(is_measured, losses, self._previous_losses))
        self.weights.copy_(self._lambda.softmax(dim=0))

    def get_retraining_weights(self) -> tuple[float, ...]:
        """Return the weights divided by the shape loss's, which counts as at least `MIN_SHAPE_WEIGHT`."""
        shape_weight, *other_weights = self.weights.tolist()
        return 1.0, *(round(weight / max(shape_weight, MIN_SHAPE_WEIGHT), 4) for weight in other_weights)

    def state_dict(self) -> dict[str, Any]:
        """Return the state that `load_state_dict` restores."""
        optimizer_state = get_optimizer_state(self._optimizer)
        return {"lambda": self._lambda, "previous": self._previous_losses, "optimizer": optimizer_state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore `state`, a result of `state_dict`."""
        self._lambda.copy_(state["lambda"])
        self._previous_losses.copy_(state["previous"])
        load_optimizer_state(self._optimizer, state["optimizer"])
        self.weights.copy_(self._lambda.softmax(dim=0))
