"""The entry point of the `shapenas` process."""

import atexit
import gc
import os
import sys
from typing import NoReturn

from shapenas.cli import main as cli


def main() -> NoReturn:
    """Run the CLI with `sys.argv`, and exit with its status."""
    gc.set_threshold(100_000)  # With the default, collections during library imports take seconds.
    exit_statuses: list[int] = []
    # Registered first, so that it runs after the libraries' exit handlers.
    atexit.register(_exit_without_finalization, exit_statuses)
    exit_statuses.append(cli.main())
    sys.exit(exit_statuses[0])


def _exit_without_finalization(exit_statuses: list[int]) -> None:
    """Skip interpreter finalization, which is slow. `gc.freeze` also would, but makes Triton report leaks."""
    if exit_statuses:
        try:
            sys.stdout.flush()
        finally:
            os._exit(exit_statuses[0])


if __name__ == "__main__":
    main()
