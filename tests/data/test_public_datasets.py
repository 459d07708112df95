"""The layouts of public datasets, filled with generated shapes."""

import json

import h5py
import numpy as np
import pytest
import trimesh

from shapenas import DataError, load_shape
from shapenas.data.discovery.listing import list_files
from shapenas.data.split_config import SplitConfig
from tests.data.helpers import prepare_test_dataset, write_file

SYNSETS = {"bolt": "03001627", "nut": "04379243"}


def list_samples(data_path):
    listing = list_files(data_path, SplitConfig())
    assert listing.up == "y"
    return sorted((file.label, file.split, file.name) for file in listing.files)


def write_clouds(path, labels, **options):
    """Write an HDF5 file of one cloud for each of `labels`. Each is longest along Y."""
    rng = np.random.default_rng(list(path.name.encode()))
    directions = rng.normal(size=(len(labels), 400, 3))
    radii = rng.uniform(0.4, 0.6, (len(labels), 1, 3)) * [1, 2, 1]
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file.create_dataset(
            "data", data=radii * directions / np.linalg.norm(directions, axis=2, keepdims=True), **options
        )
        file["label"] = np.array(labels, np.uint8)[:, None]
    return path


def test_shapenet_core_is_upright_with_own_names_and_splits(files, tmp_path):
    rows = ["id,synsetId,subSynsetId,modelId,split"]
    for index, path in enumerate(files, 1):
        synset, shape = SYNSETS[path.parts[-3]], load_shape(path)
        directory = tmp_path / "ShapeNetCore.v2" / synset / path.stem
        for name in ("images/texture0.jpg", "models/model_normalized.solid.binvox"):
            write_file(directory / name)
        vertices = shape.vertices[:, [0, 2, 1]] * [1, 1, -1]
        trimesh.Trimesh(vertices, shape.faces).export(directory / "models/model_normalized.obj")
        rows.append(f"{index:06},{synset},{synset},{path.stem},{path.parent.name}")
    taxonomy = [{"synsetId": synset, "name": f"{name},fastener"} for name, synset in SYNSETS.items()]
    write_file(tmp_path / "ShapeNetCore.v2/taxonomy.json", json.dumps(taxonomy))
    write_file(tmp_path / "all.csv", "\n".join(rows))

    assert list_samples(tmp_path) == sorted((*path.parts[-3:-1], path.stem) for path in files)
    dataset = prepare_test_dataset(tmp_path)
    assert dataset.unused_files == {".jpg": 16, ".binvox": 16}
    file = next(file for file in dataset.members["test"] if file.name == files[0].stem)
    shape = load_shape(files[0])
    np.testing.assert_allclose(
        dataset.cached_files.read_dimensions([file])[0], np.ptp(shape.vertices, axis=0), atol=1e-6
    )
    assert (dataset.up, prepare_test_dataset(tmp_path, up="z").up) == ("y", "z")


@pytest.mark.parametrize("pattern", ["{}/points/{}.pts", "{}/{}.txt"])
def test_shapenet_part_has_own_names_and_splits(tmp_path, pattern):
    write_file(tmp_path / "synsetoffset2category.txt", "Chair\t03001627\nTable\t04379243\n")
    for split in ("train", "val", "test"):
        entries = [f"shape_data/{synset}/{split}1" for synset in SYNSETS.values()]
        write_file(tmp_path / f"train_test_split/shuffled_{split}_file_list.json", json.dumps(entries))
        for synset in SYNSETS.values():
            write_file(tmp_path / pattern.format(synset, f"{split}1"))
            write_file(tmp_path / f"{synset}/seg_img/{split}1.png")
    assert [sample[:2] for sample in list_samples(tmp_path)] == [
        (label, split) for label in ("Chair", "Table") for split in ("test", "train", "validation")
    ]
    write_file(tmp_path / "train_test_split/shuffled_val_file_list.json", "[1")
    with pytest.raises(DataError, match=r"shuffled_val_file_list\.json is damaged"):
        list_samples(tmp_path)


