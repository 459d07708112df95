"""Runs one trial: its search job, unless that has a result, and then its training job. It needs no Ray."""

from dataclasses import asdict, replace
from typing import Any, Literal, TypedDict

import torch

from shapenas_spaces import register_operation
from shapenas_trainables.data.loaders import LOADERS
from shapenas_trainables.device import describe_device
from shapenas_trainables.evaluation.evaluator import evaluate_network
from shapenas_trainables.implementation import Implementation
from shapenas_trainables.methods.base import JobExecutor, SearchContext, SearchResult, run_first_job_locally
from shapenas_trainables.seeding import derive_seed, make_generator
from shapenas_trainables.storage.checkpoints import serialize_state
from shapenas_trainables.storage.files import ARCHITECTURE_FILENAME, WEIGHTS_FILENAME, get_trial_prefix
from shapenas_trainables.storage.workspace import TrialWorkspace
from shapenas_trainables.training.gradient_accumulation import MICRO_BATCH_SIZE
from shapenas_trainables.training.selection import select_implementation
from shapenas_trainables.training.trainer import Trainer
from shapenas_trainables.trial.checkpointer import Checkpointer
from shapenas_trainables.trial.final_evaluation import evaluate_final_network
from shapenas_trainables.trial.history import MetricHistory, StepRecord, measure_cost_metrics
from shapenas_trainables.trial.search_job import SearchJob, decode_search_result, encode_search_result
from shapenas_trainables.trial.spec import TrialSpec
from shapenas_trainables.trial.timer import Timer
from shapenas_trainables.trial.training_job import TrainingJob, make_training_job


class FinalMetrics(TypedDict):
    """The result of a trial: its candidate's name, its metrics, and the timestamp of its last step."""

    candidate: str | None
    metrics: dict[str, float]
    timestamp: int


def make_search_context(
    spec: TrialSpec, device: torch.device, workspace: TrialWorkspace, implementation: Implementation
) -> SearchContext:
    """Return the context of `spec` on `device` with `implementation`, reading data through `workspace`."""
    for name, factory in spec.operations.items():
        register_operation(name, factory)
    make_loader = LOADERS[spec.method.input]
    return SearchContext(
        train=make_loader(workspace.localize_dataset(spec.data.train), device),
        validation=make_loader(workspace.localize_dataset(spec.data.validation), device),
        seed=spec.seed,
        channels=spec.search_channels,
        budget=spec.budget,
        implementation=implementation,
        read_user_file=workspace.read_user_file,
    )


