"""A trial's access to its data and its checkpoints."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shapenas_trainables.data.cached_dataset import CachedDataset
from shapenas_trainables.storage.checkpoints import (
    CorruptCheckpointError,
    deserialize_checkpoint,
    serialize_checkpoint,
)
from shapenas_trainables.storage.files import Storage


@dataclass(frozen=True)
class TrialWorkspace:
    """The workspace on the machine that has the data. The platform has a subclass for other nodes.

    Attributes:
        study_storage: The study's directory, which receives finished work.
        scratch_storage: Receives the checkpoints of unfinished work instead, if given.
    """

    study_storage: Storage
    scratch_storage: Storage | None = None

    def localize_dataset(self, dataset: CachedDataset) -> CachedDataset:
        """Return a data set with the samples of `dataset` that this machine can read."""
        return dataset

    def read_user_file(self, path: Path) -> bytes | None:
        """Return the content of `path` on the driver's machine, or None if it is not a file."""
        return path.read_bytes() if path.is_file() else None

    def load_checkpoint(self, name: str) -> dict[str, Any] | None:
        """Return the checkpoint `name`, or None if it does not exist.

        Raises:
            CorruptCheckpointError: If it is corrupt. It is renamed, so that a retry repeats its work.
        """
        for storage in filter(None, (self.scratch_storage, self.study_storage)):
            if (content := storage.read(name)) is None:
                continue
            try:
                return deserialize_checkpoint(content, name)
            except CorruptCheckpointError as error:
                storage.write({f"{name}.damaged": content})
                storage.remove(name)
                raise CorruptCheckpointError(
                    f"{name} is damaged; it now has the suffix .damaged, and a retry repeats its work"
                ) from error
        return None

    def save_checkpoint(self, name: str, state: dict[str, Any]) -> None:
        """Replace the checkpoint `name` of unfinished work with `state`."""
        (self.scratch_storage or self.study_storage).write({name: serialize_checkpoint(state)})

    def save_final_checkpoint(
        self, name: str, state: dict[str, Any], files: Mapping[str, bytes] | None = None
    ) -> None:
        """Write `files` to the study's directory, and then `state` as the checkpoint `name`."""
        self.study_storage.write({**(files or {}), name: serialize_checkpoint(state)})
        if self.scratch_storage:
            self.scratch_storage.remove(name)