def test_partnet_takes_class_from_metadata(tmp_path):
    for name, label, split in (("42", "Chair", "train"), ("43", "Lamp", "test")):
        write_file(tmp_path / f"data_v0/{name}/meta.json", json.dumps({"model_cat": label}))
        write_file(tmp_path / f"train_val_test_split/{label}.{split}.json", json.dumps([{"anno_id": name}]))
        for part in ("new-1.obj", "original-2.obj"):
            write_file(tmp_path / f"data_v0/{name}/objs/{part}")
    assert list_samples(tmp_path) == [("Chair", "train", "42"), ("Lamp", "test", "43")]
    assert [len(file.paths) for file in list_files(tmp_path, SplitConfig()).files] == [2, 2]


def test_modelnet_resampled_has_two_editions(tmp_path):
    for name in ("night_stand/night_stand_0001", "night_stand/night_stand_0002", "cup/cup_0001"):
        write_file(tmp_path / f"{name}.txt")
    for name, text in {"40_train": "cup_0001\nnight_stand_0001\n", "10_train": "night_stand_0001\n"}.items():
        write_file(tmp_path / f"modelnet{name}.txt", text)
        write_file(tmp_path / f"modelnet{name[:2]}_test.txt", "night_stand_0002\r\n")
    expected = [
        ("night_stand", "test", "night_stand_0002.txt"),
        ("night_stand", "train", "night_stand_0001.txt"),
    ]
    assert list_samples(tmp_path / "modelnet10_train.txt") == expected
    assert list_samples(tmp_path) == [("cup", "train", "cup_0001.txt"), *expected]


def test_modelnet_hdf5_is_upright_with_own_names_and_splits(tmp_path):
    write_clouds(tmp_path / "ply_data_train0.h5", [0, 1, 0], compression="gzip")
    write_clouds(tmp_path / "ply_data_train1.h5", [1, 0, 1])
    write_clouds(tmp_path / "ply_data_test0.h5", [1, 0])
    write_file(tmp_path / "shape_names.txt", "airplane\nbathtub\n")
    dataset = prepare_test_dataset(tmp_path)
    assert dataset.counts == {"train": 4, "validation": 2, "test": 2}
    assert [(file.label, file.name) for file in dataset.members["test"]] == [
        ("airplane", "ply_data_test0 1"),
        ("bathtub", "ply_data_test0 0"),
    ]
    assert set(dataset.cached_files.read_dimensions(dataset.cached_files.usable).argmax(axis=1)) == {2}
    assert prepare_test_dataset(tmp_path / "ply_data_test0.h5").fingerprint == dataset.fingerprint


def test_scanobjectnn_variants_are_never_mixed(tmp_path):
    for directory in ("main_split", "main_split_nobg"):
        for split in ("training", "test"):
            write_clouds(
                tmp_path / directory / f"{split}_objectdataset.h5", [0] if directory == "main_split" else [4]
            )
            write_clouds(tmp_path / directory / f"{split}_objectdataset_augmentedrot_scale75.h5", [14])
    assert [sample[:2] for sample in list_samples(tmp_path)] == [("bag", "test"), ("bag", "train")]
    hardest_variant = list_samples(tmp_path / "main_split/test_objectdataset_augmentedrot_scale75.h5")
    assert [sample[:2] for sample in hardest_variant] == [("toilet", "test"), ("toilet", "train")]


def test_other_hdf5_collection_has_no_splits_or_up_axis(tmp_path):
    write_clouds(tmp_path / "scans.h5", [3, 7])
    listing = list_files(tmp_path, SplitConfig())
    assert ([(file.label, file.split) for file in listing.files], listing.up) == ([("3", ""), ("7", "")], "z")
    write_clouds(tmp_path / "more.h5", [3, 7])
    with pytest.raises(DataError, match=r"2 HDF5 datasets; give one file as DATA: more\.h5, scans\.h5"):
        list_files(tmp_path, SplitConfig())


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"data": h5py.ExternalLink("other.h5", "data"), "label": [0]}, "must itself hold"),
        ({"data": np.zeros((2, 40, 3)), "label": [0]}, "one label for each of 2 shapes"),
        ({"data": np.zeros((2, 40)), "label": [0, 1]}, "dimensions"),
        ({"data": np.zeros((1, 40, 3)), "label": [0.5]}, "integers; got 0.5"),
        ({"label": [0]}, "over the limit"),
    ],
)
def test_invalid_hdf5_collection_is_rejected(tmp_path, arrays, message):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update(arrays)
        if "data" not in arrays:
            file.create_dataset("data", (1, 10**9, 3), "f4", chunks=True)
    with pytest.raises(DataError, match=message):
        list_files(tmp_path / "a.h5", SplitConfig())
