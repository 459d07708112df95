"""The status of stored studies."""

import shutil
from dataclasses import replace

import pytest

import shapenas
from shapenas.study.manifest import Manifest
from tests.support.commands import STORED_DIRECTORY


@pytest.fixture
def study_directory(tmp_path):
    return shutil.copytree(STORED_DIRECTORY / "format-6", tmp_path / "study")


def test_status_text_stays_short_with_many_seeds(study_directory):
    seeds = range(0, 200_000, 2)
    manifest = Manifest.load(study_directory)
    command = f"shapenas run DATA --seeds {','.join(map(str, seeds))}"
    trial_names = [f"beam-seed{seed}-c4" for seed in seeds]
    replace(manifest, trials=trial_names, commands=[command]).save(study_directory)

    status = shapenas.status(study_directory)
    assert status.counts["waiting"] == 99_999
    assert status.commands == [command]
    assert len(str(status)) < 1000


def test_trial_with_deleted_directory_is_waiting(study_directory):
    shutil.rmtree(study_directory / "trials/beam-seed0-c4")
    states = {row["trial"]: row["state"] for row in shapenas.status(study_directory).trials}
    assert states == {"supernet-seed0-c4": "complete", "beam-seed0-c4": "waiting"}
