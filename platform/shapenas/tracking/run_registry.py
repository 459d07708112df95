"""Creates and updates the runs of one experiment by key, so that logging is idempotent."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run, RunTag, ViewType

from shapenas.study.records import RUN_IDS_FILENAME, append_json_line, write_json_lines
from shapenas.tracking.descriptions import GENOTYPE_PARAMETER, sanitize_key
from shapenas.tracking.store import EXPERIMENT_KEY, KEY_TAG, STUDY_KEY

BEST_TAG = "best"
STATE_TAG = "state"

_MAX_VALUE_LENGTH = 5000  # MLflow refuses longer tag values.


@dataclass(slots=True)
class RunState:
    """What is known of one run, without asking MLflow.

    Attributes:
        id: MLflow's run id.
        status: MLflow's run status.
        trial_status: The status of the trial result that was logged last.
        seconds: The duration in that result, which tells one training of a trial from another.
        metric_count: The number of metric names of a candidate.
        has_genotype: False for runs of releases that did not log architectures as parameters.
        is_best: Whether it has the tag `best`.
        is_deleted: Whether a user has deleted it.
        is_new: Whether this connection created it and has not reopened it.
        end_time: When a trial or candidate finished, in milliseconds. Reopening its run does not change it.
        fixed_params: The parameters that it had when it was reopened. They are never logged again, because
            they are immutable and another release may format their values differently.
    """

    id: str
    status: str = "RUNNING"
    trial_status: str | None = None
    seconds: float | None = None
    metric_count: int = 0
    has_genotype: bool = False
    is_best: bool = False
    is_deleted: bool = False
    is_new: bool = False
    end_time: int | None = None
    fixed_params: frozenset[str] = frozenset()


class RunRegistry:
    """The runs that shapenas created in one experiment. Their ids are copied to the study directory.

    Attributes:
        states: The state of each run, by key.
    """

    def __init__(self, client: MlflowClient, experiment_id: str, study_directory: Path) -> None:
        self._client, self._experiment_id = client, experiment_id
        self._ids_path = study_directory / RUN_IDS_FILENAME
        self.states = {run.data.tags[KEY_TAG]: _read_run_state(run) for run in self._iterate_runs()}
        self._write_ids()

    def start_run(self, key: str, name: str, parent_key: str | None, tags: Mapping[str, Any]) -> RunState:
        """Create the run `key` with `name` and `tags` under the run `parent_key`, or else reopen it."""
        if state := self.states.get(key):
            if state.is_deleted:
                self._client.restore_run(state.id)
            self._client.update_run(state.id, status="RUNNING")
            state.status, state.is_deleted, state.is_new = "RUNNING", False, False
            state.fixed_params = frozenset(self._client.get_run(state.id).data.params)
            self.log_batch(key, tags=tags)
            return state
        parent_id = self.states[parent_key].id if parent_key else None
        tags = _format_values({**tags, KEY_TAG: key, "mlflow.parentRunId": parent_id})
        run_id = str(self._client.create_run(self._experiment_id, tags=tags, run_name=name).info.run_id)
        append_json_line(self._ids_path, (key, run_id))
        self.states[key] = state = RunState(run_id, is_new=True)
        return state

    def log_batch(
        self,
        key: str,
        metrics: list[Metric] | None = None,
        params: Mapping[str, Any] | None = None,
        tags: Mapping[str, Any] | None = None,
    ) -> None:
        """Log `metrics`, `params` and `tags` to the run `key`. Values that are None are left out."""
        state = self.states[key]
        self._client.log_batch(
            state.id,
            metrics or [],
            [
                Param(*item)
                for item in _format_values(params or {}).items()
                if item[0] not in state.fixed_params
            ],
            [RunTag(*item) for item in _format_values(tags or {}).items()],
        )

    def end_run(self, key: str, status: str) -> None:
        """Give the run `key` its final `status`."""
        state = self.states[key]
        self._client.set_terminated(state.id, status, state.end_time)
        state.status, state.fixed_params = status, frozenset()

    def retire_runs(self, key: str) -> None:
        """Move the run `key` and its candidates to MLflow's deleted runs, and free their keys."""
        for retired_key in [other for other in self.states if other.startswith(f"{key}/")] + [key]:
            state = self.states[retired_key]
            if state.is_deleted:
                self._client.restore_run(state.id)  # A deleted run's tags cannot change.
            self._client.delete_tag(state.id, KEY_TAG)
            self._client.delete_run(state.id)
            del self.states[retired_key]
        self._write_ids()

    def _write_ids(self) -> None:
        ids = {EXPERIMENT_KEY: self._experiment_id} | {key: state.id for key, state in self.states.items()}
        write_json_lines(self._ids_path, ids.items())

    def _iterate_runs(self) -> Iterator[Run]:
        """Yield the runs that shapenas created. Users may log others to the same experiment."""
        token = None
        while True:
            page = self._client.search_runs([self._experiment_id], "", ViewType.ALL, page_token=token)
            yield from (run for run in page if KEY_TAG in run.data.tags)
            if not (token := page.token):
                return


def make_metrics(
    values: Mapping[str, float], timestamp: int | None = None, step: int = 0, prefix: str = ""
) -> list[Metric]:
    """Return `values` as metrics at `step`, with `prefix` before each name.

    `timestamp` is in milliseconds and defaults to now. With the same one, logging again adds nothing.
    """
    timestamp = timestamp or int(time.time() * 1000)
    return [Metric(sanitize_key(prefix + name), value, timestamp, step) for name, value in values.items()]


def _read_run_state(run: Run) -> RunState:
    is_final = run.info.status == "FINISHED" and run.data.tags[KEY_TAG] != STUDY_KEY
    return RunState(
        id=run.info.run_id,
        status=run.info.status,
        trial_status=run.data.tags.get(STATE_TAG),
        seconds=run.data.metrics.get("seconds"),
        metric_count=len(run.data.metrics),
        has_genotype=GENOTYPE_PARAMETER in run.data.params,
        is_best=BEST_TAG in run.data.tags,
        is_deleted=run.info.lifecycle_stage == "deleted",
        end_time=run.info.end_time if is_final else None,
    )


def _format_values(values: Mapping[str, Any]) -> dict[str, str]:
    return {
        sanitize_key(name): str(value)[:_MAX_VALUE_LENGTH]
        for name, value in values.items()
        if value is not None
    }
