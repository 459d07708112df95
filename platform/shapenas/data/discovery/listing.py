"""Resolution of a data path (a directory, an archive, a label table or an HDF5 file) to labelled files."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from types import MappingProxyType
from typing import Literal, NamedTuple

from shapenas.data.discovery.archives import extract_archive, is_archive
from shapenas.data.discovery.directories import (
    FoundFile,
    find_shape_files,
    is_ignored_name,
    select_images,
    select_shapes,
    walk_files,
)
from shapenas.data.discovery.file_types import TABLE_SUFFIXES, count_by_type, explain_unsupported_type
from shapenas.data.discovery.hdf5_datasets import HDF5_SUFFIXES, find_hdf5_dataset
from shapenas.data.discovery.label_tables import read_label_table
from shapenas.data.discovery.public_datasets import (
    MODELNET_LIST_NAME,
    find_modelnet_resampled,
    find_partnet,
    find_shapenet_core,
    find_shapenet_part,
)
from shapenas.data.discovery.samples import merge_exports, merge_numbered_files, merge_object_directories
from shapenas.data.discovery.shape_file import Discovery, ShapeFile, fold_name, unify_labels
from shapenas.data.discovery.shrec import find_shrec_files
from shapenas.data.split_config import SplitConfig
from shapenas.errors import DataError, ShapeError
from shapenas.readers.images import IMAGE_SUFFIXES
from shapenas.readers.registry import Up, is_grid_shape, read_npy_shape

logger = logging.getLogger(__name__)

SourceType = Literal["shapes", "views", "voxels"]  # The last two are network inputs that the user prepared.

_PUBLIC_LAYOUTS = (
    find_shapenet_core,
    find_shapenet_part,
    find_partnet,
    find_modelnet_resampled,
    find_hdf5_dataset,
)


class Listing(NamedTuple):
    """The files of a dataset.

    Attributes:
        root_directory: Display names are relative to it.
        name: The dataset's name.
        files: The labelled samples.
        errors: An error for each shape that could not be labelled.
        up: The layout's own up axis.
        unused_counts: Counts by suffix of the files that are neither samples nor hidden.
    """

    root_directory: Path
    name: str
    files: list[ShapeFile]
    errors: list[ShapeError]
    up: Up = "z"
    unused_counts: Mapping[str, int] = MappingProxyType({})

    @property
    def source(self) -> SourceType:
        """What the files hold. Unreadable files do not count."""
        if all(file.path.suffix.lower() in IMAGE_SUFFIXES for file in self.files):
            return "views"
        has_grid = False
        for file in self.files:
            if (is_grid := _is_grid_file(file.path)) is False:
                return "shapes"
            has_grid = has_grid or bool(is_grid)
        return "voxels" if has_grid else "shapes"

    def get_display_name(self, path: Path) -> str:
        """Return `path` relative to the root, since reports get published."""
        root = self.root_directory
        return path.relative_to(root).as_posix() if path.is_relative_to(root) else path.name


def list_files(data_path: Path, config: SplitConfig) -> Listing:
    """Discover the labelled files at `data_path`, under the settings of `config`.

    Raises:
        DataError: If `data_path` is not a dataset, or its layout or labels are ambiguous.
    """
    if data_path.is_file() and not is_archive(data_path):
        directory = data_path.parent
        discovery, all_paths = _discover_from_file(data_path, config)
    else:
        directory = resolve_data_directory(data_path)
        found_files = list(walk_files(directory))
        discovery, all_paths = (
            _discover_in_directory(directory, found_files, config),
            [path for path, _ in found_files],
        )
    files = discovery.files if config.split_version == 1 else unify_labels(discovery.files, data_path)
    used_paths = {path for file in files for path in file.paths}
    if config.subset:
        files = _select_subset(files, *config.subset)
    used_paths.update(discovery.source_paths, (error.path for error in discovery.errors))
    return Listing(
        root_directory=discovery.root_directory or directory,
        name=data_path.name,
        files=files,
        errors=list(discovery.errors),
        up=discovery.up,
        unused_counts=count_by_type(path for path in all_paths if path not in used_paths),
    )


def list_unlabelled_files(paths: Sequence[Path], source: SourceType) -> list[ShapeFile]:
    """Return the samples in `paths`: each named file, and the `source` files below each directory or archive.

    Raises:
        DataError: If a directory or archive holds no such file.
    """
    files = []
    for path in paths:
        if not path.is_dir() and not is_archive(path):
            files.append(ShapeFile(path, "", ""))
            continue
        found_files = list(walk_files(resolve_data_directory(path)))
        if not (
            found_files := select_images(found_files) if source == "views" else select_shapes(found_files)
        ):
            raise DataError(f"{path} holds no {source}")
        members = [ShapeFile(found.path, "", "") for found in found_files]
        readable_stems = {
            fold_name(file.path.stem) for file in members if not explain_unsupported_type(file.path)
        }
        members = [
            file
            for file in members
            if not explain_unsupported_type(file.path) or fold_name(file.path.stem) not in readable_stems
        ]
        # Without classes, any directory of views may be one object's, but parts need their own subdirectory.
        depths = {found.path.parent: len(found.parts) + (source == "views") for found in found_files}
        files += merge_object_directories(merge_numbered_files(members), depths)
    return merge_numbered_files(files)


def resolve_data_directory(data_path: Path) -> Path:
    """Return the directory `data_path`, or the directory into which the archive `data_path` was extracted."""
    if is_archive(data_path):
        return extract_archive(data_path)
    if not data_path.is_dir():
        raise _make_type_error(data_path)
    return data_path


def _discover_in_directory(
    directory: Path, found_files: Sequence[FoundFile], config: SplitConfig
) -> Discovery:
    for find_layout in _PUBLIC_LAYOUTS if config.split_version > 1 else ():
        if discovery := find_layout(directory, found_files):
            return discovery
    return find_shrec_files(directory, found_files, config) or find_shape_files(
        directory, found_files, config.split_version
    )


def _discover_from_file(data_path: Path, config: SplitConfig) -> tuple[Discovery, list[Path]]:
    """Return what the table or HDF5 file `data_path` selects, and all files in the directories of those."""
    directory, suffix = data_path.parent, data_path.suffix.lower()
    discovery = None
    if suffix in HDF5_SUFFIXES:
        siblings = [FoundFile(path, ()) for path in _list_directory(directory)]
        discovery = find_hdf5_dataset(directory, siblings, data_path)
    elif match := MODELNET_LIST_NAME.fullmatch(data_path.name):
        discovery = find_modelnet_resampled(directory, list(walk_files(directory)), match[1])
    if discovery is None:
        if suffix not in TABLE_SUFFIXES:
            raise _make_type_error(data_path)
        files = read_label_table(data_path, config.encoding)
        discovery = Discovery(
            files if config.split_version == 1 else merge_exports(files), source_paths=[data_path]
        )
    directories = {directory} if discovery.root_directory else {file.path.parent for file in discovery.files}
    return discovery, [path for parent in sorted(directories) for path in _list_directory(parent)]


def _list_directory(directory: Path) -> list[Path]:
    paths = sorted(directory.iterdir()) if directory.is_dir() else []
    return [path for path in paths if not is_ignored_name(path.name) and not path.is_dir()]


def _make_type_error(data_path: Path) -> DataError:
    hint = "; save it as xlsx or CSV" if data_path.suffix.lower() in (".xls", ".ods") else ""
    if not data_path.exists():
        hint = "; it does not exist"
    return DataError(
        f"{data_path} is not a directory, a zip or tar archive, a label table or an HDF5 file{hint}"
    )


def _select_subset(files: Sequence[ShapeFile], train_count: int, test_count: int) -> list[ShapeFile]:
    """Return each class's first `train_count` and `test_count` files by name (the papers' subset)."""
    if not all(file.split for file in files):
        raise DataError("subset: it takes the first files of given splits, and this data has none")
    counts: Counter[tuple[str, str]] = Counter()
    selected_files = []
    for file in files:
        counts[file.label, file.split] += 1
        if counts[file.label, file.split] <= (train_count if file.split == "train" else test_count):
            selected_files.append(file)
    logger.info("The subset has %d of %d shapes", len(selected_files), len(files))
    return selected_files


def _is_grid_file(path: Path) -> bool | None:
    """Return whether `path` holds voxel grids, or None if it is unreadable."""
    if (suffix := path.suffix.lower()) != ".npy":
        return None if explain_unsupported_type(path) else suffix in (".binvox", ".mat")
    with suppress(Exception), path.open("rb") as file:  # numpy's header parser raises many types.
        return is_grid_shape(read_npy_shape(file.read(4096)))
    return None
