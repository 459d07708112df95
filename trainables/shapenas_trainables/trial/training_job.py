"""Training jobs, and their creation from a search result or a fixed architecture."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from torch import Tensor

from shapenas_spaces.architecture import Architecture
from shapenas_trainables.methods.base import SearchContext, SearchResult
from shapenas_trainables.storage.pretrained_weights import load_backbone_weights
from shapenas_trainables.training.losses import LossTerm
from shapenas_trainables.training_config import TrainingConfig
from shapenas_trainables.trial.spec import TrialSpec


@dataclass(frozen=True, kw_only=True)
class TrainingJob:
    """The training of one architecture with one config and one seed.

    Attributes:
        architecture: The architecture, at its final width.
        config: The training settings.
        loss_terms: The loss, apart from the terms that `config` adds.
        seed_keys: What the initial weights and the batches are seeded from.
        is_trained: Whether `weights` are final, so that the job only evaluates them.
        weights: All weights, if training continues from a search's.
        make_initial_weights: Returns weights that replace some random ones, if `weights` is None.
        candidate: The architecture's name among the search's candidates.
        search_metrics: The search's values that are reported with the scores.
    """

    architecture: Architecture
    config: TrainingConfig
    loss_terms: list[LossTerm]
    seed_keys: tuple[int | str, ...]
    is_trained: bool = False
    weights: dict[str, Tensor] | None = None
    make_initial_weights: Callable[[], dict[str, Tensor]] = dict
    candidate: str | None = None
    search_metrics: dict[str, float] = field(default_factory=dict)


def make_training_job(spec: TrialSpec, context: SearchContext, result: SearchResult | None) -> TrainingJob:
    """Return the job that trains the network of `spec` on the data of `context`.

    `result` is the stored result of the trial's search, or None if the trial has no search.
    """
    method, config = spec.method, spec.settings.retrain
    if result is None:
        result = SearchResult(_make_fixed_architecture(spec, context))
    if method.derive_result:
        result = method.derive_result(spec.settings, result)
    if spec.control:
        architecture, config = spec.control.plan(spec.settings, context, result.architecture)
        result = SearchResult(architecture)
    architecture = result.architecture
    if method.shares_search_across_widths or spec.architecture:
        architecture = spec.budget.fit_width(architecture.with_channels, spec.channels)
    return TrainingJob(
        architecture=architecture,
        config=config,
        loss_terms=method.loss(architecture),
        seed_keys=(spec.seed, "retrain", spec.repeat) if spec.repeat else (spec.seed, "retrain"),
        is_trained=not result.retrain,
        weights=result.weights,
        make_initial_weights=partial(_make_initial_weights, spec, context, architecture),
        candidate=result.candidate,
        search_metrics=result.metrics,
    )


def _make_fixed_architecture(spec: TrialSpec, context: SearchContext) -> Architecture:
    if spec.architecture:
        return spec.architecture
    assert spec.method.make_architecture is not None
    return spec.method.make_architecture(spec.settings, context)


def _make_initial_weights(
    spec: TrialSpec, context: SearchContext, architecture: Architecture
) -> dict[str, Tensor]:
    if spec.pretrained_path:
        if (content := context.read_user_file(spec.pretrained_path)) is None:
            raise FileNotFoundError(f"pretrained: {spec.pretrained_path} no longer exists")
        return load_backbone_weights(content)
    make_weights = spec.method.make_initial_weights
    return make_weights(spec.settings, context, architecture) if make_weights else {}
