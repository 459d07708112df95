"""Wall time without the compilation of kernels, which only a machine's first study needs."""

import time
from typing import Self

from shapenas_spaces.compile_time import get_compile_seconds


class Timer:
    """A context manager that measures its block. Afterwards `seconds` has the duration."""

    seconds: float

    def __enter__(self) -> Self:
        self._start = _read_clock()
        return self

    def __exit__(self, *_: object) -> None:
        self.seconds = _read_clock() - self._start


def _read_clock() -> float:
    return time.perf_counter() - get_compile_seconds()
