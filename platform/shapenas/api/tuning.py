"""Trainables for a user's own Ray Tune `Tuner`."""

from functools import partial
from typing import TYPE_CHECKING, Any

from shapenas.api.paths import PathLike, resolve_optional_path

if TYPE_CHECKING:
    from ray.tune import Trainable


def make_trainable(
    method: str, data: PathLike | None = None, *, study: PathLike | None = None, **settings: Any
) -> "type[Trainable]":
    """Prepare the data, and return a Ray Tune trainable that searches, retrains and evaluates one network.

    Its config takes `seed`, `channels` and any setting by its dotted name, such as
    `"supernet.retrain.learning_rate"`. Each iteration reports flat metrics, such as `val_accuracy`, and saves
    a Tune checkpoint. On a cluster with several nodes, connect to Ray before this call.

    Args:
        method: The name of a built-in or registered method.
        data: The dataset, as for `run`.
        study: A TOML study file, which overrides the preset.
        **settings: Settings under their study-file names. They override the file; a config overrides them.

    Raises:
        SettingsError: If a setting is unknown or invalid.
    """
    from shapenas.api.plans import load_study_plan

    data_path = resolve_optional_path(data)
    load_plan = partial(load_study_plan, resolve_optional_path(study), data_path=data_path)
    if "seed" in settings:
        settings["seeds"] = settings.pop("seed")
    load_plan(settings | {"methods": method})  # Loads the plugins, and validates before the slow imports.

    from shapenas.sweep.plugin_pickling import pickle_plugins_by_value
    from shapenas.sweep.trial_factory import TrialFactory
    from shapenas_trainables.methods.registry import METHODS
    from shapenas_trainables.tune.trainable import TrainableOptions, TrialTrainable

    pickle_plugins_by_value()
    factory = TrialFactory(
        method=METHODS[method], settings=settings, load_plan=load_plan, data_path=data_path
    )
    factory.make_spec({})  # Fills the cache once, instead of in every worker.
    options = TrainableOptions(make_spec=factory.make_spec, make_workspace=factory.make_workspace)
    return TrialTrainable.with_options(method, options)
