"""The environment variables that MLflow reads when it is imported."""

import os


def set_mlflow_defaults() -> None:
    """Disable MLflow's telemetry, model catalog download and info logs. Call it before `import mlflow`."""
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    os.environ.setdefault("MLFLOW_MODEL_CATALOG_URI", "")
    os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "WARNING")
