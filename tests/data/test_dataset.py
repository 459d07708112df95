"""Preparation of a dataset and its cache."""

import errno
import os
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from shapenas import DataError, load_shape, render_views
from shapenas.data.auxiliary import Summary
from shapenas.data.cache import preprocessing
from shapenas.data.cache.row_cache import RowCache, open_cache
from shapenas.data.cached_files import cache_files
from shapenas.data.discovery.listing import Listing, list_files
from shapenas.data.discovery.shape_file import ShapeFile
from shapenas.data.representations import ViewEncoder
from shapenas.data.split_config import SplitConfig
from tests.data.helpers import VIEWS, prepare_test_dataset, write_file
from tests.support.solids import make_off_text

pytestmark = pytest.mark.usefixtures("empty_cache")


def read_arrays(dataset):
    return [
        (split.read_samples(np.arange(len(split))).tobytes(), split.labels)
        for split in dataset.inputs["views"]
    ]


def run_inline(function, calls):
    return (function(*call) for call in calls)


def test_dataset_rows_match_rendered_files_and_labels(parts, dataset):
    test = dataset.inputs["views"].test
    rows = test.read_samples(np.arange(len(test)))
    cached = {(row.tobytes(), dataset.classes[label]) for row, label in zip(rows, test.labels, strict=True)}
    rendered = {
        (render_views(load_shape(path), 4, 16).tobytes(), path.parts[-3]) for path in parts.glob("*/test/*")
    }
    assert cached == rendered
    assert len(cached) == 20


def test_validation_split_is_stratified_and_disjoint(dataset):
    train, validation, test = dataset.inputs["views"]
    assert Counter(validation.labels) == dict.fromkeys(range(10), 1)
    assert len({*train.rows, *validation.rows, *test.rows}) == 80


def test_cached_files_record_dimensions_and_size(dataset):
    files = [file for file in dataset.members["test"] if file.path.suffix == ".off"]
    shapes = [load_shape(file.path) for file in files]
    assert len(files) == 10
    np.testing.assert_allclose(
        dataset.cached_files.read_dimensions(files), [shape.dimensions for shape in shapes]
    )
    np.testing.assert_allclose(dataset.cached_files.read_sizes(files), [shape.area**0.5 for shape in shapes])


def test_prepare_dataset_encodes_only_changed_content_or_settings(data_directory, capsys):
    first = prepare_test_dataset(data_directory)
    assert "Preparing 16 files" in capsys.readouterr().err

    next(data_directory.glob("nut/train/*.stl")).rename(data_directory / "nut/train/zz größe.STL")
    renamed = prepare_test_dataset(data_directory)
    assert "Preparing" not in capsys.readouterr().err
    assert (renamed.fingerprint, read_arrays(renamed)) == (first.fingerprint, read_arrays(first))

    next(data_directory.glob("nut/train/*.off")).write_text(make_off_text())
    assert prepare_test_dataset(data_directory).fingerprint != first.fingerprint
    assert "Preparing 1 file" in capsys.readouterr().err

    prepare_test_dataset(data_directory, ViewEncoder(count=2, size=24))
    assert "Preparing 16 files" in capsys.readouterr().err


@pytest.mark.parametrize("executor", [None, run_inline])
def test_file_saved_during_preparation_is_cached_under_new_content(data_directory, monkeypatch, executor):
    edited_path = data_directory / "nut/train/nut_001.off"
    original_path = shutil.copy(edited_path, data_directory / "nut/train/a_copy.off")
    (data_directory / "bolt/train/bolt_000.stl").unlink()
    hash_files = preprocessing.hash_files

    def hash_then_edit(directory, paths):
        keys = hash_files(directory, paths)
        edited_path.write_text(make_off_text())
        return keys

    monkeypatch.setattr(preprocessing, "hash_files", hash_then_edit)
    cached_files = cache_files(list_files(data_directory, SplitConfig()), [VIEWS], executor=executor)

    files = {file.path: file for file in cached_files.usable}
    for path in (edited_path, original_path):
        expected = render_views(load_shape(path), 4, 16)
        np.testing.assert_array_equal(cached_files.read_rows(VIEWS, [files[path]])[0], expected)
    assert not cached_files.skipped


def test_file_that_keeps_changing_is_skipped(tmp_path, monkeypatch):
    path, hash_files = write_file(tmp_path / "a.off", make_off_text()), preprocessing.hash_files

    def hash_then_edit(directory, paths):
        keys = hash_files(directory, paths)
        path.write_text(path.read_text() + "\n")
        return keys

    monkeypatch.setattr(preprocessing, "hash_files", hash_then_edit)
    cached_files = cache_files(Listing(tmp_path, "data", [ShapeFile(path, "", "")], []), [])
    assert [error.cause for error in cached_files.skipped] == ["it keeps changing while it is read"]
    assert not open_cache(Summary()).row_indices


