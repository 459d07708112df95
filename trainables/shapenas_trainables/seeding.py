"""Random generators that depend on their purpose, and not on what ran before or in other threads."""

import hashlib
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import torch


def derive_seed(*seed_keys: int | str) -> int:
    """Return a 56-bit hash of `seed_keys`. Changing a key string changes every result that depends on it."""
    return int.from_bytes(hashlib.sha256(repr(seed_keys).encode()).digest()[:7], "little")


def make_generator(*seed_keys: int | str, device: "torch.device | str" = "cpu") -> "torch.Generator":
    """Return a new torch generator on `device`, seeded from `seed_keys`."""
    import torch  # Imported late, because the driver derives seeds without torch.

    return torch.Generator(device).manual_seed(derive_seed(*seed_keys))


def make_numpy_generator(*seed_keys: int | str) -> np.random.Generator:
    """Return a new NumPy generator, seeded from `seed_keys`."""
    return np.random.default_rng(derive_seed(*seed_keys))
