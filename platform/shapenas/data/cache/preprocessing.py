"""Encoding of files into the caches, on all local cores or on a cluster."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import batched, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shapenas.data.cache.content_hashes import combine_keys, hash_content, hash_files
from shapenas.data.cache.mesh_cache import load_or_tessellate
from shapenas.data.cache.row_cache import RowCache
from shapenas.data.discovery.file_types import explain_unsupported_type
from shapenas.data.discovery.shape_file import ShapeFile
from shapenas.data.representations import Encoder
from shapenas.errors import ShapeError
from shapenas.geometry.shape import Shape
from shapenas.readers.images import IMAGE_SUFFIXES, PrerenderedViews, parse_image
from shapenas.readers.registry import CAD_SUFFIXES, ContentReader, Up, parse_shape, read_content

logger = logging.getLogger(__name__)

Calls = Iterable[tuple[Any, ...]]
Executor = Callable[[Callable[..., Any], Calls], Iterable[Any]]  # Yields the results in any order.

_FILES_PER_TASK = 16
_MAX_READ_ATTEMPTS = 3
_PROGRESS_INTERVAL_SECONDS = 10


class _Job(NamedTuple):
    key: bytes
    paths: Sequence[Path]
    encoders: list[Encoder]


class _TaskResult(NamedTuple):
    job_count: int
    rows: dict[Encoder, dict[bytes, NDArray[np.uint8]]]
    causes: dict[bytes, str]  # Of the jobs whose content is not a usable shape.


def encode_files(
    directory: Path,
    files: Sequence[ShapeFile],
    caches: Mapping[Encoder, RowCache],
    up: Up,
    executor: Executor | None = None,
) -> tuple[dict[ShapeFile, bytes], list[ShapeError]]:
    """Add the missing rows of `files` to `caches`.

    A file that changes between hashing and parsing is hashed again. An unreadable file is replaced by the
    next of its `ShapeFile.alternatives`.

    Args:
        directory: The dataset's root, which selects the index of content keys.
        files: The samples.
        caches: The cache of each encoder.
        up: The files' up axis.
        executor: Runs the tasks. By default, they run on all local cores.

    Returns:
        The content key of each readable file, and the error of each other file.
    """
    keys: dict[ShapeFile, bytes] = {}
    errors: list[ShapeError] = []
    attempt_counts: Counter[ShapeFile] = Counter()
    while files:
        results = _hash_samples(directory, files, up)
        paths_by_key = {key: file.paths for file, key in results.items() if isinstance(key, bytes)}
        causes = _encode_missing_rows(paths_by_key, caches, up, executor)
        retries = []
        for file, result in results.items():
            if isinstance(result, ShapeError):
                error = result
            elif result in causes:
                error = ShapeError(file.path, causes[result])
            elif all(result in cache.row_indices for cache in caches.values()):
                keys[file] = result
                continue
            else:
                attempt_counts[file] += 1
                if attempt_counts[file] < _MAX_READ_ATTEMPTS:
                    retries.append(file)
                    continue
                error = ShapeError(file.path, "it keeps changing while it is read")
            if file.alternatives:
                logger.info("Reading %s instead of %s", file.alternatives[0].name, error)
                retries.append(replace(file, path=file.alternatives[0], alternatives=file.alternatives[1:]))
            else:
                errors.append(error)
        files = retries
    return keys, errors


def load_source(paths: Sequence[Path], read: ContentReader, up: Up) -> Shape | PrerenderedViews:
    """Parse one sample from `paths`, whose bytes `read` returns; `up` is the files' up axis."""
    if paths[0].suffix.lower() in IMAGE_SUFFIXES:
        return PrerenderedViews([parse_image(path, read(path)) for path in paths])
    return parse_shape(paths, read, up)


