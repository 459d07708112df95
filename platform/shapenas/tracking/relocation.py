"""Corrects the artifact paths in a study's own MLflow database after the study was moved or copied.

MLflow stores absolute paths and has no API to change them, so a copy would write into its original. This
is the only module that accesses MLflow's tables directly.
"""

import sqlite3
from contextlib import closing
from pathlib import Path

from shapenas.errors import StudyError
from shapenas.study.backends import MLFLOW_DATABASE_FILENAME

ARTIFACTS_DIRECTORY_NAME = "artifacts"
# The Alembic revisions against which the statements below were checked.
SUPPORTED_SCHEMA_VERSIONS = ("a8f7c2d654e9",)

_SELECT_MOVED_EXPERIMENTS = """
    SELECT experiment_id, artifact_location FROM experiments JOIN experiment_tags USING (experiment_id)
    WHERE key = :tag AND artifact_location != :new
"""
_UPDATE_STATEMENTS = (
    "UPDATE experiments SET artifact_location = :new WHERE experiment_id = :id",
    "UPDATE runs SET artifact_uri = replace(artifact_uri, :old, :new) WHERE experiment_id = :id",
    "UPDATE logged_models SET artifact_location = replace(artifact_location, :old, :new)",
    "UPDATE model_versions SET source = replace(source, :old, :new)",
    "UPDATE model_versions SET storage_location = replace(storage_location, :old, :new)",
)


def relocate_artifact_uris(study_directory: Path, experiment_tag: str) -> None:
    """Point the experiments that have `experiment_tag` at the artifacts in `study_directory`.

    Raises:
        StudyError: If the database is unreadable, or needs changes but has an unknown schema version.
    """
    artifacts_directory = study_directory.absolute() / ARTIFACTS_DIRECTORY_NAME
    if not artifacts_directory.is_dir():  # They are in --storage, or none exist yet.
        return
    path, new_uri = study_directory / MLFLOW_DATABASE_FILENAME, artifacts_directory.as_uri()
    try:
        with closing(sqlite3.connect(path)) as connection, connection:
            query = connection.execute(_SELECT_MOVED_EXPERIMENTS, {"tag": experiment_tag, "new": new_uri})
            for experiment_id, old_uri in query.fetchall():
                _check_schema_version(connection, path)
                for statement in _UPDATE_STATEMENTS:
                    connection.execute(statement, {"id": experiment_id, "old": old_uri, "new": new_uri})
    except sqlite3.Error as error:
        raise StudyError(f"cannot use {path}: {error}") from None


def _check_schema_version(connection: sqlite3.Connection, path: Path) -> None:
    (version,) = connection.execute("SELECT version_num FROM alembic_version").fetchone()
    if version not in SUPPORTED_SCHEMA_VERSIONS:
        raise StudyError(
            f"{path} was moved, and its artifact paths cannot be corrected: its schema version must be "
            f"{' or '.join(SUPPORTED_SCHEMA_VERSIONS)}, got {version}. Move the study back, or delete "
            f"{path.name} and {ARTIFACTS_DIRECTORY_NAME}/ so that `shapenas run` logs the trials again"
        )
