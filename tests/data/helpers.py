"""Small datasets for the tests of discovery, splitting and caching."""

import shutil

import numpy as np

from shapenas.data.dataset import prepare_dataset
from shapenas.data.representations import ViewEncoder
from shapenas.data.split_config import SplitConfig

VIEWS = ViewEncoder(count=4, size=16)


def copy_files(paths, output_directory, pattern="{label}/{split}/{name}"):
    """Copy the built-in parts `paths` into the layout `pattern`, and return `output_directory`."""
    for path in paths:
        target = output_directory / pattern.format(label=path.parts[-3], split=path.parts[-2], name=path.name)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, target)
    return output_directory


def write_file(path, content=""):
    """Write the text `content` to `path`, creating its directory, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content)
    return path


def prepare_test_dataset(data_path, representation=VIEWS, **settings):
    """Prepare one `representation` of `data_path` under the split `settings`."""
    return prepare_dataset(data_path, [representation], SplitConfig(0.2, **settings))


def get_split_names(dataset):
    """Return the file names in each split of `dataset`."""
    return {split: {file.path.name for file in files} for split, files in dataset.members.items()}


def read_test_rows(dataset):
    """Return the sorted (label, row) pairs of the test split of `dataset`."""
    test = next(iter(dataset.splits.values())).test
    return sorted(zip(test.labels, map(bytes, test.read_samples(np.arange(len(test)))), strict=True))
