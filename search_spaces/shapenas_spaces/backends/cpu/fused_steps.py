"""A sequence of steps as one node of the autograd graph."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shapenas_spaces.backends.cpu.jit import BackwardFunction, FloatArray, match_torch_thread_count
from shapenas_spaces.backends.cpu.steps import NormStep, Step, StepInput


def run_steps(
    steps: Sequence[Step], features: Tensor, scale: Tensor | None = None, residual: Tensor | None = None
) -> Tensor:
    """Apply `steps` to `features`. `scale` and `residual` are those of `Backend.run_layers`."""
    weights = [step.get_weights(None) for step in steps[:-1]] + [steps[-1].get_weights(scale)]
    plan = list(zip(steps, map(len, weights), strict=True))
    if residual is None or isinstance(steps[-1], NormStep):
        return _apply_fused_steps(plan, features, residual, *chain(*weights))
    return residual + _apply_fused_steps(plan, features, None, *chain(*weights))


def move_images_last(features: Tensor) -> Tensor:
    """Return `features` as a contiguous (channel, height, width, image) tensor."""
    return features.permute(1, 2, 3, 0).contiguous()


def move_images_first(planes: Tensor) -> Tensor:
    """Return a view of `planes` (channel, height, width, image) with the image axis first."""
    return planes.permute(3, 0, 1, 2)


class _FusedSteps(torch.autograd.Function):
    """`plan` holds each step and the number of `weights` that belong to it."""

    @staticmethod
    def forward(
        context: Any,
        plan: Sequence[tuple[Step, int]],
        features: Tensor,
        residual: Tensor | None,
        *weights: Tensor,
    ) -> Tensor:
        match_torch_thread_count()
        arrays = [np.ascontiguousarray(weight.detach().numpy()) for weight in weights]
        _, requires_gradient, _, *weights_require_gradient = context.needs_input_grad
        planes, size, start = _to_planes(features), (features.shape[2], features.shape[3]), 0
        context.size, context.tape = size, []
        for step, weight_count in plan:
            addend = _to_planes(residual) if residual is not None and step is plan[-1][0] else None
            required = weights_require_gradient[start : start + weight_count]
            source = StepInput(planes, size, addend, requires_gradient, any(required[:1]))
            planes, backward = step.run(source, arrays[start : start + weight_count])
            context.tape.append(backward)
            size = step.kernel_spec.compute_output_size(*size)
            requires_gradient, start = requires_gradient or any(required), start + weight_count
        return _to_features(planes, size)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        tape: list[BackwardFunction] = context.tape
        if not tape:
            raise RuntimeError(
                'the "cpu" backend frees its activations in the backward pass, so it cannot run that pass '
                'twice; build the network with backend="torch"'
            )
        planes: FloatArray | None = _to_planes(gradient)
        weight_gradients: list[FloatArray | None] = []
        while tape and planes is not None:
            planes, *step_gradients = tape.pop()(planes)
            weight_gradients[:0] = step_gradients
        tape.clear()
        _, _, residual_requires_gradient, *weights_require_gradient = context.needs_input_grad
        weight_gradients[:0] = [None] * (len(weights_require_gradient) - len(weight_gradients))
        return (
            None,
            None if planes is None else _to_features(planes, context.size),
            gradient if residual_requires_gradient else None,
            *(
                torch.from_numpy(array) if is_required else None
                for array, is_required in zip(weight_gradients, weights_require_gradient, strict=True)
            ),
        )


def _to_planes(features: Tensor) -> FloatArray:
    """Return `features` as a contiguous (channel, position, image) array."""
    planes = features.detach().numpy().transpose(1, 2, 3, 0)
    if not planes.flags.c_contiguous:
        planes = move_images_last(features.detach()).numpy()
    return planes.reshape(len(planes), -1, len(features))


def _to_features(planes: FloatArray, size: tuple[int, int]) -> Tensor:
    return torch.from_numpy(planes.reshape(len(planes), *size, -1).transpose(3, 0, 1, 2))


_apply_fused_steps: Callable[..., Tensor] = _FusedSteps.apply
