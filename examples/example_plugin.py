"""A plugin with one operation and one search method. From this directory:

shapenas run --preset smoke --plugin example_plugin --method widths --out runs/widths
shapenas run --preset smoke --plugin example_plugin --method supernet --out runs/dense \
    --set 'supernet.operations=["zero", "skip", "sep_3", "dense_3"]'
"""

from dataclasses import dataclass

from torch import nn

import shapenas
from shapenas_spaces import VoxelArchitecture
from shapenas_trainables.evaluation.evaluator import evaluate_network
from shapenas_trainables.methods.base import Candidate, SearchResult
from shapenas_trainables.methods.spec import Method
from shapenas_trainables.seeding import make_generator
from shapenas_trainables.training.losses import CLASSIFICATION_LOSS
from shapenas_trainables.training.trainer import Trainer
from shapenas_trainables.training_config import TrainingConfig
from shapenas_trainables.training_presets import VOXEL_PRESETS


def make_dense_convolution(edge):
    """Return ReLU, a 3×3 convolution and batch normalisation for the `EdgeSpec` `edge`."""
    return nn.Sequential(
        nn.ReLU(),
        nn.Conv2d(edge.channels, edge.channels, 3, edge.stride, padding=1, bias=False),
        nn.BatchNorm2d(edge.channels, affine=edge.affine),
    )


@dataclass(frozen=True, kw_only=True)
class WidthSettings:
    """The table `widths` of a study file: the hidden sizes to try, and the training of the best."""

    hidden: tuple[int, ...] = (32, 128)
    retrain: TrainingConfig


class WidthSearch:
    """Trains a voxel network for one epoch with each hidden size of `settings`, on the data of `context`."""

    def __init__(self, settings, context):
        class_count = context.train.dataset.class_count
        self.architectures = [
            VoxelArchitecture.make_root(class_count, context.channels, hidden) for hidden in settings.hidden
        ]
        self.context, self.scores = context, []

    @property
    def progress(self):
        return len(self.scores) / len(self.architectures)

    @property
    def done(self):
        return self.progress == 1

    def step(self):
        context, architecture = self.context, self.architectures[len(self.scores)]
        network = architecture.build(context.implementation.backend, make_generator(context.seed))
        config = TrainingConfig(epochs=1)
        Trainer(
            network,
            [CLASSIFICATION_LOSS],
            context.train,
            config,
            context.seed,
            implementation=context.implementation,
        ).run_epoch()
        self.scores.append(evaluate_network(network, context.validation, "val"))
        return self.scores[-1]

    def get_candidates(self):
        return [
            Candidate(f"hidden{architecture.hidden}", None, architecture, scores)
            for architecture, scores in zip(self.architectures, self.scores, strict=False)
        ]

    def get_result(self):
        best = max(self.get_candidates(), key=lambda candidate: candidate.metrics["val_accuracy"])
        return SearchResult(best.architecture, candidate=best.name)

    def state_dict(self):
        return {"scores": self.scores}

    def load_state_dict(self, state):
        self.scores = state["scores"]


shapenas.register_operation("dense_3", make_dense_convolution)
shapenas.register_method(
    Method(
        name="widths",
        input="voxels",
        presets={preset: WidthSettings(retrain=config) for preset, config in VOXEL_PRESETS.items()},
        search=WidthSearch,
    )
)
