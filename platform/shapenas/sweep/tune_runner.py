"""Runs a coordinator's trials in a Ray Tune `Tuner`."""

import logging
import math
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from ray import tune
from ray.exceptions import OutOfMemoryError
from ray.tune.experiment import Trial
from ray.tune.search import Searcher

from shapenas.errors import StudyError
from shapenas.sweep.coordinator import Coordinator
from shapenas.sweep.ray_backend import ray_compat
from shapenas.sweep.ray_backend.gpu_exclusion import GpuExclusions
from shapenas.sweep.ray_backend.resources import WorkerResources, count_concurrent_trials, format_resources
from shapenas_trainables.storage.workspace import TrialWorkspace
from shapenas_trainables.trial.spec import TrialSpec
from shapenas_trainables.tune.shared_process import SharedProcesses
from shapenas_trainables.tune.trainable import UPDATE_KEY, TrainableOptions, TrialTrainable
from shapenas_trainables.tune.updates import FailureKind, TrialError, TrialUpdate

logger = logging.getLogger(__name__)

_AUTOSCALER_PENDING_TRIALS = 32  # The autoscaler adds nodes only for trials that are already pending.
_WORKER_FAILURE_CAUSE = "its worker stopped: killed, out of memory, on a lost node, or unable to start"
_FIRST_WAIT_LOG_SECONDS = 30
_WAIT_LOG_INTERVAL_SECONDS = 300


@dataclass(repr=False)
class _TrialSpecHandle:
    """A spec in a Tune config. Tune copies a config often and keeps it, so this is shared and emptied."""

    spec: TrialSpec | None

    def __deepcopy__(self, _memo: object) -> Self:
        return self


def _pop_trial_spec(config: dict[str, Any]) -> TrialSpec:
    """Every result carries the config back to the driver, so the worker takes the spec out of it."""
    spec: TrialSpec = config["spec"].spec
    config["spec"].spec = None
    return spec


class _NotPersisted:
    """`Tuner` pickles its searcher and callbacks for `Tuner.restore`, which a study does not use."""

    def __getstate__(self) -> dict[str, Any]:
        return {}


class _CoordinatorSearcher(_NotPersisted, Searcher):
    """Takes trials from the coordinator. Tune's `OptunaSearch` repeats trials or crashes on resume."""

    def __init__(self, coordinator: Coordinator, max_running_count: float) -> None:
        super().__init__()
        self._coordinator, self._max_running_count = coordinator, max_running_count

    def suggest(self, trial_id: str) -> Any:
        has_capacity = len(self._coordinator.queue.running) < self._max_running_count
        if has_capacity and (spec := self._coordinator.start_next_trial()):
            return {"trial": spec.name, "spec": _TrialSpecHandle(spec)}
        return Searcher.FINISHED if self._coordinator.is_finished else None

    def on_trial_complete(
        self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False
    ) -> None:
        """Do nothing, because `TuneRunner` informs the coordinator."""

    def save(self, checkpoint_path: str) -> None:
        """Do nothing, because Optuna holds the state."""


