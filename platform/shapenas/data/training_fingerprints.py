"""Fingerprints of a model's training shapes: a truncated content key and the signature of each."""

from collections.abc import Sequence

import numpy as np

from shapenas.data.cached_files import CachedFiles
from shapenas.data.discovery.shape_file import ShapeFile
from shapenas.data.duplicates import (
    INVARIANT_COUNT,
    find_duplicate_pairs,
    find_invariant_pairs,
    label_components,
)


def encode_training_fingerprints(cached_files: CachedFiles, files: Sequence[ShapeFile]) -> list[str]:
    """Return the fingerprints of `files` of `cached_files`, as strings without whitespace."""
    signatures = cached_files.read_signatures(files).tolist()
    return [
        *(_get_short_key(cached_files, file) for file in files),
        *(",".join(f"{value:.7g}" for value in signature) for signature in signatures),
    ]


def find_training_overlap(fingerprints: Sequence[str], cached_files: CachedFiles) -> set[ShapeFile]:
    """Return the usable `cached_files` that are, or duplicate, a shape in `fingerprints`.

    Older models store only content keys, or only the moment invariants of each signature.
    """
    files, short_keys = cached_files.usable, set(fingerprints)
    overlap = {file for file in files if _get_short_key(cached_files, file) in short_keys}
    if rows := [fingerprint.split(",") for fingerprint in fingerprints if "," in fingerprint]:
        stored = np.array(rows, np.float64)
        signatures = np.concatenate([stored, cached_files.read_signatures(files)[:, : stored.shape[1]]])
        find_pairs = find_invariant_pairs if stored.shape[1] == INVARIANT_COUNT else find_duplicate_pairs
        components = label_components(len(signatures), find_pairs(signatures))
        is_duplicate = np.isin(components[len(stored) :], components[: len(stored)])
        overlap |= {files[index] for index in np.flatnonzero(is_duplicate)}
    return overlap


def _get_short_key(cached_files: CachedFiles, file: ShapeFile) -> str:
    return cached_files.keys[file][:8].hex()
