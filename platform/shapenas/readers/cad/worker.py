"""The script of the tessellation process. It imports nothing from shapenas, so that it starts quickly.

It answers each pickled (content, file type, timeout) on standard input with a pickled (GLB, log).
"""

import faulthandler
import os
import pickle
import sys
import tempfile


def serve_requests() -> None:
    """Tessellate files until standard input closes, which it does when the parent exits."""
    requests, responses = os.fdopen(0, "rb"), os.fdopen(os.dup(1), "wb")
    # cascadio would import trimesh, for a feature that is not used here; that takes most of a second.
    sys.modules["trimesh"] = None  # type: ignore[assignment]
    import cascadio

    with tempfile.TemporaryFile(buffering=0) as log:
        # OpenCASCADE reports damage only by printing.
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
        while requests.peek(1):
            content, file_type, timeout_seconds = pickle.load(requests)
            log.seek(0)
            log.truncate()
            # This watchdog needs no GIL, and also ends a process whose parent was killed.
            faulthandler.dump_traceback_later(timeout_seconds, exit=True, file=2)
            glb = cascadio.load(
                content, file_type, tol_linear=0.01, tol_angular=0.25, tol_relative=True, use_parallel=False
            )
            faulthandler.cancel_dump_traceback_later()
            log.seek(0)
            pickle.dump((glb, log.read()), responses)
            responses.flush()


if __name__ == "__main__":
    serve_requests()
