import hashlib
import os
import time

import pytest

from shapenas.data.cache import content_hashes
from shapenas.data.cache.content_hashes import hash_content, hash_files


@pytest.fixture
def paths(tmp_path, monkeypatch):
    monkeypatch.setenv("SHAPENAS_CACHE", str(tmp_path / "cache"))
    paths = [tmp_path / os.fsdecode(name) for name in (b"a.off", b"b\xff.OFF", b"c.obj")]
    for number, path in enumerate(paths):
        path.write_text(str(number))
    return paths


@pytest.fixture
def collect_read_paths(paths, monkeypatch):
    """A function that verifies the keys of `paths`, and returns the paths that were read for them."""

    def collect_read_paths():
        read = set()
        with monkeypatch.context() as patch:
            patch.setattr(content_hashes, "read_content", lambda path: read.add(path) or path.read_bytes())
            found = hash_files(paths[0].parent, paths)
        assert found == [hash_content(path, path.read_bytes()) for path in paths]
        return read

    return collect_read_paths


@pytest.fixture
def stable_timestamps(monkeypatch):
    monkeypatch.setattr(content_hashes, "_MIN_FILE_AGE_NANOSECONDS", -(10**9))


def test_content_key_covers_suffix_and_content(paths):
    assert hash_files(paths[1].parent, paths)[1] == hashlib.sha256(b".off1").digest()


def test_hash_files_rereads_only_edited_file_despite_same_size_and_mtime(
    paths, collect_read_paths, stable_timestamps
):
    assert (collect_read_paths(), collect_read_paths()) == (set(paths), set())
    before = paths[1].stat()
    while paths[1].stat().st_ctime_ns == before.st_ctime_ns:
        paths[1].write_text("9")
    os.utime(paths[1], ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (collect_read_paths(), collect_read_paths()) == ({paths[1]}, set())


def test_hash_files_does_not_index_recently_written_file(paths, collect_read_paths, monkeypatch):
    monkeypatch.setattr(time, "time_ns", lambda: paths[0].stat().st_ctime_ns + 2 * 10**9)
    assert collect_read_paths() == collect_read_paths() == set(paths)


def test_hash_index_is_rebuilt_after_truncation(paths, collect_read_paths, stable_timestamps, tmp_path):
    collect_read_paths()
    os.truncate(next(tmp_path.glob("cache/keys-*/*.json")), 100)
    assert (collect_read_paths(), collect_read_paths()) == (set(paths), set())


def test_hashing_subset_keeps_other_entries(paths, collect_read_paths, stable_timestamps):
    collect_read_paths()
    paths[0].write_text("edited")
    hash_files(paths[0].parent, paths[:1])
    assert collect_read_paths() == set()
