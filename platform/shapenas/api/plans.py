"""Loads the plan of a study, with the settings that depend on its data or its directory."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shapenas.api.paths import PathLike, resolve_optional_path
from shapenas.config.plan import Plan, load_plan
from shapenas.geometry.poses import Pose
from shapenas.study.manifest import MANIFEST_FILENAME, Manifest, read_outdated_settings


def load_study_plan(
    study: PathLike | None,
    settings: Mapping[str, Any],
    data_path: Path | None,
    study_directory: Path | None = None,
) -> Plan:
    """Return the plan for the study file `study` and the overriding `settings`.

    Args:
        study: The study file, if there is one.
        settings: Settings under their study-file names.
        data_path: The dataset, from which `pose = "auto"` is detected. None stands for the built-in parts.
        study_directory: A directory that may hold the study already. It then keeps its pose, and its
            presets' values if these have changed since.
    """
    study_path = resolve_optional_path(study)
    stored_settings = read_outdated_settings(study_directory) if study_directory else None
    plan = load_plan(study_path, settings, stored_settings)  # Validates the settings before any data is read.
    if not plan.config.is_pose_automatic:
        return plan
    pose = _find_pose(plan, data_path, study_directory)
    return plan if pose == plan.config.pose else load_plan(study_path, settings, stored_settings, pose)


def _find_pose(plan: Plan, data_path: Path | None, study_directory: Path | None) -> Pose:
    if study_directory and (study_directory / MANIFEST_FILENAME).exists():
        stored_pose: Pose = Manifest.load(study_directory).settings["pose"]
        return stored_pose
    if data_path is None:
        return "upright"  # The built-in parts are aligned.

    from shapenas.data.pose_detection import detect_pose

    return detect_pose(data_path, plan.config.split_config)
