"""The beam search in stock layers, training every node of every round's lookahead anew."""

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

from benchmarks.plain_training import ShiftedDataset, train_network
from benchmarks.workloads import read_all_rows
from shapenas_spaces.architecture import Outputs
from shapenas_spaces.cost import measure_cost
from shapenas_spaces.voxel.architecture import GRID_SIZE
from shapenas_spaces.voxel.morphisms import Deepen, Widen
from shapenas_trainables.methods.beam.architectures import make_default_root
from shapenas_trainables.training.losses import CLASSIFICATION_LOSS


class PlainConvolution(nn.Conv3d):
    def __init__(self, channels, layer):
        super().__init__(channels, layer.filters, layer.size, layer.stride, layer.padding)
        self.norm = nn.BatchNorm3d(layer.filters) if layer.norm else nn.Identity()
        self.residual = layer.residual

    def forward(self, x):
        y = self.norm(super().forward(x))
        return (y + x.repeat(1, y.shape[1] // x.shape[1], 1, 1, 1) if self.residual else y).relu_()


class PlainVoxelNetwork(nn.Module):
    def __init__(self, architecture):
        super().__init__()
        self.convolutions, channels, side = nn.ModuleList(), 1, architecture.grid
        for layer in architecture.layers:
            self.convolutions.append(PlainConvolution(channels, layer))
            channels, side = layer.filters, layer.compute_output_size(side)
        self.hidden = nn.Linear(side**3 * channels, architecture.hidden)
        self.hidden_norm = nn.BatchNorm1d(architecture.hidden) if architecture.hidden_norm else nn.Identity()
        self.dropout = nn.Dropout(architecture.dropout)
        self.classifier = nn.Linear(architecture.hidden, architecture.classes)

    def forward(self, grids):
        x = grids.unsqueeze(1)
        for convolution in self.convolutions:
            x = convolution(x)
        descriptor = self.hidden_norm(self.hidden(x.movedim(1, -1).flatten(1))).relu_()
        return Outputs(self.classifier(self.dropout(descriptor)), descriptor)


class PlainBeam:
    def __init__(self, settings, training, validation, channels, device):
        self.settings, self.device = settings, device
        self.training, self.validation = _unpack_dataset(training), _unpack_dataset(validation)
        self.rotations = validation.row_shape[0]
        self.root = make_default_root(settings, training.class_count, channels)
        self.actions = {"widen": Widen(), "deepen": Deepen(settings.deepen_size)}

    def search(self, beams):
        """Return the actions and the accuracy of each trained node. `beams` lists each round's states."""
        self.scores = []
        nodes = {(): self.train_node((), self.root, None, self.settings.root)}
        for beam in beams:
            nodes = {
                path: node
                for state in beam
                for path, node in self.look_ahead(state, *nodes[state], self.settings.depth)
                if len(path) == len(state) + 1
            }
        return self.scores

    def look_ahead(self, path, architecture, weights, depth):
        for name, action in self.actions.items() if depth else ():
            child = action.grow_architecture(architecture)
            if measure_cost(child).macs <= self.settings.max_growth * measure_cost(self.root).macs:
                node = self.train_node(
                    (*path, name), child, action.transfer_weights(architecture, weights), self.settings.child
                )
                yield (*path, name), node
                yield from self.look_ahead((*path, name), *node, depth - 1)

    def train_node(self, path, architecture, weights, config):
        network = PlainVoxelNetwork(architecture)
        if weights:
            network.load_state_dict(weights)
        train_network(
            network.to(self.device),
            [CLASSIFICATION_LOSS],
            ShiftedDataset(*self.training, 3, config.shift),
            config,
            self.device,
            1,
        )
        self.scores.append((path, self.compute_accuracy(network)))
        return architecture, network.cpu().state_dict()

    @torch.no_grad()
    def compute_accuracy(self, network):
        network.eval()
        is_correct = []
        for grids, labels in DataLoader(ShiftedDataset(*self.validation, 3, 0), 8 * self.rotations):
            votes = (
                network(grids.to(self.device).float())
                .logits.softmax(dim=1)
                .unflatten(0, (-1, self.rotations))
            )
            is_correct.append(votes.mean(dim=1).argmax(dim=1).cpu() == labels[:: self.rotations])
        return torch.cat(is_correct).float().mean().item()


def _unpack_dataset(dataset):
    grids = np.unpackbits(read_all_rows(dataset), axis=2).reshape(-1, GRID_SIZE, GRID_SIZE, GRID_SIZE)
    return grids, np.repeat(dataset.labels, dataset.row_shape[0])
