"""Encoded shapes on disk: one append-only file for each encoder and its settings."""

import errno
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from shapenas.data.cache_errors import report_cache_errors
from shapenas.data.representations import Encoder
from shapenas.readers.registry import READER_REVISION, READER_VERSION
from shapenas_trainables.cache_directory import get_cache_directory

CACHE_FORMAT = 1
_KEY_BYTES = 32
_KEYS_FILENAME = "keys.bin"


def get_input_version(encoder: Encoder) -> str:
    """Return the version of the code that converts a file to a row of `encoder`."""
    return f"{READER_VERSION}.{encoder.version}"


def open_cache(encoder: Encoder) -> RowCache:
    """Open the cache of `encoder`, creating it if necessary."""
    settings = encoder.cache_name + ("" if encoder.upright else "-anypose")
    name = f"{encoder.name}-{settings}-v{CACHE_FORMAT}.{get_input_version(encoder)}-r{READER_REVISION}"
    return RowCache(get_cache_directory() / name, encoder.row_shape)


def read_row_keys(path: Path, row_indices: Iterable[int]) -> list[bytes]:
    """Return the content keys of `row_indices` in the cache whose rows file is `path`."""
    keys = path.with_name(_KEYS_FILENAME).read_bytes()
    return [keys[index * _KEY_BYTES : (index + 1) * _KEY_BYTES] for index in row_indices]


class RowCache:
    """An append-only store of fixed-size rows in `directory`, addressed by content key.

    A running trial's row indices stay valid while other processes append. A row is committed once its key
    is written, and keys are synced after their rows, so a killed process loses only its last batch.

    Attributes:
        path: The file of rows.
        row_indices: The row index of each content key.
    """

    def __init__(self, directory: Path, row_shape: tuple[int, ...]) -> None:
        self.path = directory / "rows.bin"
        self._keys_path = directory / _KEYS_FILENAME
        self._lock = FileLock(directory / "lock")
        self._row_bytes = math.prod(row_shape)
        self._row_count = 0
        self.row_indices: dict[bytes, int] = {}
        with report_cache_errors(directory):
            directory.mkdir(parents=True, exist_ok=True)
            with self._lock:
                self.path.touch()
                self._keys_path.touch()
                self._read_new_keys()

    def read_rows(self, row_indices: Sequence[int]) -> NDArray[np.uint8]:
        """Return the rows at `row_indices`, with dimensions (row, byte)."""
        rows = np.empty((len(row_indices), self._row_bytes), np.uint8)
        with self.path.open("rb", buffering=0) as file:
            for row, index in zip(rows, row_indices, strict=True):
                file.seek(index * self._row_bytes)
                if file.readinto(row) != self._row_bytes:
                    raise OSError(errno.EIO, f"The cache is truncated before row {index}", str(self.path))
        return rows

    def refresh(self) -> None:
        """Index the rows that other processes have appended."""
        with self._lock:
            self._read_new_keys()

    def add_rows(self, rows: Mapping[bytes, NDArray[np.uint8]]) -> None:
        """Append those of `rows` whose content keys are not yet cached."""
        with self._lock:
            self._read_new_keys()
            new_rows = {key: row for key, row in rows.items() if key not in self.row_indices}
            content = b"".join(row.tobytes() for row in new_rows.values())
            _write_at(self.path, self._row_count * self._row_bytes, content)
            _write_at(self._keys_path, self._row_count * _KEY_BYTES, b"".join(new_rows))
            self._read_new_keys()

    def _read_new_keys(self) -> None:
        committed_count = min(
            self._keys_path.stat().st_size // _KEY_BYTES, self.path.stat().st_size // self._row_bytes
        )
        # A key whose row was lost must not address the next row that is appended.
        os.truncate(self._keys_path, committed_count * _KEY_BYTES)
        with self._keys_path.open("rb") as keys:
            keys.seek(self._row_count * _KEY_BYTES)
            for index in range(self._row_count, committed_count):
                self.row_indices[keys.read(_KEY_BYTES)] = index
        self._row_count = committed_count


def _write_at(path: Path, offset: int, content: bytes) -> None:
    with report_cache_errors(path), path.open("r+b") as file:
        file.seek(offset)
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
