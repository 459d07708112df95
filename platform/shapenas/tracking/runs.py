"""Logs a study as nested MLflow runs: the study, its trials, and their candidates."""

import math
import shutil
import tempfile
import time
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path

from mlflow import MlflowClient
from mlflow.system_metrics.system_metrics_monitor import SystemMetricsMonitor

from shapenas.deploy.trial_loader import load_trial_model
from shapenas.report.figures.architectures import draw_architecture
from shapenas.report.figures.search_history import draw_search_history
from shapenas.report.search_quality import load_step_records
from shapenas.study.backends import MLFLOW_DATABASE_FILENAME, BackendConfig, ensure_database, make_sqlite_url
from shapenas.study.directory import REPORT_PATHS
from shapenas.study.manifest import Manifest
from shapenas.study.results import Results, read_robustness
from shapenas.study.trial_results import TrialResult
from shapenas.tracking.datasets import make_dataset_input, save_dataset_picture
from shapenas.tracking.descriptions import describe_architecture, describe_error, describe_trial
from shapenas.tracking.experiment import open_experiment
from shapenas.tracking.models import create_model, log_model, make_model_name
from shapenas.tracking.relocation import relocate_artifact_uris
from shapenas.tracking.run_registry import BEST_TAG, STATE_TAG, RunRegistry, RunState, make_metrics
from shapenas.tracking.store import KEY_TAG, STUDY_KEY, get_artifact_location
from shapenas_spaces import load_architecture
from shapenas_trainables.cache_directory import get_cache_directory
from shapenas_trainables.storage.files import (
    ARCHITECTURE_FILENAME,
    PRECISION_RECALL_FILENAME,
    WEIGHTS_FILENAME,
    get_trial_directory,
)
from shapenas_trainables.trial.history import CandidateRecord, StepRecord

_RUN_STATUSES = {"complete": "FINISHED", "pruned": "KILLED", "failed": "FAILED"}
_SOURCE_TAGS = {"mlflow.source.name": f"shapenas {version('shapenas')}", "mlflow.source.type": "LOCAL"}
_DESCRIPTION_TAG = "mlflow.note.content"


