"""Atomic file writes, and the names of a trial's files."""

import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

ARCHITECTURE_FILENAME = "architecture.json"
WEIGHTS_FILENAME = "weights.pt"
CHECKPOINT_FILENAME = "checkpoint.pt"
DESCRIPTORS_FILENAME = "descriptors.npz"
PRECISION_RECALL_FILENAME = "precision_recall.csv"
SAFETENSORS_FILENAME = "model.safetensors"

_PARTIAL_SUFFIX = ".shapenas-partial"


def get_trial_prefix(trial_name: str) -> str:
    """Return the directory of the trial `trial_name` relative to its study, with a trailing slash."""
    return f"trials/{trial_name}/"


def get_trial_directory(study_directory: Path, trial_name: str) -> Path:
    """Return the directory of the trial `trial_name` in `study_directory`."""
    return study_directory / get_trial_prefix(trial_name)


@contextmanager
def atomic_write_path(path: Path) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `path` if the block succeeds.

    Raises:
        OSError: If the write fails. The error names `path`, not the temporary file.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    # A UUID, because process ids repeat between the nodes of a shared file system.
    partial_path = path.with_name(f".{uuid.uuid4().hex}{_PARTIAL_SUFFIX}")
    try:
        yield partial_path
        with partial_path.open("r+b") as file:
            os.fsync(file.fileno())
        partial_path.replace(path)
    except OSError as error:
        if error.errno and error.filename in (None, str(partial_path)):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise
    finally:
        partial_path.unlink(missing_ok=True)


def remove_partial_files(study_directory: Path) -> None:
    """Delete the temporary files of killed writers. No process may be writing in `study_directory`."""
    for prefix in ("", "searches/", "samples/", get_trial_prefix("*")):
        for path in study_directory.glob(f"{prefix}.*{_PARTIAL_SUFFIX}*"):
            path.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    """Write `content` to `path` atomically."""
    with atomic_write_path(path) as partial_path:
        partial_path.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, as UTF-8."""
    write_bytes(path, text.encode(errors="backslashreplace"))


class Storage(Protocol):
    """A store of files under relative names, such as `searches/beam-seed0-c16.pt`."""

    def read(self, name: str) -> bytes | None:
        """Return the content of the file `name`, or None if it does not exist."""

    def write(self, files: Mapping[str, bytes]) -> None:
        """Write `files` in order, each one atomically."""

    def remove(self, name: str) -> None:
        """Delete the file `name` if it exists."""


@dataclass(frozen=True)
class LocalStorage:
    """A `Storage` in the directory `path`."""

    path: Path

    def read(self, name: str) -> bytes | None:
        """Return the content of the file `name`, or None if it does not exist."""
        try:
            return (self.path / name).read_bytes()
        except FileNotFoundError:
            return None

    def write(self, files: Mapping[str, bytes]) -> None:
        """Write `files` in order, each one atomically."""
        for name, content in files.items():
            write_bytes(self.path / name, content)

    def remove(self, name: str) -> None:
        """Delete the file `name` if it exists."""
        (self.path / name).unlink(missing_ok=True)


@dataclass(frozen=True)
class MemoryStorage:
    """A `Storage` in the dictionary `files`, for a trial whose checkpoints Ray Tune persists."""

    files: dict[str, bytes] = field(default_factory=dict, repr=False)

    def read(self, name: str) -> bytes | None:
        """Return the content of the file `name`, or None if it does not exist."""
        return self.files.get(name)

    def write(self, files: Mapping[str, bytes]) -> None:
        """Add or replace `files`."""
        self.files.update(files)

    def remove(self, name: str) -> None:
        """Delete the file `name` if it exists."""
        self.files.pop(name, None)