class TrialRunner:
    """Runs a trial in steps, and writes a checkpoint after each. It continues from any that exists.

    Args:
        spec: The trial.
        device: The device to train on.
        workspace: Provides the data, and stores the checkpoints.
        run_jobs: Runs the independent jobs of the search.

    Attributes:
        history: The steps so far, including those of a search that another trial ran.
        training_job: The job that the trial trains, once its search has a result.
        final_metrics: The result, once the trial is done.
        implementation: How the trial's networks are executed.

    Raises:
        CheckpointMismatchError: If a checkpoint under the trial's name belongs to other settings.
    """

    def __init__(
        self,
        spec: TrialSpec,
        device: torch.device,
        workspace: TrialWorkspace,
        run_jobs: JobExecutor = run_first_job_locally,
    ) -> None:
        self.spec, self.device, self._workspace = spec, device, workspace
        self._checkpointer = Checkpointer(workspace, spec.checkpoint_name, spec.get_training_settings())
        self._search_checkpointer = Checkpointer(
            workspace, spec.search_checkpoint_name, spec.get_search_settings()
        )
        state = self._checkpointer.load_state()
        if "outcome" in state and not self._has_network_files():  # They were deleted, so it trains again.
            state = {}
        if not state and spec.search_id:
            state = self._search_checkpointer.load_state()

        self.history = MetricHistory(state.get("journal", ()))
        self.final_metrics: FinalMetrics | None = state.get("outcome")
        self.training_job: TrainingJob | None = None
        self.implementation = _restore_implementation(state, device) or select_implementation(device)
        self._context = replace(
            make_search_context(spec, device, workspace, self.implementation), run_jobs=run_jobs
        )
        self._search_job: SearchJob | None = None
        if self.final_metrics:
            return
        if not spec.search_id:
            self._start_training(None, state.get("trainer"))
        elif result := decode_search_result(state):
            self._start_training(result, state.get("trainer"))
        else:
            self._search_job = SearchJob(spec, self._context, self.history, state)

    @property
    def stage(self) -> Literal["search", "retrain", "done"]:
        """The stage of the next step."""
        return "done" if self.final_metrics else "search" if self._search_job else "retrain"

    @property
    def progress(self) -> float:
        """The completed fraction of the current stage."""
        if self.final_metrics:
            return 1.0
        return self._search_job.search.progress if self._search_job else self._trainer.progress

    @property
    def records(self) -> list[StepRecord]:
        """The steps to report. They exclude the search for a control, and its candidates for a repeat."""
        records = self.history.records
        if self.spec.control:
            records = [record for record in records if record["stage"] != "search"]
        return [record | {"candidates": []} for record in records] if self.spec.repeat else records

    @property
    def architecture_json(self) -> str | None:
        """The architecture that the trial trains, or None during its search."""
        if self.training_job:
            return self.training_job.architecture.to_json()
        name = get_trial_prefix(self.spec.name) + ARCHITECTURE_FILENAME
        content = self._workspace.study_storage.read(name) if self.final_metrics else None
        return content.decode() if content else None

    def run_step(self) -> None:
        """Run one step of the search or one epoch of training, unless the trial is done."""
        if self._search_job:
            self._run_search_step(self._search_job)
        elif self.training_job and not self.final_metrics:
            self._run_epoch(self.training_job)

    def run_to_completion(self) -> FinalMetrics:
        """Run all remaining steps, and return the result."""
        while self.final_metrics is None:
            self.run_step()
        return self.final_metrics

    def _run_search_step(self, job: SearchJob) -> None:
        job.run_step()
        if not job.search.done:
            self._search_checkpointer.save_state(self._get_common_state() | job.state_dict())
            return
        result = job.search.get_result()
        self._search_checkpointer.save_final_state(self._get_common_state() | encode_search_result(result))
        self._search_job = None
        self._start_training(result, None)

    def _start_training(self, result: SearchResult | None, trainer_state: dict[str, Any] | None) -> None:
        self.training_job = job = make_training_job(self.spec, self._context, result)
        # A training checkpoint can rebuild its job without the search's, and has newer weights.
        self._search_state = encode_search_result(replace(result, weights=None)) if result else {}
        generator = make_generator(*job.seed_keys)
        network = job.architecture.build(self.implementation.backend, generator)
        if job.weights is not None:
            network.load_state_dict(job.weights)
        self._needs_initial_weights = job.weights is None and trainer_state is None
        self._trainer = Trainer(
            network,
            job.loss_terms,
            self._context.train,
            job.config,
            derive_seed(*job.seed_keys),
            implementation=self.implementation,
            generator=generator,
        )
        if trainer_state is not None:
            self._trainer.load_state_dict(trainer_state)

    def _run_epoch(self, job: TrainingJob) -> None:
        trainer = self._trainer
        with Timer() as timer:
            if self._needs_initial_weights:  # They may take long to make, so they count as training.
                trainer.network.load_state_dict(job.make_initial_weights(), strict=False)
                self._needs_initial_weights = False
            metrics = {} if job.is_trained else trainer.run_epoch()
            metrics |= evaluate_network(trainer.network, self._context.validation, "val")
        self.history.add_step("retrain", timer.seconds, metrics)
        if trainer.done or job.is_trained:
            self._finish_training(job, metrics)
        else:
            state = self._get_common_state() | self._search_state | {"trainer": trainer.state_dict()}
            self._checkpointer.save_state(state)

    def _finish_training(self, job: TrainingJob, last_epoch_metrics: dict[str, float]) -> None:
        """The network of the last epoch is the result."""
        spec, network, reported = self.spec, self._trainer.network, MetricHistory(self.records)
        test_loader = LOADERS[spec.method.input](
            self._workspace.localize_dataset(spec.data.test), self.device
        )
        test_metrics, files = evaluate_final_network(network, self._context, test_loader)
        files[ARCHITECTURE_FILENAME] = job.architecture.to_json().encode()
        files[WEIGHTS_FILENAME] = serialize_state(network.cpu().state_dict())

        search_seconds, retrain_seconds = reported.sum_seconds("search"), reported.sum_seconds("retrain")
        metrics = {
            **job.search_metrics,
            **last_epoch_metrics,
            **test_metrics,
            "seconds": search_seconds + retrain_seconds,
            "search_seconds": search_seconds,
            "retrain_seconds": retrain_seconds,
            **measure_cost_metrics(job.architecture, spec.samples_per_shape),
        }
        if sizes := [
            size for record in reported.records if (size := record["metrics"].get(MICRO_BATCH_SIZE))
        ]:
            metrics[MICRO_BATCH_SIZE] = min(sizes)
        final_metrics = FinalMetrics(
            candidate=job.candidate, metrics=metrics, timestamp=reported.records[-1]["timestamp"]
        )
        self._checkpointer.save_final_state(
            self._get_common_state() | {"journal": reported.records, "outcome": final_metrics},
            {get_trial_prefix(spec.name) + name: content for name, content in files.items()},
        )
        self.final_metrics = final_metrics

    def _has_network_files(self) -> bool:
        names = (
            get_trial_prefix(self.spec.name) + name for name in (ARCHITECTURE_FILENAME, WEIGHTS_FILENAME)
        )
        return all(map(self._workspace.study_storage.read, names))

    def _get_common_state(self) -> dict[str, Any]:
        implementation = {"device": describe_device(self.device), "fields": asdict(self.implementation)}
        return {"journal": self.history.records, "implementation": implementation}


def _restore_implementation(state: dict[str, Any], device: torch.device) -> Implementation | None:
    """Return the implementation in the checkpoint `state`, if it was chosen for this kind of `device`."""
    stored = state.get("implementation")
    return (
        Implementation(**stored["fields"]) if stored and stored["device"] == describe_device(device) else None
    )
