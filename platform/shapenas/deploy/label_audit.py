"""Finds near-duplicates and probable label errors in a dataset, from a model's descriptors."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from shapenas.data.cached_files import cache_files
from shapenas.data.discovery.listing import list_files
from shapenas.data.split_config import SplitConfig
from shapenas.deploy.model import Model
from shapenas.deploy.similarity_search import DescriptorEncoder

_NEIGHBOR_COUNT = 5
_MIN_VOTE_COUNT = 4
_MIN_DUPLICATE_SIMILARITY = 0.9995
_MAX_DUPLICATE_SIZE_RATIO = 1.01  # Parts of one family have nearly the same shape, but not the same size.
_QUERIES_PER_BATCH = 256
_MAX_LISTED_COUNT = 20


@dataclass(frozen=True)
class LabelAudit:
    """What a model finds in a dataset. Files have their display names.

    Attributes:
        near_duplicates: Each file and its nearest one, if they have nearly the same descriptor and size.
        suspected_labels: A `file`, its `label` and the `suggested` label of most of its nearest shapes.
    """

    near_duplicates: list[tuple[str, str]]
    suspected_labels: list[dict[str, str]]

    def __str__(self) -> str:
        suspects = [f"{row['file']} resembles {row['suggested']}" for row in self.suspected_labels]
        sections = {
            "Near-duplicates": [" = ".join(pair) for pair in self.near_duplicates],
            "Probably mislabelled": suspects,
        }
        lines = []
        for title, items in sections.items():
            lines += [f"{title}: {len(items)}", *(f"  {item}" for item in items[:_MAX_LISTED_COUNT])]
            if len(items) > _MAX_LISTED_COUNT:
                lines.append(f"  and {len(items) - _MAX_LISTED_COUNT} more, which --json lists")
        return "\n".join(lines)


def audit_labels(model: Model, data_path: Path, split_config: SplitConfig) -> LabelAudit:
    """Compare each shape that `split_config` selects in `data_path` with its nearest ones under `model`.

    The dataset's classes need not be the model's.
    """
    listing = list_files(data_path, split_config)
    model.metadata.check_source(listing.source)
    encoder = DescriptorEncoder(
        model.compute_descriptor, model.classifier.descriptor_length, model.cache_name
    )
    cached_files = cache_files(listing, [encoder], split_config.up)
    if len(files := cached_files.usable) < 2:
        return LabelAudit([], [])
    descriptors = encoder.decode(cached_files.read_rows(encoder, files))[1]
    log_sizes = np.nan_to_num(np.log(cached_files.read_sizes(files)))
    names = [listing.get_display_name(file.path) for file in files]
    classes, labels, class_sizes = np.unique(
        [file.label for file in files], return_inverse=True, return_counts=True
    )
    neighbor_count = min(_NEIGHBOR_COUNT, len(files) - 1)
    pairs, suspects = set(), []
    for start in range(0, len(files), _QUERIES_PER_BATCH):
        for index, cosines in enumerate(
            descriptors[start : start + _QUERIES_PER_BATCH] @ descriptors.T, start
        ):
            cosines[index] = -np.inf
            is_same_size = np.abs(log_sizes - log_sizes[index]) <= np.log(_MAX_DUPLICATE_SIZE_RATIO)
            nearest = np.where(is_same_size, cosines, -np.inf).argmax()
            if is_same_size[nearest] and cosines[nearest] >= _MIN_DUPLICATE_SIMILARITY:
                pairs.add((min(names[index], names[nearest]), max(names[index], names[nearest])))
            neighbors = np.argpartition(-cosines, neighbor_count - 1)[:neighbor_count]
            votes = np.bincount(labels[neighbors])
            # A shape with only one classmate would be outvoted however well it is labelled.
            is_outvoted = votes.max() >= _MIN_VOTE_COUNT and class_sizes[labels[index]] > 2
            if is_outvoted and (winner := votes.argmax()) != labels[index]:
                suspects.append(
                    {"file": names[index], "label": files[index].label, "suggested": str(classes[winner])}
                )
    return LabelAudit(sorted(pairs), sorted(suspects, key=lambda row: row["file"]))
