"""The MLflow app plugin behind `shapenas ui`, whose start page is the study's trials.

MLflow chooses between its GenAI and model training layouts by a value in the browser's local storage, and
ignores the experiment's kind. The start page therefore sets that value before MLflow's own script runs.
It also keeps the assistant panel, which would hide the score columns, from opening by itself.
"""

import json
import os
from contextlib import suppress
from pathlib import Path

from fastapi import FastAPI
from flask import request
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from mlflow.server import app as flask_app
from mlflow.server.fastapi_app import create_fastapi_app

from shapenas.tracking.experiment import add_trials_view, find_experiment
from shapenas.tracking.store import get_trials_page
from shapenas.tracking.ui import EXPERIMENT_KEY_VARIABLE

_START_SCRIPT = """<script>
localStorage.setItem("mlflow.workflowType_v1", '"machine_learning"');
localStorage.setItem("mlflow.assistant.fab.autoOpenedOnFirstLoad_v1", "true");
if (!location.hash) history.replaceState(null, "", {page});
</script>"""


def create_app() -> FastAPI:
    """Return MLflow's app for the store and the experiment that `serve_mlflow_ui` put in the environment."""
    client = MlflowClient(os.environ["MLFLOW_BACKEND_STORE_URI"])
    page = "#/experiments"
    experiment = find_experiment(client, os.environ[EXPERIMENT_KEY_VARIABLE])
    if experiment and experiment.lifecycle_stage != "deleted":
        page = get_trials_page(experiment.experiment_id)
        with suppress(MlflowException):  # The store may be read-only.
            add_trials_view(client, experiment)
    index = Path(flask_app.static_folder or "", "index.html").read_text(encoding="utf-8")
    index = index.replace("</head>", _START_SCRIPT.format(page=json.dumps(page)) + "</head>", 1)
    flask_app.before_request(lambda: index if request.path == "/" else None)
    app: FastAPI = create_fastapi_app(flask_app)
    return app
