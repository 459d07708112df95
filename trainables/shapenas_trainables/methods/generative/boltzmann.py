"""A binary convolutional restricted Boltzmann machine (RBM), and two estimators of its gradient.

A fully connected layer is the special case of one filter position.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional, grad

_FAST_WEIGHT_DECAY = 0.95

Gradient = list[Tensor]  # Of the mean log-likelihood per filter position, ordered as `Rbm.parameters`.


@dataclass(frozen=True)
class Rbm:
    """The parameters of one layer."""

    filters: Tensor  # (hidden, visible, x, y, z)
    hidden_bias: Tensor  # (hidden,)
    visible_bias: Tensor  # (visible, x, y, z): one for each unit
    stride: int = 1

    @property
    def parameters(self) -> list[Tensor]:
        """The filters, the hidden bias and the visible bias."""
        return [self.filters, self.hidden_bias, self.visible_bias]

    def with_offsets(self, offsets: Gradient) -> Self:
        """Return a copy with `offsets` added to the parameters."""
        filters, hidden_bias, visible_bias = map(torch.add, self.parameters, offsets)
        return type(self)(filters, hidden_bias, visible_bias, self.stride)

    def infer_hidden(self, visible: Tensor) -> Tensor:
        """Return the hidden units' probabilities, given `visible`."""
        return functional.conv3d(visible, self.filters, self.hidden_bias, self.stride).sigmoid_()

    def infer_visible(self, hidden: Tensor) -> Tensor:
        """Return the visible units' probabilities, given `hidden`."""
        size = len(hidden), *self.visible_bias.shape
        logits: Tensor = grad.conv3d_input(size, self.filters, hidden, self.stride)
        return logits.add_(self.visible_bias).sigmoid_()

    def sample_visible(self, hidden_probabilities: Tensor, generator: torch.Generator) -> Tensor:
        """Sample hidden units from `hidden_probabilities`, and then visible units, using `generator`."""
        return _sample_bernoulli(
            self.infer_visible(_sample_bernoulli(hidden_probabilities, generator)), generator
        )

    def compute_occupancy_mask(self, visible: Tensor) -> Tensor:
        """Return 1 at the filter positions whose receptive field in `visible` is not empty."""
        return functional.max_pool3d(visible.amax(1, keepdim=True), self.filters.shape[2], self.stride)

    def compute_gradient(
        self, data: tuple[Tensor, Tensor], model: tuple[Tensor, Tensor], position_count: Tensor | int
    ) -> Gradient:
        """Contrast the (visible, hidden) pairs `data` and `model`, each of `position_count` positions."""
        visible, hidden = torch.cat([data[0], model[0]]), torch.cat([data[1], -model[1]])
        return [
            grad.conv3d_weight(visible, self.filters.shape, hidden, self.stride) / position_count,
            hidden.sum((0, 2, 3, 4)) / position_count,
            (data[0] - model[0]).mean(0),
        ]


def compute_contrastive_divergence(
    rbm: Rbm, data: Tensor, generator: torch.Generator, *, masked: bool = False
) -> tuple[Gradient, Tensor]:
    """Estimate the gradient of `rbm` by one Gibbs step from `data`, sampling with `generator`.

    Most of a grid is empty. `masked` excludes the empty receptive fields, which would dominate the estimate.

    Returns:
        The gradient, and each filter's mean activation.
    """
    hidden = rbm.infer_hidden(data)
    mask = rbm.compute_occupancy_mask(data) if masked else torch.ones_like(hidden[:, :1])
    position_count = mask.sum().clamp(min=1)
    reconstruction = rbm.sample_visible(hidden.mul_(mask), generator)
    model = reconstruction, rbm.infer_hidden(reconstruction).mul_(mask)
    gradient = rbm.compute_gradient((data, hidden), model, position_count)
    return gradient, hidden.sum((0, 2, 3, 4)) / position_count


class FastPersistentChains:
    """Fast persistent contrastive divergence (Tieleman and Hinton, 2009).

    The Markov chains persist between steps. They sample with additional fast weights, which learn
    and decay quickly and so move the chains out of recently visited modes.

    Args:
        rbm: The model.
        initial_probabilities: Of the visible units; one chain starts from each sample.
        fast_rate: Learning rate of the fast weights.
        generator: Source of the samples.
    """

    def __init__(
        self, rbm: Rbm, initial_probabilities: Tensor, fast_rate: float, generator: torch.Generator
    ) -> None:
        self.rbm, self.fast_rate, self._generator = rbm, fast_rate, generator
        self.chains = _sample_bernoulli(initial_probabilities, generator)
        self.fast_weights = [torch.zeros_like(parameter) for parameter in rbm.parameters]

    def compute_gradient(self, data: Tensor) -> Gradient:
        """Advance the chains by one Gibbs step, and contrast them with `data`."""
        sampler = self.rbm.with_offsets(self.fast_weights)
        self.chains = sampler.sample_visible(sampler.infer_hidden(self.chains), self._generator)
        hidden = self.rbm.infer_hidden(data)
        gradient = self.rbm.compute_gradient(
            (data, hidden), (self.chains, sampler.infer_hidden(self.chains)), hidden[:, 0].numel()
        )
        for fast_weight, component in zip(self.fast_weights, gradient, strict=True):
            fast_weight.mul_(_FAST_WEIGHT_DECAY).add_(component, alpha=self.fast_rate)
        return gradient


def _sample_bernoulli(probabilities: Tensor, generator: torch.Generator) -> Tensor:
    return torch.empty_like(probabilities).uniform_(generator=generator).lt_(probabilities)
