"""Expands a study file's variants, grid and ranges into one config for each method and variant."""

import json
import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import Any

from shapenas.config.loading import ConfigLoader, read_study_file
from shapenas.config.nested_dicts import (
    deep_merge,
    flatten_dict,
    format_value,
    normalize_settings,
    unflatten_dict,
)
from shapenas.config.presets import PRESETS
from shapenas.config.ranges import Interval, Range, TuningConfig, parse_ranges
from shapenas.config.slugs import compute_short_hash, make_variant_key
from shapenas.config.study_config import (
    DECLARATIONS,
    PLAN_TABLES,
    RESULT_STAGES,
    StudyConfig,
    get_affected_stage,
    get_result_keys,
    resolve_config,
)
from shapenas.config.validation_errors import InvalidSettingsError
from shapenas.errors import SettingsError
from shapenas.geometry.poses import Pose
from shapenas_trainables.methods.registry import METHODS

MAX_VARIANTS = 2000
_LIST_SETTINGS = ("methods", "seeds", "channels")


@dataclass(frozen=True, kw_only=True)
class MethodVariant:
    """One method with one config. Its trials differ only in seed and width.

    Attributes:
        config: The settings, with this method as the only one.
        name: The variant's name and grid values. Empty in a study with neither.
        grid_values: The value of each grid axis that the method reads, by dotted name.
        overrides: The result settings that differ from the study's, by dotted name.
    """

    config: StudyConfig
    name: str
    grid_values: dict[str, Any]
    overrides: dict[str, Any]

    @property
    def method(self) -> str:
        """The method's name."""
        return self.config.methods[0]

    @property
    def key(self) -> str:
        """The key under which the study stores `overrides`."""
        return make_variant_key(self.method, self.name)

    def get_search_key(self, version: int) -> str:
        """Return a hash of the `overrides` that the search reads, or "" if there are none.

        Variants with equal keys share their searches. A study names its search checkpoints by these keys, so
        it keeps its `version`: under 1, variants that differ in derivation or budget search separately.
        """
        is_read = self._was_search_setting if version == 1 else self._is_search_setting
        overrides = {name: value for name, value in self.overrides.items() if is_read(name)}
        return compute_short_hash(json.dumps(overrides, sort_keys=True)) if overrides else ""

    def _was_search_setting(self, name: str) -> bool:
        ignored = tuple(f"{self.method}.{key}." for key in METHODS[self.method].retraining_only_keys)
        return not f"{name}.".startswith(ignored)

    def _is_search_setting(self, name: str) -> bool:
        return get_affected_stage(name, self.method) in ("data", "search")


@dataclass(frozen=True)
class Plan:
    """Everything that a study is asked to run.

    Attributes:
        config: The settings outside all variants.
        variants: Each method in each variant and at each grid position.
        skipped_variants: The names of the variants that apply only under other presets.
        ranges: The ranges that each method reads. Such a method's entry in `variants` is only a template
            for the variants that Optuna samples.
        user_settings: The study file and the flags, without the grid, variants and ranges.
        tables: The grid, variants and ranges, without what flags override.
        loader: Loads the configs of sampled variants.
    """

    config: StudyConfig
    variants: tuple[MethodVariant, ...]
    skipped_variants: tuple[str, ...] = ()
    ranges: dict[str, dict[str, Range]] = field(default_factory=dict)
    user_settings: Mapping[str, Any] = field(default_factory=dict, repr=False)
    tables: Mapping[str, Any] = field(default_factory=dict)
    loader: ConfigLoader = field(default_factory=ConfigLoader, repr=False, compare=False)

    @property
    def methods(self) -> list[str]:
        """The names of the methods that run in any variant."""
        return list(dict.fromkeys(variant.method for variant in self.variants))

    def resolve_sampled_variant(self, method: str, name: str, values: Mapping[str, Any]) -> MethodVariant:
        """Return the variant `name` of `method`, given `values`, one for each of the method's ranges."""
        width = {"channels": [values["channels"]]} if "channels" in values else {}
        axes = {setting: [value] for setting, value in values.items() if setting != "channels"}
        flags = {"methods": method, **width}
        (variant,) = _expand_grid(name, self.user_settings, axes, flags, self.config, self.loader)
        return replace(variant, name=name)


