"""Serving a model through MLflow."""

import json
import socket
import sys
import urllib.request
from base64 import b64encode
from contextlib import suppress
from pathlib import Path

import pytest

import shapenas
from shapenas.deploy.serving import detect_suffix
from tests.deploy.stored_models import MODEL_DIRECTORY
from tests.support.commands import start_process, wait_until


def test_detect_suffix_identifies_format_from_bytes(parts):
    assert all(detect_suffix(path.read_bytes()) == path.suffix for path in parts.glob("*/*/*"))


@pytest.mark.slow
def test_mlflow_server_parses_bytes_and_opens_no_path(gear_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    rows = [
        {"content": b64encode(content).decode(), "name": name}
        for content, name in [
            (gear_path.read_bytes(), gear_path.name),
            (gear_path.read_bytes(), ""),
            (str(gear_path).encode(), str(gear_path)),
            (b'{"buffers": [{"uri": "model.onnx", "byteLength": 9}]}', str(MODEL_DIRECTORY / "a.gltf")),
        ]
    ]
    body = json.dumps({"dataframe_records": rows}).encode()
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/invocations", body, {"Content-Type": "application/json"}
    )

    def request_predictions():
        assert server.poll() is None
        with suppress(ConnectionError), urllib.request.urlopen(request, timeout=60) as response:
            return json.load(response)["predictions"]

    def is_listening():
        with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
            return True
        assert server.poll() is None

    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    command = [
        "mlflow",
        "models",
        "serve",
        "-m",
        MODEL_DIRECTORY,
        "--env-manager",
        "local",
        "--port",
        str(port),
    ]
    with start_process(*command) as server:
        wait_until(is_listening)
        named, unnamed, *path_rows = wait_until(request_predictions)
    (expected,) = shapenas.load_model(MODEL_DIRECTORY).predict(gear_path)
    assert named == unnamed == {"label": expected.label, "confidence": expected.confidence, "error": None}
    assert all(row["label"] is None and row["error"] for row in path_rows)
