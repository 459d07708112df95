"""Opens a study's MLflow experiment, with a saved view of its trials."""

import json
import logging

from mlflow import MlflowClient
from mlflow.entities import Experiment, ViewType
from mlflow.exceptions import MlflowException

from shapenas.study.manifest import Manifest
from shapenas.tracking.store import KEY_TAG, STUDY_KEY, TRIALS_VIEW_KEY, get_experiment_key

logger = logging.getLogger(__name__)

_VIEW_TAG = f"mlflow.sharedViewState.{TRIALS_VIEW_KEY}"
_VIEW_COLUMNS = [
    "tags.`best`",
    "params.`method`",
    "metrics.`val_accuracy`",
    "metrics.`test_accuracy`",
    "metrics.`test_class_accuracy`",
    "metrics.`parameters`",
    "metrics.`test_map`",
    "metrics.`shape_macs`",
    "metrics.`latency_seconds`",
]
# The state that MLflow's Share button saves.
_VIEW_STATE = json.dumps(
    {
        "searchFilter": "tags.kind = 'trial'",
        "orderByKey": "metrics.`val_accuracy`",
        "orderByAsc": False,
        "selectedColumns": _VIEW_COLUMNS,
        "columnOrder": _VIEW_COLUMNS,
    }
)


def find_experiment(client: MlflowClient, key: str) -> Experiment | None:
    """Return the experiment with `key` in the store of `client`, even if it is deleted."""
    experiments = client.search_experiments(ViewType.ALL, filter_string=f"tags.`{KEY_TAG}` = '{key}'")
    return next(iter(experiments), None)


def add_trials_view(client: MlflowClient, experiment: Experiment) -> None:
    """Save the view of the trials in `experiment` through `client`, unless it has one."""
    if _VIEW_TAG not in experiment.tags:
        client.set_experiment_tag(experiment.experiment_id, _VIEW_TAG, _VIEW_STATE)


def open_experiment(client: MlflowClient, manifest: Manifest, artifact_location: str | None) -> str:
    """Return the id of the experiment of `manifest`, after restoring it or creating it through `client`.

    A new experiment keeps its artifacts at `artifact_location`, if the server allows that.
    """
    key = get_experiment_key(manifest)
    if experiment := find_experiment(client, key):
        if experiment.lifecycle_stage == "deleted":
            client.restore_experiment(experiment.experiment_id)
        add_trials_view(client, experiment)
        return str(experiment.experiment_id)
    name = f"shapenas: {manifest.name if key == STUDY_KEY else manifest.shared_name}"
    tags = {KEY_TAG: key, "mlflow.experimentKind": "custom_model_development", _VIEW_TAG: _VIEW_STATE}
    try:
        return client.create_experiment(name, artifact_location, tags)
    except MlflowException as error:
        # A server with workspaces accepts no artifact location from a client.
        if artifact_location is None or error.error_code != "INVALID_PARAMETER_VALUE":
            raise
        experiment_id = client.create_experiment(name, None, tags)
        logger.warning("MLflow keeps the artifacts in its own location, not in --storage: %s", error.message)
        return experiment_id
