"""Errors of the file system that holds the cache."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def report_cache_errors(path: Path) -> Iterator[None]:
    """Add `path` and a remedy to the `OSError` of a full or read-only cache, which often names no file."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EROFS):
            raise
        message = f"{error.strerror} in the cache (set SHAPENAS_CACHE to move it)"
        raise OSError(error.errno, message, str(path)) from error
