"""The metrics of a trial's steps, which every checkpoint stores and the driver receives."""

import time
from collections.abc import Sequence
from typing import Literal, TypedDict

from shapenas_spaces.architecture import Architecture
from shapenas_spaces.cost import measure_cost
from shapenas_trainables.methods.base import Candidate

Stage = Literal["search", "retrain"]


class CandidateRecord(TypedDict):
    """A `Candidate` as plain data. `architecture` is JSON text."""

    name: str
    parent: str | None
    architecture: str
    metrics: dict[str, float]


class StepRecord(TypedDict):
    """One step of a trial.

    Attributes:
        stage: The stage of the step.
        step: Its index within the stage.
        timestamp: Its end, in milliseconds since the epoch. With it, logging the record twice adds nothing.
        seconds: Its duration.
        metrics: Its metrics.
        candidates: The candidates that it evaluated.
    """

    stage: Stage
    step: int
    timestamp: int
    seconds: float
    metrics: dict[str, float]
    candidates: list[CandidateRecord]


class MetricHistory:
    """A trial's `records`, in order."""

    def __init__(self, records: Sequence[StepRecord] = ()) -> None:
        self.records = list(records)

    @property
    def candidates(self) -> list[CandidateRecord]:
        """The candidates of all steps."""
        return [candidate for record in self.records for candidate in record["candidates"]]

    def add_step(
        self,
        stage: Stage,
        seconds: float,
        metrics: dict[str, float],
        candidates: Sequence[CandidateRecord] = (),
    ) -> None:
        """Append a step of `stage` that took `seconds`, with its `metrics` and new `candidates`."""
        self.records.append(
            StepRecord(
                stage=stage,
                step=sum(record["stage"] == stage for record in self.records),
                timestamp=int(time.time() * 1000),
                seconds=seconds,
                metrics=metrics,
                candidates=list(candidates),
            )
        )

    def sum_seconds(self, stage: Stage) -> float:
        """Return the duration of all steps of `stage`."""
        return sum(record["seconds"] for record in self.records if record["stage"] == stage)


def measure_cost_metrics(architecture: Architecture, samples_per_shape: int) -> dict[str, float]:
    """Return the parameters of `architecture`, and its MACs for one sample and for `samples_per_shape`."""
    parameters, macs = measure_cost(architecture)
    return {"parameters": parameters, "macs": macs, "shape_macs": macs * samples_per_shape}


def make_candidate_record(candidate: Candidate, samples_per_shape: int) -> CandidateRecord:
    """Return `candidate` as plain data, with its cost for shapes of `samples_per_shape` samples."""
    name, parent, architecture, metrics = candidate
    metrics = metrics | measure_cost_metrics(architecture, samples_per_shape)
    return CandidateRecord(name=name, parent=parent, architecture=architecture.to_json(), metrics=metrics)