def test_step_file_is_meshed_once_for_all_encoders(tmp_path, monkeypatch, empty_cache):
    pytest.importorskip("cascadio")
    from tests.support.solids import make_step_text

    path, parse_shape, parsed_paths = (
        write_file(tmp_path / "a.step", make_step_text()),
        preprocessing.parse_shape,
        [],
    )
    monkeypatch.setattr(
        preprocessing,
        "parse_shape",
        lambda paths, *arguments: parsed_paths.extend(paths) or parse_shape(paths, *arguments),
    )
    listing = Listing(tmp_path, "data", [ShapeFile(path, "", "")], [])
    cache_files(listing, [])
    rows = cache_files(listing, [VIEWS]).read_rows(VIEWS, listing.files)
    assert parsed_paths == [path]
    np.testing.assert_array_equal(rows[0], render_views(load_shape(path), 4, 16))

    os.truncate(next(empty_cache.glob("meshes-*/*.npz")), 200)
    assert cache_files(listing, [ViewEncoder(count=1, size=8)]).usable
    assert parsed_paths == [path, path]


def test_progress_is_logged_without_terminal(data_directory, monkeypatch, capsys):
    monkeypatch.setattr(preprocessing, "_PROGRESS_INTERVAL_SECONDS", 0)
    prepare_test_dataset(data_directory)
    assert "Prepared 16 of 16 files" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["rows.bin", "keys.bin"])
def test_row_cache_recovers_from_truncation(data_directory, name):
    first = prepare_test_dataset(data_directory)
    expected, path = read_arrays(first), first.inputs["views"].train.path.with_name(name)
    os.truncate(path, path.stat().st_size // 2 + 5)
    assert read_arrays(prepare_test_dataset(data_directory)) == expected


def test_row_cache_supports_concurrent_writers():
    first, second = open_cache(VIEWS), open_cache(VIEWS)
    keys = [bytes([index]) * 32 for index in range(2)]
    first.add_rows({keys[0]: np.full(VIEWS.row_shape, 1, np.uint8)})
    second.add_rows({keys[1]: np.full(VIEWS.row_shape, 2, np.uint8)})
    reopened = open_cache(VIEWS)
    assert reopened.read_rows([reopened.row_indices[key] for key in keys]).max(axis=1).tolist() == [1, 2]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_row_cache_names_path_when_disk_is_full(tmp_path):
    cache = RowCache(tmp_path, (4,))
    cache.path.unlink()
    cache.path.symlink_to("/dev/full")
    with pytest.raises(OSError, match=r"SHAPENAS_CACHE.*rows\.bin") as caught:
        cache.add_rows({bytes(32): np.zeros(4, np.uint8)})
    assert caught.value.errno == errno.ENOSPC


def test_prepare_dataset_skips_unreadable_file_and_counts_other_files(data_directory, capsys):
    clean = prepare_test_dataset(data_directory)
    write_file(data_directory / "nut/train/cut.off", make_off_text()[:-40])
    for name in ("README.md", "nut/train/._nut_000.stl", "nut/train/skin.png", "__MACOSX/nut/train/a.stl"):
        write_file(data_directory / name, "not a shape")
    dataset = prepare_test_dataset(data_directory)
    log = capsys.readouterr().err
    assert [error.path.name for error in dataset.skipped] == ["cut.off"]
    assert "cut.off: it is truncated" in log
    assert "Files not used: 1 .md, 1 .png" in log
    assert read_arrays(dataset) == read_arrays(clean)


def test_cached_dataset_opens_without_heavy_imports(data_directory):
    prepare_test_dataset(data_directory)
    script = """
import pathlib, sys
from tests.data.helpers import prepare_test_dataset
prepare_test_dataset(pathlib.Path(sys.argv[1]))
print(*{"h5py", "joblib", "numba", "openpyxl", "pyarrow", "torch", "trimesh"} & set(sys.modules))
"""
    command = [sys.executable, "-c", script, data_directory]
    assert subprocess.check_output(command, text=True, cwd=Path(__file__).parents[2]).split() == []


def test_prepare_dataset_rejects_many_unreadable_files(data_directory):
    for path in data_directory.glob("nut/train/*"):
        path.write_text("")
    with pytest.raises(DataError, match=r"(?s)6 of 16 files.*nut_000.stl: it is empty"):
        prepare_test_dataset(data_directory)


def test_subset_selects_first_files_by_name(data_directory):
    subset = prepare_test_dataset(data_directory, subset=(4, 1))
    for split, kept_count in (("train", 4), ("test", 1)):
        for directory in data_directory.glob(f"*/{split}"):
            for path in sorted(directory.iterdir())[kept_count:]:
                path.unlink()
    assert read_arrays(subset) == read_arrays(prepare_test_dataset(data_directory))
    assert sum(subset.counts.values()) == 5 * len(subset.classes)
