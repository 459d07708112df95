"""A persistent process for OpenCASCADE, which prints to standard output and may crash or hang."""

import atexit
import os
import pickle
import re
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from shapenas.geometry.limits import CAD_TIMEOUT_SECONDS
from shapenas.readers.parsed import ParsedGeometry
from shapenas.readers.scenes.gltf import read_glb

FileType = Literal["step", "iges"]

# cascadio converts STEP to meters and IGES to millimeters, whatever the file's own unit.
_OUTPUT_UNIT_MILLIMETERS = {"step": 1000, "iges": 1}
_MAX_FILES_PER_PROCESS = 200  # OpenCASCADE does not release all of a file's memory.
_LOGGED_DAMAGE = re.compile(rb"unresolved reference|fails count", re.IGNORECASE)


class DamagedEntitiesError(ValueError):
    """OpenCASCADE crashed on some entities, or could not parse or resolve them."""


class Tessellator:
    """Tessellates files one at a time, each within `timeout_seconds`. A failed process is replaced."""

    def __init__(self, timeout_seconds: float = CAD_TIMEOUT_SECONDS) -> None:
        self.timeout_seconds = timeout_seconds
        self.process: subprocess.Popen[bytes] | None = None
        self.file_count = 0  # Sent to the current process.
        self._lock = threading.Lock()

    def tessellate(self, content: bytes, file_type: FileType) -> ParsedGeometry:
        """Return the surface of the `file_type` file in `content`, in millimeters.

        Raises:
            DamagedEntitiesError: If some entities are missing or cannot be parsed, or the process crashes.
            ValueError: If the process times out, or finds no surface.
        """
        with self._lock:
            start_time = time.monotonic()
            try:
                glb, log = self._exchange(content, file_type)
            except EOFError, OSError, pickle.UnpicklingError:
                self.close()
                if time.monotonic() - start_time >= self.timeout_seconds:
                    raise ValueError(
                        f"meshing it takes over the limit of {self.timeout_seconds} seconds"
                    ) from None
                raise DamagedEntitiesError("it is damaged: OpenCASCADE stopped while meshing it") from None
            except BaseException:  # After an interrupt, the response would go to the next request.
                self.close()
                raise
        if _LOGGED_DAMAGE.search(log):
            raise DamagedEntitiesError("it is damaged: some of its entities are missing or cannot be parsed")
        if not glb or not len((mesh := read_glb(glb)).faces):
            raise ValueError("it is damaged, or holds no surface")
        vertices = _OUTPUT_UNIT_MILLIMETERS[file_type] * mesh.vertices  # The axes are still the file's.
        return replace(mesh, vertices=vertices, millimeters_per_unit=1.0, up=None, is_scan=False)

    def close(self) -> None:
        """Stop the process, if one is running."""
        process, self.process = self.process, None
        if process:
            with suppress(BrokenPipeError), process:
                process.kill()

    def _exchange(self, content: bytes, file_type: FileType) -> tuple[bytes, bytes]:
        if (
            self.process is None
            or self.process.poll() is not None
            or self.file_count >= _MAX_FILES_PER_PROCESS
        ):
            self.close()
            if not find_spec("cascadio"):
                raise ValueError(f"{file_type.upper()} needs `pip install cascadio`")
            command = [sys.executable, "-P", str(Path(__file__).with_name("worker.py"))]
            self.process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
            )
            self.file_count = 0
        assert self.process.stdin and self.process.stdout
        self.file_count += 1
        pickle.dump((content, file_type, self.timeout_seconds), self.process.stdin)
        self.process.stdin.flush()
        response: tuple[bytes, bytes] = pickle.load(self.process.stdout)
        return response


def get_tessellator() -> Tessellator:
    """Return this process's tessellator. A forked child gets its own."""
    return _create_tessellator(os.getpid())


@cache
def _create_tessellator(process_id: int) -> Tessellator:
    tessellator = Tessellator()

    @atexit.register
    def close_in_owner() -> None:
        if os.getpid() == process_id:  # A forked child inherits exit handlers.
            tessellator.close()

    return tessellator
