import pytest
import torch
from hypothesis import settings

from shapenas.data.dataset import prepare_dataset
from shapenas.data.representations import ViewEncoder, VoxelEncoder
from shapenas.data.split_config import SplitConfig
from shapenas.data.synthetic import write_synthetic_dataset
from tests.support.shrec_parts import write_shrec_dataset

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def isolated_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHAPENAS_CACHE", str(tmp_path_factory.mktemp("cache")))
        for variable in (
            "MLFLOW_TRACKING_URI",
            "SHAPENAS_OPTUNA_URL",
        ):  # Never write to the developer's servers.
            patch.delenv(variable, raising=False)
        yield


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def parts(tmp_path_factory):
    """Ten classes of six training and two test shapes. Copy it before changing it."""
    directory = tmp_path_factory.mktemp("data") / "parts"
    write_synthetic_dataset(directory, train_count=6, test_count=2)
    return directory


@pytest.fixture(scope="session")
def dataset(parts, isolated_cache):
    return prepare_dataset(
        parts, [ViewEncoder(count=4, size=16), VoxelEncoder(rotations=2)], SplitConfig(0.2)
    )


@pytest.fixture(scope="session")
def shrec_parts(parts, tmp_path_factory):
    return write_shrec_dataset(parts, tmp_path_factory.mktemp("shrec"))
