import pytest

from tests.data.helpers import copy_files, prepare_test_dataset


@pytest.fixture
def files(parts):
    """Sixteen meshes of two classes, few enough to be prepared in this process."""
    return sorted(path for name in ("bolt", "nut") for path in parts.glob(f"{name}/*/*"))


@pytest.fixture
def data_directory(files, tmp_path):
    """`files` as CLASS/SPLIT/*, free to be changed."""
    return copy_files(files, tmp_path / "data")


@pytest.fixture
def reference(files, tmp_path):
    """The dataset of `files` in the plain layout."""
    return prepare_test_dataset(copy_files(files, tmp_path / "reference"))


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SHAPENAS_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"
