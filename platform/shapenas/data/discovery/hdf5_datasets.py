"""HDF5 files of many point clouds: `data` with dimensions (shape, point, coordinate), and `label`.

ModelNet40, ShapeNet-part and ScanObjectNN are distributed so. Each cloud is extracted to a file in the cache.
"""

import logging
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from shapenas.data.discovery.archives import check_extraction_limits, extract_once
from shapenas.data.discovery.directories import FoundFile
from shapenas.data.discovery.file_types import SIDECAR_SUFFIXES, is_3d_file
from shapenas.data.discovery.public_datasets import read_lines
from shapenas.data.discovery.shape_file import SPLIT_ALIASES, Discovery, ShapeFile
from shapenas.errors import DataError
from shapenas.geometry.limits import MAX_FILE_BYTES

logger = logging.getLogger(__name__)

HDF5_SUFFIXES = (".h5", ".hdf5")

_SPLIT_TOKEN = re.compile(rf"(?<![a-z])({'|'.join(SPLIT_ALIASES)})(?![a-z])(?:_?\d+)?")
_ARRAY_NAMES = ("data", "label")
_CLASS_NAME_FILES = ("shape_names.txt", "all_object_categories.txt")
_SCANOBJECTNN_MARKER = "_objectdataset"
_SCANOBJECTNN_CLASSES = (
    *("bag", "bin", "box", "cabinet", "chair", "desk", "display", "door"),
    *("shelf", "table", "bed", "pillow", "sink", "sofa", "toilet"),
)
_READ_CHUNK_BYTES = 64 << 20


def find_hdf5_dataset(
    directory: Path, found_files: Sequence[FoundFile], selected_path: Path | None = None
) -> Discovery | None:
    """Extract the clouds of the HDF5 files among `found_files`, or return None if there are none.

    The files in one directory whose names differ only in their split and number form a collection.

    Args:
        directory: The dataset's root.
        found_files: Its files.
        selected_path: A file of the collection to read. It is needed only if there are several.

    Raises:
        DataError: If the collection is ambiguous, damaged or over a limit.
    """
    collections = defaultdict(list)
    for path, _ in found_files:
        if path.suffix.lower() in HDF5_SUFFIXES:
            collections[_get_collection_key(path)].append(path)
    if selected_path:
        paths = collections[_get_collection_key(selected_path)] or [selected_path]
    elif collections and not any(
        path.suffix.lower() not in SIDECAR_SUFFIXES and is_3d_file(path) for path, _ in found_files
    ):
        paths = _choose_collection(directory, list(collections.values()))
    else:
        paths = []
    if not paths:
        return None

    labels_by_path = {path: _read_labels(path) for path in paths}
    is_scanobjectnn = _SCANOBJECTNN_MARKER in paths[0].name
    name_paths = [path for name in _CLASS_NAME_FILES if (path := paths[0].with_name(name)).is_file()][:1]
    class_names: Sequence[str] = _SCANOBJECTNN_CLASSES if is_scanobjectnn else ()
    if name_paths:  # ShapeNet-part has a synset after each name.
        class_names = [line.split("\t")[0] for line in read_lines(name_paths[0])]
    root_directory = extract_once(paths, directory.name, partial(_extract_clouds, paths))
    files = []
    for path, labels in labels_by_path.items():
        if class_names and not all(0 <= label < len(class_names) for label in labels):
            raise DataError(
                f"{path} has labels from {min(labels)} to {max(labels)}, but there are {len(class_names)} "
                "class names"
            )
        match = _SPLIT_TOKEN.search(path.stem.lower())
        files += [
            ShapeFile(
                root_directory / path.name / _make_cloud_name(index),
                class_names[label] if class_names else str(label),
                SPLIT_ALIASES[match[1]] if match else "",
                object_name=f"{path.stem} {index}",
            )
            for index, label in enumerate(labels)
        ]
    if not files:
        raise DataError(f"{paths[0]} holds no shapes")
    is_public = is_scanobjectnn or paths[0].name.startswith("ply_data_")
    return Discovery(files, (), "y" if is_public else "z", [*paths, *name_paths], root_directory)


def _get_collection_key(path: Path) -> tuple[Path, str]:
    return path.parent, _SPLIT_TOKEN.sub("*", path.stem.lower())


