"""The trials that a plan's variants describe."""

import math
from dataclasses import replace
from itertools import product
from typing import Any

from shapenas.config.file_settings import (
    check_pretrained,
    get_file_settings,
    read_architecture,
    resolve_setting_path,
)
from shapenas.config.plan import MethodVariant, Plan
from shapenas.config.slugs import slugify
from shapenas.config.study_config import StudyConfig, get_affected_stage
from shapenas.errors import SettingsError
from shapenas.study.datasets import StudyDatasets
from shapenas.study.manifest import SEARCH_KEY_VERSION
from shapenas.study.trial_results import TrialIdentity
from shapenas_spaces import get_registered_operations
from shapenas_spaces.architecture import Architecture
from shapenas_spaces.cost import MIN_CHANNELS, Budget, measure_cost
from shapenas_trainables.data.cached_dataset import CachedDataset
from shapenas_trainables.methods.registry import METHODS
from shapenas_trainables.trial.spec import TrialSpec, Variant


def make_trial_specs(
    plan: Plan, datasets: StudyDatasets, search_key_version: int = SEARCH_KEY_VERSION
) -> list[TrialSpec]:
    """Return the trials of `plan` on `datasets`, without those that are sampled from ranges.

    `search_key_version` is passed to `MethodVariant.get_search_key`.
    """
    variants = (variant for variant in plan.variants if variant.method not in plan.ranges)
    return [
        spec for variant in variants for spec in make_variant_specs(variant, datasets, search_key_version)
    ]


def make_variant_specs(
    variant: MethodVariant, datasets: StudyDatasets, search_key_version: int = SEARCH_KEY_VERSION
) -> list[TrialSpec]:
    """Return the trials of `variant` on `datasets`: each repeat, seed and width, and then any controls.

    `search_key_version` is passed to `MethodVariant.get_search_key`.

    Raises:
        SettingsError: If the settings cannot work on this data.
    """
    config, method = variant.config, METHODS[variant.method]
    dataset = datasets.get_dataset(config)
    splits = dataset.splits[config.get_representation(method.name)]
    budget = Budget(config.max_parameters or math.inf, config.max_macs or math.inf)
    architecture = _read_fixed_architecture(config, splits.train, budget)
    _check_settings(variant, architecture, splits.train)
    template = TrialSpec(
        method=method,
        settings=config.get_method_settings(method.name),
        seed=0,
        channels=0,
        data=splits,
        budget=budget,
        architecture=architecture,
        pretrained_path=resolve_setting_path("pretrained", config.pretrained) if config.pretrained else None,
        deterministic=config.deterministic,
        variant=Variant(
            name=variant.name,
            slug=slugify(variant.name),
            search_key=variant.get_search_key(search_key_version),
            overrides=variant.overrides,
            parameters=variant.grid_values,
            protocol=_describe_protocol(variant),
        ),
        input_settings=_get_input_settings(variant) | {"data_fingerprint": dataset.fingerprint},
        operations=get_registered_operations(),
    )
    widths = [0] if method.has_fixed_width else config.channels
    specs = [
        replace(template, repeat=repeat, seed=seed, channels=channels)
        for repeat, seed, channels in product(range(config.retrainings), config.seeds, widths)
    ]
    if config.controls and method.control and not architecture:
        specs += [replace(spec, control=method.control) for spec in specs]
    return specs


def make_trial_identity(spec: TrialSpec) -> TrialIdentity:
    """Return the position of the trial `spec` in its study."""
    return TrialIdentity(
        name=spec.name,
        method=spec.method_label,
        seed=spec.seed,
        channels=spec.channels,
        variant=spec.variant.name,
        repeat=spec.repeat,
        control_of=spec.method.name if spec.control else None,
        search_id=spec.search_id,
        point=spec.variant.point,
    )


def _get_input_settings(variant: MethodVariant) -> dict[str, Any]:
    """Return the settings that determine the data, and the hashes of the files that settings name."""
    file_settings = get_file_settings()
    return {
        name: value
        for name, value in variant.config.get_result_settings(variant.method).items()
        if name in file_settings or get_affected_stage(name, variant.method) == "data"
    }


def _describe_protocol(variant: MethodVariant) -> str:
    config = variant.config
    parts = [str(config.get_representation(variant.method))]
    parts += ["any pose"] if config.pose == "any" else []
    parts += ["subset {}/{}".format(*config.subset)] if config.subset else []
    return "; ".join(parts)


def _read_fixed_architecture(
    config: StudyConfig, dataset: CachedDataset, budget: Budget
) -> Architecture | None:
    if config.architecture is None:
        if config.pretrained:
            raise SettingsError("pretrained: weights need their architecture; use `shapenas train`")
        return None
    architecture = read_architecture(config.architecture).adapt_to_dataset(
        dataset.class_count, dataset.row_shape
    )
    if config.pretrained:
        for channels in config.channels:
            check_pretrained(config.pretrained, budget.fit_width(architecture.with_channels, channels))
    return architecture


def _check_settings(
    variant: MethodVariant, architecture: Architecture | None, dataset: CachedDataset
) -> None:
    config, method = variant.config, METHODS[variant.method]
    settings = config.get_method_settings(method.name)
    try:
        if method.check_settings and not architecture:
            method.check_settings(settings, dataset)
    except ValueError as error:
        raise SettingsError(f"{method.name}: {error}") from None
    if not config.max_parameters and not config.max_macs:
        return
    if architecture:
        min_cost = measure_cost(architecture.with_channels(MIN_CHANNELS))
    elif method.compute_min_cost:
        min_cost = method.compute_min_cost(settings, dataset)
    else:
        raise SettingsError(f"the method {method.name} cannot keep to max_parameters or max_macs")
    for name, minimum in min_cost._asdict().items():
        if (limit := getattr(config, f"max_{name}") or math.inf) < minimum:
            raise SettingsError(
                f"max_{name}: {method.name} needs at least {minimum} on this data, not {limit}"
            )
