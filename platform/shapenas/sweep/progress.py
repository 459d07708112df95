"""A study's progress, as log lines and as a file for `shapenas status`."""

import json
import logging
import math
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from shapenas.study.status import PROGRESS_FILENAME
from shapenas_trainables.storage.files import write_text
from shapenas_trainables.trial.spec import TrialSpec

logger = logging.getLogger(__name__)

_STAGE_WEIGHTS = {"search": 0.4, "retrain": 0.6}  # typical fractions of a trial's time
_LOG_INTERVAL_SECONDS = 15
_MIN_HEARTBEAT_INTERVAL_SECONDS = 30
_FILE_INTERVAL_SECONDS = 1
_MIN_FRACTION_FOR_ESTIMATE = 0.05


class ProgressLog:
    """Tracks the completed work, and estimates the remaining time.

    Args:
        study_directory: Receives the progress file.
        specs: The trials that are known in advance.
        sampled_trial_count: The trials still to be sampled from ranges. Infinite if only time limits them.

    Attributes:
        running: The stage, progress and node of each running trial, by name.
        note: What the study is waiting for, if anything.
    """

    def __init__(self, study_directory: Path, specs: Iterable[TrialSpec], sampled_trial_count: float) -> None:
        self._path = study_directory / PROGRESS_FILENAME
        self._job_fractions = {job: 0.0 for spec in specs for job in _list_jobs(spec)}
        self._total_work = (
            sum(_STAGE_WEIGHTS[stage] for stage, _ in self._job_fractions) + sampled_trial_count
        )
        self._completed_work = 0.0
        # The rate is measured from the end of the first step, which includes worker start-up and compilation.
        self._rate_start_time: float | None = None
        self._untimed_work = 0.0  # the work until then, and any that was restored from checkpoints
        self._start_time = self._last_log_time = time.monotonic()
        self._last_write_time = -math.inf
        self.running: dict[str, dict[str, Any]] = {}
        self.note = ""

    def update_trial(self, spec: TrialSpec, stage: str, fraction: float, node_address: str) -> None:
        """Record that `spec` has completed `fraction` of `stage` on the node `node_address`."""
        new_work = self._set_fraction(spec, stage, fraction)
        if spec.name not in self.running or self._rate_start_time is None:
            self._untimed_work += new_work
        if spec.name in self.running:
            self._rate_start_time = self._rate_start_time or time.monotonic()
            if stage != "done" and time.monotonic() - self._last_log_time > _LOG_INTERVAL_SECONDS:
                self.log_message(f"{spec.name}: {stage} at {fraction:.0%}")
        self.running[spec.name] = {"stage": stage, "progress": fraction, "node": node_address}

    def remove_trial(self, spec: TrialSpec, *, will_retry: bool) -> None:
        """Record that `spec` has stopped. Its work counts as complete unless `will_retry`."""
        self.running.pop(spec.name, None)
        if not will_retry:
            self._set_fraction(spec, "done", 1.0)

    def log_message(self, message: str, level: int = logging.INFO) -> None:
        """Log `message` at `level`, after the study's progress."""
        self._last_log_time = now = time.monotonic()
        status = _format_duration(now - self._start_time)
        if 0 < self._total_work < math.inf:
            status = f"{self._completed_work / self._total_work:4.0%} in {status}"
            timed_work = self._completed_work - self._untimed_work
            timed_seconds = now - (self._rate_start_time or now)
            remaining_work = self._total_work - self._completed_work
            min_work = min(2, _MIN_FRACTION_FOR_ESTIMATE * self._total_work)
            if timed_seconds > _LOG_INTERVAL_SECONDS and timed_work > min_work and remaining_work > 1e-6:
                status += f", about {_format_duration(timed_seconds * remaining_work / timed_work)} left"
        logger.log(level, "[%s] %s", status, message)

    def publish(self) -> None:
        """Write the progress file, and log a heartbeat, if their intervals have passed."""
        now = time.monotonic()
        # The interval grows with the study, so that a day's log stays short.
        heartbeat_interval = max(_MIN_HEARTBEAT_INTERVAL_SECONDS, (now - self._start_time) / 10)
        if self.running and now - self._last_log_time > heartbeat_interval:
            hint = "" if self._rate_start_time else "; the first study after an install also compiles kernels"
            self.log_message(f"Still working on {next(iter(self.running))}{hint}")
        if now - self._last_write_time > _FILE_INTERVAL_SECONDS:
            self._last_write_time = now
            write_text(self._path, json.dumps({"running": self.running, "note": self.note}))

    def _set_fraction(self, spec: TrialSpec, stage: str, fraction: float) -> float:
        """Return the work that the new `fraction` adds."""
        previous_work = self._completed_work
        fractions = (fraction, 0.0) if stage == "search" else (1.0, fraction)
        for job, job_fraction in zip(_list_jobs(spec), fractions, strict=True):
            self._completed_work += _STAGE_WEIGHTS[job[0]] * (
                job_fraction - self._job_fractions.get(job, 0.0)
            )
            self._job_fractions[job] = job_fraction
        return self._completed_work - previous_work


def _list_jobs(spec: TrialSpec) -> list[tuple[str, str]]:
    """Return the stage and the id of the search and of the training. A sampled trial counts as one unit."""
    shared_search_id = spec.search_id if spec.variant.point is None else None
    return [("search", shared_search_id or spec.name), ("retrain", spec.name)]


def _format_duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
