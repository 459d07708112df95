"""The databases and the storage of a study, and the lock on its directory."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path
from typing import Self
from urllib.parse import quote, urlsplit

from filelock import FileLock, Timeout

from shapenas.errors import SettingsError, StudyError
from shapenas.utils.redaction import redact_passwords
from shapenas_trainables.storage.files import atomic_write_path

MLFLOW_DATABASE_FILENAME = "mlflow.db"
OPTUNA_DATABASE_FILENAME = "optuna.db"
LOCK_FILENAME = ".lock"
_DATABASE_SCHEMES = ("sqlite", "postgresql", "mysql", "mssql")
_MLFLOW_SERVER_SCHEMES = ("https", "http", "databricks")


@dataclass(frozen=True, repr=False)  # A repr would show the passwords.
class BackendConfig:
    """Where a study stores its records and checkpoints. None selects the study directory.

    Attributes:
        optuna_url: The URL of Optuna's database.
        mlflow_url: The URL of MLflow's tracking server or database.
        storage: A shared directory or an `s3://` URL for checkpoints and artifacts.
    """

    optuna_url: str | None = None
    mlflow_url: str | None = None
    storage: str | None = None

    @classmethod
    def resolve(cls, optuna_url: str | None, mlflow_url: str | None, storage: str | None) -> Self:
        """Validate `optuna_url`, `mlflow_url` and `storage`, with URL defaults from the environment.

        Raises:
            SettingsError: If a URL is malformed or unsupported, or both URLs name one database.
        """
        optuna_url = _resolve_optuna_url(optuna_url)
        mlflow_url = resolve_tracking_url(mlflow_url)
        if optuna_url and mlflow_url and _is_same_database(optuna_url, mlflow_url):
            raise SettingsError(
                "optuna_url and mlflow_url name the same database; Optuna and MLflow need one each, "
                "because both create the table alembic_version"
            )
        return cls(optuna_url, mlflow_url, _resolve_storage(storage))

    @property
    def redacted_urls(self) -> dict[str, str]:
        """The locations that are set, by field name, without passwords."""
        return {name: redact_passwords(url) for name, url in asdict(self).items() if url}

    def get_study_storage(self, study_name: str) -> str | None:
        """Return the location of `study_name` within `storage`, which several studies may share."""
        return self.storage and f"{self.storage.rstrip('/')}/{study_name}"


def resolve_tracking_url(mlflow_url: str | None) -> str | None:
    """Return the validated `mlflow_url`, which defaults to `MLFLOW_TRACKING_URI`.

    A relative SQLite path becomes absolute, so that it does not depend on the working directory.

    Raises:
        SettingsError: If MLflow's client does not support the URL, or its database driver is missing.
    """
    name = "mlflow_url" if mlflow_url else "MLFLOW_TRACKING_URI"
    if not (url := _normalize_url(mlflow_url or os.environ.get(name))):
        return None
    scheme = _get_scheme(url)
    if scheme not in (*_MLFLOW_SERVER_SCHEMES, *_DATABASE_SCHEMES) and not entry_points(
        group="mlflow.tracking_store", name=scheme
    ):
        remedy = "omit it" if mlflow_url else "unset it"
        raise SettingsError(
            f"{name}: give a URL of a tracking server (https://HOST) or of a database (postgresql://…, "
            f"sqlite:///PATH); MLflow has no store in a plain directory. "
            f"To use the study's own mlflow.db, {remedy}"
        )
    if scheme != "sqlite":
        _check_credentials(name, url)
    return _validate_database_url(name, url) if scheme in _DATABASE_SCHEMES else url


def _resolve_optuna_url(optuna_url: str | None) -> str | None:
    name = "optuna_url" if optuna_url else "SHAPENAS_OPTUNA_URL"
    if not (url := _normalize_url(optuna_url or os.environ.get(name))):
        return None
    if _get_scheme(url) != "postgresql":
        raise SettingsError(f"{name}: give a URL that starts with postgresql://")
    _check_credentials(name, url)
    return _validate_database_url(name, url)


def _resolve_storage(storage: str | None) -> str | None:
    if not storage:
        return None
    if "://" not in storage:
        return str(Path(storage).expanduser().resolve())
    url = storage.strip()
    if not url.startswith("s3://"):
        raise SettingsError("storage: give a directory, or a URL that starts with s3://")
    _check_credentials("storage", url)
    if not (parts := urlsplit(url)).hostname or parts.username:
        raise SettingsError("storage: give s3://BUCKET/PREFIX, and the keys in AWS's environment variables")
    if not find_spec("boto3"):  # MLflow uploads its artifacts with it.
        raise SettingsError("storage: S3 needs boto3; install shapenas with its extra, [cluster]")
    return url


def _normalize_url(url: str | None) -> str:
    """Accept `postgres://`, which hosting services use and SQLAlchemy rejects."""
    return re.sub(r"^postgres://", "postgresql://", (url or "").strip())


def _get_scheme(url: str) -> str:
    return url.partition("://")[0].partition("+")[0]


def _check_credentials(name: str, url: str) -> None:
    """Reject a `url` whose password cannot be delimited. It cannot be redacted, so no error quotes a URL."""
    try:
        parts = urlsplit(url)
        is_malformed = parts.port == 0 or url.count("@") > min(1, parts.netloc.count("@"))
    except ValueError:
        is_malformed = True
    if is_malformed or len(url.split()) > 1:
        raise SettingsError(
            f"{name}: the URL is malformed; in a password, write @ / ? # and space as %40 %2F %3F %23 %20"
        )


def _validate_database_url(name: str, url: str) -> str:
    from sqlalchemy import make_url  # `status` imports this module, and needs no database.
    from sqlalchemy.exc import ArgumentError

    try:
        parsed_url = make_url(url)
        parsed_url.get_dialect().import_dbapi()
    except ArgumentError, ValueError:
        raise SettingsError(f"{name}: expected DIALECT[+DRIVER]://…, with a driver of SQLAlchemy's") from None
    except ImportError as error:
        remedy = "install it"
        if parsed_url.get_backend_name() == "postgresql":
            remedy += ", or use postgresql:// with the driver in the extra [cluster] of shapenas"
        raise SettingsError(f"{name}: the database driver is missing ({error}); {remedy}") from None
    if parsed_url.get_backend_name() != "sqlite":
        return url
    if parsed_url.database in (None, "", ":memory:"):
        raise SettingsError(f"{name}: an in-memory database would lose the runs; give sqlite:///PATH")
    if (path := Path(parsed_url.database)).is_absolute():
        return url
    return parsed_url.set(database=path.absolute().as_posix()).render_as_string()


def _is_same_database(optuna_url: str, mlflow_url: str) -> bool:
    from sqlalchemy import make_url

    if _get_scheme(mlflow_url) != "postgresql":
        return False
    first, second = (
        (url.host, url.port or 5432, url.database or url.username, url.query)
        for url in map(make_url, (optuna_url, mlflow_url))
    )
    return first == second


def make_sqlite_url(path: Path) -> str:
    """Return the SQLAlchemy URL of the SQLite database at `path`."""
    return f"sqlite:///{quote(path.absolute().as_posix(), safe='/: ')}"


def ensure_database(url: str, create: Callable[[Path], object]) -> str:
    """Return `url`, after calling `create` with a path if `url` names a missing SQLite database.

    Creation is atomic, because a partly created database never opens again.
    """
    from sqlalchemy import make_url

    if _get_scheme(url) == "sqlite" and not (path := Path(make_url(url).database or "")).exists():
        with atomic_write_path(path.absolute()) as temporary_path:
            create(temporary_path)
    return url


@contextmanager
def lock_study_directory(study_directory: Path) -> Iterator[None]:
    """Create `study_directory` and hold its writer lock.

    Raises:
        StudyError: If another process holds the lock, or the directory is not writable.
    """
    lock = FileLock(study_directory / LOCK_FILENAME, timeout=1)  # `is_study_locked` holds it briefly.
    try:
        study_directory.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise StudyError(f"another shapenas is running in {study_directory}") from None
    except OSError as error:
        raise StudyError(f"cannot write to {study_directory}: {error.strerror}") from None
    try:
        yield
    finally:
        lock.release()


def is_study_locked(study_directory: Path) -> bool | None:
    """Return whether a process holds the lock of `study_directory`, or None without permission to test."""
    try:
        with FileLock(study_directory / LOCK_FILENAME, timeout=0):
            return False
    except Timeout:
        return True
    except OSError:
        return None
