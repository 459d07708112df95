"""The state of a study and of its trials, read from the study directory alone."""

import json
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from shapenas.study.backends import is_study_locked
from shapenas.study.manifest import MANIFEST_FILENAME, Manifest
from shapenas.study.trial_results import read_trial_results

PROGRESS_FILENAME = "progress.json"
_STATES = ("complete", "running", "waiting", "pruned", "failed")
_MAX_LISTED_TRIALS = 20
_MAX_COMMAND_LENGTH = 2000


@dataclass(frozen=True)
class Status:
    """The state of a study.

    Attributes:
        name: The name of the study.
        active: Whether a driver is running it.
        counts: The number of trials in each state. `waiting` includes trials yet to be sampled from ranges.
        trials: One row for each trial, with `trial`, `state` and the details of that state.
        note: What a running study is waiting for.
        commands: The commands that created and extended the study, in order.
    """

    name: str
    active: bool
    counts: dict[str, int]
    trials: list[dict[str, Any]]
    note: str
    commands: list[str]

    @classmethod
    def load(cls, study_directory: Path) -> Self:
        """Read the status of the study in `study_directory`."""
        manifest, progress = Manifest.load(study_directory), {}
        with suppress(FileNotFoundError):
            progress = json.loads((study_directory / PROGRESS_FILENAME).read_bytes())
        is_locked = is_study_locked(study_directory)
        is_active = bool(progress) if is_locked is None else is_locked
        if not is_active:
            progress = {}  # A killed driver leaves the file behind.

        trials: dict[str, dict[str, Any]] = {name: {"state": "waiting"} for name in manifest.trials}
        for name, result in read_trial_results(study_directory).items():
            details = {"val_accuracy": result.metrics.get("val_accuracy"), "error": result.error}
            trials[name] = {"state": result.status} | {
                key: value for key, value in details.items() if value is not None
            }
        for name, details in progress.get("running", {}).items():
            if trials.get(name, {}).get("state") not in ("complete", "pruned"):  # The file lags by a second.
                trials[name] = {"state": "running"} | details

        counts = Counter(trial["state"] for trial in trials.values())
        counts["waiting"] += max(0, (manifest.points or 0) - (len(trials) - len(manifest.trials)))
        rows = [{"trial": name} | trial for name, trial in trials.items()]
        return cls(
            name=manifest.name,
            active=is_active,
            counts={state: counts[state] for state in _STATES},
            trials=sorted(rows, key=lambda row: _STATES.index(row["state"])),
            note=progress.get("note", ""),
            commands=manifest.commands,
        )

    def __str__(self) -> str:
        study_state = "running" if self.active else "stopped" if self.counts["waiting"] else "finished"
        counts = (f"{count} {state}" for state, count in self.counts.items() if count or state != "pruned")
        lines = [f"{self.name} is {study_state}: {', '.join(counts)}", *filter(None, [self.note])]
        width = max((len(row["trial"]) for row in self.trials), default=0)
        for state in _STATES:
            rows = [row for row in self.trials if row["state"] == state]
            is_abridged = state != "running" and len(rows) > _MAX_LISTED_TRIALS
            listed_rows = rows[: _MAX_LISTED_TRIALS // 2] if is_abridged else rows
            lines += [
                f"  {state:9}{row['trial']:{width}}  {_format_detail(row)}".rstrip() for row in listed_rows
            ]
            if is_abridged:
                lines.append(f"  {state:9}and {len(rows) - len(listed_rows)} more, which --json lists")
        if study_state == "stopped":
            lines.append("Run the same command again to resume.")
            for command in self.commands[-1:]:
                is_short = len(command) <= _MAX_COMMAND_LENGTH
                lines.append(command if is_short else f"It is the last of `commands` in {MANIFEST_FILENAME}.")
        return "\n".join(lines)


def _format_detail(row: dict[str, Any]) -> str:
    if row["state"] == "running":
        return f"{row['stage']} at {row['progress']:.0%} on {row['node']}"
    if row["state"] == "complete":
        return f"validation accuracy {row['val_accuracy']:.1%}"
    return str(row.get("error", ""))
