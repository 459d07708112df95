"""Optimizers whose update a CUDA graph can capture, and their checkpoints."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from shapenas_trainables.training_config import TrainingConfig


def make_optimizer(parameters: Sequence[Tensor], config: TrainingConfig, *, capturable: bool) -> Optimizer:
    """Return the optimizer of `config` for `parameters`. Biases and normalization scales are not decayed.

    With `capturable`, it reads a tensor learning rate without waiting for the device.
    """
    groups: list[dict[str, Any]] = [
        {"params": [parameter for parameter in parameters if parameter.ndim > 1]},
        {"params": [parameter for parameter in parameters if parameter.ndim <= 1], "weight_decay": 0.0},
    ]
    if config.optimizer == "adamw":
        return torch.optim.AdamW(groups, weight_decay=config.weight_decay, fused=True)
    return torch.optim.SGD(
        groups, momentum=0.9, weight_decay=config.weight_decay, fused=capturable, foreach=not capturable
    )


def apply_gradients(optimizer: Optimizer, learning_rate: Tensor | None = None) -> None:
    """Take one step of `optimizer`, at `learning_rate` if given, and release the gradients."""
    is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    for group in optimizer.param_groups:
        # Fused kernels ignore this flag, but torch requires it in a capture and warns of it elsewhere.
        group["capturable"] = is_capturing
        if learning_rate is not None:
            group["lr"] = learning_rate
    optimizer.step()
    optimizer.zero_grad()


def get_optimizer_state(optimizer: Optimizer) -> dict[str, Any]:
    """Return the moments and step counts of `optimizer`, without its device-dependent options."""
    return {"state": optimizer.state_dict()["state"]}


def load_optimizer_state(optimizer: Optimizer, state: dict[str, Any]) -> None:
    """Restore `state`, which any device may have saved, into `optimizer`."""
    optimizer.load_state_dict(
        {"state": state["state"], "param_groups": optimizer.state_dict()["param_groups"]}
    )
    for parameter, values in optimizer.state.items():
        for name in values.keys() - {"step"}:  # Fused kernels need the parameter's memory layout.
            values[name] = torch.empty_like(parameter).copy_(values[name])
