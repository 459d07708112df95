"""The datasets that a study's variants train on."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from shapenas.config.plan import Plan
from shapenas.config.study_config import StudyConfig
from shapenas.data.cache.preprocessing import Executor
from shapenas.data.dataset import Dataset, prepare_dataset
from shapenas.data.representations import InputRepresentation
from shapenas.data.split_config import SplitConfig
from shapenas.errors import DataError
from shapenas.study.samples import save_samples

logger = logging.getLogger(__name__)


class StudyDatasets:
    """One dataset for each split configuration in `plan`; `base` has the study's own configuration."""

    def __init__(self, plan: Plan, data_path: Path | None, executor: Executor | None = None) -> None:
        self._data_path = resolve_data_path(data_path)
        logger.info("Reading %s", self._data_path)
        configs = [variant.config for variant in plan.variants]
        self._datasets: dict[SplitConfig, Dataset] = {}
        for split_config in dict.fromkeys(config.split_config for config in [plan.config, *configs]):
            representations = dict.fromkeys(
                representation
                for config in configs
                if config.split_config == split_config
                for representation in config.representations
            )
            dataset = self._prepare_dataset(
                split_config, list(representations or configs[0].representations), executor
            )
            counts = ", ".join(f"{count} {split}" for split, count in dataset.counts.items())
            logger.info("%d classes: %s shapes", len(dataset.classes), counts)
        self.base = self._datasets[plan.config.split_config]

    def get_dataset(self, config: StudyConfig) -> Dataset:
        """Return the dataset of `config`. Missing rows are encoded locally, as trials occupy the cluster."""
        existing = self._datasets.get(split_config := config.split_config)
        if existing and set(config.representations) <= set(existing.splits):
            return existing
        return self._prepare_dataset(split_config, config.representations, None)

    def save_samples(self, study_directory: Path) -> None:
        """Write each dataset's `Samples` to `study_directory`."""
        for split_config, dataset in self._datasets.items():
            save_samples(study_directory, split_config, dataset)

    def _prepare_dataset(
        self,
        split_config: SplitConfig,
        representations: Sequence[InputRepresentation],
        executor: Executor | None,
    ) -> Dataset:
        dataset = prepare_dataset(self._data_path, representations, split_config, executor)
        if existing := self._datasets.get(split_config):
            if existing.fingerprint != dataset.fingerprint:
                raise DataError(f"{self._data_path} has changed since the study began")
            dataset = replace(existing, splits=existing.splits | dataset.splits)
        self._datasets[split_config] = dataset
        return dataset


def resolve_data_path(data_path: Path | None) -> Path:
    """Return `data_path`, or the built-in dataset's directory if it is None."""
    if data_path is not None:
        return data_path
    from shapenas.data.synthetic import ensure_synthetic_dataset  # Imports trimesh, which is slow.

    return ensure_synthetic_dataset()
