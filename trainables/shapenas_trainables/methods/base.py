"""The interface between a search and the job that runs it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from shapenas_spaces.architecture import Architecture
from shapenas_spaces.cost import Budget
from shapenas_trainables.data.loaders import BatchLoader
from shapenas_trainables.implementation import Implementation

# Called with a context and one job's arguments. It must be picklable, to run in other processes.
JobFunction = Callable[..., Any]
Jobs = Mapping[Any, tuple[Any, ...]]
# Runs the first job, and as many others as it has idle workers. Returns the results by key.
JobExecutor = Callable[[JobFunction, "SearchContext", Jobs], dict[Any, Any]]


def run_first_job_locally(function: JobFunction, context: "SearchContext", jobs: Jobs) -> dict[Any, Any]:
    """Call `function` with `context` and the first of `jobs`, and return the result under that job's key."""
    key = next(iter(jobs))
    return {key: function(context, *jobs[key])}


@dataclass(frozen=True, kw_only=True)
class SearchContext:
    """The inputs of a search. They exclude the test split.

    Attributes:
        train: The training split.
        validation: The validation split.
        seed: The seed that all of the search's random numbers derive from.
        channels: The initial channels, or None if one search serves every width.
        budget: The limits on every candidate's cost.
        implementation: How networks are built and trained on this device.
        run_jobs: Runs independent jobs, on idle workers if there are any.
        read_user_file: Returns the content of a file on the driver's machine.
    """

    train: BatchLoader
    validation: BatchLoader
    seed: int
    channels: int | None
    budget: Budget = field(default_factory=Budget)
    implementation: Implementation = field(default_factory=Implementation)
    run_jobs: JobExecutor = run_first_job_locally
    read_user_file: Callable[[Path], bytes | None] = Path.read_bytes

    @property
    def device(self) -> torch.device:
        """The device that the loaders put batches on."""
        return self.train.device


class Candidate(NamedTuple):
    """An architecture that a search evaluated, with the name of the candidate that it was made from."""

    name: str
    parent: str | None
    architecture: Architecture
    metrics: dict[str, float]


@dataclass(frozen=True)
class SearchResult:
    """The stored result of a search, from which any number of training jobs are made.

    Attributes:
        architecture: The best architecture.
        weights: Its weights, to continue training from. None trains it from scratch.
        candidate: Its name among the candidates.
        metrics: Values that are reported with the scores of each trial.
        retrain: Whether to train it. If false, `weights` are final.
        tensors: What `Method.derive_result` needs to derive other architectures, such as α.
    """

    architecture: Architecture
    weights: dict[str, Tensor] | None = None
    candidate: str | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    retrain: bool = True
    tensors: dict[str, Tensor] = field(default_factory=dict)


class Search(Protocol):
    """A search that runs in steps and can be restored between them."""

    @property
    def done(self) -> bool:
        """Whether `get_result` may be called."""

    @property
    def progress(self) -> float:
        """The estimated fraction of the search that is complete."""

    def step(self) -> dict[str, float]:
        """Do the work between two checkpoints, and return its metrics."""

    def get_candidates(self) -> list[Candidate]:
        """Return all candidates so far, in the order of their evaluation."""

    def get_result(self) -> SearchResult:
        """Return the result of the finished search."""

    def state_dict(self) -> dict[str, Any]:
        """Return the state as tensors, numbers, strings and containers of them."""

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore `state`, which `state_dict` returned."""
