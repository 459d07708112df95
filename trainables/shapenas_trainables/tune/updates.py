"""What a trial reports: an update after each step, or an error."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from shapenas_trainables.trial.history import StepRecord
from shapenas_trainables.trial.runner import FinalMetrics

FailureKind = Literal["trial", "worker", "device", "memory", "disk"]


@dataclass(frozen=True, kw_only=True)
class WorkerLocation:
    """The Ray node and the GPU that were assigned to a trial."""

    node_id: str
    node_address: str
    gpu_id: str | None


@dataclass(frozen=True, kw_only=True, repr=False)
class TrialUpdate:
    """The state of a trial after a step.

    Attributes:
        trial_name: The name of the trial.
        location: Where it runs.
        stage: Its current stage.
        progress: The completed fraction of that stage.
        new_records: Its records since the previous update.
        latest_metrics: The metrics of its last step.
        architecture: The JSON text of the architecture that it trains, once that is known.
        final_metrics: Its result, once it is done.
        is_on_gpu: Whether it trains on a GPU.
        hardware: A description of its device.
        implementation: The fields of its `Implementation`.
        warnings: What its process has logged as warnings since the previous update.
        helped_job_count: The search jobs that other workers ran for it.
    """

    trial_name: str
    location: WorkerLocation
    stage: Literal["search", "retrain", "done"]
    progress: float
    new_records: list[StepRecord]
    latest_metrics: dict[str, float]
    architecture: str | None
    final_metrics: FinalMetrics | None
    is_on_gpu: bool
    hardware: str
    implementation: dict[str, Any] | None
    warnings: list[str]
    helped_job_count: int

    def to_tune_result(self) -> dict[str, Any]:
        """Return the flat metrics that Ray Tune receives."""
        return {
            "val_accuracy": math.nan,  # Tune requires its metric in every result.
            **(self.final_metrics["metrics"] if self.final_metrics else self.latest_metrics),
            "stage": self.stage,
            "training_percent": 0 if self.stage == "search" else int(100 * self.progress),
            "done": self.stage == "done",
        }


class TrialError(RuntimeError):
    """The failure of a trial, with what the driver needs to react to it.

    Attributes:
        summary: The type and the message of the original exception.
        kind: What failed: the trial itself, the process that ran it, its GPU, memory that it shares,
            or a full disk.
        location: Where the trial ran.
    """

    def __init__(self, summary: str, kind: FailureKind, location: WorkerLocation) -> None:
        super().__init__(summary, kind, location)
        self.summary, self.kind, self.location = summary, kind, location

    def __str__(self) -> str:
        return self.summary
