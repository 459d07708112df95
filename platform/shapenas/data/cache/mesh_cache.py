"""Tessellated CAD models on disk, so that each is meshed once for all commands and settings."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields

import numpy as np

from shapenas.data.cache_errors import report_cache_errors
from shapenas.geometry.shape import Shape
from shapenas.readers.registry import READER_REVISION, READER_VERSION
from shapenas_trainables.cache_directory import get_cache_directory
from shapenas_trainables.storage.files import atomic_write_path


def load_or_tessellate(key: bytes, tessellate: Callable[[], Shape]) -> Shape:
    """Return the shape cached under the content `key`, or else cache the result of `tessellate`."""
    from zipfile import BadZipFile

    path = get_cache_directory() / f"meshes-v{READER_VERSION}-r{READER_REVISION}" / f"{key.hex()}.npz"
    with suppress(FileNotFoundError, BadZipFile, EOFError), path.open("rb") as file, np.load(file) as arrays:
        return Shape(**{name: array if array.ndim else array.item() for name, array in arrays.items()})
    shape = tessellate()
    values = {
        field.name: value for field in fields(shape) if (value := getattr(shape, field.name)) is not None
    }
    with (
        report_cache_errors(path),
        atomic_write_path(path) as temporary_path,
        temporary_path.open("wb") as output_file,
    ):
        np.savez(output_file, **values)
    return shape
