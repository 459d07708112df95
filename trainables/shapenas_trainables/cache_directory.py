"""The location of shapenas's caches."""

import os
from pathlib import Path


def get_cache_directory() -> Path:
    """Return `$SHAPENAS_CACHE`, or else the user's platform-specific cache directory."""
    if directory := os.environ.get("SHAPENAS_CACHE"):
        return Path(directory).absolute()
    import platformdirs  # Imported late, because `benchmarks.gpu_check` runs on images without it.

    return platformdirs.user_cache_path("shapenas").absolute()
