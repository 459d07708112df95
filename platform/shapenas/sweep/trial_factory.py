"""Turns the config of a user's own Ray Tune `Tuner` into a trial."""

from collections.abc import Callable, Mapping
from contextlib import chdir
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from shapenas.config.nested_dicts import deep_merge, normalize_settings
from shapenas.config.plan import Plan
from shapenas.errors import SettingsError
from shapenas.study.datasets import StudyDatasets
from shapenas.sweep.ray_backend.file_server import DriverFileClient
from shapenas.sweep.ray_backend.remote_workspace import RemoteWorkspace
from shapenas.sweep.trial_specs import make_variant_specs
from shapenas_spaces import get_registered_operations, register_operation
from shapenas_trainables.methods.registry import METHODS, register_method
from shapenas_trainables.methods.spec import Method
from shapenas_trainables.storage.files import Storage
from shapenas_trainables.storage.workspace import TrialWorkspace
from shapenas_trainables.trial.spec import TrialSpec


def _get_node_id() -> str | None:
    return ray.get_runtime_context().get_node_id() if ray.is_initialized() else None


@dataclass(frozen=True, kw_only=True)
class TrialFactory:
    """Resolves configs and prepares their data on the machine that created it, from any worker.

    Attributes:
        method: The method of all trials.
        settings: The settings that each config overrides.
        load_plan: Returns the plan for some settings.
        data_path: The data set, or None for the built-in parts.
        operations: The factories of the user's operations.
        working_directory: The directory that relative paths in settings start from.
        driver_node_id: The node that has the data, or None if Tune is to start Ray on this machine.
    """

    method: Method
    settings: Mapping[str, Any]
    load_plan: Callable[[Mapping[str, Any]], Plan]
    data_path: Path | None
    operations: dict[str, Callable[..., Any]] = field(default_factory=get_registered_operations)
    working_directory: Path = field(default_factory=Path.cwd)
    driver_node_id: str | None = field(default_factory=_get_node_id)

    def make_spec(self, config: dict[str, Any]) -> TrialSpec:
        """Return the trial for the Tune `config`, with its data in the driver's cache.

        Raises:
            SettingsError: If `config` has an unknown or invalid setting.
        """
        if self._is_on_driver_node:
            return self._make_local_spec(config)
        assert self.driver_node_id is not None
        driver_node = NodeAffinitySchedulingStrategy(self.driver_node_id, soft=False)
        task: Any = ray.remote(TrialFactory._make_local_spec)
        spec: TrialSpec = ray.get(
            task.options(num_cpus=0, scheduling_strategy=driver_node).remote(self, config)
        )
        return spec

    def make_workspace(self, storage: Storage) -> TrialWorkspace:
        """Return a workspace with its checkpoints in `storage`, which reads data from the driver's node."""
        if self._is_on_driver_node:
            return TrialWorkspace(storage)
        return RemoteWorkspace(
            storage, driver_files=DriverFileClient(self.working_directory, self.driver_node_id)
        )

    @property
    def _is_on_driver_node(self) -> bool:
        return self.driver_node_id in (None, _get_node_id())

    def _make_local_spec(self, config: dict[str, Any]) -> TrialSpec:
        if self.method.name not in METHODS:
            register_method(self.method)
        for name, factory in self.operations.items():
            register_operation(name, factory)
        overrides = {"seeds" if name == "seed" else name: value for name, value in config.items()}
        settings = deep_merge(normalize_settings(self.settings), normalize_settings(overrides))
        with chdir(self.working_directory):
            plan = self.load_plan(settings | {"methods": self.method.name})
            if names := [*plan.tables, *settings.keys() & {"controls", "retrainings"}]:
                raise SettingsError(
                    f"{names[0]}: a trainable runs one trial per config; use Tune's param_space"
                )
            if (method_name := plan.variants[0].method) != self.method.name:
                raise SettingsError(
                    f"architecture: it is trained by {method_name}, not by {self.method.name}"
                )
            return make_variant_specs(plan.variants[0], StudyDatasets(plan, self.data_path))[0]
