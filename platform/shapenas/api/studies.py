"""Running, inspecting and reporting studies."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from shapenas.api.paths import PathLike, resolve_optional_path, resolve_path

if TYPE_CHECKING:
    from shapenas.report.cross_study import StudyComparison
    from shapenas.study.results import Results
    from shapenas.study.status import Status


def run(
    data: PathLike | None = None,
    *,
    out: PathLike,
    study: PathLike | None = None,
    address: str | None = None,
    **settings: Any,
) -> "Results":
    """Search, retrain and evaluate. A further call with the same `out` resumes or extends the study.

    Example: `run("parts", out="runs/a", preset="smoke", seeds=[0, 1], beam={"width": 1})`.

    Args:
        data: A dataset directory, archive, label table or HDF5 file. Defaults to the built-in parts.
        out: The study directory.
        study: A TOML study file, which overrides the preset.
        address: The address of a Ray cluster. By default, Ray starts on this machine.
        **settings: Settings under their study-file names. They override the study file.

    Returns:
        The results of every trial in `out`.
    """
    from shapenas.api.plans import load_study_plan
    from shapenas.study.backends import BackendConfig

    data_path, study_directory = resolve_optional_path(data), resolve_path(out)
    plan = load_study_plan(study, settings, data_path, study_directory)
    backends = BackendConfig.resolve(plan.config.optuna_url, plan.config.mlflow_url, plan.config.storage)

    from shapenas.sweep.launch import run_study  # Imports Ray, so the settings are validated first.

    return run_study(plan, backends, data_path, study_directory, address)


def train(
    architecture: PathLike, data: PathLike | None = None, *, out: PathLike, **arguments: Any
) -> "Results":
    """Run a study that trains a given architecture, without a search.

    Args:
        architecture: An `architecture.json`, or a directory that contains one.
        data: The dataset, as for `run`.
        out: The study directory.
        **arguments: Any other argument of `run`. The defaults are one seed and the architecture's own width.
            `pretrained` names initial weights.
    """
    return run(data, out=out, architecture=architecture, **arguments)


def pretrain(
    architecture: PathLike, images: PathLike, *, out: PathLike, study: PathLike | None = None, **settings: Any
) -> dict[str, Any]:
    """Train the backbone of a multi-view architecture on images, for `train(pretrained=out)`.

    Args:
        architecture: An `architecture.json`, or a directory that contains one.
        images: A directory with the layout `{train,val}/CLASS/*`.
        out: The directory for the weights and the checkpoint.
        study: A TOML study file, which overrides the preset.
        **settings: Settings, as for `run`. The table `pretraining` configures the training.

    Returns:
        The class and image counts, and the final validation metrics.
    """
    from shapenas.config.loading import load_config

    config = load_config(resolve_optional_path(study), settings | {"architecture": architecture})

    from shapenas.sweep.pretraining import run_pretraining

    return run_pretraining(config, resolve_path(images), resolve_path(out))


def status(folder: PathLike) -> "Status":
    """Return the finished, running, waiting and failed trials of the study in `folder`.

    It needs no server, and does not affect a running study.
    """
    from shapenas.study.status import Status

    return Status.load(resolve_path(folder))


def write_report(folder: PathLike) -> "Results":
    """Write `results.csv`, `candidates.csv`, `report.html` and `report/` in the study directory `folder`.

    The study may still be running.
    """
    from shapenas.study.manifest import Manifest

    study_directory = Path(folder).expanduser()
    Manifest.load(study_directory)  # Rejects a wrong directory before matplotlib is imported.

    from shapenas.report import page

    return page.write_report(study_directory)


def compare_studies(first: PathLike, second: PathLike, *, to: PathLike | None = None) -> "StudyComparison":
    """Return the paired differences in test accuracy between two studies of the same data and splits.

    Args:
        first: The directory of study A.
        second: The directory of study B. The differences are B minus A.
        to: A directory in which to write the table as CSV, Markdown and LaTeX.

    Raises:
        StudyError: If the data or the splits differ.
    """
    from shapenas.report import cross_study

    comparison = cross_study.compare_studies(resolve_path(first), resolve_path(second))
    if to is not None:
        comparison.save(resolve_path(to))
    return comparison


def ui(folder: PathLike, port: int = 5000, mlflow_url: str | None = None) -> None:
    """Serve the MLflow UI on the loopback interface, until interrupted.

    Args:
        folder: The study directory.
        port: The TCP port.
        mlflow_url: The MLflow store, if it is not in `folder`.
    """
    from shapenas.tracking.ui import serve_mlflow_ui

    serve_mlflow_ui(resolve_path(folder), port, mlflow_url)