def _hash_samples(directory: Path, files: Sequence[ShapeFile], up: Up) -> dict[ShapeFile, bytes | ShapeError]:
    results: dict[ShapeFile, bytes | ShapeError] = {
        file: ShapeError(file.path, cause) for file in files if (cause := explain_unsupported_type(file.path))
    }
    supported_files = [file for file in files if file not in results]
    path_results = iter(hash_files(directory, [path for file in supported_files for path in file.paths]))
    for file in supported_files:
        file_results = list(islice(path_results, len(file.paths)))
        error = next((result for result in file_results if isinstance(result, ShapeError)), None)
        path_keys = [result for result in file_results if isinstance(result, bytes)]
        results[file] = error or combine_keys(file.paths, path_keys, up)
    return results


def _encode_missing_rows(
    paths_by_key: Mapping[bytes, Sequence[Path]],
    caches: Mapping[Encoder, RowCache],
    up: Up,
    executor: Executor | None,
) -> dict[bytes, str]:
    """Add the rows that `caches` lack, and return the error message of each unreadable key."""
    jobs = [
        _Job(key, paths, encoders)
        for key, paths in paths_by_key.items()
        if (encoders := [encoder for encoder, cache in caches.items() if key not in cache.row_indices])
    ]
    causes: dict[bytes, str] = {}
    if not jobs:
        return causes
    from tqdm import tqdm

    logger.info("Preparing %d file%s (new, changed, or unreadable before)", len(jobs), "s" * (len(jobs) > 1))
    tasks = list(batched(jobs, _FILES_PER_TASK, strict=False))
    results: Iterable[_TaskResult]
    if executor:  # Remote nodes cannot read the driver's files.
        results = executor(_run_task, ((task, up, [_read_job(job) for job in task]) for task in tasks))
    else:
        results = _map_in_processes(_run_task, ((task, up) for task in tasks), len(tasks))
    finished_count, last_log_time = 0, time.monotonic()
    with tqdm(total=len(jobs), unit=" files", leave=False, disable=None) as progress_bar:
        for result in results:
            for encoder, rows in result.rows.items():
                caches[encoder].add_rows(rows)
            causes |= result.causes
            finished_count += result.job_count
            progress_bar.update(result.job_count)
            # The bar is disabled unless standard error is a terminal.
            if progress_bar.disable and time.monotonic() - last_log_time >= _PROGRESS_INTERVAL_SECONDS:
                logger.info("Prepared %d of %d files", finished_count, len(jobs))
                last_log_time = time.monotonic()
    return causes


def _map_in_processes(function: Callable[..., Any], calls: Calls, max_workers: int) -> Iterable[Any]:
    import joblib  # A cached dataset opens without it.

    # Processes, since parsing holds the GIL. The short idle timeout releases their memory.
    worker_count = min(max_workers, joblib.cpu_count())
    pool = joblib.Parallel(worker_count, return_as="generator_unordered", idle_worker_timeout=5)
    results: Iterable[Any] = pool(joblib.delayed(function)(*call) for call in calls)
    return results


def _read_job(job: _Job) -> dict[Path, bytes] | None:
    """Return the content of each of `job.paths`, or None if one is no longer readable."""
    try:
        return {path: read_content(path) for path in job.paths}
    except ShapeError:
        return None


def _run_task(
    jobs: Sequence[_Job], up: Up, preloaded_contents: Sequence[Mapping[Path, bytes] | None] | None = None
) -> _TaskResult:
    """Encode `jobs`. One whose content no longer has its key yields neither rows nor a cause."""
    result = _TaskResult(len(jobs), {}, {})
    for (key, paths, encoders), contents in zip(
        jobs, preloaded_contents or map(_read_job, jobs), strict=True
    ):
        if (
            not contents
            or combine_keys(paths, [hash_content(path, contents[path]) for path in paths], up) != key
        ):
            continue
        try:
            source: Shape | PrerenderedViews
            if paths[0].suffix.lower() in CAD_SUFFIXES:
                source = load_or_tessellate(key, partial(parse_shape, paths, contents.__getitem__, up))
            else:
                source = load_source(paths, contents.__getitem__, up)
            for encoder in encoders:
                result.rows.setdefault(encoder, {})[key] = encoder.encode(source)
        except ShapeError as error:
            result.causes[key] = (
                error.cause if error.path == paths[0] else f"{error.path.name}: {error.cause}"
            )
        except ValueError as error:
            result.causes[key] = str(error)
    return result
