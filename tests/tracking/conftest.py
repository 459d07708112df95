import pytest

from tests.support.simulated_studies import SimulatedStudy


@pytest.fixture
def study(tmp_path):
    return SimulatedStudy(tmp_path / "study")