def _choose_collection(directory: Path, collections: Sequence[list[Path]]) -> list[Path]:
    # Class directories of single-cloud files have one group per file, so test those nearest the root.
    min_depth = min(len(paths[0].parts) for paths in collections)
    top_collections = [paths for paths in collections if len(paths[0].parts) == min_depth]
    if not any(_holds_many_clouds(paths[0]) for paths in top_collections[:10]):
        return []
    collections = [paths for paths in top_collections if _holds_many_clouds(paths[0])]
    if len(collections) == 1:
        return collections[0]
    # ScanObjectNN's unperturbed variant, with background (OBJ_BG) in the main split.
    plain_variants = [paths for paths in collections if paths[0].stem.endswith(_SCANOBJECTNN_MARKER)]
    main_variants = [
        paths for paths in plain_variants if paths[0].parent.name == "main_split"
    ] or plain_variants
    if len(main_variants) != 1:
        names = ", ".join(str(paths[0].relative_to(directory)) for paths in collections[:10])
        raise DataError(f"{directory} holds {len(collections)} HDF5 datasets; give one file as DATA: {names}")
    logger.info("Reading the variant of %s; for another, give one of its files as DATA", main_variants[0][0])
    return main_variants[0]


def _holds_many_clouds(path: Path) -> bool:
    import h5py

    try:
        with h5py.File(path, "r", locking=False) as file:
            return all(isinstance(file.get(name, getlink=True), h5py.HardLink) for name in _ARRAY_NAMES) and (
                file["data"].ndim == 3
            )
    except OSError, AttributeError, KeyError:
        return _SPLIT_TOKEN.search(path.stem.lower()) is not None  # So that its damage is reported.


@contextmanager
def _open_arrays(path: Path) -> Iterator[tuple[Any, Any]]:
    """Yield the validated HDF5 datasets `data` and `label` of `path`."""
    import h5py

    try:
        file = h5py.File(path, "r", locking=False)
    except OSError as error:
        raise DataError(f"{path} is not a readable HDF5 file: {error}") from None
    with file:
        for name in _ARRAY_NAMES:
            # Links, virtual datasets and external storage could read any file on the machine.
            is_dataset = isinstance(file.get(name, getlink=True), h5py.HardLink) and isinstance(
                file[name], h5py.Dataset
            )
            if not is_dataset or file[name].is_virtual or file[name].external:
                raise DataError(
                    f"{path} must itself hold the arrays 'data' and 'label'; it has {list(file)[:20]}"
                )
        data, labels = file["data"], file["label"]
        if (
            data.ndim != 3
            or data.shape[2] < 3
            or data.dtype.kind not in "fiu"
            or labels.dtype.kind not in "fiu"
        ):
            raise DataError(
                f"{path}: 'data' must be numbers with dimensions (shape, point, 3 or more), and 'label' "
                "integers; "
                f"got data {data.shape} of {data.dtype}, label of {labels.dtype}"
            )
        if labels.size != len(data):
            raise DataError(f"{path}: expected one label for each of {len(data)} shapes; got {labels.shape}")
        check_extraction_limits(path, data.nbytes, len(data))
        if data.nbytes > MAX_FILE_BYTES * max(1, len(data)):
            raise DataError(f"{path} holds clouds that are over the limit of {MAX_FILE_BYTES >> 30} GB each")
        yield data, labels


def _read_array(path: Path, array: Any, selection: Any) -> Any:
    try:
        return array[selection]
    except OSError as error:
        raise DataError(f"{path} is damaged: {error}") from None


def _read_labels(path: Path) -> list[int]:
    with _open_arrays(path) as (_, array):
        labels = np.ravel(_read_array(path, array, ()))
    if not np.array_equal(labels, np.rint(labels)):
        raise DataError(f"{path}: 'label' must hold integers; got {labels[labels != np.rint(labels)][0]}")
    return [int(label) for label in labels.tolist()]


def _make_cloud_name(index: int) -> str:
    return f"{index:05}.npy"


def _extract_clouds(paths: Sequence[Path], output_directory: Path) -> None:
    for path in paths:
        (output_directory / path.name).mkdir()
        with _open_arrays(path) as (data, _):
            chunk_length = max(1, _READ_CHUNK_BYTES * len(data) // max(1, data.nbytes))
            for start in range(0, len(data), chunk_length):
                clouds = _read_array(path, data, slice(start, start + chunk_length))[..., :3]
                for index, points in enumerate(clouds, start):
                    np.save(output_directory / path.name / _make_cloud_name(index), points)
