"""The supernet method's architectures: derived from α, with ablations, and with random cells."""

from dataclasses import asdict, fields, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shapenas_spaces.cost import MIN_CHANNELS, Cost, measure_cost
from shapenas_spaces.multiview.architecture import MultiViewArchitecture
from shapenas_spaces.multiview.config import MacroConfig
from shapenas_spaces.multiview.genotype import CELL_KINDS, CellGenotype, count_skips, derive_cell
from shapenas_trainables.data.cached_dataset import CachedDataset
from shapenas_trainables.methods.base import SearchContext, SearchResult
from shapenas_trainables.methods.supernet.settings import MAX_SKIPS, SupernetSettings
from shapenas_trainables.seeding import make_generator
from shapenas_trainables.training_config import TrainingConfig


def make_macro_config(settings: SupernetSettings, dataset: CachedDataset) -> MacroConfig:
    """Return the macro-architecture of the supernet that `settings` describe, for `dataset`."""
    return MacroConfig(
        classes=dataset.class_count,
        views=dataset.row_shape[0],
        image_size=dataset.row_shape[1],
        channels=settings.search_channels,
        stem_multiplier=settings.stem_multiplier,
        circular=settings.view_padding == "circular",
        operations=settings.operations,
        node_count=settings.node_count,
        backbone_cells=settings.backbone_cells,
        top_cell_count=settings.top_cell_count,
    )


def derive_architecture(
    settings: SupernetSettings, macro_config: MacroConfig, alpha: Tensor, loss_weights: tuple[float, ...]
) -> MultiViewArchitecture:
    """Return the architecture that `settings` derive from `alpha`, of shape (cell kind, edge, operation).

    It has the macro-architecture `macro_config`, and is trained with `loss_weights`.
    """
    if settings.centre_alpha:  # large operations score highest on every edge, but retrain worse
        alpha = alpha - alpha.mean(dim=1, keepdim=True)
    macro_fields = {field.name: getattr(macro_config, field.name) for field in fields(MacroConfig)}
    return MultiViewArchitecture(**macro_fields | _derive_cells(settings, alpha), loss_weights=loss_weights)


def derive_result(settings: SupernetSettings, result: SearchResult) -> SearchResult:
    """Return the stored search `result` under the derivation rules and ablations of `settings`."""
    architecture, metrics = result.architecture, result.metrics
    assert isinstance(architecture, MultiViewArchitecture)
    # A search from checkpoint format 1 has no α. It serves only the derivation that it ran with.
    if (alpha := result.tensors.get("alpha")) is not None:
        derive = partial(
            derive_architecture,
            macro_config=architecture,
            alpha=alpha,
            loss_weights=architecture.loss_weights,
        )
        architecture = derive(settings)
        skip_count = _count_skips(architecture)
        unlimited_skip_count = _count_skips(derive(replace(settings, max_skips=MAX_SKIPS)))
        metrics = metrics | {"skips": skip_count, "skips_removed": unlimited_skip_count - skip_count}
    return replace(result, architecture=_apply_ablations(settings, architecture), metrics=metrics)


def compute_min_cost(settings: SupernetSettings, dataset: CachedDataset) -> Cost:
    """Return the cost on `dataset` of the most expensive cells that `settings` allow, at the least width.

    Every architecture that the search can find fits a budget of that size.
    """
    macro_config = replace(make_macro_config(settings, dataset), channels=MIN_CHANNELS)

    def measure_preference(operation_scores: list[float]) -> Cost:
        alpha = torch.tensor(operation_scores).expand(len(CELL_KINDS), len(macro_config.edges), -1)
        cells = _derive_cells(settings, alpha)
        return measure_cost(_apply_ablations(settings, MultiViewArchitecture(**asdict(macro_config) | cells)))

    names = settings.operations
    costs = [measure_preference([float(other == name) for other in names]) for name in names]
    return measure_preference([float(sorted(costs).index(cost)) for cost in costs])


def plan_random_control(
    settings: SupernetSettings, context: SearchContext, searched: MultiViewArchitecture
) -> tuple[MultiViewArchitecture, TrainingConfig]:
    """Return `searched` with cells derived from a random α, and the training settings of `settings`.

    The random numbers depend only on the seed of `context`.
    """
    generator = make_generator(context.seed, "random cells")
    shape = len(searched.edges), len(settings.operations)
    alpha = torch.stack([torch.randn(shape, generator=generator) for _ in CELL_KINDS])
    return replace(searched, **_derive_cells(settings, alpha)), settings.retrain


def _derive_cells(settings: SupernetSettings, alpha: Tensor) -> dict[str, Any]:
    cells: dict[str, CellGenotype] = {
        kind: derive_cell(cell_alpha, settings.max_skips, settings.derivation, settings.operations)
        for kind, cell_alpha in zip(CELL_KINDS, alpha, strict=True)
    }
    return cells


def _count_skips(architecture: MultiViewArchitecture) -> int:
    return sum(map(count_skips, architecture.cells.values()))


def _apply_ablations(
    settings: SupernetSettings, architecture: MultiViewArchitecture
) -> MultiViewArchitecture:
    if not settings.fusion_cells:
        architecture = replace(architecture, top_cells="normal")
    if (weights := settings.loss_weights) != "learned":
        architecture = replace(architecture, loss_weights=tuple(weight / weights[0] for weight in weights))
    return architecture
