import pytest

from tests.deploy.solid_models import make_solid_model


@pytest.fixture
def gear_path(parts):
    return sorted(parts.glob("gear/test/*"))[0]


@pytest.fixture(scope="session")
def solid_model():
    return make_solid_model("supernet-seed0-c4")
