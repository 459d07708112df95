"""Validation and redaction of backend URLs."""

import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

import shapenas
from shapenas.cli.main import main
from shapenas.study.backends import BackendConfig, ensure_database, make_sqlite_url, resolve_tracking_url
from shapenas.utils.redaction import redact_passwords


@given(st.text(st.characters(codec="ascii", categories=["L", "N", "P", "S"]), min_size=1))
def test_redaction_hides_any_password(password):
    assert (
        redact_passwords(f"at 'postgresql://me:{password}@db/x' now") == "at 'postgresql://me:***@db/x' now"
    )


def test_redaction_keeps_text_without_password():
    for text in ("http://127.0.0.1:5000/#/runs", "postgresql://me@db:5432/x", "http://db:5000 or me@lab"):
        assert redact_passwords(text) == text
    assert redact_passwords("postgresql:///x?password=s3&a=b") == "postgresql:///x?password=***&a=b"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--optuna-url", "postgresql://me:se@cret@db/x"], "%40"),
        (["--optuna-url", "postgresql://me:se/cret@db/x"], "%2F"),
        (["--mlflow-url", "https://me:se cret@db"], "%20"),
        (["--optuna-url", "mysql://me:secret@db/x"], "postgresql://"),
        (["--optuna-url", "postgresql+unknown://me:secret@db/x"], "DRIVER"),
        (["--mlflow-url", "sqlite://"], "in-memory"),
        (["--mlflow-url", "me:secret@db"], "https://"),
        (["--storage", "s3://me:secret@bucket"], "environment variables"),
        (["--set", "seeds=postgres://me:secret@db"], "seeds"),
        (["--optuna-url=postgres://me:secret@db/x", "--mlflow-url=postgresql://me:secret@db:5432/x"], "each"),
    ],
)
def test_invalid_url_is_rejected_without_printing_password(flags, cause, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("shapenas.cli.main.install_signal_handlers", lambda: None)
    assert main(["run", "--out", str(tmp_path), *flags]) == 2
    message = capsys.readouterr().err
    assert cause in message and "cret" not in message and not list(tmp_path.iterdir())


def test_backend_urls_default_to_environment(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "https://me:secret@tracking")
    monkeypatch.setenv("SHAPENAS_OPTUNA_URL", "postgres://db/optuna")
    assert BackendConfig.resolve(None, None, "s3://bucket").redacted_urls == {
        "optuna_url": "postgresql://db/optuna",
        "mlflow_url": "https://me:***@tracking",
        "storage": "s3://bucket",
    }
    assert BackendConfig.resolve(None, "http://other", None).mlflow_url == "http://other"


@pytest.mark.parametrize("url", ["databricks", "databricks://profile", "https://tracking/prefix"])
def test_ambient_tracking_uri_accepts_mlflow_servers(url, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", url)
    assert BackendConfig.resolve(None, None, None).mlflow_url == url


@pytest.mark.parametrize("url", ["file:./mlruns", "file:///tmp/mlruns", "./mlruns"])
def test_ambient_file_store_is_rejected_with_remedy(url, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", url)
    with pytest.raises(shapenas.SettingsError, match=r"MLFLOW_TRACKING_URI: .*own mlflow\.db, unset it"):
        BackendConfig.resolve(None, None, None)


@pytest.mark.parametrize(
    ("optuna_url", "mlflow_url", "module"),
    [
        ("postgresql+psycopg2://me:secret@db/x", None, "psycopg2"),
        ("postgresql://me:secret@db/x", None, "psycopg"),
        (None, "mysql+pymysql://me:secret@db/x", "pymysql"),
    ],
)
def test_missing_database_driver_is_named(optuna_url, mlflow_url, module, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(shapenas.SettingsError, match=f"driver is missing .*{module}") as error:
        BackendConfig.resolve(optuna_url, mlflow_url, None)
    assert "secret" not in str(error.value)


def test_relative_sqlite_url_becomes_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert resolve_tracking_url("sqlite:///mlflow.db") == f"sqlite:///{tmp_path}/mlflow.db"


def test_database_is_created_at_path_with_reserved_characters(tmp_path):
    path = tmp_path / "50% of runs? #1" / "optuna.db"
    ensure_database(make_sqlite_url(path), lambda temporary_path: temporary_path.write_text("created"))
    assert path.read_text() == "created"
