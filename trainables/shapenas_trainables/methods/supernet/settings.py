"""Settings and presets of the supernet search."""

from dataclasses import dataclass, field, replace
from typing import Literal

from shapenas_spaces.multiview.config import MacroConfig, validate_cell_space
from shapenas_trainables.training_config import TrainingConfig, make_plain_sgd_config
from shapenas_trainables.training_presets import IMAGE_PRESETS, VIEW_PRESETS

MAX_SKIPS = 128  # more than any cell has edges

_DERIVATION = {"affects": "derivation"}


@dataclass(frozen=True, kw_only=True)
class SupernetSettings:
    """The table `supernet` of a study file.

    Attributes:
        operations: The candidate operations of every edge.
        node_count: The intermediate nodes of a cell.
        backbone_cells: The kinds of the cells that process each view, in order.
        top_cell_count: The cells that process all views together.
        search_channels: The supernet's initial channels.
        channel_parts: The mixed operations process 1 / `channel_parts` of the channels.
        stem_multiplier: The stem's width, as a multiple of the initial channels.
        view_padding: The padding of convolutions across views.
        frozen_share: The fraction of the search before α starts to be updated.
        alpha_learning_rate: The learning rate of α.
        lambda_learning_rate: The learning rate of the loss weights λ.
        lambda_rule: Whether λ follows the logarithm of each loss's rate of decrease, or the rate itself.
        centre_alpha: Whether derivation subtracts each operation's mean over the edges.
        derivation: Whether each node keeps two edges, or each edge keeps two operations.
        max_skips: The maximum number of skip connections in a derived cell.
        fusion_cells: Whether the top cells convolve across views. If false, they are normal cells.
        loss_weights: The weights of the shape, view and retrieval losses in retraining.
        search: The training of the supernet's weights.
        retrain: The training of the derived architecture.
    """

    operations: tuple[str, ...] = MacroConfig.operations
    node_count: int = MacroConfig.node_count
    backbone_cells: tuple[str, ...] = MacroConfig.backbone_cells
    top_cell_count: int = MacroConfig.top_cell_count
    search_channels: int = field(default=16, metadata={"ge": 2, "le": 1024})
    channel_parts: int = field(default=4, metadata={"ge": 1})
    stem_multiplier: int = field(default=1, metadata={"ge": 1, "le": 16})
    view_padding: Literal["circular", "zeros"] = "circular"
    frozen_share: float = field(default=0.2, metadata={"ge": 0, "lt": 1})
    alpha_learning_rate: float = field(default=3e-3, metadata={"gt": 0})
    lambda_learning_rate: float = field(default=0.05, metadata={"ge": 0})
    lambda_rule: Literal["log", "literal"] = "log"
    centre_alpha: bool = field(default=True, metadata=_DERIVATION)
    derivation: Literal["node", "edge"] = field(default="node", metadata=_DERIVATION)
    max_skips: int = field(default=2, metadata={"ge": 0, "le": MAX_SKIPS, **_DERIVATION})
    fusion_cells: bool = field(default=True, metadata=_DERIVATION)
    loss_weights: Literal["learned"] | tuple[float, float, float] = field(
        default="learned", metadata=_DERIVATION
    )
    search: TrainingConfig
    retrain: TrainingConfig

    def __post_init__(self) -> None:
        validate_cell_space(self.operations, self.node_count, self.backbone_cells, self.top_cell_count)
        if self.search_channels % self.channel_parts or self.search_channels < 2 * self.channel_parts:
            raise ValueError(
                "search_channels must be a multiple of channel_parts and at least 2 * channel_parts; "
                f"got search_channels={self.search_channels}, channel_parts={self.channel_parts}"
            )
        if self.loss_weights != "learned" and (self.loss_weights[0] <= 0 or min(self.loss_weights) < 0):
            raise ValueError(
                "loss_weights must not be negative, and the first must be above 0; "
                f"got loss_weights={list(self.loss_weights)}"
            )


PRESETS = {
    "smoke": SupernetSettings(
        search_channels=8,
        search=TrainingConfig(
            epochs=1, min_steps=12, max_steps=12, batch_size=16, learning_rate=1e-2, shift=1
        ),
        retrain=VIEW_PRESETS["smoke"],
    ),
    "quick": SupernetSettings(
        search=TrainingConfig(epochs=4, min_steps=100, learning_rate=5e-3), retrain=VIEW_PRESETS["quick"]
    ),
    "full": SupernetSettings(
        channel_parts=1,
        alpha_learning_rate=3e-4,
        search=TrainingConfig(epochs=50, min_steps=1000, learning_rate=3e-3, shift=8),
        retrain=VIEW_PRESETS["full"],
    ),
    "paper": SupernetSettings(
        channel_parts=1,
        stem_multiplier=3,
        view_padding="zeros",
        alpha_learning_rate=3e-4,
        lambda_rule="literal",
        centre_alpha=False,
        derivation="edge",
        max_skips=MAX_SKIPS,
        search=make_plain_sgd_config(epochs=50, batch_size=36, learning_rate=0.01, weight_decay=3e-4),
        retrain=VIEW_PRESETS["paper"],
    ),
}

# The paper fine-tunes with the weight decay of its pretraining.
_PAPER_FINETUNING = replace(VIEW_PRESETS["paper"], weight_decay=IMAGE_PRESETS["paper"].weight_decay)
FINETUNING_PRESETS = {"paper": replace(PRESETS["paper"], retrain=_PAPER_FINETUNING)}
