import numpy as np
import pytest

from tests.support.simulated_studies import SimulatedStudy


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def study(tmp_path):
    return SimulatedStudy(tmp_path / "study")
