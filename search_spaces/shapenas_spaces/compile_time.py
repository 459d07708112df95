"""The time that each thread spends loading and compiling CPU kernels.

Only the first study on a machine compiles them, so reported durations leave that time out.
"""

import threading
import time


class _CompileTimer(threading.local):
    """A reentrant timer with one total per thread."""

    seconds = 0.0
    _depth = 0
    _start = 0.0

    def __enter__(self) -> None:
        if not self._depth:
            self._start = time.perf_counter()
        self._depth += 1

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if not self._depth:
            self.seconds += time.perf_counter() - self._start


COMPILE_TIMER = _CompileTimer()


def get_compile_seconds() -> float:
    """Return the seconds that this thread has spent on kernel compilation, including waiting for it."""
    return COMPILE_TIMER.seconds
