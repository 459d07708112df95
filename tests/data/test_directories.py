"""Directory layouts as users bring them."""

import shutil
import unicodedata

import numpy as np
import pytest
import trimesh
from PIL import Image
from scipy.io import savemat

import shapenas
from shapenas import DataError, load_shape, render_views, voxelize
from shapenas.data.discovery.listing import list_files, list_unlabelled_files
from shapenas.data.representations import ViewEncoder, VoxelEncoder
from shapenas.data.split_config import SplitConfig
from tests.data.helpers import copy_files, prepare_test_dataset, read_test_rows, write_file

VOXELS = VoxelEncoder(rotations=2)


def list_names(directory, names, **settings):
    """Create the empty files `names` in `directory`, and return their listing."""
    for name in names:
        write_file(directory / name)
    return list_files(directory, SplitConfig(**settings))


@pytest.mark.parametrize(
    "pattern", ["{split}/{label}/{name}", "Set 1/{label}/{split}/更多/ü {name}", "{split}ING/{label}/{name}"]
)
def test_split_layouts_give_same_fingerprint(files, reference, tmp_path, pattern):
    assert (
        prepare_test_dataset(copy_files(files, tmp_path / "data", pattern)).fingerprint
        == reference.fingerprint
    )


@pytest.mark.parametrize("classes", [("valid", "invalid"), ("train", "car"), ("test", "production")])
@pytest.mark.parametrize(
    ("pattern", "split"),
    [
        ("{}/a.stl", ""),
        ("{}/batch 1/a.stl", ""),
        ("all/{}/a.stl", ""),
        ("{}/train/a.stl", "train"),
        ("train/{}/a.stl", "train"),
    ],
)
def test_classes_may_be_named_like_splits(tmp_path, classes, pattern, split):
    listing = list_names(tmp_path, map(pattern.format, classes))
    assert {(file.label, file.split) for file in listing.files} == {(label, split) for label in classes}
    assert not listing.errors


def test_unicode_forms_of_class_name_are_merged(tmp_path):
    decomposed = unicodedata.normalize("NFD", "Écrou")
    listing = list_names(tmp_path, ["train/Écrou/a.stl", f"test/{decomposed}/b.stl", "train/vis/c.stl"])
    assert {file.label for file in listing.files} == {"Écrou", "vis"}


def test_class_names_differing_in_case_are_rejected(tmp_path):
    with pytest.raises(DataError, match="'Washers' and 'washers'"):
        list_names(tmp_path, ["train/Washers/a.stl", "test/washers/b.stl"])


def test_walk_files_follows_symlinks_without_cycles(data_directory, reference):
    (data_directory / "nut/train").rename(data_directory.with_name("elsewhere"))
    (data_directory / "nut/train").symlink_to(data_directory.with_name("elsewhere"))
    (data_directory / "nut/test/up").symlink_to(data_directory / "nut")
    (data_directory / "nut/test/itself.off").symlink_to("itself.off")
    dataset = prepare_test_dataset(data_directory)
    assert dataset.fingerprint == reference.fingerprint
    assert [error.path.name for error in dataset.skipped] == ["itself.off"]


def test_prepare_dataset_explains_invalid_layouts(data_directory):
    with pytest.raises(DataError, match=r"is not a directory.*does not exist"):
        prepare_test_dataset(data_directory / "missing")
    with pytest.raises(DataError, match=r"expected CLASS/train.*but found test/bolt_006"):
        prepare_test_dataset(data_directory / "bolt")
    shutil.rmtree(data_directory / "nut/train")
    with pytest.raises(DataError, match="no usable training shape in class 'nut'"):
        prepare_test_dataset(data_directory)
    shutil.rmtree(data_directory / "nut")
    with pytest.raises(DataError, match="one class"):
        prepare_test_dataset(data_directory)


def test_unsupported_3d_file_is_unreadable_unless_exported(data_directory, reference):
    for name in (
        "train/NUT_000.SLDPRT",
        "train/nut_001.fbx",
        "train/cad/nut_002.ipt",
        "train/forgotten.SLDPRT",
    ):
        write_file(data_directory / "nut" / name)
    dataset = prepare_test_dataset(data_directory)
    assert dataset.fingerprint == reference.fingerprint
    assert [error.path.name for error in dataset.skipped] == ["forgotten.SLDPRT"]
    assert "export it as STL" in dataset.skipped[0].cause
    assert dataset.unused_files == {".sldprt": 1, ".fbx": 1, ".ipt": 1}


@pytest.mark.parametrize("names", [["nut_000.fbx"], ["a.unknown", "b.unknown"]])
def test_losing_class_stops_run(data_directory, names):
    for name in names:
        write_file(data_directory / "gear/train" / name, "data")
        write_file(data_directory / "gear/train" / f"{name}.png")
    with pytest.raises(DataError, match=rf"(?s)(class 'gear'|too many to skip).*{names[0]}"):
        prepare_test_dataset(data_directory)


def test_class_without_split_directories_stops_run(tmp_path):
    with pytest.raises(DataError, match="'gear' are in no train or test directory"):
        list_names(tmp_path, ["nut/train/a.stl", "bolt/train/b.stl", "gear/c.stl", "gear/d.stl"])


