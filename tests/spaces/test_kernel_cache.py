"""Where numba kernels are cached, and the timing of their compilation."""

import importlib
import sys
import threading

import numba
import pytest

from shapenas_spaces.backends import load_backend
from shapenas_spaces.compile_time import get_compile_seconds

KERNEL_SOURCE = """
import numba
from shapenas_spaces.kernel_cache import enable_cache

@enable_cache
@numba.njit
def add_one(value):
    return value + 1
"""


@pytest.fixture
def load_kernel(tmp_path, monkeypatch):
    """Return a function that imports a kernel afresh, with `home` and `cache` in `tmp_path`."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("SHAPENAS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    (tmp_path / "example_kernel.py").write_text(KERNEL_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)

    def load():
        sys.modules.pop("example_kernel", None)
        return importlib.import_module("example_kernel").add_one

    yield load
    del sys.modules["example_kernel"]


@pytest.mark.parametrize(
    ("unwritable", "expected_directories"),
    [
        ([], ["__pycache__"]),
        (["__pycache__"], ["cache"]),
        (["__pycache__", "home"], ["cache"]),
        (["__pycache__", "cache"], ["home"]),
        (["__pycache__", "cache", "home"], []),
    ],
)
def test_kernel_is_cached_in_first_writable_directory(
    load_kernel, tmp_path, unwritable, expected_directories
):
    for name in unwritable:
        (tmp_path / name).touch()  # Unlike permissions, a file in the directory's place also stops root.

    assert load_kernel()(1) == 2
    assert [path.relative_to(tmp_path).parts[0] for path in tmp_path.rglob("*.nbi")] == expected_directories

    kernel = load_kernel()
    assert kernel(2) == 3
    assert kernel.stats.cache_hits.total() == len(expected_directories)


def test_compile_seconds_count_only_own_thread():
    load_backend("cpu")
    start = get_compile_seconds()
    thread = threading.Thread(target=numba.njit(lambda: 1))
    thread.start()
    thread.join()
    assert get_compile_seconds() == start

    numba.njit(lambda: 2)()
    assert get_compile_seconds() > start
