"""The start of a study. Invalid requests are refused before the slow libraries are imported."""

import logging
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

import shapenas.tracking  # noqa: F401  (Its environment variables must outlast the Ray session's.)
from shapenas.config.plan import Plan
from shapenas.errors import StudyError
from shapenas.study.backends import BackendConfig, lock_study_directory
from shapenas.study.datasets import StudyDatasets
from shapenas.study.directory import load_compatible_manifest
from shapenas.study.manifest import SEARCH_KEY_VERSION, Manifest
from shapenas.sweep.finished import is_study_finished, mark_study_finished
from shapenas.sweep.ray_backend.cluster import Cluster
from shapenas.sweep.ray_backend.ray_compat import is_ray_job

if TYPE_CHECKING:
    from shapenas.study.results import Results

logger = logging.getLogger(__name__)

_LIKELY_SEED_COUNTS = range(2, 11)  # As the only seed, these were probably meant as a number of seeds.


def run_study(
    plan: Plan, backends: BackendConfig, data_path: Path | None, study_directory: Path, address: str | None
) -> Results:
    """Run, resume or extend a study, and return its results.

    Args:
        plan: What to run.
        backends: Where the records and checkpoints are stored.
        data_path: The data set, or None for the built-in parts.
        study_directory: The study's directory.
        address: The address of a Ray cluster, or None to start one on this machine.
    """
    if is_ray_job() and "runtime_resources" in study_directory.parts:
        raise StudyError(
            "--out must be an absolute path on a persistent disk, because Ray deletes a job's working "
            f"directory; got {study_directory}"
        )
    if stored_manifest := load_compatible_manifest(study_directory, plan):
        with lock_study_directory(study_directory):  # Refuses a second driver before any data is read.
            pass
        stored_manifest.check_data_is_given(data_path)
    _log_plan_notes(plan)
    with ExitStack() as stack:
        cluster = Cluster(address, stack)
        datasets = StudyDatasets(plan, data_path, None if cluster.is_local else cluster.map_unordered)
        if stored_manifest:
            stored_manifest.check_data(study_directory, datasets.base)
            if is_study_finished(study_directory, plan, datasets, backends):
                from shapenas.study.results import Results

                logger.info("All trials are already complete")
                return Results.load(study_directory)

        from shapenas.sweep.context import StudyContext

        search_key_version = stored_manifest.search_key_version if stored_manifest else SEARCH_KEY_VERSION
        context = StudyContext(plan, backends, study_directory, cluster, datasets, search_key_version)
        manifest = context.manifest  # Creates the trials, and so validates their settings against the data.
        if stored_manifest and not plan.ranges:
            _log_other_trials(stored_manifest, manifest)

        from shapenas.sweep.driver import Driver

        results = Driver(context, stack).run_study()
    if results.failed.empty:
        mark_study_finished(study_directory, plan, datasets, backends)
    return results


def _log_plan_notes(plan: Plan) -> None:
    if plan.skipped_variants:
        logger.info("Left out under the preset %s: %s", plan.config.preset, ", ".join(plan.skipped_variants))
    match plan.config.seeds:
        case [seed] if seed in _LIKELY_SEED_COUNTS:
            logger.warning(
                "This is one seed, number %d. For %d seeds, stop now and give --seeds 0-%d",
                seed,
                seed,
                seed - 1,
            )


def _log_other_trials(stored_manifest: Manifest, manifest: Manifest) -> None:
    requested_names = set(manifest.trials)
    if other_names := [name for name in stored_manifest.trials if name not in requested_names]:
        remainder = f" and {len(other_names) - 1} more" if other_names[1:] else ""
        logger.info(
            "The report will also hold this directory's %s%s; another --out leaves them out",
            other_names[0],
            remainder,
        )
