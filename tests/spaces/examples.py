"""Small architectures of every space, and inputs for them."""

from dataclasses import replace

import torch

from shapenas_spaces import MultiViewArchitecture, PooledArchitecture, VoxelArchitecture
from shapenas_spaces.multiview.genotype import Edge
from shapenas_spaces.voxel.morphisms import Deepen, Pool, Widen

# Every built-in operation occurs in it.
CELL = (
    (Edge("sep_3", 0), Edge("sep_5", 1)),
    (Edge("sep_3", 0), Edge("dil_5", 1)),
    (Edge("skip", 0), Edge("max_pool", 1)),
    (Edge("avg_pool", 0), Edge("dil_3", 2)),
)
MULTIVIEW = MultiViewArchitecture(
    classes=10, views=6, image_size=16, channels=6, normal=CELL, reduction=CELL, fusion=CELL
)
SHALLOW_MULTIVIEW = replace(MULTIVIEW, backbone_cells=("reduction",), top_cell_count=1)
ONE_NODE_MULTIVIEW = replace(SHALLOW_MULTIVIEW, node_count=1, **dict.fromkeys(MULTIVIEW.cells, CELL[:1]))
POOLED = PooledArchitecture(classes=10, views=2, image_size=16, network="resnet18", pool_after="layer1")

_ROOT = VoxelArchitecture.make_normalized_root(classes=10, channels=2, hidden=8, dropout=0)
VOXEL = Pool().grow_architecture(Widen().grow_architecture(Deepen(3).grow_architecture(_ROOT)))


def make_inputs(architecture, batch_size=4):
    """Return random binary inputs for `architecture`, by name."""
    return {
        name: (torch.rand(batch_size, *spec.shape) < 0.3).to(spec.dtype)
        for name, spec in architecture.input_specs.items()
    }
