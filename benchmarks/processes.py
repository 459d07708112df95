"""Runs a command and samples its memory use."""

import subprocess
import tempfile
from contextlib import suppress

import psutil


def run_with_peak_memory(command, environment=None):
    """Run `command` in `environment`, and return the peak total PSS of its process tree, in megabytes."""
    peak_bytes = 0
    with (
        tempfile.TemporaryFile("w+") as log,
        psutil.Popen(command, env=environment, stdout=log, stderr=log) as process,
    ):
        while not _wait_for_exit(process, timeout_seconds=3):
            with suppress(psutil.Error):  # A process exited after it was listed.
                sizes = [member.memory_full_info() for member in (process, *process.children(recursive=True))]
                peak_bytes = max(peak_bytes, sum(getattr(size, "pss", size.uss) for size in sizes))
        if process.returncode:
            log.seek(0)
            raise RuntimeError(f"{subprocess.list2cmdline(command)} failed:\n{log.read()}")
    return peak_bytes / 1e6


def _wait_for_exit(process, timeout_seconds):
    with suppress(psutil.TimeoutExpired):
        process.wait(timeout_seconds)
        return True
    return False
