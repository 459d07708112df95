"""The study files in `examples`, on one Ray session."""

import pytest

import shapenas
from shapenas.config.nested_dicts import unflatten_dict
from shapenas.sweep.ray_backend.cluster import start_ray
from tests.support.commands import REPOSITORY_ROOT

TRAINING_TABLES = [
    "beam.root",
    *(f"{name}.retrain" for name in ("supernet", "beam", "mvcnn", "darts", "shapenets")),
]


@pytest.fixture(scope="module", autouse=True)
def session(isolated_cache):
    with start_ray():
        yield


@pytest.mark.slow
@pytest.mark.parametrize(
    "example", sorted((REPOSITORY_ROOT / "examples").glob("*.toml")), ids=lambda path: path.name
)
def test_example_completes_every_trial(example, parts, shrec_parts, tmp_path):
    overrides = {f"{name}.max_steps": 3 for name in TRAINING_TABLES} | (
        {"tuning.trials": 2} if "ranges" in example.name else {}
    )
    data = shrec_parts if "shrec" in example.name else parts
    settings = {"preset": "smoke", "seeds": 0, "channels": 4, **unflatten_dict(overrides)}
    table = shapenas.run(data, study=example, out=tmp_path, **settings).trials
    assert (table.status == "complete").all() and table.test_auc.notna().all()
