"""A hash of each data file of a study, so that a later run can name the files that changed."""

import hashlib
import json
import os
from pathlib import Path

from shapenas.data.dataset import Dataset
from shapenas_trainables.storage.files import write_text

_INDEX_PATH = Path("samples/files.json")
_MAX_LISTED_FILES = 5


def save_file_index(study_directory: Path, dataset: Dataset) -> None:
    """Record the files of `dataset`, which has the fingerprint of the study in `study_directory`."""
    write_text(study_directory / _INDEX_PATH, json.dumps(_hash_files(dataset), indent=0))


def describe_file_changes(study_directory: Path, dataset: Dataset) -> str:
    """Return indented lines that name the files in which `dataset` differs from `study_directory`'s data.

    The result is empty if the study has no index, which formats 1 to 6 did not write.
    """
    try:
        stored_hashes = json.loads((study_directory / _INDEX_PATH).read_bytes())
    except FileNotFoundError, ValueError:
        return ""
    hashes = _hash_files(dataset)
    changes = {
        "added": [name for name in hashes if name not in stored_hashes],
        "removed or unreadable": [name for name in stored_hashes if name not in hashes],
        "changed in content, class or split": [
            name for name, digest in hashes.items() if stored_hashes.get(name, digest) != digest
        ],
    }
    return "".join(f"\n  {change}: {_format_names(names)}" for change, names in changes.items() if names)


def _hash_files(dataset: Dataset) -> dict[str, str]:
    """Hash what the dataset's fingerprint covers, by file name."""
    cached_files = dataset.cached_files
    hashes: dict[str, str] = {}
    for file in cached_files.usable:
        labels = os.fsencode(f"{file.label}/{file.split}/{file.shrec or ''}{file.group}")
        digest = hashlib.sha256(labels + cached_files.keys[file]).hexdigest()[:12]
        hashes[cached_files.listing.get_display_name(file.path)] = digest
    return hashes


def _format_names(names: list[str]) -> str:
    omitted_count = len(names) - _MAX_LISTED_FILES
    return ", ".join(names[:_MAX_LISTED_FILES]) + (f" and {omitted_count} more" if omitted_count > 0 else "")
