"""Sends a study's records to MLflow from a thread, so that a slow or unreachable server blocks nothing."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Self

from mlflow.exceptions import MlflowException

from shapenas.errors import ShapenasError, StudyError, format_error_cause
from shapenas.study.backends import BackendConfig
from shapenas.study.manifest import Manifest
from shapenas.study.results import Results
from shapenas.study.trial_results import TrialResult, read_trial_results
from shapenas.tracking.runs import MlflowRunLogger
from shapenas.tracking.store import STUDY_KEY, configure_mlflow_client
from shapenas_trainables.trial.history import StepRecord

logger = logging.getLogger(__name__)

_MAX_LOCAL_BACKLOG = 30
_POLL_INTERVAL_SECONDS = 1
_MAX_RETRY_DELAY_SECONDS = 15
_FLUSH_NOTICE_SECONDS = 10
_FLUSH_TIMEOUT_SECONDS = 60  # While a remote store fails.
_SLOW_REQUEST_TIMEOUT_SECONDS = 300  # While a remote store neither fails nor answers, as in a long upload.
_SHUTDOWN_TIMEOUT_SECONDS = 3
_PERMANENT_ERROR_CODES = {
    "CUSTOMER_UNAUTHORIZED",
    "FEATURE_DISABLED",
    "INVALID_PARAMETER_VALUE",
    "INVALID_STATE",
    "NOT_IMPLEMENTED",
    "PERMISSION_DENIED",
    "RESOURCE_ALREADY_EXISTS",
    "RESOURCE_DOES_NOT_EXIST",
    "UNAUTHENTICATED",
}

type Job = Callable[[MlflowRunLogger], None]


class Tracker:
    """A queue of MLflow updates in which a trial's latest update replaces its earlier one.

    Temporary errors are retried with exponential backoff; permanent refusals are not. Results that never
    reach MLflow are read from the study directory and sent by the next run.

    Args:
        study_directory: The study's directory.
        manifest: Its manifest.
        backends: The locations of its MLflow store and artifacts.
    """

    def __init__(self, study_directory: Path, manifest: Manifest, backends: BackendConfig) -> None:
        self._study_directory = study_directory
        self._connect = partial(MlflowRunLogger, study_directory, manifest, backends)
        self._is_remote = bool(backends.mlflow_url)
        self._store_name = backends.redacted_urls.get("mlflow_url", "its store")
        self._stack = ExitStack()
        self._condition = threading.Condition()  # Guards the attributes below.
        self._jobs: dict[str, Job] = {}
        self._is_busy = True  # The sender is connecting or running a job.
        self._is_stopped = False
        self._has_timed_out = False
        self._last_success_time = time.monotonic()
        self._temporary_error = ""  # The cause of the current outage.
        self._retried_keys: set[str] = set()  # Refused once, perhaps because the connection's state was old.
        self._refusals: dict[str, str] = {}  # The cause for each job that was dropped.

    def __enter__(self) -> Self:
        self._stack.enter_context(configure_mlflow_client())
        threading.Thread(target=self._run_sender, name="mlflow-sender", daemon=True).start()
        return self

    def __exit__(self, exception_type: object, *_: object) -> None:
        with self._stack, self._condition:
            if exception_type:
                self._jobs = {STUDY_KEY: MlflowRunLogger.terminate_running_runs}
                self._condition.notify_all()
                self._condition.wait_for(
                    lambda: self._is_idle or self._temporary_error, _SHUTDOWN_TIMEOUT_SECONDS
                )
            self._is_stopped = True
            self._condition.notify_all()

    def log_trial(self, trial_result: TrialResult, step_records: Sequence[StepRecord] | None = None) -> None:
        """Queue `trial_result` and its `step_records`. If those are None, the checkpoint supplies them.

        If trials finish faster than the study's own store records them, this waits for one job. Otherwise
        the backlog would grow, and be sent after the last trial with every other core idle.
        """
        with self._condition:
            self._enqueue_job(trial_result.name, _make_trial_job(trial_result, step_records))
            job_count = len(self._jobs)
            if job_count > _MAX_LOCAL_BACKLOG and trial_result.status != "running" and not self._is_remote:
                self._condition.wait_for(
                    lambda: len(self._jobs) < job_count or self._temporary_error, _POLL_INTERVAL_SECONDS
                )

    def flush(self) -> None:
        """Wait until the queue is empty, or until no record has been accepted within the timeout."""
        start_time, is_announced = time.monotonic(), False
        with self._condition:
            while not self._has_timed_out and not self._condition.wait_for(
                lambda: self._is_idle, _POLL_INTERVAL_SECONDS
            ):
                now = time.monotonic()
                self._has_timed_out = now - max(start_time, self._last_success_time) > self._timeout_seconds
                if not is_announced and (self._temporary_error or now - start_time > _FLUSH_NOTICE_SECONDS):
                    count = len(self._jobs) + self._is_busy
                    logger.info("Waiting for MLflow to take the records of %d trials", count)
                    is_announced = True

    def finish_study(self, results: Results) -> None:
        """Log the report and the summary of `results`, and flush the queue.

        Raises:
            StudyError: If the study's own store lacks records. For a remote one, this is a warning.
        """
        self._enqueue_job(STUDY_KEY, partial(MlflowRunLogger.finish_study, results=results))
        self.flush()
        if self._refusals:
            problem = f"MLflow refused records: {next(iter(self._refusals.values()))}"
            advice = "Once that is corrected, the same command sends them"
        elif self._has_timed_out:
            problem = f"MLflow lacks records: {self._temporary_error or 'no answer'}"
            advice = "The same command sends them"
        else:
            return
        if not self._is_remote:
            raise StudyError(f"the report is written, but {problem}. {advice}")
        logger.warning("Nothing is lost and the report is written, but %s. %s.", problem, advice)

    @property
    def _is_idle(self) -> bool:
        return self._is_stopped or (not self._jobs and not self._is_busy)

    @property
    def _timeout_seconds(self) -> float:
        if self._is_remote:
            return _FLUSH_TIMEOUT_SECONDS if self._temporary_error else _SLOW_REQUEST_TIMEOUT_SECONDS
        return _SHUTDOWN_TIMEOUT_SECONDS if self._temporary_error else float("inf")

    def _enqueue_job(self, key: str, job: Job) -> None:
        with self._condition:
            if not self._is_stopped:
                self._jobs[key] = job
                self._condition.notify_all()

    def _run_sender(self) -> None:
        delay_seconds = 1
        while not self._is_stopped:
            run_logger = None
            try:
                run_logger = self._open_connection()
                self._process_jobs(run_logger)
            except Exception as error:  # HTTP, SQL, S3 and file system errors share no base class.
                with self._condition:
                    if run_logger is None and is_permanent_error(error):
                        self._record_refusal(STUDY_KEY, error)
                        self._jobs, self._is_stopped = {}, True
                    elif not is_permanent_error(error):
                        is_new_outage = not self._temporary_error
                        delay_seconds = (
                            1 if is_new_outage else min(2 * delay_seconds, _MAX_RETRY_DELAY_SECONDS)
                        )
                        self._record_outage(error)
                    self._is_busy = True
                    self._condition.notify_all()
                    self._condition.wait_for(lambda: self._is_stopped, delay_seconds)

    def _open_connection(self) -> MlflowRunLogger:
        run_logger = self._connect()
        results = read_trial_results(self._study_directory).values()
        unlogged_results = [result for result in results if not run_logger.is_logged(result)]
        with self._condition:
            for result in unlogged_results:
                self._jobs.setdefault(result.name, _make_trial_job(result, None))
        return run_logger

    def _process_jobs(self, run_logger: MlflowRunLogger) -> None:
        while not self._is_stopped:
            run_logger.log_system_metrics()
            with self._condition:
                self._is_busy = False
                self._condition.notify_all()
                self._condition.wait_for(lambda: self._jobs or self._is_stopped, _POLL_INTERVAL_SECONDS)
                if self._is_stopped or not self._jobs:
                    continue
                key = next((key for key in self._jobs if key != STUDY_KEY), STUDY_KEY)  # The study ends last.
                job, self._is_busy = self._jobs.pop(key), True
                self._condition.notify_all()
            self._run_job(run_logger, key, job)

    def _run_job(self, run_logger: MlflowRunLogger, key: str, job: Job) -> None:
        try:
            job(run_logger)
        except Exception as error:
            with self._condition:
                if is_permanent_error(error):
                    if self._refusals or key in self._retried_keys:
                        self._record_refusal(key, error)
                        return
                    self._retried_keys.add(key)
                self._jobs.setdefault(key, job)  # At the end of the queue, so that it blocks no other job.
            raise
        with self._condition:
            if self._temporary_error:
                logger.info("MLflow takes records again")
            self._refusals.pop(key, None)
            self._temporary_error, self._last_success_time = "", time.monotonic()

    def _record_outage(self, error: Exception) -> None:
        if not self._temporary_error and not self._is_stopped:
            logger.warning("MLflow cannot use %s: %s", self._store_name, format_error_cause(error))
            logger.warning("Training goes on, and the records will follow")
        self._temporary_error = format_error_cause(error)

    def _record_refusal(self, key: str, error: Exception) -> None:
        if not self._refusals and not self._is_stopped:
            logger.warning("MLflow refuses records for %s: %s", self._store_name, format_error_cause(error))
            logger.warning("Training goes on. Retrying cannot help, so this run will not send them")
        self._refusals[key] = format_error_cause(error)


def is_permanent_error(error: BaseException) -> bool:
    """Return whether repeating the request that raised `error` cannot succeed."""
    if isinstance(error, ShapenasError):  # A trial's files or the study's database are unusable.
        return True
    if isinstance(error, MlflowException) and error.error_code in _PERMANENT_ERROR_CODES:
        return True
    # Artifact uploads raise the errors of requests or botocore, often wrapped in another one.
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        status_code = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    else:
        status_code = getattr(response, "status_code", None)
    cause = error.__cause__ or error.__context__
    return status_code in (401, 403) or (cause is not None and is_permanent_error(cause))


def _make_trial_job(result: TrialResult, step_records: Sequence[StepRecord] | None) -> Job:
    return partial(MlflowRunLogger.log_trial, result=result, step_records=step_records)
