"""Gives a trial on any node access to its data and checkpoints."""

import logging
import math
import os
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import batched
from pathlib import Path

import ray
from filelock import FileLock
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from shapenas.data.cache.row_cache import RowCache
from shapenas.errors import StudyError
from shapenas.study.manifest import MANIFEST_FILENAME
from shapenas.sweep.ray_backend.cluster import list_alive_nodes, make_worker_error
from shapenas.sweep.ray_backend.file_server import DriverFileClient
from shapenas.sweep.ray_backend.s3_storage import open_storage
from shapenas_trainables.cache_directory import get_cache_directory
from shapenas_trainables.data.cached_dataset import CachedDataset
from shapenas_trainables.storage.files import LocalStorage, Storage
from shapenas_trainables.storage.workspace import TrialWorkspace

logger = logging.getLogger(__name__)

_MAX_BYTES_PER_CALL = 16 << 20
_local_datasets: dict[CachedDataset, CachedDataset] = {}  # A worker process runs many trials.


@dataclass(frozen=True)
class RemoteWorkspace(TrialWorkspace):
    """A workspace that fetches data and the user's files from the driver's machine.

    Attributes:
        driver_files: The client of the driver's file server, which may also be the `study_storage`.
    """

    driver_files: DriverFileClient = field(kw_only=True)

    def localize_dataset(self, dataset: CachedDataset) -> CachedDataset:
        """Return `dataset` in this node's cache, after downloading the rows that the cache lacks."""
        if dataset not in _local_datasets:
            _local_datasets[dataset] = self._download_dataset(dataset)
        return _local_datasets[dataset]

    def read_user_file(self, path: Path) -> bytes | None:
        """Return the content of `path` on the driver's machine, or None if it is missing."""
        return self.driver_files.read_user_file(path)

    def _download_dataset(self, dataset: CachedDataset) -> CachedDataset:
        keys = self.driver_files.read_keys(dataset)
        cache_directory = dataset.path.parent
        if not os.access(cache_directory, os.W_OK):  # This node does not share the driver's cache.
            cache_directory = get_cache_directory() / cache_directory.name
        cache = RowCache(cache_directory, dataset.row_shape)
        with FileLock(cache.path.with_name("receiving.lock")):  # The node's other trials need the same rows.
            cache.refresh()
            missing_indices = {key: index for index, key in enumerate(keys) if key not in cache.row_indices}
            rows_per_call = max(1, _MAX_BYTES_PER_CALL // math.prod(dataset.row_shape))
            for indices in batched(missing_indices.values(), rows_per_call, strict=False):
                rows = self.driver_files.read_rows(dataset, indices)
                cache.add_rows({keys[index]: row for index, row in zip(indices, rows, strict=True)})
        return replace(dataset, path=cache.path, rows=tuple(cache.row_indices[key] for key in keys))


@contextmanager
def open_workspace(
    study_directory: Path, storage_location: str | None, *, is_local: bool
) -> Iterator[TrialWorkspace]:
    """Yield the workspace for the trials of a study, after checking that the nodes can use it.

    Args:
        study_directory: The directory of the study, on this machine.
        storage_location: A shared directory or an `s3://` URL for the checkpoints of unfinished trials.
        is_local: Whether the cluster is a private one on this machine.

    Raises:
        StudyError: If a node cannot use the storage, or workers cannot reach `study_directory`.
    """
    scratch_storage = open_storage(storage_location) if storage_location else None
    if scratch_storage:
        _check_storage(scratch_storage, is_local=is_local)
    if is_local:
        yield TrialWorkspace(LocalStorage(study_directory), scratch_storage)
        return
    with closing(DriverFileClient(study_directory)) as client:
        _check_file_server(client, study_directory)
        yield RemoteWorkspace(client, scratch_storage, driver_files=client)
        for node_address, byte_count in client.get_sent_bytes().items():
            logger.info("Sent %.2f MB of shapes to %s", byte_count / 1e6, node_address)


def _check_file_server(client: DriverFileClient, study_directory: Path) -> None:
    try:
        manifest = client.read(MANIFEST_FILENAME)
    except RayError as error:
        raise make_worker_error("Ray's workers cannot start", error) from None
    if manifest is None:
        raise StudyError(
            f"the Ray node on this machine cannot see {study_directory}; run shapenas in the node's container"
        )


def _check_storage(storage: Storage, *, is_local: bool) -> None:
    """Try all that trials do. An unshared directory would accept checkpoints, and lose them with its node."""
    probe_name = f".probe-{uuid.uuid4().hex}"
    try:
        storage.write({probe_name: b"shapenas"})
    except OSError as error:
        raise StudyError(f"cannot write to the storage: {error}") from None
    try:
        if is_local:
            if problem := _find_read_problem(storage, probe_name):
                raise StudyError(f"cannot use the storage: {problem}")
        else:
            _check_storage_on_nodes(storage, probe_name)
    except StudyError:
        with suppress(OSError):
            storage.remove(probe_name)
        raise
    try:
        storage.remove(probe_name)
    except OSError as error:
        raise StudyError(f"cannot delete from the storage: {error}") from None


def _check_storage_on_nodes(storage: Storage, probe_name: str) -> None:
    nodes = [node for node in list_alive_nodes() if node["Resources"].get("CPU")]
    check_node = ray.remote(num_cpus=0)(_find_read_problem)
    strategies = (NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in nodes)
    tasks = [
        check_node.options(scheduling_strategy=strategy).remote(storage, probe_name)
        for strategy in strategies
    ]
    for node, task in zip(nodes, tasks, strict=True):
        try:
            problem = ray.get(task)
        except RayTaskError as error:
            problem = str(error.cause)
        except RayError:  # The node has just died.
            continue
        if problem:
            raise StudyError(f"the node {node['NodeManagerAddress']} cannot use the storage: {problem}")


def _find_read_problem(storage: Storage, probe_name: str) -> str | None:
    try:
        if storage.read(probe_name) is None:
            return "it does not see the driver's files there"
    except OSError as error:
        return str(error)
    try:
        storage.read(f"{probe_name}.missing")  # Every trial first looks for a checkpoint.
    except OSError as error:
        return f"reading a missing file fails; on S3, grant s3:ListBucket on the bucket: {error}"
    return None