def load_plan(
    path: Path | None,
    overrides: Mapping[str, Any],
    stored_settings: Mapping[str, Any] | None = None,
    auto_pose: Pose = "upright",
) -> Plan:
    """Read a study file, and expand its variants, grid and ranges.

    Args:
        path: The study file, if there is one.
        overrides: Flags or keyword arguments, under the study file's names. They override the whole file,
            including its variants, grid and ranges. A value of None counts as absent.
        stored_settings: Passed to `resolve_config`.
        auto_pose: Passed to `resolve_config`.
    """
    flags = normalize_settings(overrides)
    file_settings = read_study_file(path, flags.get("encoding"))
    grid, variant_tables, range_table = (
        deep_merge(_pop_table(file_settings, name), _pop_table(flags, name)) for name in PLAN_TABLES
    )
    loader, user_settings = ConfigLoader(stored_settings, auto_pose), deep_merge(file_settings, flags)
    config = loader.load(user_settings)
    _check_plan_tables(config, has_grid=bool(grid or variant_tables), has_ranges=bool(range_table))
    ranges = _drop_overridden(parse_ranges(range_table, flatten_dict(config.model_dump())), flags)
    axes = _drop_overridden(_parse_grid(grid), flags)
    if (count := max(1, len(variant_tables)) * math.prod(map(len, axes.values()))) > MAX_VARIANTS:
        raise SettingsError(f"the grid and the variants make more than {MAX_VARIANTS} combinations: {count}")

    # `--method` selects among the methods of each variant, instead of replacing them.
    selected_methods = None
    if "methods" in flags:
        selected_methods = resolve_config({"methods": flags.pop("methods")}).methods
        file_settings["methods"] = selected_methods

    variants: list[MethodVariant] = []
    skipped_variants = []
    for name, table in (variant_tables or {"": {}}).items():
        settings, presets = _parse_variant(name, table) if variant_tables else ({}, PRESETS)
        if config.preset in presets:
            variants += _expand_grid(name, deep_merge(file_settings, settings), axes, flags, config, loader)
        else:
            skipped_variants.append(name)
    tables = {
        "grid": axes,
        "variants": dict(_apply_flags(variant_tables, flags, selected_methods)),
        "ranges": {name: _to_table_value(values) for name, values in ranges.items()},
    }
    plan = Plan(
        config=config,
        variants=_deduplicate_variants(
            variant for variant in variants if not selected_methods or variant.method in selected_methods
        ),
        skipped_variants=tuple(skipped_variants),
        user_settings=user_settings,
        tables={name: table for name, table in tables.items() if table},
        loader=loader,
    )
    _check_ranges(plan, ranges)
    return replace(plan, ranges=_group_ranges_by_method(plan, ranges))


def _expand_grid(
    name: str,
    settings: Mapping[str, Any],
    axes: Mapping[str, list[Any]],
    flags: Mapping[str, Any],
    base_config: StudyConfig,
    loader: ConfigLoader,
) -> Iterator[MethodVariant]:
    """Yield each method at each grid position. A method that ignores an axis is yielded repeatedly."""
    for position in product(*axes.values()):
        user_settings = deep_merge(settings, unflatten_dict(dict(zip(axes, position, strict=True))), flags)
        try:
            shared_config = loader.load(user_settings)
            if shared_config.is_pose_automatic and not base_config.is_pose_automatic:
                raise SettingsError(
                    'pose: "auto" is detected once for a whole study; give "upright" or "any"'
                )
        except SettingsError as error:
            raise SettingsError(f"in {f'the variant {name!r}' if name else 'the grid'}: {error}") from None
        for method in shared_config.methods:
            config = _select_method(shared_config, method, user_settings)
            values, base_values = config.get_result_settings(method), base_config.get_result_settings(method)
            grid_values = {axis: values[axis] for axis in axes if axis in values}
            labels = [
                f"{axis.removeprefix(f'{method}.')}={format_value(value)}"
                for axis, value in grid_values.items()
            ]
            yield MethodVariant(
                config=config,
                name=", ".join(filter(None, [name, *labels])),
                grid_values={
                    axis: format_value(value) if isinstance(value, list) else value
                    for axis, value in grid_values.items()
                },
                overrides={key: value for key, value in values.items() if value != base_values[key]},
            )


def _select_method(config: StudyConfig, method: str, user_settings: Mapping[str, Any]) -> StudyConfig:
    """Return `config` for `method` alone, at the method's preset widths unless the user gave widths."""
    channels = config.channels
    if user_settings.get("channels") is None and not config.architecture:
        channels = METHODS[method].preset_channels.get(config.preset, channels)
    return config.model_copy(update={"methods": (method,), "channels": channels})


def _deduplicate_variants(variants: Iterable[MethodVariant]) -> tuple[MethodVariant, ...]:
    distinct = tuple({(variant.method, variant.name): variant for variant in variants}.values())
    if not distinct:
        raise SettingsError("no variant is left under this preset and these methods")
    names_by_key: dict[str, str] = {}
    for variant in distinct:
        if (other_name := names_by_key.setdefault(variant.key.lower(), variant.name)) != variant.name:
            raise SettingsError(
                f"the variants {other_name!r} and {variant.name!r} differ only in case or punctuation, "
                "and would share a directory"
            )
    return distinct


def _pop_table(settings: dict[str, Any], name: str) -> Mapping[str, Any]:
    if not isinstance(table := settings.pop(name, {}), Mapping):
        raise SettingsError(f"{name}: give a table, such as [grid] or [variants.NAME]; got {table!r}")
    return table


