"""The backend that runs the CPU kernels.

It stores 2-D feature maps as (channel, height, width, image), and 3-D ones as (x, y, z, channel, image).
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from shapenas_spaces.backends.base import Backend
from shapenas_spaces.backends.cpu import matmul, occupancy, winograd
from shapenas_spaces.backends.cpu.fused_steps import move_images_first, move_images_last, run_steps
from shapenas_spaces.backends.cpu.steps import plan_steps
from shapenas_spaces.backends.cpu.winograd_plan import make_plan
from shapenas_spaces.layers.conv3d import ActivatedConv3d, OccupancyConv3d, space_to_depth

# Winograd's transformed filters are up to 22 times larger than the filters. Above this many values, torch's
# own convolution runs instead, to save memory.
_MAX_TRANSFORMED_FILTER_SIZE = 1 << 25


class CpuBackend(Backend):
    """Kernels for float32 tensors on the CPU. All other tensors take the reference path."""

    def run_layers(
        self,
        layers: Sequence[nn.Module],
        features: Tensor,
        scale: Tensor | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        if not layers or not _is_supported(features):
            return super().run_layers(layers, features, scale, residual)
        steps, remaining_layers = plan_steps(layers)
        if not remaining_layers:
            return run_steps(steps, features, scale, residual)
        if steps:
            return self.run_layers(remaining_layers, run_steps(steps, features), scale, residual)
        if len(layers) > 1:  # The first layer has no kernel.
            return self.run_layers(layers[1:], layers[0](features), scale, residual)
        return super().run_layers(layers, features, scale, residual)

    def run_conv3d(self, layer: nn.Module, features: Tensor) -> Tensor:
        if type(layer) is ActivatedConv3d and _is_supported(features):
            return _run_activated_conv3d(layer, features)
        if type(layer) is OccupancyConv3d and _is_supported(features):
            return _run_occupancy_conv3d(layer, features)
        return super().run_conv3d(layer, features)

    def multiply_matrices(self, left: Tensor, right: Tensor) -> Tensor:
        if not _is_supported(right):
            return super().multiply_matrices(left, right)
        return matmul.multiply_matrices(left, right)

    def convert_layout(self, features: Tensor) -> Tensor:
        if not _is_supported(features):
            return super().convert_layout(features)
        return move_images_first(move_images_last(features))

    def concatenate_channels(self, parts: Sequence[Tensor]) -> Tensor:
        if not _is_supported(parts[0]):
            return super().concatenate_channels(parts)
        return move_images_first(torch.cat([move_images_last(part) for part in parts]))

    def split_channels(self, features: Tensor, sizes: int | list[int]) -> list[Tensor]:
        if not _is_supported(features):
            return super().split_channels(features, sizes)
        return [move_images_first(part) for part in move_images_last(features).split(sizes)]

    def shuffle_channels(self, features: Tensor, groups: int) -> Tensor:
        if not _is_supported(features):
            return super().shuffle_channels(features, groups)
        grouped = torch.unflatten(move_images_last(features), 0, (groups, -1))
        return move_images_first(grouped.transpose(0, 1).flatten(0, 1))

    def mix_channel_blocks(self, features: Tensor, weights: Tensor) -> Tensor:
        if not _is_supported(features):
            return super().mix_channel_blocks(features, weights)
        planes = move_images_last(features)
        return move_images_first((weights @ planes.view(weights.shape[1], -1)).view(-1, *planes.shape[1:]))

    def average_positions(self, features: Tensor) -> Tensor:
        if not _is_supported(features):
            return super().average_positions(features)
        # A matrix product, since the gradient of `mean` would have another memory layout.
        planes = move_images_last(features).flatten(1, 2)
        channels, position_count, _ = planes.shape
        return (planes.new_full((channels, 1, position_count), 1 / position_count) @ planes).squeeze(1).T


def _is_supported(tensor: Tensor) -> bool:
    """Return whether the kernels can read `tensor`. Compilation and export trace only torch's operators."""
    is_tracing = torch.compiler.is_dynamo_compiling() or torch.compiler.is_exporting()
    return not is_tracing and tensor.is_cpu and tensor.dtype == torch.float32


def _run_activated_conv3d(layer: ActivatedConv3d, features: Tensor) -> Tensor:
    plan = make_plan(features.shape[2], layer.kernel_size[0], layer.stride[0], int(layer.padding[0]))
    if plan.filter_row_count * layer.in_channels * layer.out_channels > _MAX_TRANSFORMED_FILTER_SIZE:
        return layer.forward(features.contiguous(memory_format=torch.channels_last_3d))
    rows = features.permute(2, 3, 4, 1, 0).flatten(0, 2)
    sums = winograd.convolve(rows, layer.weight, plan) + layer.bias[:, None]
    return _to_features(layer.activate(sums, rows), plan.output_size)


def _run_occupancy_conv3d(layer: OccupancyConv3d, grids: Tensor) -> Tensor:
    if layer.sigmoid or grids.requires_grad or (blocks := occupancy.pack_blocks(grids[:, 0])) is None:
        return layer.forward(grids)
    filters = space_to_depth(layer.weight)
    rows = occupancy.convolve_blocks(blocks, filters, layer.bias)
    return _to_features(rows, len(blocks) - filters.shape[2] + 1)


def _to_features(rows: Tensor, side: int) -> Tensor:
    """Return `rows` (position, channel, image) indexed as (image, channel, x, y, z), without a copy."""
    return rows.view(side, side, side, *rows.shape[1:]).permute(4, 3, 0, 1, 2)