def test_documents_and_previews_are_neither_classes_nor_shapes(tmp_path):
    write_file(tmp_path / "nut/README.txt", "Nuts, scanned on 1 2 3\n")
    write_file(tmp_path / "nut/weights.csv", "a.stl,1,2,3\n" * 40)
    write_file(tmp_path / "nut/scan.txt", "x,y,z\n" + "0.5,1e-3,-2\n" * 40)
    listing = list_names(
        tmp_path, ["nut/a.stl", "nut/a.png", "bolt/b.pts", "bolt/b.png", "docs/a.pdf", "docs/b.pdf"]
    )
    assert [file.path.name for file in listing.files] == ["b.pts", "a.stl", "scan.txt"]
    assert listing.unused_counts == {".png": 2, ".pdf": 2, ".txt": 1, ".csv": 1}


def test_exports_with_one_stem_are_one_shape(tmp_path):
    names = ["nut/a.step", "nut/A.stl", "nut/a.3mf", "nut/a.solid.binvox", "nut/a.v2.stl", "bolt/a.step"]
    listing = list_names(tmp_path, names)
    assert [listing.get_display_name(file.path) for file in listing.files] == [
        "bolt/a.step",
        "nut/A.stl",
        "nut/a.v2.stl",
    ]


def test_unreadable_export_falls_back_to_other_format(data_directory):
    path = data_directory / "nut/train/nut_000.stl"
    trimesh.load_mesh(path).export(path.with_suffix(".ply"))
    path.write_text("")
    dataset = prepare_test_dataset(data_directory)
    assert not dataset.skipped
    assert "nut_000.ply" in {file.path.name for file in dataset.cached_files.usable}


def test_split_version_1_keeps_original_listing(tmp_path):
    names = ["Nut/a.step", "Nut/a.stl", "Nut/b.3mf", "Nut/c.pcd", "nut/x/objs/1.obj", "nut/x/objs/2.obj"]
    listing = list_names(tmp_path, names, split_version=1)
    assert [file.path.name for file in listing.files] == ["a.step", "a.stl", "1.obj", "2.obj"]
    assert listing.unused_counts == {".3mf": 1, ".pcd": 1}


@pytest.mark.parametrize(
    ("pattern", "expected_count"),
    [
        ("{label}/{item}/objs/{index}.obj", 4),
        ("{label}/train/{item}/part-{index}.stl", 4),
        ("{label}/{item}/M{index}.stl", 12),
        ("{label}/{item}/part_{item}{index}.stl", 12),
        ("{label}/part-{item}{index}.stl", 12),
    ],
)
def test_only_directories_of_parts_are_merged(tmp_path, pattern, expected_count):
    names = [
        pattern.format(label=label, item=item, index=index)
        for label in "ab"
        for item in (f"{ord(label)}1", f"{ord(label)}2")
        for index in range(3)
    ]
    assert len(list_names(tmp_path, names).files) == expected_count


def test_directory_of_parts_is_read_as_whole_object(files, tmp_path):
    for path in files:
        shape = load_shape(path)
        directory = tmp_path.joinpath("split", *path.parts[-3:-1], path.stem, "objs")
        directory.mkdir(parents=True)
        for index, faces in enumerate(np.array_split(shape.faces, 3)):
            trimesh.Trimesh(shape.vertices, faces).export(directory / f"original-{index}.off")
    dataset = prepare_test_dataset(tmp_path / "split")
    members = sorted(dataset.cached_files.usable, key=lambda file: file.name)
    shapes = [load_shape(path) for path in sorted(files, key=lambda path: path.stem)]
    expected_sizes = [shape.area**0.5 / shape.scale for shape in shapes]
    np.testing.assert_allclose(dataset.cached_files.read_sizes(members), expected_sizes, rtol=1e-5)


@pytest.mark.parametrize(
    "pattern", ["{stem}_{index}.png", "{stem}/{index}.png", "{stem}/renders/view{index}.png"]
)
def test_prerendered_views_equal_rendered_ones(files, reference, tmp_path, pattern):
    for path in files:
        for index, view in enumerate(render_views(load_shape(path), 4, 16), 8):
            view_path = tmp_path.joinpath(
                "views", *path.parts[-3:-1], pattern.format(stem=path.stem, index=index)
            )
            view_path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(view).convert("RGB").save(view_path)
    assert read_test_rows(prepare_test_dataset(tmp_path / "views")) == read_test_rows(reference)
    assert [len(file.paths) for file in list_unlabelled_files([tmp_path / "views"], "views")] == [4] * 16


def test_prerendered_views_support_only_supernet(tmp_path):
    list_names(
        tmp_path / "views",
        [f"{label}/a_{index}.png" for label in "ab" for index in range(4)] + ["scene.blend"],
    )
    with pytest.raises(DataError, match=r"holds prepared views.*--method supernet"):
        shapenas.run(tmp_path / "views", out=tmp_path / "out", preset="smoke")
    with pytest.raises(DataError, match=r"has 4 views of a shape.*views\.count"):
        prepare_test_dataset(tmp_path / "views", ViewEncoder())
    assert not (tmp_path / "out").exists()


def test_shapenets_grids_support_only_beam(files, data_directory, tmp_path):
    for path in files:
        directory = tmp_path / "grids" / path.parts[-3] / "30" / path.parts[-2]
        directory.mkdir(parents=True, exist_ok=True)
        for index, grid in enumerate(voxelize(load_shape(path), 2), 1):
            savemat(directory / f"{path.stem}_{index}.mat", {"instance": grid.astype(np.int8)})
    expected_rows = read_test_rows(prepare_test_dataset(data_directory, VOXELS))
    assert read_test_rows(prepare_test_dataset(tmp_path / "grids", VOXELS)) == expected_rows
    with pytest.raises(DataError, match="--method beam"):
        prepare_test_dataset(tmp_path / "grids")
