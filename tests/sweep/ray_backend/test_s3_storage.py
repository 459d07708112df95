"""The S3 storage, against a loopback server that follows AWS's rule for missing keys.

`tests/cluster/proof.py` uses it with a complete S3 server.
"""

import os
import subprocess
import sys
import threading
import uuid
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import urlsplit

import pytest

from shapenas import StudyError
from shapenas.sweep.ray_backend.remote_workspace import open_workspace
from shapenas.sweep.ray_backend.s3_storage import open_storage
from tests.support.commands import ISOLATED_NETWORK_PREFIX, make_strace_prefix, parse_traced_addresses


class S3Handler(BaseHTTPRequestHandler):
    """Without the permission s3:ListBucket, AWS answers 403 for a missing key instead of 404."""

    @property
    def key(self):
        return urlsplit(self.path).path

    def do_PUT(self):
        self.server.objects[self.key] = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_reply(200)

    def do_GET(self):
        if self.key in self.server.objects:
            self.send_reply(200, self.server.objects[self.key])
        else:
            self.send_reply(404 if self.server.can_list_bucket else 403)

    do_HEAD = do_GET

    def do_DELETE(self):
        del self.server.objects[self.key]
        self.send_reply(204)

    def send_reply(self, status, content=b""):
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    with HTTPServer(("127.0.0.1", 0), S3Handler) as server:
        server.objects, server.can_list_bucket = {}, True
        server.location = f"s3://{uuid.uuid4().hex}/prefix"  # Connections are cached by bucket.
        for name, value in {
            "AWS_ENDPOINT_URL_S3": f"http://127.0.0.1:{server.server_port}",
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_REQUEST_CHECKSUM_CALCULATION": "when_required",  # Otherwise uploads are chunked.
        }.items():
            monkeypatch.setenv(name, value)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_storage_writes_reads_and_removes_files(server):
    storage = open_storage(server.location)
    assert storage.read("searches/beam.pt") is None
    storage.write({"searches/beam.pt": b"state"})
    assert storage.read("searches/beam.pt") == b"state"
    for _ in range(2):
        storage.remove("searches/beam.pt")
    assert storage.read("searches/beam.pt") is None


def test_bucket_without_list_permission_is_rejected_before_any_trial(server, tmp_path):
    with open_workspace(tmp_path, server.location, is_local=True) as workspace:
        assert workspace.scratch_storage

    server.can_list_bucket = False
    with (
        pytest.raises(StudyError, match="grant s3:ListBucket"),
        open_workspace(tmp_path, server.location, is_local=True),
    ):
        pass
    assert not any(server.objects.values())  # The probe is deleted.


@pytest.mark.slow
def test_custom_endpoint_is_only_address_contacted(tmp_path):
    script = (
        "from shapenas.sweep.ray_backend.s3_storage import open_storage; open_storage('s3://a/b').read('c')"
    )
    environment = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    environment |= {
        "AWS_ENDPOINT_URL": "http://127.0.0.1:9",
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
    }
    command = [
        *ISOLATED_NETWORK_PREFIX,
        *make_strace_prefix(tmp_path / "trace"),
        sys.executable,
        "-c",
        script,
    ]
    subprocess.run(command, env=environment, capture_output=True)  # Nothing listens there, so it fails.
    assert {address for _, address in parse_traced_addresses(tmp_path / "trace")} == {"127.0.0.1"}
