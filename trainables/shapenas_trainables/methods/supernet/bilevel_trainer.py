"""First-order bilevel training: α and λ on one half of the training shapes, the weights on the other."""

from collections.abc import Iterator

import torch
from torch import Tensor

from shapenas_spaces.multiview.config import MacroConfig
from shapenas_spaces.multiview.supernet import Supernet
from shapenas_trainables.data.augmentation import HostArrays
from shapenas_trainables.data.loaders import Batch, BatchLoader
from shapenas_trainables.implementation import Implementation
from shapenas_trainables.methods.supernet.loss_weights import LossWeights
from shapenas_trainables.methods.supernet.settings import SupernetSettings
from shapenas_trainables.seeding import derive_seed, make_generator, make_numpy_generator
from shapenas_trainables.training.gradient_accumulation import accumulate_gradients
from shapenas_trainables.training.losses import compute_loss, make_multiview_terms
from shapenas_trainables.training.optimizers import apply_gradients
from shapenas_trainables.training.trainer import Trainer

_HELD_OUT_PREFIX = "held_out/"  # Marks the step inputs of the batch for α and λ.


class BilevelTrainer(Trainer):
    """Builds a supernet and trains it. After `settings.frozen_share`, each step first updates α and λ.

    Args:
        macro_config: The supernet's macro-architecture.
        settings: The search's settings.
        loader: All training shapes, which are split in half.
        seed: The search's seed.
        implementation: How the supernet is built and executed.
    """

    def __init__(
        self,
        macro_config: MacroConfig,
        settings: SupernetSettings,
        loader: BatchLoader,
        seed: int,
        implementation: Implementation,
    ) -> None:
        self._search_seed, self._frozen_fraction = seed, settings.frozen_share
        weight_loader, self.alpha_loader = loader.split_in_half(seed)
        generator = make_generator(seed, "supernet")
        self.supernet = Supernet(macro_config, settings.channel_parts, implementation.backend, generator)
        self.loss_weights = LossWeights(
            settings.lambda_rule, settings.lambda_learning_rate, loader.device, generator
        )
        self._search_terms = make_multiview_terms(self.loss_weights.weights)
        super().__init__(
            self.supernet,
            self._search_terms,
            weight_loader,
            settings.search,
            derive_seed(seed, "search"),
            implementation=implementation,
            generator=generator,
        )
        self.alpha_optimizer = torch.optim.Adam(
            [self.supernet.alpha],
            settings.alpha_learning_rate,
            betas=(0.5, 0.999),
            weight_decay=1e-3,
            fused=self._is_capturable,
        )

    def _iterate_step_inputs(self, step_count: int) -> Iterator[HostArrays]:
        rng = make_numpy_generator(self._search_seed, "alpha", self.steps_done)
        held_out_draws = self.alpha_loader.iterate_draws(self.config, rng)
        for step, step_inputs in enumerate(super()._iterate_step_inputs(step_count), self.steps_done):
            if step / self.total_steps >= self._frozen_fraction:
                step_inputs |= {
                    _HELD_OUT_PREFIX + name: array for name, array in next(held_out_draws).items()
                }
            yield step_inputs

    def _run_step(self, step_inputs: dict[str, Tensor]) -> None:
        held_out_draws = {
            name.removeprefix(_HELD_OUT_PREFIX): tensor
            for name, tensor in step_inputs.items()
            if name.startswith(_HELD_OUT_PREFIX)
        }
        if held_out_draws:
            self._update_architecture(self.alpha_loader.assemble_batch(held_out_draws, self.config))
        super()._run_step(step_inputs)

    def _update_architecture(self, batch: Batch) -> None:
        self.alpha_optimizer.zero_grad()  # A failed capture leaves a gradient behind.
        self._select_trainable(alpha=True)
        try:
            losses = accumulate_gradients(self._backpropagate_to_alpha, batch, self._part_count)
        finally:
            self._select_trainable(alpha=False)
        apply_gradients(self.alpha_optimizer)
        self.loss_weights.update_weights(losses)

    def _backpropagate_to_alpha(self, batch: Batch, loss_scale: float) -> Tensor:
        outputs = self._compute_outputs(batch)
        loss, values = compute_loss(self._search_terms, outputs, batch, self.config.label_smoothing)
        (loss_scale * loss).backward()
        return torch.stack(values).detach()

    def _select_trainable(self, *, alpha: bool) -> None:
        """Enable gradients for either α or the weights, so that each pass skips the other's."""
        self.supernet.alpha.requires_grad_(alpha)
        for parameter in self._parameters:
            parameter.requires_grad_(not alpha)
