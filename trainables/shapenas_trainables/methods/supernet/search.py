"""The differentiable search: trains a supernet, and returns its α and loss weights."""

from typing import Any

from shapenas_spaces.multiview.genotype import CELL_KINDS
from shapenas_trainables.evaluation.evaluator import evaluate_network
from shapenas_trainables.methods.base import Candidate, SearchContext, SearchResult
from shapenas_trainables.methods.supernet.architectures import derive_architecture, make_macro_config
from shapenas_trainables.methods.supernet.bilevel_trainer import BilevelTrainer
from shapenas_trainables.methods.supernet.loss_weights import MIN_SHAPE_WEIGHT
from shapenas_trainables.methods.supernet.settings import SupernetSettings
from shapenas_trainables.training.losses import LOSS_NAMES
from shapenas_trainables.training.optimizers import get_optimizer_state, load_optimizer_state


class SupernetSearch:
    """Searches for cells, as `settings` describes, on the data of `context`."""

    def __init__(self, settings: SupernetSettings, context: SearchContext) -> None:
        self.settings, self.context = settings, context
        self.macro_config = make_macro_config(settings, context.train.dataset)
        self.trainer = BilevelTrainer(
            self.macro_config, settings, context.train, context.seed, context.implementation
        )
        self.network, self.loss_weights = self.trainer.supernet, self.trainer.loss_weights

    @property
    def done(self) -> bool:
        """Whether all steps are complete."""
        return self.trainer.done

    @property
    def progress(self) -> float:
        """The completed fraction of the steps."""
        return self.trainer.progress

    def step(self) -> dict[str, float]:
        """Train for one epoch; return its metrics, each operation's mean weight and the loss weights."""
        metrics = self.trainer.run_epoch() | evaluate_network(self.network, self.context.validation, "val")
        mean_weights = self.network.alpha.softmax(dim=2).mean(dim=1).tolist()
        for kind, weights in zip(CELL_KINDS, mean_weights, strict=True):
            for operation, weight in zip(self.macro_config.operations, weights, strict=True):
                metrics[f"alpha/{kind}/{operation}"] = weight
        return metrics | self._get_loss_weight_metrics()

    def get_candidates(self) -> list[Candidate]:
        """Return nothing, since this search trains no discrete architecture."""
        return []

    def get_result(self) -> SearchResult:
        """Return α, and the architecture that the settings derive from it."""
        alpha = self.network.alpha.detach().to("cpu", copy=True)
        architecture = derive_architecture(
            self.settings, self.macro_config, alpha, self.loss_weights.get_retraining_weights()
        )
        metrics = self._get_loss_weight_metrics()
        metrics["shape_weight_floored"] = float(self.loss_weights.weights[0] < MIN_SHAPE_WEIGHT)
        return SearchResult(architecture, metrics=metrics, tensors={"alpha": alpha})

    def state_dict(self) -> dict[str, Any]:
        """Return the state that `load_state_dict` restores."""
        return {
            "trainer": self.trainer.state_dict(),
            "loss_weights": self.loss_weights.state_dict(),
            "alpha": get_optimizer_state(self.trainer.alpha_optimizer),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore `state`, a result of `state_dict`."""
        self.trainer.load_state_dict(state["trainer"])
        self.loss_weights.load_state_dict(state["loss_weights"])
        load_optimizer_state(self.trainer.alpha_optimizer, state["alpha"])

    def _get_loss_weight_metrics(self) -> dict[str, float]:
        weights = zip(LOSS_NAMES, self.loss_weights.weights.tolist(), strict=True)
        return {f"loss_weight_{name}": weight for name, weight in weights}
