"""A validated study with its data and its cluster."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from shapenas.config.plan import MethodVariant, Plan
from shapenas.study.backends import BackendConfig
from shapenas.study.datasets import StudyDatasets
from shapenas.study.manifest import Manifest
from shapenas.sweep.ray_backend.cluster import Cluster
from shapenas.sweep.trial_specs import make_trial_specs, make_variant_specs
from shapenas_trainables.trial.spec import TrialSpec


@dataclass(frozen=True)
class StudyContext:
    """Everything that the driver needs.

    Attributes:
        plan: What the study is asked to run.
        backends: Where its records and checkpoints are stored.
        study_directory: Its directory.
        cluster: The Ray cluster, which is connected on first use.
        datasets: Its prepared data.
        search_key_version: How it names its shared searches.
    """

    plan: Plan
    backends: BackendConfig
    study_directory: Path
    cluster: Cluster
    datasets: StudyDatasets
    search_key_version: int

    @cached_property
    def specs(self) -> Sequence[TrialSpec]:
        """The trials of the plan, without those that are sampled from ranges."""
        return make_trial_specs(self.plan, self.datasets, self.search_key_version)

    @cached_property
    def manifest(self) -> Manifest:
        """The manifest of this request alone."""
        trial_names = [spec.name for spec in self.specs]
        return Manifest.from_plan(
            self.study_directory.name, self.plan, self.datasets, trial_names, self.backends
        )

    def make_variant_specs(self, variant: MethodVariant) -> list[TrialSpec]:
        """Return the trials of `variant`."""
        return make_variant_specs(variant, self.datasets, self.search_key_version)
