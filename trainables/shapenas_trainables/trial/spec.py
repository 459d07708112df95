"""The description of one trial, and the names of its files."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from shapenas_spaces.architecture import Architecture
from shapenas_spaces.cost import Budget
from shapenas_trainables.data.cached_dataset import Splits
from shapenas_trainables.methods.spec import Control, Method, MethodSettings
from shapenas_trainables.storage.files import CHECKPOINT_FILENAME, get_trial_prefix

SEARCHES_PREFIX = "searches/"


@dataclass(frozen=True, kw_only=True)
class Variant:
    """One of several sets of settings under which a study runs a method.

    Attributes:
        name: The display name. Empty in a study without variants.
        slug: The name as it appears in file names.
        search_key: A hash that is equal for variants that share their searches.
        overrides: The settings that differ from the study's, by dotted name.
        parameters: The values of the grid's axes or of the ranges, by dotted name.
        protocol: A description of the inputs and of the evaluation protocol.
        point: The Optuna trial number, if the settings were sampled from ranges.
    """

    name: str = ""
    slug: str = ""
    search_key: str = ""
    overrides: dict[str, Any] = field(default_factory=dict)
    parameters: dict[str, Any] = field(default_factory=dict)
    protocol: str | None = None
    point: int | None = None


@dataclass(frozen=True, kw_only=True)
class TrialSpec:
    """Everything that a worker needs to run one trial.

    Attributes:
        method: The method.
        settings: The method's settings.
        seed: The random seed.
        channels: The initial channels, or 0 for a network of fixed width.
        data: The training, validation and test splits.
        budget: The limits on the network's cost.
        control: The control that is trained in place of the searched architecture.
        repeat: The index among several retrainings of one architecture.
        architecture: An architecture that is trained without a search.
        pretrained_path: Initial weights for `architecture`, on the driver's machine.
        deterministic: Whether a seed must repeat on one kind of GPU.
        variant: The trial's variant within its study.
        input_settings: What identifies the data and the user's files, by dotted name.
        operations: The factories of the user's operations, which workers register again.
    """

    method: Method
    settings: MethodSettings
    seed: int
    channels: int
    data: Splits
    budget: Budget = field(default_factory=Budget)
    control: Control | None = None
    repeat: int = 0
    architecture: Architecture | None = None
    pretrained_path: Path | None = None
    deterministic: bool = True
    variant: Variant = field(default_factory=Variant)
    input_settings: dict[str, Any] = field(default_factory=dict)
    operations: dict[str, Callable[..., Any]] = field(default_factory=dict)

    @property
    def method_label(self) -> str:
        """The name of the control or else of the method."""
        return (self.control or self.method).name

    @property
    def name(self) -> str:
        """The trial's unique name within its study."""
        name = self._format_name(self.method_label, self.variant.slug, self.channels)
        return f"{name}-r{self.repeat}" if self.repeat else name

    @property
    def search_id(self) -> str | None:
        """The name of the search, which is equal for trials that share it. None without a search."""
        if self.method.is_baseline or self.architecture:
            return None
        return self._format_name(self.method.name, self.variant.search_key, self.search_channels)

    @property
    def search_channels(self) -> int | None:
        """The initial channels of the search, or None if it serves every width."""
        return None if self.method.shares_search_across_widths else self.channels

    @property
    def samples_per_shape(self) -> int:
        """The number of forward passes that classify one shape."""
        return self.data.train.row_shape[0] if self.method.input == "voxels" else 1

    @property
    def checkpoint_name(self) -> str:
        """The name of the training checkpoint within the study's storage."""
        return get_trial_prefix(self.name) + CHECKPOINT_FILENAME

    @property
    def search_checkpoint_name(self) -> str:
        """The name of the search checkpoint within the study's storage."""
        return f"{SEARCHES_PREFIX}{self.search_id}.pt"

    def get_search_settings(self) -> dict[str, str]:
        """Return the JSON text of each setting that affects the search, by dotted name."""
        fields = asdict(self.settings).items()
        table = {name: value for name, value in fields if self.method.get_affected_stage(name) == "search"}
        budget = None if self.method.shares_search_across_widths else self.budget
        return self._encode_settings(table, channels=self.search_channels, budget=budget)

    def get_training_settings(self) -> dict[str, str]:
        """Return the JSON text of each setting that affects the trial's result, by dotted name."""
        return self._encode_settings(
            asdict(self.settings),
            channels=self.channels,
            budget=self.budget,
            method=self.method_label,
            repeat=self.repeat,
            architecture=self.architecture and asdict(self.architecture),
        )

    def _encode_settings(self, method_table: dict[str, Any], **values: Any) -> dict[str, str]:
        settings = _flatten({self.method.name: method_table, "seed": self.seed, **values})
        return {
            name: json.dumps(value, default=str) for name, value in (settings | self.input_settings).items()
        }

    def _format_name(self, method_name: str, variant_slug: str, channels: int | None) -> str:
        name = f"{method_name}{variant_slug and f'.{variant_slug}'}-seed{self.seed}"
        return f"{name}-c{channels}" if channels else name


def _flatten(table: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, value in table.items():
        values |= _flatten(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value}
    return values
