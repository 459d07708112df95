"""The multi-view networks as DARTS is usually written: a stock module for each operation and edge.

It is the reference for the tests and the baseline for the benchmarks.
"""

from functools import partial

import torch
from torch import nn
from torch.nn import functional

from benchmarks.plain_training import compute_plain_loss
from shapenas_spaces.architecture import Outputs
from shapenas_spaces.multiview.config import list_edges
from shapenas_spaces.multiview.genotype import CELL_KINDS
from shapenas_spaces.multiview.operation_registry import DEFAULT_OPERATIONS
from shapenas_trainables.training.losses import make_multiview_terms

EDGES = list_edges(node_count=4)


class CircularPad(nn.Module):
    """Circular padding along the views."""

    def __init__(self, rows):
        super().__init__()
        self.rows = rows

    def forward(self, x):
        views = x.shape[2]
        start = self.rows * views - self.rows
        return torch.cat([x] * (2 * self.rows + 1), dim=2)[:, :, start : start + views + 2 * self.rows]


def get_padding_arguments(size, dilation, padding_kind):
    """Return the padding layers, the kernel size and the zero padding. `padding_kind` is None for images."""
    padding_size = size // 2 * dilation
    if padding_kind is None:
        return [], (size, size), (padding_size, padding_size)
    return (
        ([CircularPad(padding_size)], (size, 1), 0)
        if padding_kind == "circular"
        else ([], (size, 1), (padding_size, 0))
    )


def build_separable_unit(channels, size, stride, dilation, padding_kind, affine):
    pad_layers, kernel, padding = get_padding_arguments(size, dilation, padding_kind)
    return [
        nn.ReLU(),
        *pad_layers,
        nn.Conv2d(channels, channels, kernel, stride, padding, dilation, groups=channels, bias=False),
        nn.Conv2d(channels, channels, 1, bias=False),
        nn.BatchNorm2d(channels, affine=affine),
    ]


