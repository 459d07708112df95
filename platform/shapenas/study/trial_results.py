"""The typed result of a trial, and its copy in `trials.jsonl`."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

from shapenas.study.migrations import upgrade_trial_results
from shapenas.study.records import TRIALS_FILENAME, read_json_lines, read_local_attempts, write_json_lines
from shapenas_trainables.storage.files import ARCHITECTURE_FILENAME, WEIGHTS_FILENAME, get_trial_directory

type TrialStatus = Literal["running", "complete", "pruned", "failed"]


@dataclass(frozen=True, kw_only=True)
class TrialIdentity:
    """The position of a trial in its study.

    Attributes:
        name: The unique name of the trial, which is also the name of its directory.
        method: The name of the method or, for a control, of the control.
        seed: The random seed.
        channels: The initial channel count, or 0 for a network of fixed width.
        variant: The name of the variant, or an empty string.
        repeat: The index of the retraining of one architecture.
        control_of: For a control, the method that it is compared with.
        search_id: An identifier that is equal for trials that share a search, or None without a search.
        point: The Optuna trial number, if the settings were sampled from ranges.
    """

    name: str
    method: str
    seed: int
    channels: int
    variant: str = ""
    repeat: int = 0
    control_of: str | None = None
    search_id: str | None = None
    point: int | None = None

    @property
    def base_method(self) -> str:
        """The registered method whose settings the trial uses, also for a control."""
        return self.control_of or self.method

    @property
    def columns(self) -> dict[str, Any]:
        """`method`, `seed` and `channels`, and `variant` and `repeat` if set, for tables and MLflow."""
        optional = {"variant": self.variant, "repeat": self.repeat}
        required = {"method": self.method, "seed": self.seed, "channels": self.channels}
        return required | {name: value for name, value in optional.items() if value}


@dataclass(frozen=True, kw_only=True)
class CandidateResult:
    """An architecture that a search evaluated.

    Attributes:
        name: The name of the candidate within its search.
        parent: The name of the candidate that it was derived from.
        metrics: Its validation scores and costs.
    """

    name: str
    parent: str | None
    metrics: Mapping[str, float]


@dataclass(frozen=True, kw_only=True)
class TrialResult:
    """The result of one attempt of a trial.

    Attributes:
        identity: The position of the trial in its study.
        status: How the attempt ended. `running` is reported to MLflow, but never stored.
        parameters: The trial's values of the grid's axes or of the ranges, by dotted name.
        overrides: The settings that differ from the study's, by dotted name.
        metrics: All scores, costs and durations.
        protocol: A description of the inputs and of the evaluation protocol.
        selected_candidate: The name of the candidate that was retrained.
        candidates: The architectures that the search evaluated.
        error: Why the trial failed or was pruned.
        ray_node_id: The Ray node on which the attempt ended.
        hardware: The device and the CPU count of the attempt.
        implementation: The backend, step mode and micro-batch size that trained the network.
    """

    identity: TrialIdentity
    status: TrialStatus
    parameters: Mapping[str, Any] = field(default_factory=dict)
    overrides: Mapping[str, Any] = field(default_factory=dict)
    metrics: Mapping[str, float] = field(default_factory=dict)
    protocol: str | None = None
    selected_candidate: str | None = None
    candidates: tuple[CandidateResult, ...] = ()
    error: str | None = None
    ray_node_id: str | None = None
    hardware: str | None = None
    implementation: Mapping[str, Any] | None = None

    @property
    def name(self) -> str:
        """The unique name of the trial."""
        return self.identity.name

    def to_row(self) -> dict[str, Any]:
        """Return the trial's row of `results.csv`, without the columns that have no value."""
        identity = self.identity
        optional = {
            "control_of": identity.control_of,
            "search_id": identity.search_id,
            "point": identity.point,
            "protocol": self.protocol,
            "candidate": self.selected_candidate,
            "error": self.error,
            "ray_node_id": self.ray_node_id,
            "hardware": self.hardware,
            "implementation": self.implementation and json.dumps(self.implementation),
        }
        return {
            "trial": self.name,
            **identity.columns,
            **self.parameters,
            "status": self.status,
            **{name: value for name, value in optional.items() if value is not None},
            **self.metrics,
        }

    def to_candidate_rows(self) -> list[dict[str, Any]]:
        """Return the trial's rows of `candidates.csv`."""
        columns = {"trial": self.name} | self.identity.columns
        return [
            {**columns, "candidate": candidate.name, "parent": candidate.parent, **candidate.metrics}
            for candidate in self.candidates
        ]

    def to_json(self) -> dict[str, Any]:
        """Return the result as JSON data."""
        return asdict(self)

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        """Return the result whose `to_json` gave `fields`."""
        nested: dict[str, Any] = {
            "identity": TrialIdentity(**fields["identity"]),
            "candidates": tuple(CandidateResult(**candidate) for candidate in fields["candidates"]),
        }
        return cls(**{**fields, **nested})


def parse_trial_results(study_directory: Path, records: Iterable[dict[str, Any]]) -> dict[str, TrialResult]:
    """Return the last result of each trial in the `records` of `study_directory`, of any format."""
    results = map(TrialResult.from_json, upgrade_trial_results(records, study_directory))
    return {result.name: result for result in results}


def drop_missing_trials(study_directory: Path, results: Mapping[str, TrialResult]) -> dict[str, TrialResult]:
    """Return `results` without the complete trials whose network was deleted from `study_directory`."""
    return {
        name: result
        for name, result in results.items()
        if result.status != "complete" or _has_network_files(study_directory, name)
    }


def read_trial_results(study_directory: Path) -> dict[str, TrialResult]:
    """Return the last result of each trial in `study_directory`, by trial name.

    A complete trial whose architecture or weights were deleted is left out, so that it counts as not yet run.
    """
    return drop_missing_trials(study_directory, _read_all_results(study_directory))


def list_missing_trials(study_directory: Path) -> list[str]:
    """Return the names of the complete trials whose network was deleted from `study_directory`."""
    results = _read_all_results(study_directory)
    remaining = drop_missing_trials(study_directory, results)
    return [name for name in results if name not in remaining]


def write_trial_results(study_directory: Path, results: Iterable[TrialResult]) -> None:
    """Replace `trials.jsonl` in `study_directory` with `results`."""
    write_json_lines(study_directory / TRIALS_FILENAME, (result.to_json() for result in results))


def _read_all_results(study_directory: Path) -> dict[str, TrialResult]:
    path = study_directory / TRIALS_FILENAME
    records = read_json_lines(path) if path.exists() else read_local_attempts(study_directory)
    return parse_trial_results(study_directory, records)


def _has_network_files(study_directory: Path, trial_name: str) -> bool:
    trial_directory = get_trial_directory(study_directory, trial_name)
    return all((trial_directory / name).is_file() for name in (ARCHITECTURE_FILENAME, WEIGHTS_FILENAME))
