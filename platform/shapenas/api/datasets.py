"""Checking, preparing and previewing datasets."""

import logging
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shapenas.api.paths import PathLike, resolve_optional_path

if TYPE_CHECKING:
    from shapenas.data.dataset import Dataset
    from shapenas.data.inspection import DatasetReport
    from shapenas.deploy.model import Model
    from shapenas.geometry.poses import Pose

logger = logging.getLogger(__name__)


def prepare(
    data: PathLike | None = None,
    *,
    study: PathLike | None = None,
    address: str | None = None,
    **settings: Any,
) -> "Dataset":
    """Fill the cache with the inputs that `run` needs under the same settings.

    Args:
        data: A dataset directory, archive, label table or HDF5 file. Defaults to the built-in parts.
        study: A TOML study file, which overrides the preset.
        address: The address of a Ray cluster that does the work. By default, this machine does.
        **settings: Settings, as for `run`.
    """
    from shapenas.api.plans import load_study_plan
    from shapenas.study.datasets import StudyDatasets

    data_path = resolve_optional_path(data)
    plan = load_study_plan(study, settings, data_path)
    if not address:
        return StudyDatasets(plan, data_path).base

    from shapenas.sweep.ray_backend.cluster import Cluster

    with ExitStack() as stack:
        return StudyDatasets(plan, data_path, Cluster(address, stack).map_unordered).base


def check(
    data: PathLike | None = None,
    *,
    to: PathLike | None = None,
    model: "PathLike | Model | None" = None,
    study: PathLike | None = None,
    **settings: Any,
) -> "DatasetReport":
    """Return the classes, unreadable files, duplicates and leaks that `run` would find.

    Args:
        data: A dataset directory, archive, label table or HDF5 file. Defaults to the built-in parts.
        to: An image file for a contact sheet of the classes.
        model: A model or its directory, by which near-duplicates and probable label errors are also found.
        study: A TOML study file, which overrides the preset.
        **settings: Settings, as for `run`.
    """
    from shapenas.config.plan import load_plan
    from shapenas.data.inspection import inspect_dataset
    from shapenas.data.previews import validate_png_path
    from shapenas.study.datasets import resolve_data_path

    split_config = load_plan(resolve_optional_path(study), settings).config.split_config
    image_path = None if to is None else validate_png_path(to)
    if isinstance(model, str | Path):  # Before the data is read, so that a wrong path fails at once.
        from shapenas.api.models import load_model

        model = load_model(model)
    data_path = resolve_data_path(resolve_optional_path(data))
    report = inspect_dataset(data_path, split_config, image_path)
    if model is None or report.refusal:
        return report
    from shapenas.deploy.label_audit import audit_labels

    return replace(report, label_audit=audit_labels(model, data_path, split_config))


def show(file: PathLike, to: PathLike, up: str | None = None, pose: "Pose | None" = None) -> None:
    """Save an image of one shape's views and voxels.

    Args:
        file: The shape file.
        to: The image file.
        up: The file's up axis. Defaults to "z".
        pose: "upright" (the default) or "any".
    """
    from shapenas.data.previews import save_preview
    from shapenas.readers.registry import load_shape, parse_up_axis

    shape = load_shape(file, "z" if up is None or up == "auto" else parse_up_axis(up))
    if shape.dropped_noise:
        logger.info("%s: %s", file, shape.dropped_noise)
    save_preview(shape, to, "any" if pose == "any" else "upright")
