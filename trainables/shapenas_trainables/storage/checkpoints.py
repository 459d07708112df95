"""Serialisation of checkpoints, with checksums and without executable content."""

import io
import zipfile
from pathlib import Path
from typing import Any

import torch

from shapenas_trainables.storage.files import write_bytes
from shapenas_trainables.storage.migrations import CHECKPOINT_MIGRATIONS

CHECKPOINT_FORMAT = 2


class CorruptCheckpointError(ValueError):
    """A checkpoint is truncated, fails its checksum, or holds more than tensors and plain values."""


def serialize_state(state: dict[str, Any]) -> bytes:
    """Return `state` in the format of `torch.save`."""
    buffer = io.BytesIO()
    torch.save(state, buffer)
    return buffer.getvalue()


def deserialize_state(content: bytes) -> dict[str, Any]:
    """Return the dictionary in `content`, with its tensors on the CPU.

    Raises:
        CorruptCheckpointError: If `content` is not an intact result of `serialize_state`.
    """
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            if member := archive.testzip():  # torch writes checksums, but does not verify them
                raise ValueError(f"the checksum of {member} does not match")
        return dict(torch.load(io.BytesIO(content), map_location="cpu", weights_only=True))
    except MemoryError:
        raise
    except Exception as error:  # neither library has one exception type for corrupt input
        raise CorruptCheckpointError from error


def serialize_checkpoint(state: dict[str, Any]) -> bytes:
    """Return `state` as a checkpoint of the current format."""
    return serialize_state({"format": CHECKPOINT_FORMAT, **state})


def deserialize_checkpoint(content: bytes, name: str) -> dict[str, Any]:
    """Return the checkpoint in `content`, upgraded to the current format. Errors call it `name`."""
    state = deserialize_state(content)
    if (stored_format := state.pop("format", None)) not in range(1, CHECKPOINT_FORMAT + 1):
        raise ValueError(
            f"{name} has checkpoint format {stored_format}; this release reads 1 to {CHECKPOINT_FORMAT}"
        )
    for older_format in range(stored_format, CHECKPOINT_FORMAT):
        state = CHECKPOINT_MIGRATIONS[older_format](state)
    return state


def save_checkpoint(path: Path, state: dict[str, Any]) -> None:
    """Write `state` to `path` atomically."""
    write_bytes(path, serialize_checkpoint(state))


def load_checkpoint(path: Path) -> dict[str, Any] | None:
    """Return the checkpoint at `path`, or None if the file does not exist."""
    try:
        return deserialize_checkpoint(path.read_bytes(), str(path)) if path.exists() else None
    except CorruptCheckpointError as error:
        raise CorruptCheckpointError(f"{path} is damaged; delete it to repeat that work") from error
