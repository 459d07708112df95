"""The checkpoint of one job, bound to the settings that produced it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from shapenas_trainables.storage.workspace import TrialWorkspace


class CheckpointMismatchError(ValueError):
    """A checkpoint was written under other settings."""


@dataclass(frozen=True)
class Checkpointer:
    """Loads and saves the checkpoint `name` in `workspace`, together with `settings`."""

    workspace: TrialWorkspace
    name: str
    settings: dict[str, str]

    def load_state(self) -> dict[str, Any]:
        """Return the checkpoint, or an empty dictionary if there is none.

        Raises:
            CheckpointMismatchError: If it has another value for one of the settings. A setting that only
                one release knows is not compared.
        """
        state = self.workspace.load_checkpoint(self.name) or {}
        differences = [
            f"{name} was {stored_value}, now {self.settings[name]}"
            for name, stored_value in state.get("settings", {}).items()
            if self.settings.get(name, stored_value) != stored_value
        ]
        if differences:
            raise CheckpointMismatchError(f"{self.name} belongs to other settings: {'; '.join(differences)}")
        return state

    def save_state(self, state: dict[str, Any]) -> None:
        """Save the `state` of unfinished work."""
        self.workspace.save_checkpoint(self.name, state | {"settings": self.settings})

    def save_final_state(self, state: dict[str, Any], files: Mapping[str, bytes] | None = None) -> None:
        """Save `files`, and then the `state` of finished work."""
        self.workspace.save_final_checkpoint(self.name, state | {"settings": self.settings}, files)
