"""Locates a study's MLflow store, artifacts and pages. It does not import MLflow, which loads slowly."""

import logging
from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

from shapenas.errors import StudyError
from shapenas.study.backends import MLFLOW_DATABASE_FILENAME, make_sqlite_url, resolve_tracking_url
from shapenas.study.manifest import Manifest
from shapenas.study.records import read_run_ids
from shapenas.tracking.relocation import ARTIFACTS_DIRECTORY_NAME, relocate_artifact_uris
from shapenas.utils.environment import override_environment
from shapenas.utils.redaction import redact_passwords

KEY_TAG = "shapenas.key"  # Identifies the experiment and its runs, even after a user renames them.
STUDY_KEY = "study"
EXPERIMENT_KEY = "experiment"  # The experiment's id is stored beside the run ids, under this key.
TRIALS_VIEW_KEY = "shapenas-trials"

_DATABASE_SCHEMES = ("sqlite", "postgresql", "mysql", "mssql")
_CLIENT_ENVIRONMENT = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",  # A retried request could create a second run.
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "60",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",  # It would print the password.
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
}


@contextmanager
def configure_mlflow_client() -> Generator[None]:
    """Disable MLflow's retries and console output for the duration of the context.

    MLflow has no per-client options for these, so they apply to the whole process.
    """
    mlflow_logger = logging.getLogger("mlflow")
    previous_level = mlflow_logger.level
    mlflow_logger.setLevel(logging.CRITICAL)  # Its warnings contain the URL.
    try:
        with override_environment(_CLIENT_ENVIRONMENT):
            yield
    finally:
        mlflow_logger.setLevel(previous_level)


def get_experiment_key(manifest: Manifest) -> str:
    """Return the value of the tag that identifies the experiment of the study with `manifest`."""
    return manifest.id if "mlflow_url" in manifest.stores else STUDY_KEY


def is_server_url(tracking_url: str | None) -> bool:
    """Return whether `tracking_url` names a server, which has its own pages and artifact store."""
    if not tracking_url:
        return False
    return tracking_url.partition(":")[0].partition("+")[0] not in _DATABASE_SCHEMES


def resolve_store_url(study_directory: Path, manifest: Manifest, tracking_url: str | None) -> str:
    """Return the URL of the MLflow store of a study.

    Args:
        study_directory: The study's directory.
        manifest: Its manifest, which has the URL without the password.
        tracking_url: The URL with the password. It defaults to `MLFLOW_TRACKING_URI`.

    Raises:
        StudyError: If the store is a file that does not exist, or its password is not supplied.
    """
    if not (stored_url := manifest.stores.get("mlflow_url")):
        path = study_directory / MLFLOW_DATABASE_FILENAME
        if not path.is_file():
            raise StudyError(f"{study_directory} has no {path.name}; `shapenas run` writes it again")
        relocate_artifact_uris(study_directory, KEY_TAG)
        return make_sqlite_url(path)
    if stored_url.startswith("sqlite"):
        return _resolve_sqlite_url(stored_url)
    if "***" not in stored_url:
        return stored_url
    if redact_passwords(supplied_url := resolve_tracking_url(tracking_url) or "") != stored_url:
        raise StudyError(
            f"this study's runs are in {stored_url}; give that URL, with its password, as --mlflow-url"
        )
    return supplied_url


def get_artifact_location(study_directory: Path, storage: str | None, tracking_url: str | None) -> str | None:
    """Return the artifact URI for a new experiment, or None to let the server at `tracking_url` choose it.

    The URI is in `storage` if there is one, and otherwise in `study_directory`. Without a server, MLflow
    would default to the working directory.
    """
    if storage and "://" in storage:
        return f"{storage}/{ARTIFACTS_DIRECTORY_NAME}"
    if not storage and is_server_url(tracking_url):
        return None
    return Path(storage or study_directory, ARTIFACTS_DIRECTORY_NAME).absolute().as_uri()


def get_trials_page(experiment_id: str) -> str:
    """Return the URL fragment of the page that lists the trials of `experiment_id`, best first."""
    query = f"workflowType=machine_learning&viewStateShareKey={TRIALS_VIEW_KEY}"
    return f"#/experiments/{experiment_id}/runs?{query}"


def get_server_page_url(study_directory: Path, manifest: Manifest) -> str | None:
    """Return where a tracking server shows the study in `study_directory`, or None if `manifest` has none."""
    if not is_server_url(url := manifest.stores.get("mlflow_url", "")):
        return None
    parts, experiment_id = urlsplit(url), read_run_ids(study_directory).get(EXPERIMENT_KEY)
    if parts.scheme not in ("http", "https") or experiment_id is None:
        return url
    root = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl().rstrip("/")
    return f"{root}/{get_trials_page(experiment_id)}"


def _resolve_sqlite_url(stored_url: str) -> str:
    """Make the URL absolute, and refuse a missing file, for which MLflow would create an empty store."""
    from sqlalchemy.engine import make_url

    path = Path(make_url(stored_url).database or "")
    if not path.is_file():
        advice = "" if path.is_absolute() else "; change to the directory in which the study was run"
        raise StudyError(
            f"this study's runs are in {stored_url}, but {path.absolute()} does not exist{advice}"
        )
    return make_sqlite_url(path)
