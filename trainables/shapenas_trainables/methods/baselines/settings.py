"""Settings and presets of the baselines."""

from dataclasses import dataclass, field, replace

from shapenas_trainables.methods.generative.settings import PRESETS as GENERATIVE_PRESETS
from shapenas_trainables.methods.generative.settings import GenerativeSettings
from shapenas_trainables.storage.files import SAFETENSORS_FILENAME
from shapenas_trainables.training_config import TrainingConfig
from shapenas_trainables.training_presets import VIEW_PRESETS, VOXEL_PRESETS


@dataclass(frozen=True, kw_only=True)
class MvcnnSettings:
    """The table `mvcnn` of a study file.

    Attributes:
        network: The image network: one of the built-in ResNets, or a timm model.
        pool_after: The layer after which the views are pooled. None pools the final features.
        weights: A directory or a Hugging Face repository with the image network's initial weights.
        retrain: The training of the network.
    """

    network: str = "resnet18"
    pool_after: str | None = None
    weights: str | None = field(default=None, metadata={"directory_file": SAFETENSORS_FILENAME})
    retrain: TrainingConfig


@dataclass(frozen=True, kw_only=True)
class DartsSettings:
    """The table `darts` of a study file. `retrain` is the training of the network."""

    retrain: TrainingConfig


@dataclass(frozen=True, kw_only=True)
class ShapenetsSettings:
    """The table `shapenets` of a study file.

    Attributes:
        sigmoid: Whether activations are sigmoids instead of ReLUs.
        generative: The generative pretraining of the network.
        retrain: The supervised training of the network.
    """

    sigmoid: bool
    generative: GenerativeSettings
    retrain: TrainingConfig

    def __post_init__(self) -> None:
        if self.generative.layers != "none" and not self.sigmoid:
            raise ValueError("generative pretraining needs sigmoid = true; got sigmoid=False")


def _adapt_to_large_network(preset: str, config: TrainingConfig) -> TrainingConfig:
    if preset == "smoke":
        config = replace(config, min_steps=20, max_steps=20, batch_size=8)
    # AdamW's usual rate for networks of this size. The searched ones have a thirtieth of their weights.
    return config if preset == "paper" else replace(config, learning_rate=1e-3)


MVCNN_PRESETS = {
    name: MvcnnSettings(retrain=_adapt_to_large_network(name, config))
    for name, config in VIEW_PRESETS.items()
}
DARTS_PRESETS = {name: DartsSettings(retrain=config) for name, config in VIEW_PRESETS.items()}
SHAPENETS_PRESETS = {
    name: ShapenetsSettings(
        sigmoid=name == "paper",
        generative=GENERATIVE_PRESETS[name],
        retrain=_adapt_to_large_network(name, config),
    )
    for name, config in VOXEL_PRESETS.items()
}
