"""Upgrades of older checkpoint formats, applied at load."""

from collections.abc import Callable
from typing import Any

State = dict[str, Any]


def _upgrade_to_format_2(state: State) -> State:
    """Add the keys that format 1 lacks. Its checkpoints record no settings, so none are compared."""
    if "journal" not in state:  # a checkpoint of backbone pretraining
        return state
    state = {"settings": {}, "implementation": None} | state
    if "found" in state:
        state["found"] = {"retrain": True, "tensors": {}} | state["found"]
    if "tree" in state.get("search", {}):
        state["search"] = {"ahead": {}} | state["search"]
    return state


# Each function upgrades the format of its key to the next one.
CHECKPOINT_MIGRATIONS: dict[int, Callable[[State], State]] = {1: _upgrade_to_format_2}
