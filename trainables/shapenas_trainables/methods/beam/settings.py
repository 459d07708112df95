"""Settings and presets of the beam search."""

from dataclasses import dataclass, field, replace
from typing import Literal

from shapenas_trainables.methods.generative.settings import PRESETS as GENERATIVE_PRESETS
from shapenas_trainables.methods.generative.settings import GenerativeSettings
from shapenas_trainables.training_config import TrainingConfig
from shapenas_trainables.training_presets import VOXEL_PRESETS


@dataclass(frozen=True, kw_only=True)
class BeamSettings:
    """The table `beam` of a study file.

    Attributes:
        width: The nodes that the beam keeps in each round.
        depth: The actions that each round looks ahead.
        min_rounds: The rounds before `tolerance` can stop the search.
        max_rounds: The maximum number of rounds.
        tolerance: The search stops when a round improves the best score by less.
        max_growth: The limit on a node's multiply-accumulates, as a multiple of the root's.
        rank_by: The metric that orders the nodes.
        max_pool: Whether pooling the top layer is an action.
        retrain_winner: Whether the best node is trained further.
        sigmoid: Whether activations are sigmoids instead of ReLUs.
        normalised: Whether the root is the batch-normalised one instead of the paper's.
        hidden_norm: Whether the hidden layer has batch normalisation.
        deepen_size: The kernel size of an added layer.
        hidden: The units of the hidden layer.
        dropout: The dropout probability.
        generative: The generative pretraining of the root.
        root: The training of the root.
        child: The training of every other node.
        retrain: The training of the best node.
    """

    width: int = field(default=2, metadata={"ge": 1, "le": 64})
    depth: int = field(default=2, metadata={"ge": 1, "le": 8})
    min_rounds: int = field(default=2, metadata={"ge": 1})
    max_rounds: int = field(default=2, metadata={"ge": 1})
    tolerance: float = field(default=0.001, metadata={"ge": 0})
    max_growth: float = field(default=1.8, metadata={"ge": 1})
    rank_by: Literal["loss", "accuracy", "training_gain"] = "loss"
    max_pool: bool = False
    retrain_winner: bool = True
    sigmoid: bool = False
    normalised: bool = True
    hidden_norm: bool = True
    deepen_size: Literal[1, 3, 5, 7] = 3
    hidden: int = field(default=128, metadata={"ge": 1, "le": 65536})
    dropout: float = field(default=0.2, metadata={"ge": 0, "lt": 1})
    generative: GenerativeSettings
    root: TrainingConfig
    child: TrainingConfig
    retrain: TrainingConfig

    def __post_init__(self) -> None:
        if self.generative.layers != "none" and (self.normalised or not self.sigmoid):
            raise ValueError(
                "generative pretraining needs sigmoid = true and normalised = false; "
                f"got sigmoid={self.sigmoid}, normalised={self.normalised}"
            )


def _make_fixed_schedule(step_count: int, learning_rate: float) -> TrainingConfig:
    return TrainingConfig(
        epochs=1, min_steps=step_count, max_steps=step_count, learning_rate=learning_rate, shift=1
    )


PRESETS = {
    "smoke": BeamSettings(
        width=1,
        max_growth=1.3,
        hidden=64,
        generative=GENERATIVE_PRESETS["smoke"],
        root=_make_fixed_schedule(150, 4e-3),
        child=_make_fixed_schedule(15, 1e-3),
        retrain=VOXEL_PRESETS["smoke"],
    ),
    "quick": BeamSettings(
        generative=GENERATIVE_PRESETS["quick"],
        root=TrainingConfig(epochs=1, min_steps=600, learning_rate=3e-3, shift=1),
        child=TrainingConfig(epochs=0.1, min_steps=60, learning_rate=5e-4, shift=1),
        retrain=VOXEL_PRESETS["quick"],
    ),
    "full": BeamSettings(
        max_rounds=5,
        max_growth=30,
        deepen_size=5,
        generative=GENERATIVE_PRESETS["full"],
        root=TrainingConfig(epochs=10, min_steps=2000, batch_size=64),
        child=TrainingConfig(epochs=2, min_steps=400, batch_size=64, learning_rate=5e-4),
        retrain=VOXEL_PRESETS["full"],
    ),
    "paper": BeamSettings(
        min_rounds=1,
        max_rounds=5,
        max_growth=60,
        rank_by="training_gain",
        sigmoid=True,
        normalised=False,
        hidden_norm=False,
        deepen_size=5,
        hidden=400,
        dropout=0,
        generative=GENERATIVE_PRESETS["paper"],
        root=VOXEL_PRESETS["paper"],
        child=replace(VOXEL_PRESETS["paper"], epochs=10, learning_rate=0.01),
        retrain_winner=False,
        retrain=VOXEL_PRESETS["paper"],
    ),
}
