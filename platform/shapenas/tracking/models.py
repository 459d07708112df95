"""Logs models under their MLflow runs, and registers them by name."""

import logging
import tempfile
from collections.abc import Mapping
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import LoggedModelOutput
from mlflow.exceptions import MlflowException

from shapenas.deploy.mlflow_flavor import add_mlflow_files
from shapenas.deploy.model import Model
from shapenas.errors import ModelError, format_error_cause
from shapenas.model_metadata import ModelMetadata
from shapenas.study.records import read_run_ids
from shapenas.study.results import Results
from shapenas.tracking.store import configure_mlflow_client, resolve_store_url

logger = logging.getLogger(__name__)


def log_model(
    client: MlflowClient, run_id: str, name: str, metadata: ModelMetadata, files: Mapping[str, bytes]
) -> str:
    """Log the model `files` as `name` under `run_id` and return the model id. Repeating it adds nothing."""
    run = client.get_run(run_id)
    experiment_id = run.info.experiment_id
    existing = client.search_logged_models([experiment_id], f"source_run_id = '{run_id}' AND name = '{name}'")
    if not existing:
        return create_model(client, experiment_id, run_id, name, metadata, files)
    model_id = str(existing[0].model_id)
    if not run.outputs or all(output.model_id != model_id for output in run.outputs.model_outputs):
        _upload_model(client, run_id, model_id, metadata, files)  # An earlier attempt was interrupted.
    return model_id


def create_model(
    client: MlflowClient,
    experiment_id: str,
    run_id: str,
    name: str,
    metadata: ModelMetadata,
    files: Mapping[str, bytes],
) -> str:
    """Like `log_model`, for a run of `experiment_id` that is known to have no model called `name`."""
    model_id = str(client.create_logged_model(experiment_id, name, run_id).model_id)
    _upload_model(client, run_id, model_id, metadata, files)
    return model_id


def make_model_name(trial: str) -> str:
    """Return the MLflow model name for `trial`."""
    return trial.replace(".", "_")  # MLflow forbids dots in model names.


def register_model(results: Results, model: Model, name: str, tracking_url: str | None) -> None:
    """Register the exported `model` of `results` as `name`. `tracking_url` supplies the store's password."""
    store_url, trial = resolve_store_url(results.folder, results.manifest, tracking_url), model.metadata.trial
    run_id = read_run_ids(results.folder).get(trial)
    if not run_id:
        raise ModelError(f"MLflow has no run of {trial} yet; the study's `run` command sends it")
    try:
        with configure_mlflow_client():
            client = MlflowClient(store_url, store_url)
            model_id = log_model(
                client, run_id, f"{make_model_name(trial)}-onnx", model.metadata, model.files
            )
            try:
                client.create_registered_model(name)
            except MlflowException as error:
                if error.error_code != "RESOURCE_ALREADY_EXISTS":
                    raise
            # The registry would resolve `models:/ID` in the process's default store, so pass the URI.
            artifact_uri = client.get_logged_model(model_id).artifact_location
            version = client.create_model_version(name, artifact_uri, run_id, model_id=model_id)
    except Exception as error:  # HTTP, SQL, S3 and file system errors share no base class.
        raise ModelError(
            f"the model is written, but MLflow did not register it: {format_error_cause(error)}"
        ) from None
    logger.info("Registered as models:/%s/%s", name, version.version)


def _upload_model(
    client: MlflowClient, run_id: str, model_id: str, metadata: ModelMetadata, files: Mapping[str, bytes]
) -> None:
    with tempfile.TemporaryDirectory() as directory:
        for filename, content in add_mlflow_files(metadata, files).items():
            Path(directory, filename).write_bytes(content)
        client.log_model_artifacts(model_id, directory)
    client.finalize_logged_model(model_id, "READY")
    client.log_outputs(run_id, [LoggedModelOutput(model_id, 0)])
