import os
import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace

import pytest

from shapenas.errors import StudyError
from shapenas.study.backends import BackendConfig
from shapenas.study.records import RUN_IDS_FILENAME, write_json_lines
from shapenas.tracking.store import (
    configure_mlflow_client,
    get_artifact_location,
    get_server_page_url,
    resolve_store_url,
)
from tests.tracking.helpers import log_study, read_runs_by_name


def test_relocation_supports_installed_schema_and_refuses_others(study, tmp_path):
    study.add_trial("supernet", 0, 0.9)
    log_study(study.save())
    copy = shutil.copytree(study.directory, tmp_path / "copy")
    unknown_copy = shutil.copytree(study.directory, tmp_path / "unknown")
    with closing(sqlite3.connect(unknown_copy / "mlflow.db")) as connection, connection:
        connection.execute("UPDATE alembic_version SET version_num = 'future'")
    content = (unknown_copy / "mlflow.db").read_bytes()

    resolve_store_url(copy, study.manifest, None)
    with pytest.raises(StudyError, match=r"schema version must be .*got future"):
        resolve_store_url(unknown_copy, study.manifest, None)

    assert all(run.info.artifact_uri.startswith(copy.as_uri()) for run in read_runs_by_name(copy).values())
    assert (unknown_copy / "mlflow.db").read_bytes() == content


def test_relative_sqlite_url_resolves_to_store_that_was_written(study, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:///mlflow.db")
    backends = BackendConfig.resolve(None, None, None)
    log_study(study.save(stores=backends.redacted_urls), mlflow_url=backends.mlflow_url)
    old_manifest = replace(study.manifest, stores={"mlflow_url": "sqlite:///mlflow.db"})
    expected = f"sqlite:///{tmp_path}/mlflow.db"

    assert resolve_store_url(study.directory, old_manifest, None) == expected
    monkeypatch.chdir(study.directory)
    assert resolve_store_url(study.directory, study.manifest, None) == expected
    with pytest.raises(StudyError, match="directory in which the study was run"):
        resolve_store_url(study.directory, old_manifest, None)
    assert not (study.directory / "mlflow.db").exists()


@pytest.mark.parametrize(
    ("url", "is_server"),
    [("https://host", True), ("databricks", True), ("mysql+pymysql://host/db", False), (None, False)],
)
def test_only_servers_choose_artifact_location(url, is_server, tmp_path):
    expected = None if is_server else (tmp_path / "artifacts").as_uri()
    assert get_artifact_location(tmp_path, None, url) == expected


def test_server_page_url_opens_trials_view_without_credentials(study):
    study.save(stores={"mlflow_url": "https://me:***@host/prefix/"})
    write_json_lines(study.directory / RUN_IDS_FILENAME, [("experiment", "7")])
    url = get_server_page_url(study.directory, study.manifest)
    assert url.startswith("https://host/prefix/#/experiments/7/runs?workflowType=machine_learning&")


def test_client_configuration_restores_only_its_own_variables(monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "9")
    with configure_mlflow_client():
        assert os.environ["MLFLOW_HTTP_REQUEST_MAX_RETRIES"] == "0"
        monkeypatch.setenv("SET_BY_ANOTHER_THREAD", "1")
    assert (os.environ["MLFLOW_HTTP_REQUEST_MAX_RETRIES"], os.environ["SET_BY_ANOTHER_THREAD"]) == ("9", "1")