class MlflowRunLogger:
    """One connection to MLflow. Discard it after an error: a lost reply may have created an unknown run."""

    def __init__(self, study_directory: Path, manifest: Manifest, backends: BackendConfig) -> None:
        self._study_directory, self._manifest = study_directory, manifest
        url = backends.mlflow_url or make_sqlite_url(study_directory / MLFLOW_DATABASE_FILENAME)
        self._client = MlflowClient(ensure_database(url, _copy_empty_store))
        if not backends.mlflow_url:
            relocate_artifact_uris(study_directory, KEY_TAG)
        storage = backends.get_study_storage(manifest.shared_name)
        artifact_location = get_artifact_location(study_directory, storage, backends.mlflow_url)
        self._experiment_id = open_experiment(self._client, manifest, artifact_location)
        self._runs = RunRegistry(self._client, self._experiment_id, study_directory)
        self._logged_step_counts: dict[str, int] = {}  # For running trials.
        params = manifest.settings | {"data_fingerprint": manifest.data_fingerprint}
        params |= {"classes": len(manifest.classes)}
        params |= {f"{split}_shapes": count for split, count in manifest.counts.items()}
        run_id = self._runs.start_run(STUDY_KEY, manifest.name, None, {"kind": "study"} | _SOURCE_TAGS).id
        self._runs.log_batch(STUDY_KEY, params=params)
        self._client.log_inputs(run_id, [make_dataset_input(manifest)])
        # Its own thread is not started, because that stops for good at the first failed request.
        self._system_monitor = SystemMetricsMonitor(run_id, resume_logging=True, tracking_uri=url)
        self._next_sample_time = time.monotonic() + self._system_monitor.sampling_interval

    def is_logged(self, result: TrialResult) -> bool:
        """Return whether MLflow has `result`. A run that a user deleted counts as logged."""
        if (state := self._runs.states.get(result.name)) is None:
            return False
        if state.is_deleted:
            return True
        if state.status != _RUN_STATUSES[result.status]:
            return False
        if result.status == "complete":
            return state.has_genotype and not self._is_superseded(result)
        return result.status != "pruned" or state.trial_status == "pruned"  # Interrupted runs are killed too.

    def log_trial(self, result: TrialResult, step_records: Sequence[StepRecord] | None) -> None:
        """Log `result` and the new ones of its `step_records`. If None, the checkpoint supplies them."""
        name, runs = result.name, self._runs
        if step_records is None:
            step_records = load_step_records(self._study_directory, name)
        if result.identity.control_of:  # A control's checkpoint may hold the search that it is compared with.
            step_records = [record for record in step_records if record["stage"] != "search"]
        if self._is_superseded(result):
            runs.retire_runs(name)
        params = {}
        if name not in self._logged_step_counts:
            self._start_trial_run(result)
            params = self._manifest.get_trial_settings(result) | result.identity.columns
        self._log_candidates(result, step_records)
        metrics = [
            metric
            for record in step_records[self._logged_step_counts.get(name, 0) :]
            for metric in make_metrics(
                record["metrics"], record["timestamp"], record["step"], f"{record['stage']}/"
            )
        ]
        state = runs.states[name]
        tags = {"candidate": result.selected_candidate, "hardware": result.hardware, "error": result.error}
        if result.status == "complete":
            description = describe_architecture(
                load_architecture(self._log_trial_files(result, step_records))
            )
            params, tags = params | description.parameters, tags | description.tags
            metrics += make_metrics(result.metrics, step_records[-1]["timestamp"] if step_records else None)
        if result.status in _RUN_STATUSES and not self._has_description(state):
            tags[_DESCRIPTION_TAG] = describe_trial(result, self._study_directory)
        runs.log_batch(name, metrics, params, tags | {STATE_TAG: result.status})
        state.trial_status, state.seconds = result.status, result.metrics.get("seconds")
        state.has_genotype = result.status == "complete"
        self._logged_step_counts[name] = len(step_records)
        if result.status in _RUN_STATUSES:
            runs.end_run(name, _RUN_STATUSES[result.status])
            del self._logged_step_counts[name]

    def log_system_metrics(self) -> None:
        """Log this machine's CPU, memory, disk, network and GPU use to the study's run, when it is due."""
        if time.monotonic() < self._next_sample_time or self._runs.states[STUDY_KEY].status != "RUNNING":
            return
        monitor = self._system_monitor
        self._next_sample_time = time.monotonic() + monitor.sampling_interval
        monitor.collect_metrics()
        monitor.publish_metrics(monitor.aggregate_metrics())
        monitor.mlflow_logger.flush()

    def finish_study(self, results: Results) -> None:
        """Log the report and the summary of `results` to the study's run, tag the chosen trial, and end."""
        run_id = self._runs.states[STUDY_KEY].id
        for path in (self._study_directory / name for name in REPORT_PATHS):
            if path.is_dir():
                self._client.log_artifacts(run_id, str(path), path.name)
            elif path.exists():
                self._client.log_artifact(run_id, str(path))
        if (chosen := results.chosen) is not None:
            self._tag_best_trial(chosen["trial"])
            with tempfile.TemporaryDirectory() as directory:
                save_dataset_picture(results, chosen["trial"], Path(directory, "dataset.png"))
                self._client.log_artifacts(run_id, directory)
        self._log_changed_metrics(STUDY_KEY, results.summary_metrics)
        self._runs.end_run(STUDY_KEY, "FINISHED" if results.failed.empty else "FAILED")
        self.terminate_running_runs()

    def terminate_running_runs(self) -> None:
        """Mark every run that is still running as killed."""
        for key, state in self._runs.states.items():
            if state.status == "RUNNING" and not state.is_deleted:
                self._runs.end_run(key, "KILLED")
        self._logged_step_counts.clear()

    def _is_superseded(self, result: TrialResult) -> bool:
        """Return whether the trial's run holds an earlier training, whose files were deleted.

        The architecture may differ this time, and a run's parameters cannot change.
        """
        state = self._runs.states.get(result.name)
        if state is None or state.trial_status != "complete" or state.seconds is None:
            return False
        seconds = result.metrics.get("seconds", math.nan)
        return result.status != "complete" or not math.isclose(seconds, state.seconds, rel_tol=1e-6)

    def _start_trial_run(self, result: TrialResult) -> None:
        identity = result.identity
        tags: dict[str, object] = {"kind": "trial", "control": str(bool(identity.control_of)).lower()}
        tags |= {"control_of": identity.control_of} | identity.columns | _SOURCE_TAGS
        state = self._runs.start_run(result.name, result.name, STUDY_KEY, tags)
        self._client.log_inputs(state.id, [make_dataset_input(self._manifest)])
        if state.is_new:
            return
        logged_tags = self._client.get_run(state.id).data.tags
        if "error" in logged_tags:  # Of the attempt that failed.
            if logged_tags.get(_DESCRIPTION_TAG) == describe_error(logged_tags["error"]):
                self._client.delete_tag(state.id, _DESCRIPTION_TAG)
            self._client.delete_tag(state.id, "error")

    def _has_description(self, state: RunState) -> bool:
        """Return whether the run has a description. A user may have written it, so it is never replaced."""
        return not state.is_new and _DESCRIPTION_TAG in self._client.get_run(state.id).data.tags

    def _log_candidates(self, result: TrialResult, step_records: Sequence[StepRecord]) -> None:
        # Some metrics are measured on the driver, when the trial has ended.
        final_metrics = {candidate.name: candidate.metrics for candidate in result.candidates}
        for record in step_records:
            for candidate in record["candidates"]:
                metrics = {**candidate["metrics"], **final_metrics.get(candidate["name"], {})}
                self._log_candidate(result, candidate, metrics, record["timestamp"])

    def _log_candidate(
        self, result: TrialResult, candidate: CandidateRecord, metrics: Mapping[str, float], timestamp: int
    ) -> None:
        key, runs = f"{result.name}/{candidate['name']}", self._runs
        state = runs.states.get(key)
        if state and state.is_deleted:
            return
        if state is None or state.status != "FINISHED" or not state.has_genotype:
            description = describe_architecture(load_architecture(candidate["architecture"]))
            tags = {"kind": "candidate"} | result.identity.columns | _SOURCE_TAGS | description.tags
            params = result.identity.columns | {"candidate": candidate["name"], "parent": candidate["parent"]}
            state = runs.start_run(key, key, result.name, tags)
            self._log_architecture(state.id, candidate["architecture"])
            runs.log_batch(key, make_metrics(metrics, timestamp), params | description.parameters)
            runs.end_run(key, "FINISHED")
        elif state.metric_count < len(metrics):
            runs.log_batch(key, make_metrics(metrics, timestamp))
        state.metric_count, state.has_genotype = max(state.metric_count, len(metrics)), True

    def _log_trial_files(self, result: TrialResult, step_records: Sequence[StepRecord]) -> str:
        """Log the artifacts and the model of `result`, and return its architecture as JSON."""
        state = self._runs.states[result.name]
        run_id = state.id
        trial_directory = get_trial_directory(self._study_directory, result.name)
        metadata, files = load_trial_model(self._study_directory, self._manifest, result)
        architecture_json = files[ARCHITECTURE_FILENAME].decode()
        self._log_architecture(run_id, architecture_json)
        for path in (trial_directory / WEIGHTS_FILENAME, trial_directory / PRECISION_RECALL_FILENAME):
            if path.exists():
                self._client.log_artifact(run_id, str(path))
        if figure := draw_search_history(self._manifest, result, step_records):
            self._client.log_text(run_id, figure, "search.svg")
        model_name = make_model_name(result.name)
        if state.is_new:  # It has no model yet, which saves two requests.
            create_model(self._client, self._experiment_id, run_id, model_name, metadata, files)
        else:
            log_model(self._client, run_id, model_name, metadata, files)
        return architecture_json

    def _log_architecture(self, run_id: str, architecture_json: str) -> None:
        self._client.log_text(run_id, architecture_json, ARCHITECTURE_FILENAME)
        self._client.log_text(
            run_id, draw_architecture(load_architecture(architecture_json)), "architecture.svg"
        )

    def _tag_best_trial(self, trial: str) -> None:
        for key, state in self._runs.states.items():
            if state.is_deleted:
                continue
            if key == trial:
                self._runs.log_batch(key, tags={BEST_TAG: "true"})
                self._log_changed_metrics(key, read_robustness(self._study_directory, key).get("metrics", {}))
            elif state.is_best:
                self._client.delete_tag(state.id, BEST_TAG)
            state.is_best = key == trial

    def _log_changed_metrics(self, key: str, values: Mapping[str, float]) -> None:
        logged = self._client.get_run(self._runs.states[key].id).data.metrics
        changed = {name: value for name, value in values.items() if logged.get(name) != value}
        self._runs.log_batch(key, make_metrics(changed))


def _copy_empty_store(path: Path) -> None:
    """Create a database at `path` from a cached template, since MLflow takes seconds to build its tables."""
    template_path = get_cache_directory() / f"mlflow-{version('mlflow')}.db"
    ensure_database(
        make_sqlite_url(template_path), lambda new: MlflowClient(make_sqlite_url(new)).search_experiments()
    )
    shutil.copyfile(template_path, path)
