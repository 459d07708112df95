"""Normalization of the paths that callers pass."""

from pathlib import Path

PathLike = str | Path


def resolve_path(path: PathLike) -> Path:
    """Return `path` as an absolute path, with `~` and symbolic links resolved."""
    return Path(path).expanduser().resolve()


def resolve_optional_path(path: PathLike | None) -> Path | None:
    """Return `resolve_path(path)`, or None if `path` is None."""
    return None if path is None else resolve_path(path)
