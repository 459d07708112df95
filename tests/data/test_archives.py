"""Zip and tar archives."""

import gzip
import io
import os
import tarfile
import zipfile

import pytest

from shapenas import DataError
from shapenas.data.discovery.archives import extract_archive
from tests.data.helpers import prepare_test_dataset


def write_archive(path, contents):
    """Write the archive `path`, whose suffix selects the format, from (name, bytes) `contents`."""
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in contents:
                archive.writestr(name, content)
        return path
    with tarfile.open(path, "w" if path.suffix == ".tar" else f"w:{path.suffix[1:]}") as archive:
        for name, content in contents:
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return path


@pytest.mark.parametrize("suffix", [".zip", ".tar", ".tar.gz", ".tar.xz", ".tar.zst"])
def test_archive_gives_same_dataset(files, reference, tmp_path, suffix):
    contents = [("/".join(["./ModelNet10", *path.parts[-3:]]), path.read_bytes()) for path in files]
    other_names = (
        "__MACOSX/ModelNet10/nut/test/._a.off",
        "ModelNet10/.DS_Store",
        "ModelNet10/README.pdf",
        "ModelNet10/nut/test/a.fbx",
    )
    path = write_archive(
        tmp_path / f"ModelNet10{suffix}", contents + [(name, b"text") for name in other_names]
    )
    dataset = prepare_test_dataset(path)
    assert dataset.fingerprint == reference.fingerprint
    assert [error.path.name for error in dataset.skipped] == ["a.fbx"]
    assert dataset.unused_files == {".pdf": 1}


def test_archive_is_extracted_again_only_after_change(tmp_path):
    path = write_archive(tmp_path / "a.tar", [("a/b.off", b"first")])
    directory = extract_archive(path)
    assert extract_archive(path) == directory
    write_archive(path, [("a/b.off", b"second" * 9999)])
    assert (extract_archive(path) / "a/b.off").read_bytes() == b"second" * 9999


@pytest.mark.parametrize("suffix", [".zip", ".tar"])
@pytest.mark.parametrize("name", ["../a/b.off", "/a/b.off", "a\\..\\..\\b.off", "C:/b.off"])
def test_archive_rejects_path_traversal(tmp_path, name, suffix):
    with pytest.raises(DataError, match="leads outside"):
        extract_archive(write_archive(tmp_path / f"a{suffix}", [(name, b"OFF")]))


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["a.off", "./a.off"], "twice"),
        (["a.off", "a.off/b.off"], "collides"),
        (["a/" * 201 + "b.off"], "nesting"),
    ],
)
def test_archive_rejects_invalid_names(tmp_path, names, message):
    with pytest.raises(DataError, match=message):
        extract_archive(write_archive(tmp_path / "a.tar", [(name, b"OFF") for name in names]))


def test_tar_links_resolve_only_within_archive(tmp_path):
    (tmp_path / "outside.off").write_text("outside")
    path = write_archive(tmp_path / "a.tar", [("a/b.off", b"inside")])
    with tarfile.open(path, "a") as archive:
        for name, link_type, target in [
            ("c/hard.off", tarfile.LNKTYPE, "a/b.off"),
            ("c/soft.off", tarfile.SYMTYPE, "../a/b.off"),
            ("c/outside.off", tarfile.SYMTYPE, str(tmp_path / "outside.off")),
        ]:
            entry = tarfile.TarInfo(name)
            entry.type, entry.linkname = link_type, target
            archive.addfile(entry)
    contents = {path.name: path.read_bytes() for path in (extract_archive(path) / "c").iterdir()}
    assert contents == {"hard.off": b"inside", "soft.off": b"inside", "outside.off": b""}


@pytest.mark.parametrize(
    ("suffix", "length"), [(".tar", 1024), (".tar", 1100), (".tar.gz", 90), (".zip", 90)]
)
def test_archive_rejects_truncation(tmp_path, suffix, length):
    path = write_archive(tmp_path / f"a{suffix}", [(f"a/{index}.off", b"OFF") for index in range(9)])
    os.truncate(path, length)
    with pytest.raises(DataError, match="damaged"):
        extract_archive(path)


def test_archive_rejects_excessive_size_before_extraction(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a/b.off", "OFF")
        archive.filelist[0].file_size = 3 << 29
    entry = tarfile.TarInfo("a/b.off")
    entry.size = 3 << 29
    (tmp_path / "a.tar.gz").write_bytes(gzip.compress(entry.tobuf()))
    for name in ("a.zip", "a.tar.gz"):
        with pytest.raises(DataError, match=r"unpacks to 1\.5 GB"):
            extract_archive(tmp_path / name)
