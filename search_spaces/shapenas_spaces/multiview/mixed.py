"""The supernet's cell, in which every edge is a weighted mixture of all operations."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

import torch
from torch import Tensor, nn

from shapenas_spaces.backends.base import BackendModule
from shapenas_spaces.layers.conv2d import ScaledBatchNorm2d
from shapenas_spaces.multiview.config import INPUT_COUNT, MacroConfig
from shapenas_spaces.multiview.operation_registry import DEFAULT_OPERATIONS, EdgeSpec
from shapenas_spaces.multiview.operations import (
    POOLS,
    LayerSequence,
    ReluOperation,
    build_operation,
    build_pool,
)


class MixedEdges(BackendModule):
    """The `edge_count` edges that leave one state, with each of `operations` batched over the edges.

    Operations without weights are computed once and shared. The mixture weight of any other built-in
    operation is the scale of its last batch normalisation.
    """

    def __init__(
        self, spec: EdgeSpec, edge_count: int, operations: Sequence[str] = DEFAULT_OPERATIONS
    ) -> None:
        super().__init__()
        spec = replace(spec, affine=False)
        self.channels = spec.channels
        self.wide, self.shared = nn.ModuleDict(), nn.ModuleDict()
        self.wide_columns: list[int] = []
        self.shared_columns: list[int] = []
        for column, name in enumerate(operations):
            if name in POOLS:
                norm = ScaledBatchNorm2d(spec.channels, affine=False)
                self.shared[name] = LayerSequence(build_pool(name, spec), norm)
                self.shared_columns.append(column)
            elif name == "skip" and spec.stride == 1:
                self.shared[name] = nn.Identity()
                self.shared_columns.append(column)
            elif name != "zero":
                # The prefix keeps a user's name, such as "values", from clashing with a ModuleDict method.
                key = name if name in DEFAULT_OPERATIONS else f"user_{name}"
                self.wide[key] = build_operation(name, spec, edge_count)
                self.wide_columns.append(column)

    def forward(self, features: Tensor, weights: Tensor) -> list[Tensor]:
        """Return each edge's output for `features`, mixed by `weights` (edge, operation)."""
        scales = weights.T.repeat_interleave(self.channels, dim=1).unbind()
        mixture = None
        if self.shared_columns:
            outputs = [operation(features) for operation in self.shared.values()]
            mixture = self.backend.mix_channel_blocks(
                self.backend.concatenate_channels(outputs), _select_columns(weights, self.shared_columns)
            )
        shared_input = self.backend.share_input(features)
        for column, operation in zip(self.wide_columns, self.wide.values(), strict=True):
            if isinstance(operation, ReluOperation):
                mixture = operation.run_shared(shared_input, scales[column], mixture)
            else:
                mixture = operation(features, scales[column], mixture)
        assert mixture is not None
        return self.backend.split_channels(mixture, self.channels)


class MixedCell(BackendModule):
    """A cell of `macro_config` whose edges from its inputs have `spec`.

    With `channel_parts` above 1, the operations process 1/`channel_parts` of the channels (PC-DARTS). The
    others bypass them and are averaged over a node's edges. A channel shuffle then selects different
    channels for the next node.
    """

    def __init__(self, macro_config: MacroConfig, spec: EdgeSpec, channel_parts: int) -> None:
        super().__init__()
        self.node_count, self.channel_parts = macro_config.node_count, channel_parts
        sources = [source for source, _ in macro_config.edges]
        self.edge_counts = [sources.count(state) for state in range(INPUT_COUNT + self.node_count - 1)]
        mixed_spec = replace(spec, channels=spec.channels // channel_parts)
        self.split_sizes = [mixed_spec.channels, spec.channels - mixed_spec.channels]
        self.leaving = nn.ModuleList(
            MixedEdges(
                mixed_spec if source < INPUT_COUNT else replace(mixed_spec, stride=1),
                edge_count,
                macro_config.operations,
            )
            for source, edge_count in enumerate(self.edge_counts)
        )
        self.bypass_input = build_operation("max_pool" if spec.stride > 1 else "skip", spec)

    def forward(self, prev_prev: Tensor, prev: Tensor, weights: Tensor) -> Tensor:
        """Return the concatenated nodes for `prev_prev` and `prev`, mixed by `weights` (edge, operation)."""
        backend, states = self.backend, [prev_prev, prev]
        node_inputs: list[list[Tensor]] = [[] for _ in range(self.node_count)]
        bypass_sum: Tensor | None = None
        for source, source_weights in enumerate(weights.split(self.edge_counts)):
            features = states[source]
            if self.channel_parts > 1:
                features, bypass = backend.split_channels(features, self.split_sizes)
                bypass = self.bypass_input(bypass) if source < INPUT_COUNT else bypass
                bypass_sum = bypass if bypass_sum is None else bypass_sum + bypass
            outputs = self.leaving[source](features, source_weights)
            for node, output in enumerate(outputs, self.node_count - len(outputs)):
                node_inputs[node].append(output)
            if source >= INPUT_COUNT - 1:  # This was the last source of the next node.
                state = reduce(torch.add, node_inputs[len(states) - INPUT_COUNT])
                if bypass_sum is not None:
                    state = backend.concatenate_channels([state, bypass_sum / len(states)])
                    state = backend.shuffle_channels(state, self.channel_parts)
                states.append(state)
        return backend.concatenate_channels(states[INPUT_COUNT:])


def _select_columns(matrix: Tensor, columns: list[int]) -> Tensor:
    """Return `matrix[:, columns]` for ascending `columns`, without copying an index tensor to the device."""
    if columns[-1] - columns[0] < len(columns):
        return matrix.narrow(1, columns[0], len(columns))
    return torch.stack([matrix[:, column] for column in columns], dim=1)
