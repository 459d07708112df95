"""JSON Lines copies of a study's records, so that reading a study needs no server."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from shapenas.errors import StudyError
from shapenas.study.backends import OPTUNA_DATABASE_FILENAME
from shapenas.study.migrations import extract_run_ids
from shapenas_trainables.storage.files import write_text

TRIALS_FILENAME = "trials.jsonl"
RUN_IDS_FILENAME = "mlflow-runs.jsonl"


def read_run_ids(study_directory: Path) -> dict[str, str]:
    """Return the MLflow run ids in `study_directory`, keyed by `TRIAL` or `TRIAL/CANDIDATE`."""
    if (study_directory / RUN_IDS_FILENAME).exists() or (study_directory / TRIALS_FILENAME).exists():
        return dict(read_json_lines(study_directory / RUN_IDS_FILENAME))
    return extract_run_ids(read_local_attempts(study_directory))


def read_local_attempts(study_directory: Path) -> list[dict[str, Any]]:
    """Return the stored results in the Optuna database of `study_directory`, for a study without copies."""
    if not (study_directory / OPTUNA_DATABASE_FILENAME).exists():
        return []
    from shapenas.study import optuna_attempts  # Importing Optuna takes longer than reading the copies.

    storage = optuna_attempts.open_optuna_storage(study_directory)
    try:
        return list(optuna_attempts.iterate_stored_results(storage, optuna_attempts.LOCAL_STUDY_NAME))
    finally:
        storage.engine.dispose()


def read_json_lines(path: Path) -> Iterator[Any]:
    """Yield the value of each line of `path`, or nothing if the file is missing.

    Raises:
        StudyError: If a complete line is not JSON.
    """
    with suppress(FileNotFoundError), path.open("rb") as lines:
        for line in lines:
            try:
                yield json.loads(line)
            except ValueError:
                if line.endswith(b"\n"):  # Otherwise it is being written, or a kill truncated it.
                    raise StudyError(f"{path} is damaged; delete it, and `run` writes it again") from None


def write_json_lines(path: Path, values: Iterable[Any]) -> None:
    """Replace `path` atomically with one line for each of `values`."""
    write_text(path, "".join(f"{json.dumps(value)}\n" for value in values))


def append_json_line(path: Path, value: Any) -> None:
    """Append `value` to `path`. Call `write_json_lines` first, which removes a truncated last line."""
    with path.open("a", encoding="utf-8") as lines:
        lines.write(f"{json.dumps(value)}\n")
