"""The multi-view network. The supernet and a derived network differ only in their cells."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from shapenas_spaces.architecture import Outputs
from shapenas_spaces.backends.base import BackendModule
from shapenas_spaces.layers.conv2d import GroupedConv2d, ScaledBatchNorm2d
from shapenas_spaces.layers.kernel_spec import KernelSpec
from shapenas_spaces.multiview.config import MacroConfig
from shapenas_spaces.multiview.operation_registry import EdgeSpec
from shapenas_spaces.multiview.operations import FactorizedReduce, LayerSequence

# Maps the kind of a cell, and the spec of the edges from its inputs, to the cell.
CellFactory = Callable[[str, EdgeSpec], nn.Module]


class MultiViewNetwork(BackendModule):
    """The stem, cells and classifiers of `macro_config`. `build_cell` creates each cell."""

    def __init__(self, macro_config: MacroConfig, build_cell: CellFactory) -> None:
        super().__init__()
        channels = macro_config.channels
        stem_channels = channels * macro_config.stem_multiplier
        strides = macro_config.stem_strides
        self.stem = LayerSequence(
            *_build_stem_layers(1, stem_channels // 2, strides[0]),
            nn.ReLU(),
            *_build_stem_layers(stem_channels // 2, stem_channels, strides[1]),
        )
        self.stem_top = LayerSequence(
            nn.ReLU(), *_build_stem_layers(stem_channels, stem_channels, strides[2])
        )

        self.cell_layout = macro_config.cell_layout
        self.fuses_views = "fusion" in self.cell_layout
        self.backbone, self.fusion = nn.ModuleList(), nn.ModuleList()
        input_channels, is_prev_reduced = (stem_channels, stem_channels), strides[2] > 1
        for index, kind in enumerate(self.cell_layout):
            stride, along_views = 2 if kind == "reduction" else 1, kind == "fusion"
            channels *= stride
            cell = build_cell(
                kind, EdgeSpec(channels, stride, along_views, along_views and macro_config.circular)
            )
            stages = self.backbone if index < len(macro_config.backbone_cells) else self.fusion
            # A fusion cell reads spatial means, which have equal sizes even after a reduction.
            stages.append(_Stage(input_channels, channels, is_prev_reduced and not along_views, cell))
            input_channels = input_channels[1], macro_config.node_count * channels
            is_prev_reduced = stride > 1

        feature_count = input_channels[1]
        self.view_classifier = nn.Linear(feature_count, macro_config.classes)
        self.descriptor_norm = nn.BatchNorm1d(feature_count)
        self.classifier = nn.Linear(feature_count, macro_config.classes)

    def forward(self, views: Tensor) -> Outputs:
        """Classify `views`, which is (batch, view, height, width) with values from 0 to 1."""
        batch_size, view_count, height, width = views.shape

        def average_each_view(features: Tensor) -> Tensor:
            return torch.unflatten(self.backend.average_positions(features), 0, (batch_size, view_count))

        prev_prev = self.stem(views.reshape(-1, height, width, 1).permute(0, 3, 1, 2))  # Channels-last.
        prev = self.stem_top(prev_prev)
        for stage, kind in zip(self.backbone, self.cell_layout, strict=False):
            prev_prev, prev = prev, stage(prev_prev, prev, *self._get_cell_arguments(kind))

        view_means = [average_each_view(prev_prev), average_each_view(prev)]
        if self.fuses_views:  # Each shape becomes a feature map of (view, 1).
            prev_prev, prev = [
                self.backend.convert_layout(means.unsqueeze(2).permute(0, 3, 1, 2)) for means in view_means
            ]
        for stage in self.fusion:
            prev_prev, prev = prev, stage(prev_prev, prev, *self._get_cell_arguments(self.cell_layout[-1]))
        pooled = prev.amax((2, 3)) if self.fuses_views else average_each_view(prev).amax(1)
        descriptor, view_features = self.descriptor_norm(pooled), view_means[1]
        return Outputs(
            self.classifier(descriptor), descriptor, self.view_classifier(view_features), view_features
        )

    def _get_cell_arguments(self, kind: str) -> tuple[Tensor, ...]:
        """Return the arguments that a cell of `kind` takes after its two inputs."""
        return ()


class _Stage(nn.Module):
    """A cell, after the layers that bring its two inputs to one resolution and to `channels`."""

    def __init__(
        self, input_channels: tuple[int, int], channels: int, reduce_prev_prev: bool, cell: nn.Module
    ) -> None:
        super().__init__()
        build_older = FactorizedReduce if reduce_prev_prev else _build_projection
        self.fit_older = build_older(input_channels[0], channels)
        self.fit_newer = _build_projection(input_channels[1], channels)
        self.cell = cell

    def forward(self, prev_prev: Tensor, prev: Tensor, *cell_arguments: Tensor) -> Tensor:
        result: Tensor = self.cell(self.fit_older(prev_prev), self.fit_newer(prev), *cell_arguments)
        return result


def _build_projection(in_channels: int, out_channels: int) -> nn.Module:
    return LayerSequence(nn.ReLU(), GroupedConv2d(in_channels, out_channels), ScaledBatchNorm2d(out_channels))


def _build_stem_layers(in_channels: int, out_channels: int, stride: int) -> list[nn.Module]:
    convolution = GroupedConv2d(in_channels, out_channels, kernel_spec=KernelSpec(3, stride))
    return [convolution, ScaledBatchNorm2d(out_channels)]
