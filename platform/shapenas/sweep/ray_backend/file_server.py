"""A Ray actor that serves the driver's files to other nodes. It does not import torch, so it stays small."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import ray
from numpy.typing import NDArray
from ray.exceptions import RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from shapenas.data.cache.row_cache import read_row_keys
from shapenas_trainables.data.cached_dataset import CachedDataset
from shapenas_trainables.storage.files import LocalStorage


class _DriverFileServer:
    def __init__(self, study_directory: Path) -> None:
        self._storage = LocalStorage(study_directory)
        self._sent_bytes: Counter[str] = Counter()

    def read(self, name: str) -> bytes | None:
        return self._storage.read(name)

    def write(self, files: Mapping[str, bytes]) -> None:
        self._storage.write(files)

    def remove(self, name: str) -> None:
        self._storage.remove(name)

    def read_user_file(self, path: Path) -> bytes | None:
        return LocalStorage(path.parent).read(path.name)

    def read_keys(self, dataset: CachedDataset) -> list[bytes]:
        return read_row_keys(dataset.path, dataset.rows)

    def read_rows(self, dataset: CachedDataset, node_address: str) -> NDArray[np.uint8]:
        rows = dataset.read_samples(np.arange(len(dataset)))
        self._sent_bytes[node_address] += rows.nbytes
        return rows

    def get_sent_bytes(self) -> dict[str, int]:
        return dict(self._sent_bytes)


class DriverFileClient:
    """Starts the file server. Any node can use a copy as a `Storage`, and to read data and the user's files.

    Args:
        study_directory: The directory that `read`, `write` and `remove` refer to.
        node_id: The node that has the files, by default the one of this process.
    """

    def __init__(self, study_directory: Path, node_id: str | None = None) -> None:
        node_id = node_id or ray.get_runtime_context().get_node_id()
        actor_class: Any = ray.remote(_DriverFileServer)
        self._server = actor_class.options(
            num_cpus=0,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node_id, soft=False),
            max_concurrency=8,
            max_restarts=3,
            max_task_retries=3,
        ).remote(study_directory)

    def read(self, name: str) -> bytes | None:
        """Return the content of the file `name` in the study directory, or None if it is missing."""
        content: bytes | None = _get_result(self._server.read.remote(name))
        return content

    def write(self, files: Mapping[str, bytes]) -> None:
        """Write `files` to the study directory, in order and each atomically."""
        _get_result(self._server.write.remote(files))

    def remove(self, name: str) -> None:
        """Delete the file `name` from the study directory, if it exists."""
        _get_result(self._server.remove.remote(name))

    def read_user_file(self, path: Path) -> bytes | None:
        """Return the content of `path` on the driver's machine, or None if it is missing."""
        content: bytes | None = _get_result(self._server.read_user_file.remote(path))
        return content

    def read_keys(self, dataset: CachedDataset) -> list[bytes]:
        """Return the content hash of each row of `dataset`."""
        return list(_get_result(self._server.read_keys.remote(dataset)))

    def read_rows(self, dataset: CachedDataset, indices: Sequence[int]) -> NDArray[np.uint8]:
        """Return the rows of `dataset` at `indices`."""
        subset, node_address = dataset.select_subset(indices), ray.util.get_node_ip_address()
        return np.asarray(_get_result(self._server.read_rows.remote(subset, node_address)))

    def get_sent_bytes(self) -> dict[str, int]:
        """Return the number of bytes that `read_rows` has sent, by node address."""
        return dict(_get_result(self._server.get_sent_bytes.remote()))

    def close(self) -> None:
        """Stop the file server."""
        ray.kill(self._server)


def _get_result(task: Any) -> Any:
    """Raise the server's own exception, so that callers can recognise a full disk."""
    try:
        return ray.get(task)
    except RayTaskError as error:
        raise error.cause from None
