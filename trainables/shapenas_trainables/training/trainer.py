"""The training loop of every search, retraining and baseline."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from shapenas_spaces.architecture import Outputs
from shapenas_spaces.randomness import set_dropout_generator
from shapenas_trainables.data.augmentation import HostArrays
from shapenas_trainables.data.loaders import Batch, BatchLoader
from shapenas_trainables.device import autocast
from shapenas_trainables.implementation import Implementation
from shapenas_trainables.seeding import derive_seed, make_generator, make_numpy_generator
from shapenas_trainables.training.gradient_accumulation import (
    MICRO_BATCH_SIZE,
    accumulate_gradients,
    choose_part_count,
    count_parts,
)
from shapenas_trainables.training.losses import LossTerm, clustering_loss, compute_loss
from shapenas_trainables.training.optimizers import (
    apply_gradients,
    get_optimizer_state,
    load_optimizer_state,
    make_optimizer,
)
from shapenas_trainables.training.orientation_loss import OrientationLoss
from shapenas_trainables.training.step_runner import EagerStepRunner, GraphStepRunner, StepRunner
from shapenas_trainables.training.streams import synchronize_stream
from shapenas_trainables.training_config import TrainingConfig

STEP_MEMORY_BYTES = "step_memory_bytes"  # A metric, reported only on a GPU.

# An epoch ends with evaluation and a checkpoint. On a small data set, several passes share that cost.
_MIN_STEPS_PER_EPOCH = 25


class Trainer:
    """Trains a network one epoch at a time.

    Each epoch is seeded from `seed` and its first step, and no global generator is used. A result therefore
    depends neither on interruptions nor on other threads.

    Args:
        network: Moved to the loader's device and trained in place.
        loss_terms: The clustering and orientation terms of `config` are added to these.
        loader: The training data.
        config: Optimizer, schedule and augmentation settings.
        seed: Determines sampling, augmentation and dropout.
        implementation: Step mode, precision and micro-batch size. The default is eager execution.
        generator: Initializes the orientation head. The default derives from `seed`.
    """

    def __init__(
        self,
        network: nn.Module,
        loss_terms: Sequence[LossTerm],
        loader: BatchLoader,
        config: TrainingConfig,
        seed: int,
        *,
        implementation: Implementation | None = None,
        generator: torch.Generator | None = None,
    ) -> None:
        self.network, self.loader, self.config, self.seed = network.to(loader.device), loader, config, seed
        self.implementation = implementation = implementation or Implementation()
        self.total_steps = config.compute_step_count(loader.sample_count)
        self.steps_done = 0
        device = loader.device

        self.loss_terms = list(loss_terms)
        if config.clustering:
            self.loss_terms.append(LossTerm("clustering", clustering_loss, config.clustering))
        if config.orientation and loader.dataset.upright:
            orientation_loss = OrientationLoss(network, loader, generator or make_generator(seed, "head"))
            self.loss_terms.append(LossTerm("orientation", orientation_loss, config.orientation))
        self._modules = {"network": network} | {
            term.name: term.function.to(device)
            for term in self.loss_terms
            if isinstance(term.function, nn.Module)
        }
        self._parameters = [
            parameter for module in self._modules.values() for parameter in module.parameters()
        ]

        uses_graph = implementation.step_mode == "cuda_graph"
        self._is_capturable = uses_graph or device.type != "cpu"
        self._optimizer = make_optimizer(self._parameters, config, capturable=self._is_capturable)
        self._dropout_generator = torch.Generator(device if device.type == "cuda" else "cpu")
        set_dropout_generator(network, self._dropout_generator)
        self._step_runner: StepRunner = (
            GraphStepRunner(device, self._dropout_generator) if uses_graph else EagerStepRunner(device)
        )
        self._metric_sums = torch.zeros(2, device=device)  # Loss and accuracy; reading them stalls a GPU.
        self._part_count = 0  # Micro-batches per step; 0 until it is chosen.
        self._step_memory_bytes: int | None = None
        if implementation.micro_batch_size:
            self._part_count = count_parts(config.batch_size, implementation.micro_batch_size)

    @property
    def progress(self) -> float:
        """The completed fraction of the steps."""
        return self.steps_done / self.total_steps

    @property
    def done(self) -> bool:
        """Whether all steps are complete."""
        return self.steps_done >= self.total_steps

    @property
    def is_captured(self) -> bool:
        """Whether steps currently replay from a CUDA graph."""
        return self._step_runner.is_captured

    def run_epoch(self) -> dict[str, float]:
        """Train for about one pass over the data, and return the metrics of `run_steps`."""
        nominal_length = max(
            _MIN_STEPS_PER_EPOCH, math.ceil(self.loader.sample_count / self.config.batch_size)
        )
        remaining_steps = self.total_steps - self.steps_done
        # Epochs have equal lengths, so that the last one is not a short remainder.
        return self.run_steps(remaining_steps // max(1, round(remaining_steps / nominal_length)))

    def run_steps(self, step_count: int) -> dict[str, float]:
        """Train for `step_count` steps, and return their mean loss and accuracy.

        Raises:
            ValueError: If `step_count` is not between 1 and the number of remaining steps.
            FloatingPointError: If the loss is not finite.
            torch.OutOfMemoryError: If the smallest micro-batch does not fit in GPU memory.
        """
        remaining_steps = self.total_steps - self.steps_done
        if not 0 < step_count <= remaining_steps:
            raise ValueError(
                f"step_count must be from 1 to the {remaining_steps} remaining; got {step_count}"
            )
        self.network.train()
        self.loader.upload_data()
        if not self._part_count:
            self._part_count, self._step_memory_bytes = choose_part_count(
                self._probe_step, self.config.batch_size, self.loader.device
            )
        self._dropout_generator.manual_seed(derive_seed(self.seed, "epoch", self.steps_done))
        self._metric_sums.zero_()
        self._step_runner.run_steps(self._run_step, self._iterate_step_inputs(step_count))
        self.steps_done += step_count
        synchronize_stream(self.loader.device)
        if self.done:
            self._step_runner.reset()

        loss, accuracy = (self._metric_sums / step_count).tolist()
        if not math.isfinite(loss):
            raise FloatingPointError(
                f"the training loss became {loss} with learning_rate={self.config.learning_rate}; "
                "try a lower learning_rate"
            )
        metrics = {"train_loss": loss, "train_accuracy": accuracy}
        if self._part_count > 1:
            metrics[MICRO_BATCH_SIZE] = math.ceil(self.config.batch_size / self._part_count)
        if self._step_memory_bytes:
            metrics[STEP_MEMORY_BYTES] = self._step_memory_bytes
        return metrics

    def _iterate_step_inputs(self, step_count: int) -> Iterator[HostArrays]:
        """Yield everything that varies between the next `step_count` steps."""
        draws = self.loader.iterate_draws(
            self.config, make_numpy_generator(self.seed, "epoch", self.steps_done)
        )
        rate_type = np.float64 if self.loader.device.type == "cpu" else np.float32  # As the kernels read it.
        for step in range(self.steps_done, self.steps_done + step_count):
            learning_rate = self.config.compute_learning_rate((step + 0.5) / self.total_steps)
            yield next(draws) | {"learning_rate": np.array(learning_rate, rate_type)}

    def _run_step(self, step_inputs: dict[str, Tensor]) -> None:
        """Run one whole step without reading a tensor on the host, so that a graph can replace this call."""
        batch = self.loader.assemble_batch(step_inputs, self.config)
        self._metric_sums += self._compute_gradients(batch, self._part_count)
        nn.utils.clip_grad_norm_(self._parameters, self.config.clip)
        apply_gradients(self._optimizer, step_inputs["learning_rate"])

    def _compute_gradients(self, batch: Batch, part_count: int) -> Tensor:
        self._optimizer.zero_grad()  # A failed probe or capture leaves gradients behind.
        return accumulate_gradients(self._backpropagate, batch, part_count)

    def _backpropagate(self, batch: Batch, loss_scale: float) -> Tensor:
        outputs = self._compute_outputs(batch)
        loss, _ = compute_loss(self.loss_terms, outputs, batch, self.config.label_smoothing)
        (loss_scale * loss).backward()
        return torch.stack([loss.detach(), (outputs.logits.argmax(dim=1) == batch.labels).float().mean()])

    def _compute_outputs(self, batch: Batch) -> Outputs:
        with autocast(self.loader.device, self.implementation.mixed_precision):
            outputs: Outputs = self.network(**batch.inputs)
        return outputs

    def _probe_step(self, part_count: int) -> None:
        """Compute the gradients of one batch in `part_count` parts, without changing the training state."""
        buffers = [buffer for module in self._modules.values() for buffer in module.buffers()]
        saved_buffers = [buffer.clone() for buffer in buffers]
        try:
            batch = next(self.loader.iterate_batches(self.config, make_numpy_generator("probe")))
            self._compute_gradients(batch, part_count)
        finally:
            self._optimizer.zero_grad()
            for buffer, saved_buffer in zip(buffers, saved_buffers, strict=True):
                buffer.copy_(saved_buffer)

    def state_dict(self) -> dict[str, Any]:
        """Return the state that `load_state_dict` restores."""
        return {
            **{name: module.state_dict() for name, module in self._modules.items()},
            "optimizer": get_optimizer_state(self._optimizer),
            "steps_done": self.steps_done,
            "part_count": self._part_count,
            "step_memory_bytes": self._step_memory_bytes,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore `state`, a result of `state_dict`."""
        self._step_runner.reset()  # The optimizer's tensors are replaced.
        for name, module in self._modules.items():
            module.load_state_dict(state[name])
        load_optimizer_state(self._optimizer, state["optimizer"])
        self.steps_done = state["steps_done"]
        # A state that was not probed, such as one from a CPU, is probed before its next step on a GPU.
        if step_memory_bytes := state.get("step_memory_bytes"):
            self._part_count, self._step_memory_bytes = state["part_count"], step_memory_bytes
