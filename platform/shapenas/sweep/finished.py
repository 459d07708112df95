"""Recognizes a repeated request for a finished study, without importing torch, Ray, Optuna or MLflow."""

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from pydantic_core import to_json

from shapenas.config.nested_dicts import to_json_value
from shapenas.config.plan import Plan
from shapenas.study.backends import LOCK_FILENAME, BackendConfig
from shapenas.study.datasets import StudyDatasets
from shapenas.study.directory import REPORT_PATHS
from shapenas_trainables.storage.files import write_text

MARKER_FILENAME = ".finished"
_FILE_PATTERNS = ("*", "report/*", "samples/*", "trials/*/*")


def mark_study_finished(
    study_directory: Path, plan: Plan, datasets: StudyDatasets, backends: BackendConfig
) -> None:
    """Record that `plan` ran on `datasets` with no failed trial, and that its records are all written.

    A study with external `backends` is not marked, because their contents can change unnoticed.
    """
    if not backends.redacted_urls:
        write_text(study_directory / MARKER_FILENAME, _compute_state_hash(study_directory, plan, datasets))


def is_study_finished(
    study_directory: Path, plan: Plan, datasets: StudyDatasets, backends: BackendConfig
) -> bool:
    """Return whether the arguments and the study's files are unchanged since `mark_study_finished`."""
    if backends.redacted_urls:
        return False
    with suppress(FileNotFoundError):
        marked_hash = (study_directory / MARKER_FILENAME).read_bytes()
        return marked_hash == _compute_state_hash(study_directory, plan, datasets).encode()
    return False


def _compute_state_hash(study_directory: Path, plan: Plan, datasets: StudyDatasets) -> str:
    variants = [
        (
            variant.name,
            variant.config.model_dump(mode="json"),
            variant.config.get_result_settings(variant.method),  # Has the hashes of the files that it names.
            datasets.get_dataset(variant.config).fingerprint,
        )
        for variant in plan.variants
    ]
    # The path counts because MLflow stores it, and the skipped files because the report lists them.
    state = (version("shapenas"), str(study_directory), [str(error) for error in datasets.base.skipped])
    request = to_json([variants, plan.ranges], fallback=to_json_value)
    return hashlib.sha256(
        ascii([state, request, *_iterate_file_states(study_directory)]).encode()
    ).hexdigest()


def _iterate_file_states(study_directory: Path) -> Iterator[tuple[str | int, ...]]:
    for path in sorted(path for pattern in _FILE_PATTERNS for path in study_directory.glob(pattern)):
        relative_path = path.relative_to(study_directory)
        if path.name in (MARKER_FILENAME, LOCK_FILENAME):
            continue
        if path.is_dir() or relative_path.parts[0] in REPORT_PATHS:  # `shapenas report` may rewrite these.
            yield (str(relative_path),)
        else:
            status = path.stat()
            yield str(relative_path), status.st_size, status.st_mtime_ns
