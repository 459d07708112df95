"""`study.json`: the settings and data of a study, so that only comparable trials are added to it."""

import difflib
import json
import platform
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

from shapenas.config.file_settings import get_file_settings
from shapenas.config.plan import Plan
from shapenas.config.presets import PRESETS_VERSION
from shapenas.config.ranges import Interval
from shapenas.config.reproduction import format_run_command
from shapenas.config.slugs import make_variant_key, slugify
from shapenas.config.study_config import get_result_keys
from shapenas.data.cache.row_cache import get_input_version
from shapenas.data.dataset import Dataset
from shapenas.data.discovery.listing import SourceType
from shapenas.errors import StudyError
from shapenas.plugins import list_plugin_modules
from shapenas.readers.registry import Up
from shapenas.study.backends import BackendConfig
from shapenas.study.datasets import StudyDatasets
from shapenas.study.file_index import describe_file_changes
from shapenas.study.migrations import STUDY_FORMAT, upgrade_manifest
from shapenas.study.trial_results import TrialResult
from shapenas_trainables.storage.files import write_text

MANIFEST_FILENAME = "study.json"
SEARCH_KEY_VERSION = 2
_TUNING_LIMIT_NAMES = ("trials", "minutes")
_RECORDED_PACKAGES = ("shapenas", "torch", "numpy", "numba", "trimesh", "ray", "optuna", "mlflow")


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """The contents of `study.json`.

    Attributes:
        name: The name of the study directory at the first run.
        id: A random identifier that distinguishes the study on a shared server.
        stores: The backends outside the study directory, without passwords.
        points: The maximum number of trials to sample from the ranges.
        settings: The settings that affect results, by dotted name.
        variants: Each variant's overrides of `settings`, by `make_variant_key`.
        presets_version: The version of the presets at the first run.
        trials: The names of all trials that any run requested.
        data_name: The name of the dataset. The path is omitted, because reports are published.
        data_fingerprint: A hash of the shapes, their labels and their splits.
        classes: The class names, in label order.
        counts: The number of shapes in each split.
        source: Whether the data consists of shapes, views or voxel grids.
        up: The up axis with which the files were read, also if the setting is `auto`.
        skipped: The unreadable files, each with its cause.
        unused_files: The number of files that are not samples, by suffix.
        noise: A line for each file from which noise was dropped.
        leaks: A line for each held-out shape that has a duplicate in a training split.
        dropped_leaks: The training files that were dropped as copies of held-out shapes.
        leaked_test_count: The number of test shapes with a copy of their class in a training split, if known.
        commands: The commands that reproduce the study, in order.
        versions: The versions of Python and of the main packages at the first run.
        plugins: The modules that register the user's methods and operations.
        search_key_version: The rule by which variants share a search, and by which searches are named.
    """

    name: str
    id: str
    stores: dict[str, str]
    points: int | None
    settings: dict[str, Any]
    variants: dict[str, dict[str, Any]]
    presets_version: int
    trials: list[str]
    data_name: str
    data_fingerprint: str
    classes: list[str]
    counts: dict[str, int]
    source: SourceType
    up: Up
    skipped: list[str]
    unused_files: dict[str, int]
    noise: list[str]
    leaks: list[str]
    dropped_leaks: list[str]
    leaked_test_count: int | None
    commands: list[str]
    versions: dict[str, str]
    plugins: list[str]
    search_key_version: int

    @classmethod
    def from_plan(
        cls,
        name: str,
        plan: Plan,
        datasets: StudyDatasets,
        trial_names: Iterable[str],
        backends: BackendConfig,
    ) -> Self:
        """Describe the study `name` that runs `trial_names` of `plan` on `datasets`, with `backends`."""
        dataset = datasets.base
        variants = {variant.key: dict(variant.overrides) for variant in plan.variants if variant.name}
        for variant in plan.variants:
            if (fingerprint := datasets.get_dataset(variant.config).fingerprint) != dataset.fingerprint:
                variants[variant.key]["data_fingerprint"] = fingerprint
        listing = dataset.cached_files.listing
        package_versions = {package: version(package) for package in _RECORDED_PACKAGES}
        return cls(
            name=name,
            id=secrets.token_hex(4),
            stores=backends.redacted_urls,
            points=plan.config.tuning.max_trials if plan.ranges else None,
            settings=get_comparable_settings(plan),
            variants=variants,
            presets_version=PRESETS_VERSION,
            trials=list(trial_names),
            data_name=dataset.name,
            data_fingerprint=dataset.fingerprint,
            classes=list(dataset.classes),
            counts=dataset.counts,
            skipped=[f"{listing.get_display_name(error.path)}: {error.cause}" for error in dataset.skipped],
            source=dataset.source,
            up=dataset.up,
            unused_files=dataset.unused_files,
            noise=list(dataset.noise),
            leaks=list(dataset.leaks),
            dropped_leaks=list(dataset.dropped_leaks),
            leaked_test_count=len(dataset.leaked_test_indices),
            commands=[format_run_command(plan)],
            versions={"python": platform.python_version()} | package_versions,
            plugins=list(dict.fromkeys([*plan.config.plugins, *list_plugin_modules()])),
            search_key_version=SEARCH_KEY_VERSION,
        )

    @classmethod
    def load(cls, study_directory: Path) -> Self:
        """Read the manifest in `study_directory`, upgraded to the current format.

        Raises:
            StudyError: If the manifest is missing, damaged or of a newer format.
        """
        path = study_directory / MANIFEST_FILENAME
        if not path.is_file():
            raise StudyError(f"{study_directory} holds no study; {_suggest_directories(study_directory)}")
        try:
            fields = json.loads(path.read_text(encoding="utf-8"))
            if (stored_format := fields.pop("format")) not in range(1, STUDY_FORMAT + 1):
                raise StudyError(
                    f"{study_directory} has study format {stored_format}; "
                    f"this release reads 1 to {STUDY_FORMAT}"
                )
            return cls(**upgrade_manifest(fields, stored_format))
        except (ValueError, KeyError, TypeError) as error:
            raise StudyError(f"{path} is damaged: {error}") from None

    @property
    def shared_name(self) -> str:
        """The unique name of the study on shared servers and storage."""
        return f"{slugify(self.name)}-{self.id}"

    def get_trial_settings(self, result: TrialResult) -> dict[str, Any]:
        """Return the settings that determined the scores of `result`, by dotted name."""
        method = result.identity.base_method
        variant_overrides = self.variants.get(make_variant_key(method, result.identity.variant), {})
        settings = self.settings | variant_overrides | dict(result.overrides)
        result_keys = get_result_keys(method)
        return {name: value for name, value in settings.items() if name.split(".")[0] in result_keys}

    def save(self, study_directory: Path) -> None:
        """Write the manifest to `study_directory` atomically."""
        fields = {"format": STUDY_FORMAT, **asdict(self)}
        write_text(study_directory / MANIFEST_FILENAME, json.dumps(fields, indent=1))

    def check_settings(self, settings: Mapping[str, Any]) -> None:
        """Raise `StudyError` if `settings`, by dotted name, differ from the stored ones."""
        if (preset := self.settings["preset"]) != settings["preset"]:
            raise StudyError(
                f"the study in this directory has the preset {preset}, not {settings['preset']}. "
                f"Add --preset {preset}, or choose another --out."
            )
        differences = [
            f"\n  {name} was {self.settings[name]}, now {value}"
            for name, value in settings.items()
            if self.settings.get(name, value) != value
        ]
        if differences:
            raise StudyError(
                "this directory holds a study with other settings. "
                f"Use the stored values, or choose another --out.{''.join(differences)}"
            )

    def check_data_is_given(self, data_path: Path | None) -> None:
        """Raise `StudyError` if `data_path` is None and the study does not use the synthetic dataset.

        This avoids generating and preparing that dataset only to reject it.
        """
        if data_path is None and not self.data_name.startswith("parts-v"):
            raise StudyError(
                f"this directory holds a study of other data, {self.data_name}; give that as DATA"
            )

    def check_data(self, study_directory: Path, dataset: Dataset) -> None:
        """Raise `StudyError`, naming the changed files, if `dataset` is not the data of `study_directory`."""
        if dataset.fingerprint != self.data_fingerprint:
            difference = self._describe_other_data(dataset.name, dataset.fingerprint, dataset.counts)
            raise StudyError(difference + describe_file_changes(study_directory, dataset))

    def _describe_other_data(self, name: str, fingerprint: str, counts: Mapping[str, int]) -> str:
        return (
            f"this directory holds a study of other data: {sum(self.counts.values())} shapes from "
            f"{self.data_name} (fingerprint {self.data_fingerprint}), "
            f"now {sum(counts.values())} from {name} ({fingerprint}). Choose another --out. "
            "To skip the search there, give a trial's architecture.json to `shapenas train`."
        )

    def merge(self, new: Self) -> Self:
        """Return this manifest with the methods, variants, seeds and widths that `new` adds.

        Raises:
            StudyError: If `new` has other data, or redefines a variant.
        """
        if new.data_fingerprint != self.data_fingerprint:
            raise StudyError(self._describe_other_data(new.data_name, new.data_fingerprint, new.counts))
        for key, overrides in new.variants.items():
            if self.variants.get(key, overrides) != overrides:
                raise StudyError(
                    f"the stored variant {key} has {self.variants[key]}, now {overrides}. "
                    "Rename it, or choose another --out."
                )
        return replace(
            self,
            id=self.id or new.id,
            stores=new.stores,
            points=new.points or self.points,
            settings=new.settings | self.settings,
            variants=self.variants | new.variants,
            trials=list(dict.fromkeys(self.trials + new.trials)),
            skipped=new.skipped,
            unused_files=new.unused_files,
            noise=new.noise,
            leaks=new.leaks,
            dropped_leaks=new.dropped_leaks,
            leaked_test_count=new.leaked_test_count,
            plugins=list(dict.fromkeys(self.plugins + new.plugins)),
            commands=list(dict.fromkeys(self.commands + new.commands)),
        )