def _check_plan_tables(config: StudyConfig, has_grid: bool, has_ranges: bool) -> None:
    if has_ranges and has_grid:
        raise SettingsError(
            "ranges: a study file has them, or a grid and variants; a list in [ranges] gives choices"
        )
    if not has_ranges and config.tuning != TuningConfig():
        raise SettingsError("tuning: it needs [ranges]; the trials of a grid are never pruned")


def _parse_grid(grid: Mapping[str, Any]) -> dict[str, list[Any]]:
    axes = {}
    for name, values in flatten_dict(grid).items():
        if name in _LIST_SETTINGS:
            raise SettingsError(f"grid.{name}: it is a list already; give it outside the grid")
        if isinstance(values, str) or not hasattr(values, "__len__") or not len(values):
            raise SettingsError(f"grid.{name}: give a list of values; got {values!r}")
        _check_can_vary(name)
        axes[name] = list(values)
    return axes


def _parse_variant(name: str, table: Any) -> tuple[dict[str, Any], Collection[str]]:
    """Return the settings in a variant's `table`, and the presets under which it runs."""
    if not isinstance(table, Mapping):
        raise SettingsError(f"variants.{name}: give a table of settings, as [variants.{name}]; got {table!r}")
    if not re.fullmatch(r"[^\W_][^=,\n]*", name):
        raise SettingsError(
            f"variants: {name!r} must start with a letter or a digit, and contain no = or comma"
        )
    settings = dict(table)
    presets = settings.pop("presets", list(PRESETS))
    if not isinstance(presets, list | tuple) or any(preset not in list(PRESETS) for preset in presets):
        raise SettingsError(
            f"variants.{name}.presets: give a list from {', '.join(PRESETS)}; got {presets!r}"
        )
    for setting in flatten_dict(settings).keys() - _LIST_SETTINGS:
        _check_can_vary(setting)
    return unflatten_dict(flatten_dict(settings)), presets


def _check_can_vary(name: str) -> None:
    affects = DECLARATIONS.get(name.partition(".")[0])
    if affects and affects.stage not in RESULT_STAGES:
        raise SettingsError(f"{name}: it holds for a whole study, and cannot vary")


def _drop_overridden[T](values: Mapping[str, T], flags: Mapping[str, Any]) -> dict[str, T]:
    overridden_names = flatten_dict(flags)
    return {name: value for name, value in values.items() if name not in overridden_names}


def _apply_flags(
    variant_tables: Mapping[str, Any], flags: Mapping[str, Any], selected_methods: Collection[str] | None
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each variant's name and the settings that `flags` leave, if it has any of `selected_methods`."""
    for name, table in variant_tables.items():
        settings = _drop_overridden(flatten_dict(table), flags)
        if selected_methods and "methods" in settings:
            methods = [settings["methods"]] if isinstance(settings["methods"], str) else settings["methods"]
            settings["methods"] = [method for method in methods if method in selected_methods]
        if settings.get("methods", True):
            yield name, settings


def _to_table_value(values: Range) -> Any:
    return values.model_dump(exclude_defaults=True) if isinstance(values, Interval) else values


def _check_ranges(plan: Plan, ranges: Mapping[str, Range]) -> None:
    """Validate the bounds of each interval, and each choice."""
    for name, values in ranges.items():
        if name in ("methods", "seeds"):
            raise SettingsError(f"ranges.{name}: it cannot be searched; give it outside the ranges")
        if name != "channels":
            _check_can_vary(name)
        for value in (values.low, values.high) if isinstance(values, Interval) else values:
            try:
                plan.loader.load(deep_merge(plan.user_settings, unflatten_dict({name: value})))
            except SettingsError as error:
                # A constraint between several settings may hold once another range has been sampled.
                if not isinstance(error, InvalidSettingsError) or name in error.setting_names:
                    raise SettingsError(f"in the ranges: {error}") from None


def _group_ranges_by_method(plan: Plan, ranges: Mapping[str, Range]) -> dict[str, dict[str, Range]]:
    """Return the `ranges` that each method reads. A method that reads none runs its usual trials."""
    ranges_by_method = {}
    for variant in plan.variants:
        has_widths = not METHODS[variant.method].has_fixed_width
        keys = get_result_keys(variant.method) | ({"channels"} if has_widths else set())
        if method_ranges := {
            name: values for name, values in ranges.items() if name.partition(".")[0] in keys
        }:
            channels = list(variant.config.channels)
            width_range: dict[str, Range] = {"channels": channels} if has_widths and channels[1:] else {}
            ranges_by_method[variant.method] = width_range | method_ranges
    if ranges and not ranges_by_method:
        raise SettingsError(f"ranges: none of them is a setting of {' or '.join(plan.methods)}")
    return ranges_by_method
