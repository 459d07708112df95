"""Temperature scaling (Guo et al., 2017), which calibrates confidences and changes no prediction."""

import torch
from torch import Tensor

_CANDIDATE_TEMPERATURES = torch.logspace(-1.5, 1.5, 301)


def apply_temperature(probabilities: Tensor, temperature: float) -> Tensor:
    """Return the log-probabilities of `probabilities`, scaled by `temperature` along the last axis."""
    return (probabilities.clamp(min=1e-30).log() / temperature).log_softmax(dim=-1)


def compute_shape_probabilities(by_rotation: Tensor, temperature: float) -> Tensor:
    """Average the probabilities `by_rotation` (shape, rotation, class), and calibrate with `temperature`."""
    return apply_temperature(by_rotation.mean(dim=1), temperature).exp()


def fit_temperature(probabilities: Tensor, labels: Tensor) -> float:
    """Return the temperature whose top confidence best predicts whether a prediction is correct.

    Targets are smoothed as in Platt scaling. Otherwise a small validation set without errors would
    drive every later confidence to 1.

    Args:
        probabilities: Class probabilities, (shape, class).
        labels: True class of each shape.
    """
    predicted = probabilities.argmax(dim=1, keepdim=True)
    is_correct = predicted[:, 0] == labels
    correct_count, error_count = is_correct.sum(), (~is_correct).sum()
    targets = torch.where(is_correct, (correct_count + 1) / (correct_count + 2), 1 / (error_count + 2))

    def compute_loss(temperature: float) -> float:
        log_probabilities = apply_temperature(probabilities, temperature)
        log_top = log_probabilities.gather(1, predicted)[:, 0]
        log_others = log_probabilities.scatter(1, predicted, -torch.inf).logsumexp(dim=1)
        return -(targets * log_top + (1 - targets) * log_others).mean().item()

    return float(min(_CANDIDATE_TEMPERATURES.tolist(), key=compute_loss))
