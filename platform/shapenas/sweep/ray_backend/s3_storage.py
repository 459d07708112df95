"""Storage that every node accesses directly: a shared directory, or an S3-compatible store."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from shapenas.utils.environment import override_environment
from shapenas_trainables.storage.files import LocalStorage, Storage

_S3_PREFIX = "s3://"


def open_storage(location: str) -> Storage:
    """Return the storage at `location`, which is a directory or `s3://BUCKET/PREFIX`."""
    if location.startswith(_S3_PREFIX):
        return _S3Storage(location.removeprefix(_S3_PREFIX))
    return LocalStorage(Path(location))


@dataclass(frozen=True)
class _S3Storage:
    """Holds only the path, so that each process takes the endpoint and keys from its own environment."""

    path: str

    def read(self, name: str) -> bytes | None:
        with suppress(FileNotFoundError), self._filesystem.open_input_stream(f"{self.path}/{name}") as stream:
            return bytes(stream.read())
        return None

    def write(self, files: Mapping[str, bytes]) -> None:
        for name, content in files.items():  # S3 publishes an object only when it is complete.
            with self._filesystem.open_output_stream(f"{self.path}/{name}") as stream:
                stream.write(content)

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._filesystem.delete_file(f"{self.path}/{name}")

    @property
    def _filesystem(self) -> Any:
        return _connect_to_bucket(self.path.partition("/")[0])


@cache
def _connect_to_bucket(bucket: str) -> Any:
    from pyarrow import fs

    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    if endpoint:
        region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION") or "us-east-1"
    else:
        region = fs.resolve_s3_region(bucket)
    # Without this variable, AWS's SDK asks the cloud metadata address for the region, even if one is given.
    with override_environment({"AWS_DEFAULT_REGION": region}):
        return fs.S3FileSystem(
            endpoint_override=endpoint,
            region=region,
            connect_timeout=10,
            request_timeout=60,
            retry_strategy=fs.AwsStandardS3RetryStrategy(max_attempts=5),
            allow_delayed_open=True,  # A small file then takes one request, not a multipart upload.
        )