class FactorizedReduce(nn.Module):
    def __init__(self, in_channels, out_channels, affine):
        super().__init__()
        self.even = nn.Conv2d(in_channels, out_channels - out_channels // 2, 1, stride=2, bias=False)
        self.odd = nn.Conv2d(in_channels, out_channels // 2, 1, stride=2, bias=False)
        self.norm = nn.BatchNorm2d(out_channels, affine=affine)

    def forward(self, x):
        x = x.relu()
        shifted = x[:, :, 1:, 1:]
        if x.shape[2] % 2 or x.shape[3] % 2:
            shifted = functional.pad(shifted, (0, 1, 0, 1))
        return self.norm(torch.cat([self.even(x), self.odd(shifted)], dim=1))


def build_operation(name, channels, stride, padding_kind, mixed):
    """Build the operation `name`. If `mixed`, batch norm has no affine, and also follows the pools."""
    if name == "skip":
        return nn.Identity() if stride == 1 else FactorizedReduce(channels, channels, affine=not mixed)
    if name.endswith("pool"):
        pad_layers, kernel, padding = get_padding_arguments(3, 1, padding_kind)
        kind = nn.MaxPool2d if name == "max_pool" else partial(nn.AvgPool2d, count_include_pad=False)
        norm = [nn.BatchNorm2d(channels, affine=False)] if mixed else []
        return nn.Sequential(*pad_layers, kind(kernel, stride, padding), *norm)
    size, dilation = int(name[-1]), 2 if name.startswith("dil") else 1
    strides = (stride,) if dilation == 2 else (stride, 1)
    return nn.Sequential(
        *(
            layer
            for unit_stride in strides
            for layer in build_separable_unit(channels, size, unit_stride, dilation, padding_kind, not mixed)
        )
    )


class MixedOp(nn.Module):
    def __init__(self, channels, stride, padding_kind):
        super().__init__()
        self.ops = nn.ModuleDict(
            {
                name: build_operation(name, channels, stride, padding_kind, mixed=True)
                for name in DEFAULT_OPERATIONS[:-1]
            }
        )

    def forward(self, x, weights):
        return sum(weights[DEFAULT_OPERATIONS.index(name)] * op(x) for name, op in self.ops.items())


class Cell(nn.Module):
    def __init__(
        self, kind, prev_prev, prev, channels, reduce_prev_prev, padding_kind, channel_parts, genotype
    ):
        super().__init__()

        def build_projection(inputs):
            return nn.Sequential(
                nn.ReLU(), nn.Conv2d(inputs, channels, 1, bias=False), nn.BatchNorm2d(channels)
            )

        self.kind, self.channel_parts, self.mixed_channels = kind, channel_parts, channels // channel_parts
        self.fit_older = (
            FactorizedReduce(prev_prev, channels, affine=True)
            if reduce_prev_prev
            else build_projection(prev_prev)
        )
        self.fit_newer = build_projection(prev)
        self.genotype = genotype
        if genotype:
            self.edges = nn.ModuleList(
                build_operation(name, channels, self.get_stride(source), padding_kind, mixed=False)
                for node in genotype
                for name, source in node
            )
        else:
            self.edges = nn.ModuleList(
                MixedOp(self.mixed_channels, self.get_stride(source), padding_kind) for source, _ in EDGES
            )

    def get_stride(self, source):
        return 2 if self.kind == "reduction" and source < 2 else 1

    def forward(self, prev_prev, prev, alpha):
        states = [self.fit_older(prev_prev), self.fit_newer(prev)]
        if self.genotype:
            for node, (first, second) in enumerate(self.genotype):
                left, right = self.edges[2 * node], self.edges[2 * node + 1]
                states.append(left(states[first.source]) + right(states[second.source]))
            return torch.cat(states[2:], dim=1)
        weights = alpha[CELL_KINDS.index(self.kind)].softmax(dim=1)
        for target in range(2, 6):
            states.append(
                sum(self.run_edge(source, target, states[source], weights) for source in range(target))
            )
        return torch.cat(states[2:], dim=1)

    def run_edge(self, source, target, x, weights):
        index = EDGES.index((source, target))
        if self.channel_parts == 1:
            return self.edges[index](x, weights[index])
        mixed = self.edges[index](x[:, : self.mixed_channels], weights[index])
        rest = x[:, self.mixed_channels :]
        if self.get_stride(source) == 2:
            rest = functional.max_pool2d(rest, 3, 2, 1)
        return functional.channel_shuffle(torch.cat([mixed, rest / target], dim=1), self.channel_parts)


class PlainNetwork(nn.Module):
    """The supernet, or a derived network if `cells` gives a genotype for each kind of cell."""

    def __init__(self, macro_config, channel_parts=1, cells=None):
        super().__init__()
        cells = cells or dict.fromkeys(CELL_KINDS)
        channels = macro_config.channels
        stem = channels * macro_config.stem_multiplier

        def build_stem_layers(inputs, outputs, layer):
            stride = macro_config.stem_strides[layer]
            return nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)

        self.stem = nn.Sequential(
            *build_stem_layers(1, stem // 2, 0), nn.ReLU(), *build_stem_layers(stem // 2, stem, 1)
        )
        self.stem_top = nn.Sequential(nn.ReLU(), *build_stem_layers(stem, stem, 2))
        self.cells = nn.ModuleList()
        prev_prev, prev, reduce_prev_prev = stem, stem, macro_config.stem_strides[2] == 2
        for kind in ("normal", "reduction", "normal", "reduction", "normal"):
            channels *= 2 if kind == "reduction" else 1
            self.cells.append(
                Cell(kind, prev_prev, prev, channels, reduce_prev_prev, None, channel_parts, cells[kind])
            )
            prev_prev, prev, reduce_prev_prev = prev, 4 * channels, kind == "reduction"
        padding_kind = "circular" if macro_config.circular else "zeros"
        self.cells.extend(
            Cell("fusion", prev, prev, channels, False, padding_kind, channel_parts, cells["fusion"])
            for _ in range(2)
        )
        self.view_classifier = nn.Linear(prev, macro_config.classes)
        self.descriptor_norm = nn.BatchNorm1d(prev)
        self.classifier = nn.Linear(prev, macro_config.classes)
        self.alpha = nn.Parameter(1e-3 * torch.randn(3, 14, 8)) if cells["normal"] is None else None

    def forward(self, views):
        prev_prev = self.stem(views.flatten(0, 1).unsqueeze(1))
        prev = self.stem_top(prev_prev)
        for cell in self.cells[:5]:
            prev_prev, prev = prev, cell(prev_prev, prev, self.alpha)
        features = [x.mean((2, 3)).view(*views.shape[:2], -1) for x in (prev_prev, prev)]
        prev_prev, prev = (x.transpose(1, 2).unsqueeze(3).contiguous() for x in features)
        for cell in self.cells[5:]:
            prev_prev, prev = prev, cell(prev_prev, prev, self.alpha)
        descriptor = self.descriptor_norm(prev.amax((2, 3)))
        return Outputs(
            self.classifier(descriptor), descriptor, self.view_classifier(features[1]), features[1]
        )


class PlainSearch:
    def __init__(self, macro_config, device):
        self.network = PlainNetwork(macro_config).to(device)
        self.loss_terms = make_multiview_terms([1 / 3] * 3)
        self.weights = [weight for weight in self.network.parameters() if weight is not self.network.alpha]
        self.weight_optimizer = torch.optim.SGD(self.weights, 0.01, momentum=0.9, weight_decay=3e-4)
        self.alpha_optimizer = torch.optim.Adam(
            [self.network.alpha], 3e-4, betas=(0.5, 0.999), weight_decay=1e-3
        )

    def step(self, alpha_batch, weight_batch):
        """Update α on `alpha_batch`, unless it is None, then the weights on `weight_batch`."""
        for optimizer, batch in ((self.alpha_optimizer, alpha_batch), (self.weight_optimizer, weight_batch)):
            if batch is not None:
                optimizer.zero_grad()
                compute_plain_loss(self.loss_terms, self.network(batch[0]), batch[1], 0.0).backward()
                if optimizer is self.weight_optimizer:
                    torch.nn.utils.clip_grad_norm_(self.weights, 5)
                optimizer.step()
