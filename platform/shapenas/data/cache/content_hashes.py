"""Content keys (SHA-256 hashes), indexed between runs so that opening a dataset does not read all of it."""

import hashlib
import json
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from filelock import FileLock

from shapenas.data.cache_errors import report_cache_errors
from shapenas.errors import ShapeError
from shapenas.readers.registry import Y_UP_SUFFIXES, Up, read_content
from shapenas_trainables.cache_directory import get_cache_directory

INDEX_FORMAT = 1
# A second write within one tick of the file system's clock, up to 2 s, may not change the timestamps.
_MIN_FILE_AGE_NANOSECONDS = 3 * 10**9
_STAT_FIELD_COUNT = 4


def hash_content(path: Path, content: bytes) -> bytes:
    """Return the key of the `content` of `path`. Of the name, it covers the suffix, as readers do."""
    digest = hashlib.sha256(path.suffix.lower().encode())
    digest.update(content)
    return digest.digest()


def combine_keys(paths: Sequence[Path], keys: Sequence[bytes], up: Up) -> bytes:
    """Return the key of a sample from the `keys` of its `paths`. Another `up` axis makes another sample."""
    is_rotated = up != "z" and paths[0].suffix.lower() not in Y_UP_SUFFIXES
    if len(keys) == 1 and not is_rotated:
        return keys[0]
    return hashlib.sha256(b"".join(keys) + up.encode()).digest()


def hash_files(directory: Path, paths: Sequence[Path]) -> list[bytes | ShapeError]:
    """Return the content key, or the read error, of each of `paths` in the dataset at `directory`.

    As in git's index, a file counts as unchanged while its path, inode, size, mtime and ctime are. A program
    can restore the mtime, but not the ctime.
    """
    name = hashlib.sha256(bytes(directory.absolute())).hexdigest()
    index_path = get_cache_directory() / f"keys-v{INDEX_FORMAT}" / f"{name}.json"
    with report_cache_errors(index_path):
        index_path.parent.mkdir(parents=True, exist_ok=True)
        # The lock also prevents concurrent processes from hashing the same files.
        with FileLock(index_path.with_suffix(".lock")):
            return _hash_with_index(index_path, paths)


def _hash_with_index(index_path: Path, paths: Sequence[Path]) -> list[bytes | ShapeError]:
    index = _read_index(index_path)
    cutoff_time = time.time_ns() - _MIN_FILE_AGE_NANOSECONDS
    # Taken before reading, so that a concurrent edit invalidates the entry.
    signatures = {path: _make_stat_signature(path, cutoff_time) for path in paths}
    unindexed_paths = [path for path, signature in signatures.items() if signature not in index]
    with ThreadPoolExecutor() as pool:  # Reading and hashing release the GIL.
        new_keys = dict(zip(unindexed_paths, pool.map(_try_hash_file, unindexed_paths), strict=True))
    if new_entries := {
        signatures[path]: key for path, key in new_keys.items() if signatures[path] and isinstance(key, bytes)
    }:
        rehashed_names = set(map(str, new_keys))
        valid_entries = {
            signature: key
            for signature, key in index.items()
            if signature.split(" ", _STAT_FIELD_COUNT)[-1] not in rehashed_names
        }
        entries = valid_entries | new_entries
        index_path.write_text(json.dumps({signature: key.hex() for signature, key in entries.items()}))
    return [index.get(signatures[path]) or new_keys[path] for path in paths]


def _read_index(index_path: Path) -> dict[str, bytes]:
    try:
        return {
            signature: bytes.fromhex(key) for signature, key in json.loads(index_path.read_bytes()).items()
        }
    except FileNotFoundError, ValueError:  # Missing or truncated.
        return {}


def _make_stat_signature(path: Path, cutoff_time: int) -> str:
    """Return the stat signature of `path`, or an empty string if it must not be indexed."""
    try:
        status = path.stat()
    except OSError:
        return ""
    if path.suffix.lower() == ".gltf":  # Its external buffers may change independently.
        return ""
    if max(status.st_mtime_ns, status.st_ctime_ns) > cutoff_time:
        return ""
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {path}"


def _try_hash_file(path: Path) -> bytes | ShapeError:
    try:
        return hash_content(path, read_content(path))
    except ShapeError as error:
        return error
