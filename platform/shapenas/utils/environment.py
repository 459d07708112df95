"""Temporary changes to environment variables."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager


@contextmanager
def override_environment(values: Mapping[str, str]) -> Iterator[None]:
    """Set the environment variables in `values`, and restore only those on exit.

    `mock.patch.dict` clears and refills the whole environment, which other threads would see.
    """
    previous_values = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in previous_values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
