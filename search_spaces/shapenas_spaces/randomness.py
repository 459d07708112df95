"""Explicit random generators for weight initialisation and dropout.

torch's layers draw from the global generator, which all threads share. Trials that run in threads of one
process need generators of their own for a seed to determine their results.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

# A mode is disabled inside the function that it intercepts, so the initialisers that torch routes through
# modes are listed as well as the tensor methods that the other initialisers call.
_RANDOM_FUNCTIONS = frozenset(
    {
        *(nn.init.kaiming_uniform_, nn.init.normal_, nn.init.uniform_),
        *(Tensor.bernoulli, Tensor.bernoulli_, Tensor.exponential_, Tensor.multinomial),
        *(Tensor.normal_, Tensor.random_, Tensor.uniform_),
        *(torch.bernoulli, torch.multinomial, torch.normal, torch.randperm),
        *(torch.rand, torch.randint, torch.randn, torch.rand_like, torch.randint_like, torch.randn_like),
    }
)


def use_generator(generator: torch.Generator | None) -> AbstractContextManager[object]:
    """Return a context in which this thread's initialisers and sampling functions use `generator`.

    They draw the values that the global generator would draw from the same state. Other threads are not
    affected. If `generator` is None, the context has no effect.
    """
    return nullcontext() if generator is None else _GeneratorMode(generator)


def set_dropout_generator(network: nn.Module, generator: torch.Generator) -> None:
    """Make every `nn.Dropout` in `network` draw its masks from `generator`.

    `generator` must be on the network's device. Before a CUDA graph is captured, it must be passed to
    `CUDAGraph.register_generator_state`.
    """
    for parent in list(network.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.Dropout):
                parent.add_module(name, _GeneratorDropout(child.p, generator).train(child.training))


class _GeneratorMode(TorchFunctionMode):
    def __init__(self, generator: torch.Generator) -> None:
        super().__init__()
        self._generator = generator

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func in _RANDOM_FUNCTIONS and kwargs.get("generator") is None:
            kwargs = kwargs | {"generator": self._generator}
        return func(*args, **kwargs)


class _GeneratorDropout(nn.Dropout):
    def __init__(self, probability: float, generator: torch.Generator) -> None:
        super().__init__(probability)
        self.generator = generator

    def forward(self, input: Tensor) -> Tensor:
        if not self.training or not 0 < self.p < 1:
            return super().forward(input)  # Draws nothing.
        keep_probability = 1 - self.p
        mask = torch.empty_like(input).bernoulli_(keep_probability, generator=self.generator)
        return input * mask.div_(keep_probability)
