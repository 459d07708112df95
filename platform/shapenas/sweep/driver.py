"""Runs a study: opens its records, runs its remaining trials, and writes its report."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial

from optuna.exceptions import StorageInternalError
from ray.exceptions import RayError
from ray.tune import TuneError
from sqlalchemy.exc import SQLAlchemyError

from shapenas.errors import StudyError, format_error_cause
from shapenas.report.page import write_report
from shapenas.study.backends import OPTUNA_DATABASE_FILENAME, lock_study_directory
from shapenas.study.directory import load_compatible_manifest
from shapenas.study.file_index import save_file_index
from shapenas.study.optuna_store import OptunaTrialStore
from shapenas.study.results import Results
from shapenas.study.status import PROGRESS_FILENAME
from shapenas.study.trial_results import list_missing_trials, read_trial_results
from shapenas.sweep.context import StudyContext
from shapenas.sweep.coordinator import Coordinator
from shapenas.sweep.hyperparameter_search import HyperparameterSearch
from shapenas.sweep.latency_meter import LatencyMeter
from shapenas.sweep.plugin_pickling import pickle_plugins_by_value
from shapenas.sweep.ray_backend.remote_workspace import open_workspace
from shapenas.sweep.ray_backend.resources import WorkerResources, format_resources, resolve_worker_resources
from shapenas.sweep.rotated_evaluation import evaluate_chosen_trial
from shapenas.sweep.tune_runner import TuneRunner
from shapenas.tracking.tracker import Tracker
from shapenas_trainables.storage.files import remove_partial_files
from shapenas_trainables.trial.memory_probe import run_memory_probe
from shapenas_trainables.trial.spec import TrialSpec

logger = logging.getLogger(__name__)

_INFRASTRUCTURE_ERRORS = (OSError, SQLAlchemyError, StorageInternalError, TuneError, RayError)
_MAX_PROBED_VARIANTS = 8  # With more, probing would take longer than sharing a GPU saves.


class Driver:
    """The only writer of the study that `context` describes. `stack` closes what it opens."""

    def __init__(self, context: StudyContext, stack: ExitStack) -> None:
        self._context, self._stack, self._manifest = context, stack, context.manifest
        self._plan, self._directory = context.plan, context.study_directory

    def run_study(self) -> Results:
        """Run the trials that are not complete, write the report, and return the results."""
        context, directory = self._context, self._directory
        pickle_plugins_by_value()
        with lock_study_directory(directory), _convert_infrastructure_errors():
            self._open_records()
            save_file_index(directory, context.datasets.base)
            context.datasets.save_samples(directory)
            search = HyperparameterSearch(self._plan, self._trial_store, context.make_variant_specs)
            with Tracker(directory, self._manifest, context.backends) as self._tracker:
                self._run_trials(context.specs, search)
                self._rerun_best_trials(search)
                context.datasets.save_samples(directory)  # Sampled trials may have added splits.
                return self._write_results()

    @cached_property
    def _resources(self) -> WorkerResources:
        specs, cluster = self._context.specs, self._context.cluster
        sampled_count = (self._plan.config.tuning.max_trials or math.inf) if self._plan.ranges else 0
        search_count = len({spec.search_id or spec.name for spec in specs}) + sampled_count
        by_width = sorted(specs, key=lambda spec: spec.channels)
        widest_specs = {(spec.method.name, spec.variant.name): spec for spec in by_width if not spec.control}
        can_probe = not self._plan.ranges and len(widest_specs) <= _MAX_PROBED_VARIANTS
        cluster.connect()
        return resolve_worker_resources(
            self._plan,
            search_count,
            is_local=cluster.is_local,
            measure_memory=partial(run_memory_probe, list(widest_specs.values())) if can_probe else None,
        )

    def _open_records(self) -> None:
        directory, optuna_url = self._directory, self._context.backends.optuna_url
        if stored_manifest := load_compatible_manifest(directory, self._plan):  # again, under the lock
            self._manifest = stored_manifest.merge(self._manifest)
        if not stored_manifest or stored_manifest.trials != self._manifest.trials:
            _ = self._resources  # A request that no node can meet fails before anything is written.
        if not stored_manifest:
            self._manifest.save(directory)
        remove_partial_files(directory)
        (directory / PROGRESS_FILENAME).unlink(missing_ok=True)

        known_names = read_trial_results(directory).keys()
        local_database = directory / OPTUNA_DATABASE_FILENAME
        location = (stored_manifest and stored_manifest.stores.get("optuna_url")) or local_database
        wrong_store = StudyError(
            f"this study's record is in {location}; give the optuna_url that leads there, if any"
        )
        if known_names and not optuna_url and not local_database.exists():
            raise wrong_store
        self._trial_store = OptunaTrialStore(directory, optuna_url, self._manifest.shared_name)
        self._stack.callback(self._trial_store.close)
        results = self._trial_store.read_trial_results()
        if known_names - results.keys():
            raise wrong_store
        self._manifest.save(directory)
        self._trial_store.open_for_writing(results.values())

    def _rerun_best_trials(self, search: HyperparameterSearch) -> None:
        """A sampled trial is itself trained again only if its directory was deleted."""
        if not (specs := search.get_best_trial_reruns()):
            return
        rerun_names = [spec.name for spec in specs if spec.variant.point is None]
        self._manifest = replace(
            self._manifest, trials=list(dict.fromkeys(self._manifest.trials + rerun_names))
        )
        self._manifest.save(self._directory)
        if rerun_names or list_missing_trials(self._directory):
            self._run_trials(specs, search)

    def _run_trials(self, specs: Sequence[TrialSpec], search: HyperparameterSearch) -> None:
        config, context, directory = self._plan.config, self._context, self._directory
        complete_names = {
            name for name, result in read_trial_results(directory).items() if result.status == "complete"
        }
        waiting = [spec for spec in specs if spec.name not in complete_names]
        if not waiting and not search.remaining_trial_count:
            if specs:
                logger.info("All %d trials are already complete", len(specs))
            else:
                logger.info("The ranges are already searched")
            return
        resources = self._resources
        work = [f"{len(waiting)} of {len(specs)} trials"] if waiting else []
        work += ["the ranges"] if search.remaining_trial_count else []
        share = format_resources(resources.trial_bundle)
        logger.info("Running %s (preset %s), each with %s", " and ".join(work), config.preset, share)
        storage_location = context.backends.get_study_storage(self._manifest.shared_name)
        with (
            open_workspace(directory, storage_location, is_local=context.cluster.is_local) as workspace,
            closing(LatencyMeter()) as latency_meter,
        ):
            coordinator = Coordinator(
                directory,
                waiting,
                config.retries,
                search,
                self._trial_store,
                self._tracker,
                workspace,
                latency_meter,
            )
            try:
                TuneRunner(coordinator, resources).run_trials(workspace, config.workers_per_search - 1)
            finally:
                (directory / PROGRESS_FILENAME).unlink(missing_ok=True)
                with suppress(
                    *_INFRASTRUCTURE_ERRORS
                ):  # They would hide the first. The next run does this too.
                    search.save_elapsed_time(force=True)
                    self._trial_store.fail_unfinished_trials()

    def _write_results(self) -> Results:
        evaluate_chosen_trial(self._context)
        self._tracker.flush()
        results = write_report(self._directory)
        self._tracker.finish_study(results)
        return results


@contextmanager
def _convert_infrastructure_errors() -> Iterator[None]:
    try:
        yield
    except _INFRASTRUCTURE_ERRORS as error:
        source = "" if isinstance(error, OSError | TuneError | RayError) else "Optuna's store: "
        cause = (
            str(error).strip().splitlines()[-1] if isinstance(error, TuneError) else format_error_cause(error)
        )
        raise StudyError(
            f"the study stopped; run the same command again to resume. {source}{cause}"
        ) from None
