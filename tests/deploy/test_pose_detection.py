"""The decision behind `--pose auto`."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import shapenas
from shapenas.data.pose_detection import detect_pose
from shapenas.data.split_config import SplitConfig
from tests.deploy.solid_models import write_shape


@pytest.mark.parametrize(
    ("draw_rotation", "expected"),
    [
        (lambda rng: Rotation.identity(), "upright"),
        (lambda rng: Rotation.from_euler("z", rng.uniform(0, 7)), "upright"),
        (lambda rng: Rotation.random(rng=rng), "any"),
        (lambda rng: Rotation.create_group("O")[int(rng.integers(24))], "any"),
    ],
    ids=["aligned", "about z", "random", "random axis up"],
)
def test_detect_pose_ignores_test_split(draw_rotation, expected, parts, tmp_path):
    rng = np.random.default_rng(0)
    for path in sorted(parts.glob("*/*/*")):
        rotation = Rotation.random(rng=rng) if path.parent.name == "test" else draw_rotation(rng)
        shape = shapenas.load_shape(path).transform(rotation.as_matrix())
        write_shape(shape, tmp_path / path.relative_to(parts).with_suffix(".ply"))
    assert detect_pose(tmp_path, SplitConfig()) == expected
