"""Changed data is rejected with the names of the files."""

import shutil

import pytest

from shapenas import StudyError
from shapenas.config.plan import load_plan
from shapenas.study.backends import BackendConfig
from shapenas.study.datasets import StudyDatasets
from shapenas.study.file_index import save_file_index
from shapenas.study.manifest import Manifest


def test_changed_data_is_rejected_with_file_names(parts, tmp_path):
    data_directory, study_directory = shutil.copytree(parts, tmp_path / "data"), tmp_path / "study"
    plan = load_plan(None, {"preset": "smoke", "methods": "beam", "voxels": {"rotations": 2}})
    datasets = StudyDatasets(plan, data_directory)
    manifest = Manifest.from_plan("study", plan, datasets, [], BackendConfig())
    save_file_index(study_directory, datasets.base)
    manifest.check_data(study_directory, datasets.base)

    removed, edited, renamed = sorted(data_directory.glob("*/train/*.obj"))[:3]
    removed.unlink()
    edited.write_bytes(edited.read_bytes() + b"\n# edited\n")
    added = renamed.rename(renamed.with_name("renamed.obj"))
    with pytest.raises(StudyError, match="other data") as error:
        manifest.check_data(study_directory, StudyDatasets(plan, data_directory).base)

    removed, edited, renamed, added = (
        path.relative_to(data_directory) for path in (removed, edited, renamed, added)
    )
    assert str(error.value).splitlines()[1:] == [
        f"  added: {added}",
        f"  removed or unreadable: {removed}, {renamed}",
        f"  changed in content, class or split: {edited}",
    ]
