"""Hold-out selection, leaks, and the fingerprints of training shapes."""

import shutil

import pytest
import trimesh

from shapenas import DataError, load_shape
from shapenas.data.duplicates import INVARIANT_COUNT
from shapenas.data.split_config import SplitConfig
from shapenas.data.splits import select_holdout_groups
from shapenas.data.training_fingerprints import encode_training_fingerprints, find_training_overlap
from tests.data.helpers import copy_files, get_split_names, prepare_test_dataset, write_file
from tests.data.test_duplicates import make_bracket, move_mesh


def export_copy(path, target):
    target.parent.mkdir(exist_ok=True)
    move_mesh(load_shape(path), 0, 7).export(target)


def test_select_holdout_groups_keeps_one_training_group():
    members = [("many", bytes([index])) for index in range(20)] * 2 + [("one", b"x"), ("one", b"x")]
    assert select_holdout_groups(members, 0.1) == {bytes([0]), bytes([1])}


def test_generated_splits_are_seeded_stratified_and_keep_duplicates_together(files, tmp_path):
    data_path = copy_files(files, tmp_path, "{label}/{name}")
    for path in list(data_path.glob("*/*")):
        export_copy(path, path.with_name(f"{path.name}.copy.stl"))
    dataset = prepare_test_dataset(data_path)
    names = get_split_names(dataset)
    assert dataset.counts == {"train": 20, "validation": 4, "test": 8}
    assert not dataset.leaks and not dataset.dropped_leaks
    assert sorted(dataset.inputs["views"].test.labels) == [0] * 4 + [1] * 4
    assert all(
        f"{name.removesuffix('.copy.stl')}.copy.stl" in split for split in names.values() for name in split
    )
    assert names == get_split_names(prepare_test_dataset(data_path))
    assert names != get_split_names(prepare_test_dataset(data_path, split_seed=1))


def test_three_shapes_per_class_suffice_but_two_do_not(files, tmp_path):
    data_path = copy_files(files[:3] + files[-3:], tmp_path, "{label}/{name}")
    assert prepare_test_dataset(data_path).counts == {"train": 2, "validation": 2, "test": 2}
    for directory in data_path.iterdir():
        min(directory.iterdir()).unlink()
    with pytest.raises(DataError, match="at least three"):
        prepare_test_dataset(data_path)


def test_training_copies_of_test_shapes_are_dropped_by_default(data_directory, reference):
    for path in list(data_directory.glob("*/test/*")):
        export_copy(path, path.parent.with_name("train") / f"copy_{path.stem}.stl")
    dataset = prepare_test_dataset(data_directory)
    assert get_split_names(dataset) == get_split_names(reference)
    assert dataset.dropped_leaks[0] == "bolt/train/copy_bolt_006.stl"
    assert (len(dataset.dropped_leaks), dataset.leaks, dataset.leaked_test_indices) == (4, (), ())


def test_kept_leaks_are_reported_and_marked(data_directory, capsys):
    shutil.copy(data_directory / "nut/train/nut_000.stl", data_directory / "nut/test/copy.stl")
    dataset = prepare_test_dataset(data_directory, leaks="keep")
    assert dataset.counts == {"train": 10, "validation": 2, "test": 5}
    assert "nut/test/copy.stl (test) has the geometry of nut/train/nut_000.stl" in capsys.readouterr().err
    (index,) = dataset.inputs["views"].test.leaked_indices
    assert dataset.members["test"][index].path.name == "copy.stl"


def test_copy_with_other_label_is_reported_but_not_dropped(data_directory):
    shutil.copy(data_directory / "nut/train/nut_000.stl", data_directory / "bolt/test/copy.stl")
    dataset = prepare_test_dataset(data_directory)
    assert (dataset.dropped_leaks, dataset.leaked_test_indices) == ((), ())
    assert dataset.leaks[0].endswith("but is labelled bolt, not nut")


def test_given_validation_split_loses_copies_of_test_and_has_none_in_training(data_directory):
    export_copy(data_directory / "nut/test/nut_006.off", data_directory / "nut/val/of_test.stl")
    export_copy(data_directory / "nut/train/nut_000.stl", data_directory / "nut/val/of_train.stl")
    dataset = prepare_test_dataset(data_directory)
    assert dataset.dropped_leaks == ("nut/train/nut_000.stl", "nut/val/of_test.stl")
    assert not dataset.leaks


def test_training_rows_in_group_of_test_shape_are_dropped_by_default(files, tmp_path):
    grouped_stems = ("nut_000", "nut_001", "nut_006")
    rows = [
        f"{path},{path.parts[-3]},{path.parts[-2]},{'4711' * (path.stem in grouped_stems)}" for path in files
    ]
    table_path = write_file(tmp_path / "a.csv", "\n".join(["file,label,split,group", *rows]))
    dataset = prepare_test_dataset(table_path)
    assert (dataset.dropped_leaks, dataset.leaks, dataset.counts["test"]) == (
        ("nut_000.stl", "nut_001.off"),
        (),
        4,
    )
    assert len(prepare_test_dataset(table_path, leaks="keep").leaked_test_indices) == 1


def test_dropping_leaks_never_empties_class(data_directory):
    shutil.copytree(data_directory / "nut/train", data_directory / "nut/test", dirs_exist_ok=True)
    dataset = prepare_test_dataset(data_directory)
    assert [file.label for file in dataset.members["train"]].count("nut") == 1
    assert (dataset.counts["test"], len(dataset.dropped_leaks), len(dataset.leaked_test_indices)) == (
        10,
        5,
        1,
    )


def test_training_overlap_tells_mirror_images_apart_except_for_older_models(data_directory):
    bracket = make_bracket()
    bracket.export(data_directory / "nut/train/left.stl")
    move_mesh(bracket, 0, -1).export(data_directory / "bolt/test/right.stl")
    move_mesh(bracket.subdivide(), 0).export(data_directory / "nut/test/left_again.ply")
    dataset = prepare_test_dataset(data_directory, leaks="keep")
    cached_files = dataset.cached_files
    training_files = dataset.members["train"] + dataset.members["validation"]
    fingerprints = encode_training_fingerprints(cached_files, training_files)
    keys = [fingerprint for fingerprint in fingerprints if "," not in fingerprint]
    invariants = cached_files.read_signatures(training_files)[:, :INVARIANT_COUNT]
    older_fingerprints = keys + [",".join(f"{value:.6f}" for value in row) for row in invariants]

    for stored, expected_names in (
        (fingerprints, {"left_again.ply"}),
        (older_fingerprints, {"left_again.ply", "right.stl"}),
        (keys, set()),
    ):
        overlap = find_training_overlap(stored, cached_files)
        assert overlap >= set(training_files)
        assert {file.path.name for file in overlap - set(training_files)} == expected_names


def test_split_version_1_pairs_only_equal_invariants(data_directory):
    for split, sections in (("train", 48), ("test", 96)):
        trimesh.creation.annulus(3, 9, 2, sections=sections).export(
            data_directory / f"nut/{split}/washer.stl"
        )
    assert prepare_test_dataset(data_directory).dropped_leaks == ("nut/train/washer.stl",)
    assert prepare_test_dataset(data_directory, split_version=1).dropped_leaks == ()


def test_split_config_identity_of_older_study_is_unchanged():
    config = SplitConfig(up="z", leaks="keep", split_version=1, encoding="cp1252")
    assert config.identity == (0.1, None, None, "z", 0.2, 0, "geometry")
    assert config._replace(leaks="drop").identity != config.identity
