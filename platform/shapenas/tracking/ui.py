"""Serves MLflow's user interface for a study."""

import logging
import os
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from shapenas.errors import StudyError
from shapenas.study.manifest import Manifest
from shapenas.tracking.store import get_experiment_key, get_server_page_url, resolve_store_url

logger = logging.getLogger(__name__)

EXPERIMENT_KEY_VARIABLE = "SHAPENAS_MLFLOW_EXPERIMENT_KEY"

_HOST = "127.0.0.1"  # The pages have no login.
_APP_NAME = "shapenas"  # The entry point of ui_app.py.
_ENVIRONMENT = {
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",  # Saves most of the start-up time and memory.
    "MLFLOW_ALLOW_MODEL_CODE_EXECUTION": "false",
    "MLFLOW_ENABLE_AI_GATEWAY": "false",
    "MLFLOW_ENABLE_ASSISTANT_SANDBOX": "true",  # Its chat panel could otherwise run commands here.
}


def serve_mlflow_ui(study_directory: Path, port: int, tracking_url: str | None) -> None:
    """Serve the study in `study_directory` on `port`. `tracking_url` supplies the database password."""
    manifest = Manifest.load(study_directory)
    if page_url := get_server_page_url(study_directory, manifest):
        logger.info("This study's runs are on a tracking server, which has its own pages: %s", page_url)
        return
    store_url = resolve_store_url(study_directory, manifest, tracking_url)
    try:
        socket.create_server((_HOST, port)).close()
    except (OSError, OverflowError) as error:
        raise StudyError(f"cannot listen on port {port} ({error}); choose another with --port") from None
    command = [sys.executable, "-m", "mlflow", "ui", "--host", _HOST, "--port", str(port), "--workers", "1"]
    command += [
        "--app-name",
        _APP_NAME,
        "--artifacts-destination",
        str(study_directory.absolute() / "mlartifacts"),
    ]
    # Not on the command line, where `ps` would show its password.
    environment = os.environ | _ENVIRONMENT | {"MLFLOW_BACKEND_STORE_URI": store_url}
    environment[EXPERIMENT_KEY_VARIABLE] = get_experiment_key(manifest)
    logger.info("MLflow will be at http://%s:%d in a few seconds. Ctrl-C stops it.", _HOST, port)
    # MLflow logs harmless tracebacks while it serves, so its output is shown only if it stops.
    # It imports from its working directory, which must therefore not be a study from someone else.
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        tempfile.TemporaryDirectory() as empty_directory,
    ):
        # In its own process group, so that its workers stop with it.
        server = subprocess.Popen(
            command, env=environment, cwd=empty_directory, stdout=log, stderr=log, process_group=0
        )
        try:
            if server.wait():
                log.seek(0)
                raise StudyError(f"MLflow stopped:\n{''.join(log.readlines()[-10:])}")
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGTERM)
            server.wait()
