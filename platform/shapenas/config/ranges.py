"""A study file's `[ranges]`, which Optuna searches, and its `[tuning]`, which configures that search."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import to_json

from shapenas.config.nested_dicts import format_value, to_json_value
from shapenas.errors import SettingsError

if TYPE_CHECKING:
    from optuna.distributions import BaseDistribution

Objective = Literal["val_accuracy", "val_class_accuracy", "val_map", "parameters", "macs", "latency_seconds"]
DEFAULT_TRIALS = 30


@dataclass(frozen=True, kw_only=True)
class TuningConfig:
    """The settings of the search over ranges.

    Attributes:
        trials: The limit on sampled trials, over all methods.
        minutes: The limit on search time, over all runs of the study.
        objectives: The metrics to optimize. At least one must be a validation score.
        random_trials: The number of random trials of each method before TPE starts.
        prune: Whether ASHA prunes trials. By default it does if there is one objective.
        grace: The fraction of retraining at which ASHA first compares trials.
        reduction: ASHA's reduction factor.
    """

    trials: int | None = field(default=None, metadata={"ge": 1, "le": 100_000})
    minutes: float | None = field(default=None, metadata={"gt": 0})
    objectives: tuple[Objective, ...] = ("val_accuracy",)
    random_trials: int = field(default=10, metadata={"ge": 1})
    prune: bool | None = None
    grace: float = field(default=0.2, metadata={"ge": 0.01, "lt": 1})
    reduction: int = field(default=2, metadata={"ge": 2})

    def __post_init__(self) -> None:
        objectives = list(self.objectives)
        if not any(map(is_maximized, objectives)) or len(set(objectives)) < len(objectives):
            raise ValueError(f"objectives must hold a validation score, and no duplicates; got {objectives}")
        if self.prune and len(objectives) > 1:
            raise ValueError(
                "prune needs a single objective, since pruning by accuracy would stop the small networks; "
                f"got objectives={objectives}"
            )

    @property
    def max_trials(self) -> int | None:
        """The limit on sampled trials, or None if only `minutes` limits them."""
        return self.trials or (None if self.minutes else DEFAULT_TRIALS)

    @property
    def is_pruning_enabled(self) -> bool:
        """Whether ASHA prunes trials."""
        return self.prune is not False and len(self.objectives) == 1


def is_maximized(objective: str) -> bool:
    """Return whether `objective` is a score, which is maximized. Costs are minimized."""
    return objective.startswith("val_")


class Interval(BaseModel):
    """A numeric range.

    Attributes:
        low: The inclusive lower bound. If it is an `int`, so is every value.
        high: The inclusive upper bound.
        log: Whether values are sampled on a logarithmic scale.
        step: The spacing of the values, if they are discrete.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)

    low: int | float
    high: int | float
    log: bool = False
    step: int | float | None = None

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        if self.low >= self.high:
            raise ValueError("low must be below high")
        if self.log and (self.low <= 0 or self.step is not None):
            raise ValueError("log needs low above 0, and no step")
        if self.step is not None and (
            self.step <= 0 or not math.isclose(count := (self.high - self.low) / self.step, round(count))
        ):
            raise ValueError("step must be positive and divide high - low")
        return self


Range = Interval | list[Any]


def make_distribution(values: Range) -> BaseDistribution:
    """Return the Optuna distribution over `values`. `get_sampled_value` converts its samples back."""
    from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

    if not isinstance(values, Interval):
        return CategoricalDistribution([_to_categorical_value(choice) for choice in values])
    if isinstance(values.low, int):
        return IntDistribution(values.low, int(values.high), values.log, int(values.step or 1))
    return FloatDistribution(values.low, values.high, values.log, values.step)


def get_sampled_value(values: Range, sample: Any) -> Any:
    """Return the setting's value for `sample`, a sample of `make_distribution(values)`."""
    if isinstance(values, Interval):
        return sample
    return next(choice for choice in values if _to_categorical_value(choice) == sample)


def _to_categorical_value(choice: Any) -> Any:
    return format_value(choice) if isinstance(choice, list | tuple) else choice  # Optuna stores no lists.


def parse_ranges(table: Mapping[str, Any], defaults: Mapping[str, Any], prefix: str = "") -> dict[str, Range]:
    """Return the ranges in the nested `table` by dotted name, with `prefix` before each name.

    `defaults` has the study's values by dotted name. Their types tell float settings from integer ones.
    """
    ranges: dict[str, Range] = {}
    for key, value in table.items():
        name = prefix + key
        if isinstance(value, Mapping) and value.keys() & Interval.model_fields.keys():
            ranges[name] = _parse_interval(name, value, is_float=isinstance(defaults.get(name), float))
        elif isinstance(value, Mapping):
            ranges |= parse_ranges(value, defaults, f"{name}.")
        elif isinstance(value, str) or not hasattr(value, "__len__") or not len(value):
            raise SettingsError(
                f"ranges.{name}: give a list of choices, or {{ low = 1, high = 8 }}; got {value!r}"
            )
        else:
            ranges[name] = value.tolist() if hasattr(value, "tolist") else list(value)
    return ranges


def _parse_interval(name: str, table: Mapping[str, Any], is_float: bool) -> Interval:
    try:
        interval = Interval.model_validate_json(to_json(dict(table), fallback=to_json_value))
    except ValidationError as error:
        details = error.errors()[0]
        constraint = (
            details["ctx"]["error"]
            if details["type"] == "value_error"
            else "give low and high, and optionally step, as numbers, and log as true or false"
        )
        raise SettingsError(f"ranges.{name}: {constraint}; got {dict(table)}") from None
    numbers = interval.model_dump(exclude={"log"}, exclude_none=True)
    if is_float or any(isinstance(number, float) for number in numbers.values()):
        return interval.model_copy(update={key: float(number) for key, number in numbers.items()})
    return interval
