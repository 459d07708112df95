"""Weights of another training run, as the starting point of a network."""

from torch import Tensor

from shapenas_trainables.storage.checkpoints import deserialize_state


def load_backbone_weights(content: bytes) -> dict[str, Tensor]:
    """Return the weights in the `weights.pt` bytes `content`, without those of the classifiers."""
    weights = deserialize_state(content)
    return {name: tensor for name, tensor in weights.items() if not name.split(".")[0].endswith("classifier")}
