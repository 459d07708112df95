"""The search spaces by the name that `architecture.json` stores."""

import json

from shapenas_spaces.architecture import Architecture
from shapenas_spaces.multiview.architecture import MultiViewArchitecture
from shapenas_spaces.pooled.architecture import PooledArchitecture
from shapenas_spaces.voxel.architecture import VoxelArchitecture

_SPACES: dict[str, type[Architecture]] = {
    MultiViewArchitecture.space: MultiViewArchitecture,
    PooledArchitecture.space: PooledArchitecture,
    VoxelArchitecture.space: VoxelArchitecture,
}


def load_architecture(text: str) -> Architecture:
    """Return the architecture in `text`, the content of an `architecture.json`."""
    fields = json.loads(text)
    space = fields.get("space") if isinstance(fields, dict) else None
    if not isinstance(space, str) or space not in _SPACES:
        raise ValueError(f"unknown search space {space!r}; known: {', '.join(_SPACES)}")
    return _SPACES[space].from_json(text)
