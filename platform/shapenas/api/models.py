"""Exporting, loading and evaluating models."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shapenas.api.paths import PathLike, resolve_optional_path, resolve_path

if TYPE_CHECKING:
    from shapenas.deploy.model import Model
    from shapenas.deploy.similarity_search import Match


def export(
    folder: PathLike,
    to: PathLike,
    *,
    trial: str | None = None,
    max_parameters: int | None = None,
    max_macs: int | None = None,
    max_latency_ms: float | None = None,
    data: PathLike | None = None,
    register: str | None = None,
    mlflow_url: str | None = None,
    replace: bool = False,
    plugins: Sequence[str] = (),
) -> Model:
    """Export the trial with the best validation accuracy within the given limits, or a named trial.

    Args:
        folder: The study directory.
        to: The model directory to write.
        trial: A trial name or MLflow run id, to export instead of the best trial.
        max_parameters: The limit on the parameter count.
        max_macs: The limit on multiply-accumulate operations.
        max_latency_ms: The limit on ONNX Runtime's time for one shape, in milliseconds.
        data: The study's dataset. It calibrates rejection for a trial other than the chosen one, and
            gives a trial of an earlier release its reference set.
        register: A name under which to add the model to the MLflow model registry.
        mlflow_url: The MLflow store for `register`, if it is not in `folder`.
        replace: Whether to overwrite a different model in `to`.
        plugins: The modules that register the study's own operations, unless this user has run them before.
    """
    from shapenas.deploy.trial_loader import find_trial
    from shapenas.plugins import load_plugins

    load_plugins(plugins)
    results, trial_name = find_trial(
        resolve_path(folder),
        trial,
        parameters=max_parameters,
        macs=max_macs,
        latency_seconds=None if max_latency_ms is None else max_latency_ms / 1000,
    )

    from shapenas.deploy.export import export_trial

    model = export_trial(results, trial_name, resolve_path(to), resolve_optional_path(data), replace=replace)
    if register:
        from shapenas.tracking.models import register_model

        register_model(results, model, register, mlflow_url)
    return model


def load_model(path: PathLike) -> Model:
    """Load the model in `path`: an exported model, a trial directory, or a study's chosen trial."""
    from shapenas.deploy.model import Model

    return Model.load(resolve_path(path))


def similar(
    file: PathLike,
    library: PathLike,
    *,
    model: PathLike | Model | None = None,
    top: int = 5,
    to: PathLike | None = None,
    up: str | None = None,
    units: str | None = None,
) -> list[Match]:
    """Find the shapes in a library that are most similar to a query.

    Args:
        file: The query shape. It is never a match of itself.
        library: A directory or zip archive of shapes. It needs no labels.
        model: A model, or a path that `load_model` accepts. Without one, geometric features are compared.
        top: The number of matches to return.
        to: A PNG file that receives a contact sheet of the matches.
        up: The files' up axis. Defaults to the model's, or to "z".
        units: The unit of `file` if it states none: "mm" (the default), "cm", "m", "in" or "ft".
    """
    if model is not None:
        return _ensure_model(model).similar(file, library, top=top, to=to, up=up, units=units)

    from shapenas.deploy.similarity_search import GEOMETRIC_EMBEDDER, find_similar

    return find_similar(GEOMETRIC_EMBEDDER, file, library, top=top, to=to, up=up or "z", units=units)


def evaluate(
    model: PathLike | Model,
    data: PathLike | None = None,
    *,
    subset: tuple[int, int] | None = None,
    shrec: str | None = None,
    up: str | None = None,
    encoding: str | None = None,
    reject: bool = True,
    reorient: bool = True,
    units: str | None = None,
    plugins: Sequence[str] = (),
    out: PathLike | None = None,
) -> dict[str, Any]:
    """Return a model's metrics on the test split of a dataset.

    Args:
        model: A model, or a path that `load_model` accepts.
        data: A dataset directory, zip archive or label table. Defaults to the built-in parts.
        subset: The numbers of training and test files to take from each class.
        shrec: "normal" or "perturbed", to compute the SHREC retrieval metrics.
        up: The up axis to try first. Defaults to the model's.
        encoding: The encoding of a label table that is not Unicode.
        reject: Whether unknown shapes are rejected, as in `Model.predict`. It changes no accuracy.
        reorient: Whether other orientations are tried. False reproduces the study's own scores.
        units: The unit of files that state none, as in `Model.predict`.
        plugins: The modules that register the model's own operations, unless an entry point does.
        out: A directory for the predictions, the precision-recall curve and any SHREC lists.
    """
    from shapenas.config.study_config import resolve_config
    from shapenas.plugins import load_plugins

    config = resolve_config({"subset": subset, "shrec": shrec, "encoding": encoding})
    loaded_model = _ensure_model(model)
    options = loaded_model.make_options(up=up, reject=reject, reorient=reorient, units=units)
    load_plugins(plugins)

    from shapenas.deploy.evaluation import evaluate_model
    from shapenas.study.datasets import resolve_data_path

    data_path = resolve_data_path(resolve_optional_path(data))
    split_config = config.split_config._replace(up=options.up if up else "auto")
    return evaluate_model(loaded_model, data_path, split_config, options, resolve_optional_path(out))


def _ensure_model(model: PathLike | Model) -> Model:
    return load_model(model) if isinstance(model, str | Path) else model
