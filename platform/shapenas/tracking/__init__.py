"""Logs studies to MLflow, and serves MLflow's user interface."""

from shapenas.deploy.mlflow_environment import set_mlflow_defaults

set_mlflow_defaults()
