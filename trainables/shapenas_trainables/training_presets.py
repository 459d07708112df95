"""Training configurations by preset and input. Searched networks and baselines share them."""

from dataclasses import replace
from typing import Any

from shapenas_trainables.training_config import TrainingConfig, make_plain_sgd_config

_VIEW_OPTIONS: dict[str, Any] = {"clustering": 1, "orientation": 2, "stretch": 0.15}
_VOXEL_OPTIONS: dict[str, Any] = {
    "learning_rate": 5e-3,
    "class_balance": 1,
    "orientation": 1,
    "stretch": 0.15,
}

VIEW_PRESETS = {
    "smoke": TrainingConfig(
        epochs=1, min_steps=150, max_steps=150, batch_size=16, learning_rate=1e-2, shift=1
    ),
    "quick": TrainingConfig(epochs=12, min_steps=1000, batch_size=16, learning_rate=5e-3, **_VIEW_OPTIONS),
    "full": TrainingConfig(epochs=60, min_steps=3000, learning_rate=3e-3, shift=8, **_VIEW_OPTIONS),
    "paper": make_plain_sgd_config(epochs=50, batch_size=36, learning_rate=0.01, weight_decay=1e-3),
}
VOXEL_PRESETS = {
    "smoke": TrainingConfig(epochs=1, min_steps=150, max_steps=150, learning_rate=3e-3, shift=1),
    "quick": TrainingConfig(epochs=6, min_steps=3000, **_VOXEL_OPTIONS),
    "full": TrainingConfig(epochs=20, min_steps=4000, batch_size=64, **_VOXEL_OPTIONS),
    "paper": make_plain_sgd_config(epochs=30, batch_size=32, learning_rate=0.1, weight_decay=5e-4),
}
# For pretraining a backbone on single images.
IMAGE_PRESETS = {
    "smoke": TrainingConfig(
        epochs=1, min_steps=50, max_steps=50, batch_size=64, learning_rate=1e-2, mirror=True
    ),
    "quick": TrainingConfig(
        epochs=10, min_steps=500, batch_size=128, learning_rate=5e-3, shift=4, stretch=0.15, mirror=True
    ),
    "full": TrainingConfig(
        epochs=120, batch_size=512, learning_rate=5e-3, shift=16, stretch=0.2, mirror=True
    ),
    "paper": replace(
        make_plain_sgd_config(epochs=120, batch_size=800, learning_rate=0.1, weight_decay=3e-4),
        shift=16,
        mirror=True,
    ),
}
