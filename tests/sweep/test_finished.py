import shutil

import pytest

from shapenas.config.plan import load_plan
from shapenas.study.backends import BackendConfig
from shapenas.study.datasets import StudyDatasets
from shapenas.sweep.finished import is_study_finished, mark_study_finished
from tests.support.commands import STORED_DIRECTORY, list_imported_modules

SETTINGS = {"preset": "smoke", "methods": "supernet"}
LOCAL_BACKENDS = BackendConfig()


@pytest.fixture(scope="module")
def plan():
    return load_plan(None, SETTINGS)


@pytest.fixture(scope="module")
def datasets(plan, parts):
    return StudyDatasets(plan, parts)


@pytest.fixture
def study_directory(plan, datasets, tmp_path):
    study_directory = shutil.copytree(STORED_DIRECTORY / "format-6", tmp_path / "study")
    (study_directory / "report.html").write_text("first")
    assert not is_study_finished(study_directory, plan, datasets, LOCAL_BACKENDS)
    mark_study_finished(study_directory, plan, datasets, LOCAL_BACKENDS)
    return study_directory


def test_study_stays_finished_after_report_is_rewritten(study_directory, datasets):
    (study_directory / "report.html").write_text("second")
    assert is_study_finished(study_directory, load_plan(None, SETTINGS), datasets, LOCAL_BACKENDS)


@pytest.mark.parametrize(
    "settings",
    [{"seeds": [0, 1]}, {"controls": True}, {"variants": {"a": {}}}, {"ranges": {"channels": [8, 12]}}],
)
def test_study_is_unfinished_for_other_request(study_directory, datasets, settings):
    plan = load_plan(None, SETTINGS | settings)
    assert not is_study_finished(study_directory, plan, datasets, LOCAL_BACKENDS)


@pytest.mark.parametrize("pattern", ["report.html", "trials.jsonl", "trials/*/architecture.json"])
def test_study_is_unfinished_after_file_is_deleted(study_directory, plan, datasets, pattern):
    next(study_directory.glob(pattern)).unlink()
    assert not is_study_finished(study_directory, plan, datasets, LOCAL_BACKENDS)


def test_study_is_unfinished_after_move(study_directory, plan, datasets, tmp_path):
    assert not is_study_finished(study_directory.rename(tmp_path / "moved"), plan, datasets, LOCAL_BACKENDS)


def test_study_is_unfinished_with_external_backend(study_directory, plan, datasets, tmp_path):
    backends = BackendConfig.resolve(None, f"sqlite:///{tmp_path}/other.db", None)
    assert not is_study_finished(study_directory, plan, datasets, backends)


def test_module_imports_no_slow_library():
    assert not list_imported_modules("import shapenas.sweep.finished") & {"torch", "ray", "optuna", "mlflow"}
