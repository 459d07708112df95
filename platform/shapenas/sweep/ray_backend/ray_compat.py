"""Every patch of Ray and every use of its private API. Check each one when the pinned release changes.

`tests/sweep/ray_backend/test_ray_compat.py` has a test for each.
"""

import logging
import os
import pickle
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest import mock

import ray
from ray._private import ray_constants
from ray._private.node import Node
from ray._private.runtime_env.constants import RAY_JOB_CONFIG_JSON_ENV_VAR

from shapenas.utils.environment import override_environment

if TYPE_CHECKING:
    from ray.tune.experiment import Trial

_TUNE_ENVIRONMENT = {
    "RAY_AIR_NEW_OUTPUT": "0",  # The new output prints a banner to standard output at any verbosity.
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",  # MLflow is the log.
    "TUNE_DISABLE_SIGINT_HANDLER": "1",  # Checkpoints are always current, so Ctrl-C can stop at once.
}


def hide_command_line() -> AbstractContextManager[object]:
    """Stop `ray.init` from logging the command line, which may contain a password."""
    return mock.patch("ray._private.utils.get_entrypoint_name", lambda: "shapenas")


@contextmanager
def restrict_to_loopback() -> Iterator[None]:
    """Make a cluster that this process starts use no network interface but loopback."""
    with (
        # Despite its name, this variable selects loopback on Linux too. Ray has already read it here.
        override_environment({ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0"}),
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        # That process queries cloud metadata addresses, even with the dashboard and usage statistics off.
        mock.patch.object(Node, "start_api_server", _do_nothing),
    ):
        yield


def skip_monitors() -> AbstractContextManager[object]:
    """Omit the autoscaler and the log relay from a cluster that this process starts.

    They take about 90 MB each, and the relay polls with 2.5% of a core.
    """
    return mock.patch.multiple(Node, start_monitor=_do_nothing, start_log_monitor=_do_nothing)


def init_local_cluster(temporary_directory: str, **options: Any) -> None:
    """Start a new cluster with its files in `temporary_directory`. `options` are those of `ray.init`."""
    ray.init(address="local", _temp_dir=temporary_directory, **options)


def is_ray_job() -> bool:
    """Return whether this process is the entry point of a Ray Job."""
    return RAY_JOB_CONFIG_JSON_ENV_VAR in os.environ


def has_autoscaler() -> bool:
    """Return whether KubeRay, autoscaler v2 or the cluster launcher manages the connected cluster.

    Ray has no API for this. The first two name their nodes, and the launcher leaves a file on the head.
    """
    from ray.autoscaler.v2.sdk import get_cluster_resource_state
    from ray.experimental.internal_kv import internal_kv_get_gcs_client

    nodes = get_cluster_resource_state(internal_kv_get_gcs_client()).node_states
    has_named_nodes = any(node.instance_id or node.ray_node_type_name for node in nodes)
    return has_named_nodes or Path("~/ray_bootstrap_config.yaml").expanduser().exists()


@contextmanager
def configure_lightweight_tune(max_pending_trials: int) -> Iterator[None]:
    """Make Tune print nothing, save no state and analyse no results, so `Tuner.fit` returns no results.

    A study reads neither. Saving the state takes a tenth of Tune's CPU time at 200 trials, and more with
    more; the analysis fails without that state.

    Args:
        max_pending_trials: How many trials may wait for a worker. By default Tune starts one at a time.
    """
    from ray.tune.execution.tune_controller import TuneController

    tune_logger = logging.getLogger("ray.tune")
    with (
        override_environment(_TUNE_ENVIRONMENT | {"TUNE_MAX_PENDING_TRIALS_PG": str(max_pending_trials)}),
        mock.patch.multiple(tune_logger, propagate=False, handlers=[logging.NullHandler()]),
        mock.patch.object(TuneController, "checkpoint", _do_nothing),
        mock.patch("ray.tune.tune.ExperimentAnalysis"),
    ):
        yield


def release_trial_memory(trial: Trial) -> None:
    """Free the metric history of the finished `trial`, which Tune keeps until the end of its run."""
    trial.run_metadata.metric_analysis.clear()
    trial.run_metadata.metric_n_steps.clear()


def read_trial_error(trial: Trial) -> str:
    """Return the traceback of the failed `trial`.

    `Trial.get_error` reads a copy that Tune makes only when it saves its state.
    """
    return Path(trial.error_file).read_text(errors="replace")


def read_trial_exception(trial: Trial) -> BaseException | None:
    """Return the exception that the trainable of the failed `trial` raised, or None if its worker died."""
    if not trial.pickled_error_file:
        return None
    return getattr(pickle.loads(Path(trial.pickled_error_file).read_bytes()), "cause", None)


def _do_nothing(*_args: object, **_kwargs: object) -> None:
    pass
