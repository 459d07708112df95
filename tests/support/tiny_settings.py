"""Settings with which a whole trial takes a second or two."""

from dataclasses import fields, replace

from shapenas_trainables.methods.registry import METHODS
from shapenas_trainables.training_config import TrainingConfig

STUDY = """
preset = "smoke"
views = { count = 4, size = 16 }
voxels = { rotations = 2 }

[supernet]
search = { min_steps = 4, max_steps = 4, batch_size = 8 }
retrain = { min_steps = 50, max_steps = 50, batch_size = 8 }

[beam]
hidden = 16
depth = 1
root = { min_steps = 10, max_steps = 10, batch_size = 8 }
child = { min_steps = 2, max_steps = 2, batch_size = 8 }
retrain = { min_steps = 50, max_steps = 50, batch_size = 8 }
"""


def make_tiny_settings(method, step_count=3, preset="smoke", **overrides):
    """Return the settings of `method` under `preset` with `overrides`, and `step_count` steps per stage."""
    defaults = METHODS[method].presets[preset]
    configs = {
        field.name: replace(
            getattr(defaults, field.name), min_steps=step_count, max_steps=step_count, batch_size=8
        )
        for field in fields(defaults)
        if field.type is TrainingConfig
    }
    configs["retrain"] = replace(configs["retrain"], orientation=1)  # Its head must be restored too.
    return replace(defaults, **(configs | overrides))


def make_shallow_settings(method, step_count=3):
    """Return `make_tiny_settings(method, step_count)`, with few and small cells for the supernet."""
    cell_space = {"node_count": 2, "backbone_cells": ("normal", "reduction"), "top_cell_count": 1}
    return make_tiny_settings(method, step_count, **(cell_space if method == "supernet" else {}))