def _suggest_directories(directory: Path) -> str:
    siblings = {str(path.parent) for path in directory.parent.glob(f"*/{MANIFEST_FILENAME}")}
    suggestions = [
        *(str(parent) for parent in directory.parents if (parent / MANIFEST_FILENAME).is_file()),
        *sorted(str(path.parent) for path in directory.glob(f"*/{MANIFEST_FILENAME}")),
        *difflib.get_close_matches(str(directory), siblings),
    ]
    if suggestions:
        return f"did you mean {' or '.join(suggestions[:3])}?"
    return "give the directory that was passed to `run` as --out"


def get_comparable_settings(plan: Plan) -> dict[str, Any]:
    """Return the settings of `plan` that must be equal for its trials to extend a study, by dotted name."""
    input_versions = {
        f"{representation.name}.version": get_input_version(representation)
        for variant in plan.variants
        for representation in variant.config.representations
    }
    result_settings = plan.config.get_result_settings(*plan.methods)
    return {"preset": plan.config.preset} | result_settings | input_versions | _get_tuning_settings(plan)


def _get_tuning_settings(plan: Plan) -> dict[str, Any]:
    """Return the ranges and the tuning settings, without the limits that a later run may raise."""
    if not plan.ranges:
        return {}
    settings = {
        f"tuning.{name}": value
        for name, value in asdict(plan.config.tuning).items()
        if name not in _TUNING_LIMIT_NAMES
    }
    for variant in plan.variants:
        if ranges := plan.ranges.get(variant.method):
            fixed_values = {"seed": variant.config.seeds[0]}
            if "channels" not in ranges:
                fixed_values["channels"] = variant.config.channels[0]
            settings[f"ranges.{variant.method}"] = fixed_values | {
                name: values.model_dump() if isinstance(values, Interval) else values
                for name, values in ranges.items()
            }
    return dict(json.loads(json.dumps(settings)))


def read_outdated_settings(study_directory: Path) -> dict[str, Any]:
    """Return the settings of the study in `study_directory` if it began under older presets.

    They replace the current presets' values, so that the original command still resumes the study.
    """
    if not (study_directory / MANIFEST_FILENAME).exists():
        return {}
    manifest = Manifest.load(study_directory)
    if manifest.presets_version == PRESETS_VERSION:
        return {}
    excluded_names = {"preset", *get_file_settings()}
    return {
        name: value
        for name, value in manifest.settings.items()
        if name not in excluded_names
        and not name.endswith(".version")
        and not name.startswith(("tuning.", "ranges."))
    }
