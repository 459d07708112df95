from dataclasses import replace

import pytest
import trimesh
from scipy.spatial.transform import Rotation

from shapenas import SettingsError
from shapenas.api.plans import load_study_plan
from shapenas.config.presets import PRESETS_VERSION
from shapenas.study.manifest import Manifest
from tests.support.commands import STORED_DIRECTORY


def write_boxes(data_path, rotations):
    for label, extents in (("bar", (1, 1, 4)), ("plate", (4, 3, 1))):
        (data_path / label).mkdir()
        for index, rotation in enumerate(rotations):
            box = trimesh.creation.box(extents)
            trimesh.Trimesh(rotation.apply(box.vertices.copy()), box.faces).export(
                data_path / label / f"{index}.stl"
            )


@pytest.mark.parametrize(
    ("rotations", "expected"),
    [
        ([Rotation.from_rotvec([0, 0, angle]) for angle in range(12)], ("upright", 12)),
        (Rotation.random(12, rng=0), ("any", 20)),
    ],
)
def test_auto_pose_follows_data_in_every_variant(rotations, expected, tmp_path):
    write_boxes(tmp_path, rotations)
    plan = load_study_plan(None, {"grid": {"views.size": [16, 32]}}, tmp_path)
    assert {(variant.config.pose, variant.config.views.count) for variant in plan.variants} == {expected}


def test_auto_pose_keeps_pose_of_stored_study(tmp_path):
    manifest = Manifest.load(STORED_DIRECTORY / "format-6")
    settings = manifest.settings | {"pose": "any"}
    replace(manifest, settings=settings, presets_version=PRESETS_VERSION).save(tmp_path)
    assert load_study_plan(None, {}, tmp_path / "unread", tmp_path).config.pose == "any"


def test_older_study_keeps_its_defaults():
    config = load_study_plan(None, {"preset": "smoke"}, None, STORED_DIRECTORY / "format-6").config
    assert (config.leaks, config.split_version, config.up, config.views.protocol) == (
        "keep",
        1,
        "z",
        "su2018",
    )


def test_invalid_setting_is_rejected_before_data_is_read(tmp_path):
    with pytest.raises(SettingsError, match="widht"):
        load_study_plan(None, {"grid": {"beam.widht": [1]}}, tmp_path / "missing")