class TuneRunner(_NotPersisted, tune.Callback):
    """Passes Tune's events to `coordinator`, and gives each trial its share of `resources`."""

    def __init__(self, coordinator: Coordinator, resources: WorkerResources) -> None:
        self._coordinator, self._resources = coordinator, resources
        self._max_running_count = math.inf
        self._logged_warnings: set[str] = set()
        self._coordinator_error: Exception | None = None
        self._next_log_time = time.monotonic() + _FIRST_WAIT_LOG_SECONDS

    def run_trials(self, workspace: TrialWorkspace, helper_count: int) -> None:
        """Run all trials in `workspace`. A search may use `helper_count` additional workers."""
        with GpuExclusions(self._resources) as self._gpu_exclusions:
            while not self._coordinator.is_finished:
                try:
                    self._fit_tuner(workspace, helper_count)
                except Exception as error:
                    if self._coordinator_error:  # Tune keeps only its text.
                        raise self._coordinator_error from None
                    if not (memory_error := _find_memory_error(error)):
                        raise
                    self._handle_memory_error(memory_error)

    def on_step_begin(self, iteration: int, trials: list[Trial], **info: Any) -> None:
        """Publish the progress, and say at intervals what the study is waiting for."""
        progress, now, bundle = self._coordinator.progress, time.monotonic(), self._resources.trial_bundle
        if progress.running:
            progress.note, self._next_log_time = "", now + _FIRST_WAIT_LOG_SECONDS
        elif now > self._next_log_time:
            event = "a worker to start, or for room" if count_concurrent_trials(bundle) else "a node to join"
            progress.note = f"Waiting for {event}: each trial needs {format_resources(bundle)}"
            progress.log_message(progress.note)
            self._next_log_time = now + _WAIT_LOG_INTERVAL_SECONDS
        self._coordinator.publish_progress()

    def on_trial_complete(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        """Free what Tune keeps of `trial`."""
        trial.config["spec"].spec = None
        ray_compat.release_trial_memory(trial)

    def on_trial_error(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        """Report the failure of `trial` to the coordinator, and stop using its GPU if that is at fault."""
        with self._keep_coordinator_error():
            self._handle_error(
                trial.config["trial"],
                ray_compat.read_trial_exception(trial),
                ray_compat.read_trial_error(trial),
            )
        self.on_trial_complete(iteration, trials, trial)

    def _fit_tuner(self, workspace: TrialWorkspace, helper_count: int) -> None:
        """Run a new `Tuner`. Optuna and the checkpoints hold all that resuming needs."""
        resources = self._resources
        min_pending_count = _AUTOSCALER_PENDING_TRIALS if resources.can_autoscale else 1
        pending_count = max(count_concurrent_trials(resources.trial_bundle), min_pending_count)
        with ExitStack() as stack:
            tune_directory = stack.enter_context(tempfile.TemporaryDirectory())
            stack.enter_context(ray_compat.configure_lightweight_tune(pending_count))
            is_shared = resources.trials_per_worker > 1
            options = TrainableOptions(
                make_spec=_pop_trial_spec,
                make_workspace=lambda _tune_storage: workspace,
                is_in_study=True,
                helper_count=helper_count,
                shared_processes=stack.enter_context(closing(SharedProcesses())) if is_shared else None,
            )
            trainable = TrialTrainable.with_options("shapenas", options)
            tune.Tuner(
                tune.with_resources(trainable, tune.PlacementGroupFactory([resources.trial_bundle])),
                tune_config=tune.TuneConfig(
                    search_alg=_CoordinatorSearcher(self._coordinator, self._max_running_count),
                    num_samples=-1,
                    reuse_actors=True,
                    trial_dirname_creator=lambda trial: trial.trial_id,
                ),
                run_config=tune.RunConfig(
                    name=Path(tune_directory).name,
                    storage_path=tune_directory,
                    stop=self._handle_result,
                    callbacks=[self],
                    checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
                    verbose=0,
                ),
            ).fit()

    def _handle_result(self, trial_id: str, result: Any) -> bool:
        """Return whether the trial stops. A callback could not stop it before its next step."""
        update: TrialUpdate = result.pop(UPDATE_KEY)
        warnings = list(update.warnings)
        if self._resources.gpus and not update.is_on_gpu:
            address = update.location.node_address
            warnings.append(f"The node {address} declares a GPU but has none, so it trains on its CPUs")
        for warning in warnings:
            if warning not in self._logged_warnings:
                self._logged_warnings.add(warning)
                logger.warning("%s", warning)
        with self._keep_coordinator_error():
            return self._coordinator.handle_update(update)

    def _handle_error(self, trial_name: str, error: BaseException | None, traceback: str) -> None:
        if not isinstance(error, TrialError):
            self._coordinator.handle_failure(trial_name, "worker", _WORKER_FAILURE_CAUSE, traceback)
            return
        location = error.location
        if error.kind == "disk":
            raise StudyError(f"a disk is full, as {trial_name} found on {location.node_address}: {error}")
        kind = "trial" if error.kind == "memory" and not self._reduce_concurrency() else error.kind
        self._coordinator.handle_failure(trial_name, kind, error.summary, traceback)
        if (
            error.kind == "device"
            and location.gpu_id
            and self._gpu_exclusions.exclude(location.node_id, location.gpu_id)
        ):
            logger.warning(
                "No longer using GPU %s of the node %s: %s", location.gpu_id, location.node_address, error
            )

    def _handle_memory_error(self, error: OutOfMemoryError) -> None:
        """Tune cannot continue after Ray's memory monitor kills a worker, so all running trials restart."""
        kind: FailureKind = "memory" if self._reduce_concurrency() else "worker"
        for trial_name in list(self._coordinator.queue.running):
            self._coordinator.handle_failure(trial_name, kind, "its node ran out of memory", str(error))

    def _reduce_concurrency(self) -> bool:
        """Lower the limit on concurrent trials, and return False if one trial already ran alone."""
        started_count = len(self._coordinator.queue.running)
        if started_count < 2:
            return False
        active_count = len(self._coordinator.progress.running) or started_count
        if (limit := max(1, active_count * 3 // 4)) < self._max_running_count:
            self._max_running_count = limit
            logger.warning("Trials ran out of memory, so the limit on concurrent trials is now %d", limit)
        return True

    @contextmanager
    def _keep_coordinator_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._coordinator_error = error
            raise


def _find_memory_error(error: BaseException | None) -> OutOfMemoryError | None:
    while error is not None and not isinstance(error, OutOfMemoryError):
        error = error.__cause__ or error.__context__
    return error
