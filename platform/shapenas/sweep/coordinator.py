"""Chooses the next trial, and records each trial's updates in Optuna, in MLflow and in the log."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from shapenas.study.optuna_store import OptunaTrialStore
from shapenas.study.trial_results import CandidateResult, TrialResult, TrialStatus
from shapenas.sweep.hyperparameter_search import HyperparameterSearch
from shapenas.sweep.latency_meter import LatencyMeter
from shapenas.sweep.progress import ProgressLog
from shapenas.sweep.trial_queue import TrialQueue
from shapenas.sweep.trial_specs import make_trial_identity
from shapenas.tracking.tracker import Tracker
from shapenas_trainables.storage.files import get_trial_directory, write_text
from shapenas_trainables.storage.workspace import TrialWorkspace
from shapenas_trainables.trial.history import StepRecord
from shapenas_trainables.trial.spec import TrialSpec
from shapenas_trainables.tune.updates import FailureKind, TrialUpdate


class Coordinator:
    """The driver's state while trials run. It does not depend on Ray Tune.

    Args:
        study_directory: The study's directory.
        specs: The trials to run, apart from those that `hyperparameter_search` samples.
        max_retries: How often a trial is retried after an error of its own.
        hyperparameter_search: Samples and prunes trials, if the study has ranges.
        trial_store: The record in Optuna.
        tracker: The record in MLflow.
        workspace: The trials' storage.
        latency_meter: Times the trials' architectures.
    """

    def __init__(
        self,
        study_directory: Path,
        specs: Sequence[TrialSpec],
        max_retries: int,
        hyperparameter_search: HyperparameterSearch,
        trial_store: OptunaTrialStore,
        tracker: Tracker,
        workspace: TrialWorkspace,
        latency_meter: LatencyMeter,
    ) -> None:
        self._study_directory, self._search = study_directory, hyperparameter_search
        self._trial_store, self._tracker = trial_store, tracker
        self._workspace, self._latency_meter = workspace, latency_meter
        self.queue = TrialQueue(specs, max_retries)
        self.progress = ProgressLog(study_directory, specs, hyperparameter_search.remaining_trial_count)
        self._records: dict[str, list[StepRecord]] = {}  # of the running trials

    @property
    def is_finished(self) -> bool:
        """Whether no trial is running, waiting or still to be sampled."""
        return self.queue.is_finished and not self._search.remaining_trial_count

    def start_next_trial(self) -> TrialSpec | None:
        """Record the start of the next trial and return it, or None if none can start now."""
        while (spec := self.queue.pop_ready_trial()) is None:
            blocked_methods = {
                waiting.method.name for waiting in self.queue.waiting if waiting in self._search
            }
            if (sampled := self._search.suggest_trial(blocked_methods)) is None:
                return None
            self.queue.waiting.append(sampled)
        if spec not in self._search:
            self._trial_store.start_trial(make_trial_identity(spec))
        return spec

    def publish_progress(self) -> None:
        """Write the progress and the elapsed search time, at intervals."""
        self.progress.publish()
        self._search.save_elapsed_time()

    def handle_update(self, update: TrialUpdate) -> bool:
        """Record `update`, and return whether its trial has completed or was pruned."""
        spec = self.queue.running[update.trial_name]
        if spec.name in self._records:  # The first update only restores.
            self.queue.mark_checkpointed(spec)
        records = self._records[spec.name] = self._records.get(spec.name, []) + update.new_records
        self.progress.update_trial(spec, update.stage, update.progress, update.location.node_address)
        if update.stage != "search":
            self.queue.mark_search_finished(spec)
        for candidate in (candidate for record in update.new_records for candidate in record["candidates"]):
            self._latency_meter.submit(candidate["architecture"], spec.samples_per_shape)
        latency = update.architecture and self._latency_meter.submit(
            update.architecture, spec.samples_per_shape
        )

        if final := update.final_metrics:
            metrics = final["metrics"] | (latency.result() if latency else {})
            result = self._make_result(spec, "complete", update, metrics)
            self._finish_trial(spec, replace(result, selected_candidate=final["candidate"]))
            self.progress.log_message(
                f"{spec.name} is done: validation accuracy {metrics['val_accuracy']:.1%}"
            )
            return True
        epoch_metrics = records[-1]["metrics"] if records and records[-1]["stage"] == "retrain" else None
        if spec in self._search and (
            reason := self._search.get_pruning_reason(spec, update.progress, epoch_metrics)
        ):
            metrics = {"seconds": sum(record["seconds"] for record in records)} | (epoch_metrics or {})
            self._finish_trial(
                spec, replace(self._make_result(spec, "pruned", update, metrics), error=reason)
            )
            self.progress.log_message(f"{spec.name} is pruned: {reason}")
            return True
        self._tracker.log_trial(_make_bare_result(spec, "running"), records)
        return False

    def handle_failure(self, trial_name: str, kind: FailureKind, cause: str, traceback: str) -> None:
        """Retry the trial `trial_name` or record it as failed, and write `traceback` to its directory.

        `cause` describes the failure in one line. Only the `kind` "trial" uses up a retry.
        """
        spec = self.queue.running[trial_name]
        log_path = get_trial_directory(self._study_directory, spec.name) / "error.txt"
        write_text(log_path, traceback)
        if kind == "trial":
            will_retry = self.queue.retry_after_error(spec)
        elif kind == "worker":
            will_retry = self.queue.retry_after_worker_failure(spec)
        else:  # The runner removes the cause, by using fewer GPUs or less memory.
            will_retry = True
            self.queue.requeue(spec)
        if will_retry and spec in self._search:
            self._remove_trial(spec, will_retry=True)
        else:
            self._finish_trial(spec, replace(self._make_result(spec, "failed"), error=cause), will_retry)
        next_step = "trying again" if will_retry else f"see {log_path}"
        self.progress.log_message(f"{spec.name} failed ({cause}); {next_step}", logging.WARNING)

    def _make_result(
        self,
        spec: TrialSpec,
        status: TrialStatus,
        update: TrialUpdate | None = None,
        metrics: Mapping[str, float] | None = None,
    ) -> TrialResult:
        candidates = tuple(
            CandidateResult(
                name=candidate["name"],
                parent=candidate["parent"],
                metrics=candidate["metrics"]
                | self._latency_meter.submit(candidate["architecture"], spec.samples_per_shape).result(),
            )
            for record in self._records.get(spec.name, [])
            for candidate in record["candidates"]
        )
        result = replace(_make_bare_result(spec, status), candidates=candidates)
        if update is None:
            return result
        return replace(
            result,
            metrics={
                **(metrics or {}),
                **({"helped_jobs": count} if (count := update.helped_job_count) else {}),
            },
            ray_node_id=update.location.node_id,
            hardware=update.hardware,
            implementation=update.implementation,
        )

    def _finish_trial(self, spec: TrialSpec, result: TrialResult, will_retry: bool = False) -> None:
        records = self._records.get(spec.name, [])
        if spec in self._search:
            self._search.finish_trial(result)
        else:
            values = [result.metrics["val_accuracy"]] if result.status == "complete" else None
            self._trial_store.finish_trial(result, values)
        if result.status == "pruned":  # It never resumes, so its checkpoint keeps only the curves.
            self._workspace.save_final_checkpoint(spec.checkpoint_name, {"journal": records})
        self._tracker.log_trial(result, records if result.status == "failed" else None)
        self._remove_trial(spec, will_retry=will_retry)

    def _remove_trial(self, spec: TrialSpec, *, will_retry: bool) -> None:
        self._records.pop(spec.name, None)
        self.queue.mark_stopped(spec)
        self.progress.remove_trial(spec, will_retry=will_retry)


def _make_bare_result(spec: TrialSpec, status: TrialStatus) -> TrialResult:
    variant = spec.variant
    return TrialResult(
        identity=make_trial_identity(spec),
        status=status,
        parameters=variant.parameters,
        overrides=variant.overrides,
        protocol=variant.protocol,
    )
